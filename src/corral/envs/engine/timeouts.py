"""Breaks off a simulator's call that waits for a lock which another copy of it holds."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LEAST_SECONDS = 5.0
_TIMES_THE_USUAL = 10


class BlockedError(Exception):
    """The call took far longer than it did while no other copy was open."""


@contextmanager
def unless_blocked(usual_seconds: float | None) -> Iterator[None]:
    """Raise `BlockedError` inside the block once it has taken many times `usual_seconds`.

    It takes a signal to end a wait for a lock, so there is no limit outside the main thread, nor for None.
    """
    thread = threading.current_thread()
    if usual_seconds is None or thread is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        yield
        return
    seconds, is_due = LEAST_SECONDS + _TIMES_THE_USUAL * usual_seconds, threading.Event()

    def send_signal(thread_id: int) -> None:
        is_due.set()
        signal.pthread_kill(thread_id, signal.SIGVTALRM)

    def on_signal(*arguments: Any) -> None:
        if is_due.is_set():
            raise BlockedError(
                f"it was still waiting after {seconds:.0f} s, probably for a lock that another copy holds"
            )
        if callable(before):  # a run's watchdog uses the same signal
            before(*arguments)

    before = signal.signal(signal.SIGVTALRM, on_signal)
    timer = threading.Timer(seconds, send_signal, [thread.ident])
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        try:
            timer.join()
        finally:
            signal.signal(signal.SIGVTALRM, before or signal.SIG_DFL)
