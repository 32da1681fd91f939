"""Holds back Ctrl-C, SIGTERM and SIGHUP until the run can be saved."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from corral.core.errors import Terminated
from corral.core.processes.system import mute_lost_terminal, signal_main_thread

_HANG_UP = getattr(signal, "SIGHUP", None)
ENDING_SIGNALS = tuple(filter(None, (signal.SIGINT, signal.SIGTERM, _HANG_UP)))
ECHO_SECONDS = 0.5  # `timeout` and other launchers signal both the process and its group
PATIENCE_SECONDS = 15.0
_holding = threading.Event()


def is_holding_one() -> bool:
    """Whether a signal has come, and waits for the run to be saved."""
    return _holding.is_set()


@contextmanager
def deferring_signals(on_signal: Callable[[], None], in_simulator: Callable[[], bool]) -> Iterator[None]:
    """The first signal calls `on_signal`, and takes effect when the block ends. A later one acts at once.

    A scheduler sends only one, so it is repeated if the run is still waiting for a simulator some time later.
    A signal that the process was told to ignore, as by nohup, stays ignored.

    Args:
        on_signal: Asks the block to end soon.
        in_simulator: Whether the block is waiting for a simulator. Another thread calls it.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in ENDING_SIGNALS}
    before = {number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}
    received: list[tuple[int, float]] = []
    owner, is_overdue = os.getpid(), threading.Event()

    def deliver(number: int) -> None:
        handler = before[signal.Signals(number)]
        if callable(handler):
            handler(number, None)
        else:  # the default would end the process before its envs were closed
            raise Terminated(number)

    def repeat() -> None:
        if in_simulator():
            is_overdue.set()
            signal_main_thread(received[0][0])

    reminder = threading.Timer(PATIENCE_SECONDS, repeat)

    def receive(number: int, _frame: Any) -> None:
        if os.getpid() != owner:  # a simulator's fork has no run to save
            signal.signal(number, before[signal.Signals(number)])
            signal.raise_signal(number)
            return
        received.append((number, time.monotonic()))
        _holding.set()
        if number == _HANG_UP:
            mute_lost_terminal()
        # The terminal and its shell each send a SIGHUP, and neither is a user in a hurry.
        is_repeated = number != _HANG_UP and received[-1][1] - received[0][1] > ECHO_SECONDS
        if is_repeated or is_overdue.is_set():
            deliver(number)
        on_signal()
        if len(received) == 1:
            reminder.start()

    for number in before:
        signal.signal(number, receive)
    try:
        yield
    finally:
        reminder.cancel()
        _holding.clear()
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        deliver(received[0][0])
