"""Breaks off a simulator's call that waits for a lock which another copy of it holds."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from corral.core.processes.system import SPARE_SIGNAL, signal_main_thread

LEAST_SECONDS = 5.0
_TIMES_THE_USUAL = 10
_IDLE_SHARE = 0.03  # of one core


class BlockedError(Exception):
    """The call took far longer than it did while no other copy was open."""


@contextmanager
def unless_blocked(usual_seconds: float | None) -> Iterator[None]:
    """Raise `BlockedError` inside the block once it has been idle for many times `usual_seconds`.

    It takes a signal to end a wait for a lock, so there is no limit outside the main thread, nor for None.
    """
    if usual_seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    seconds = LEAST_SECONDS + _TIMES_THE_USUAL * usual_seconds
    is_due, is_over = threading.Event(), threading.Event()

    def watch() -> None:
        cpu_seconds = time.process_time()
        while not is_over.wait(seconds):
            earlier, cpu_seconds = cpu_seconds, time.process_time()
            if cpu_seconds - earlier < _IDLE_SHARE * seconds:  # otherwise it is only slow, as while it imports
                is_due.set()
                signal_main_thread(SPARE_SIGNAL)
                return

    def on_signal(*arguments: Any) -> None:
        if is_due.is_set():
            raise BlockedError(
                f"it was still waiting after {seconds:.0f} s, probably for a lock that another copy holds"
            )
        if callable(before):  # a run's watchdog uses the same signal
            before(*arguments)

    before = signal.signal(SPARE_SIGNAL, on_signal)
    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        is_over.set()
        try:
            watcher.join()
        finally:
            signal.signal(SPARE_SIGNAL, before or signal.SIG_DFL)
