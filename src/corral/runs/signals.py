"""Holds back Ctrl-C and SIGTERM until the run can be saved."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from corral.core.errors import Terminated

_ECHO_SECONDS = 0.5  # `timeout` and other launchers signal both the process and its group
PATIENCE_SECONDS = 15.0


@contextmanager
def deferring_signals(on_signal: Callable[[], None], in_simulator: Callable[[], bool]) -> Iterator[None]:
    """The first signal calls `on_signal`, and takes effect when the block ends. A later one acts at once.

    A scheduler sends only one, so it is repeated if the run is still waiting for a simulator some time later.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = {number: handler for number in numbers if (handler := signal.getsignal(number)) is not None}
    received: list[tuple[int, float]] = []

    def deliver(number: int) -> None:
        handler = before[signal.Signals(number)]
        if callable(handler):
            handler(number, None)
        else:  # the default would end the process before its envs were closed
            raise Terminated(number)

    def repeat() -> None:
        if in_simulator():
            os.kill(os.getpid(), received[0][0])

    reminder = threading.Timer(PATIENCE_SECONDS, repeat)

    def receive(number: int, _frame: Any) -> None:
        received.append((number, time.monotonic()))
        if received[-1][1] - received[0][1] > _ECHO_SECONDS:
            deliver(number)
        on_signal()
        if len(received) == 1:
            reminder.start()

    for number in before:
        signal.signal(number, receive if before[number] != signal.SIG_IGN else signal.SIG_IGN)
    try:
        yield
    finally:
        reminder.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        deliver(received[0][0])
