"""Starts the guard process of `guard_main.py`, and talks to it."""

import json
import os
import signal
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from corral.core.processes.children import ChildProcess, start_monitor
from corral.core.processes.groups import after_fork
from corral.runs.faults.signals import ENDING_SIGNALS


class CrashGuard:
    """The trainer's end of a guard process, which does nothing outside `guarding`."""

    def __init__(self, counts_ctrl_c: bool) -> None:
        """`counts_ctrl_c` says whether Ctrl-C may end a frozen process, as SIGTERM and SIGHUP always may."""
        reader, self._signal_pipe = os.pipe()
        program = Path(__file__).with_name("guard_main.py")
        command = [sys.executable, "-I", "-S", str(program), str(os.getpid()), str(reader), str(int(counts_ctrl_c))]
        try:
            self._process = start_monitor(command, [reader], blocked=ENDING_SIGNALS)
        except BaseException:
            os.close(self._signal_pipe)
            raise
        finally:
            os.close(reader)
        self._reports, self._echoes = self._process.stdin.fileno(), self._process.stdout.fileno()
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _close, self._process, self._signal_pipe)
        for descriptor in (self._signal_pipe, self._reports, self._echoes):
            os.set_blocking(descriptor, False)

    @property
    def is_running(self) -> bool:
        """False in a fork, which needs a guard of its own."""
        return os.getpid() == self._owner and self._process.poll() is None

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Send it this process's signals. Only the main thread can redirect those."""
        self.new_signals()  # drops those of an earlier block
        if (taken := signal.set_wakeup_fd(self._signal_pipe, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)  # an event loop of the host program needs it
        else:
            _signal_pipes.append(self._signal_pipe)
        try:
            yield
        finally:
            _release_signals()
            if not self.report():  # it would take the silence for a deadlock
                self.close()

    def report(self, **facts: Any) -> bool:
        """Returns whether they were sent. After a report with no facts, the guard rests until the next one."""
        try:
            return self.is_running and bool(os.write(self._reports, f"{json.dumps(facts)}\n".encode()))
        except OSError:
            return False

    def new_signals(self) -> bytes:
        """Their numbers, whether or not the main thread has been able to handle them."""
        try:
            return os.read(self._echoes, 64) if self.close.alive else b""
        except OSError:
            return b""

    def dismiss(self) -> None:
        """So that it reports no crash when this process ends."""
        self._process.kill()


def _close(process: ChildProcess, signal_pipe: int) -> None:
    with process.stdin, process.stdout:
        process.kill()
    os.close(signal_pipe)


_signal_pipes: list[int] = []


def _release_signals() -> None:
    if _signal_pipes:
        ours = _signal_pipes.pop()
        if (current := signal.set_wakeup_fd(-1)) not in (ours, -1):
            signal.set_wakeup_fd(current)  # a simulator's event loop has taken it over since


after_fork(_release_signals)  # a signal to a simulator's fork is not one to the run
