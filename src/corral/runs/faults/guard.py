"""Starts the guard process of `guard_main.py`, and talks to it."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.core.processes.children import start_monitor
from corral.core.processes.groups import after_fork
from corral.runs.faults.signals import ENDING_SIGNALS


class CrashGuard:
    """Only the main thread can have one, since only it can redirect signals."""

    def __init__(self) -> None:
        reader, self._signal_pipe = os.pipe()
        program = Path(__file__).with_name("guard_main.py")
        command = [sys.executable, "-I", "-S", str(program), str(os.getpid()), str(reader)]
        try:
            self._process = start_monitor(command, [reader], blocked=ENDING_SIGNALS)
        except BaseException:
            os.close(self._signal_pipe)
            raise
        finally:
            os.close(reader)
        self._reports, self._echoes = self._process.stdin.fileno(), self._process.stdout.fileno()
        self._owner = os.getpid()
        for descriptor in (self._signal_pipe, self._reports, self._echoes):
            os.set_blocking(descriptor, False)
        if (taken := signal.set_wakeup_fd(self._signal_pipe, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)  # an event loop of the host program needs it
        else:
            _signal_pipes.append(self._signal_pipe)

    def report(self, **facts: Any) -> None:
        with suppress(OSError):
            os.write(self._reports, f"{json.dumps(facts)}\n".encode())

    def new_signals(self) -> bytes:
        """Their numbers, whether or not the main thread has been able to handle them."""
        try:
            return os.read(self._echoes, 64)
        except OSError:
            return b""

    def dismiss(self) -> None:
        self._process.kill()

    def close(self) -> None:
        if os.getpid() == self._owner:
            _release_signals()
            with self._process.stdin, self._process.stdout:
                self.dismiss()
            os.close(self._signal_pipe)


_signal_pipes: list[int] = []


def _release_signals() -> None:
    if _signal_pipes:
        _signal_pipes.clear()
        signal.set_wakeup_fd(-1)


after_fork(_release_signals)  # a signal to a simulator's fork is not one to the run
