"""Starts the guard process of `guard_main.py`, and talks to it."""

import json
import os
import signal
import socket
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from corral.core.processes.children import ChildProcess, start_monitor
from corral.core.processes.system import after_fork, socket_pair
from corral.runs.faults.signals import ENDING_SIGNALS


class CrashGuard:
    """The trainer's end of a guard process, which does nothing outside `guarding`."""

    def __init__(self, counts_ctrl_c: bool) -> None:
        """`counts_ctrl_c` says whether Ctrl-C may end a frozen process, as SIGTERM and SIGHUP always may."""
        (self._link, their_link), (self._wakeup, their_wakeup) = socket_pair(), socket_pair()
        theirs = [their_link.fileno(), their_wakeup.fileno()]
        program, packages = Path(__file__).with_name("guard_main.py"), Path(psutil.__file__).parents[1]
        arguments = program, packages, os.getpid(), *theirs, int(counts_ctrl_c)
        with their_link, their_wakeup:
            try:
                self._process = start_monitor(
                    [sys.executable, "-I", "-S", *map(str, arguments)], theirs, ENDING_SIGNALS
                )
            except BaseException:
                self._link.close()
                self._wakeup.close()
                raise
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _close, self._process, self._link, self._wakeup)
        self._link.setblocking(False)
        self._wakeup.setblocking(False)

    @property
    def is_running(self) -> bool:
        """False in a fork, which needs a guard of its own."""
        return os.getpid() == self._owner and self._process.poll() is None

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Send it this process's signals. Only the main thread can redirect those."""
        self.new_signals()  # drops those of an earlier block
        if (taken := signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)  # an event loop of the host program needs it
        else:
            _wakeup_descriptors.append(self._wakeup.fileno())
        try:
            yield
        finally:
            _release_signals()
            if not self.report():  # it would take the silence for a deadlock
                self.close()

    def report(self, **facts: Any) -> bool:
        """Returns whether they were sent. After a report with no facts, the guard rests until the next one."""
        line = f"{json.dumps(facts)}\n".encode()
        try:
            sent = self._link.send(line) if self.is_running else 0
        except OSError:
            return False
        if 0 < sent < len(line):  # it has not been reading, and could not make sense of what follows
            self.dismiss()
        return sent == len(line)

    def new_signals(self) -> bytes:
        """Their numbers, whether or not the main thread has been able to handle them."""
        try:
            return self._link.recv(64)
        except OSError:
            return b""

    def dismiss(self) -> None:
        """So that it reports no crash when this process ends."""
        self._process.kill()


def _close(process: ChildProcess, link: socket.socket, wakeup: socket.socket) -> None:
    with link, wakeup:
        process.kill()


_wakeup_descriptors: list[int] = []


def _release_signals() -> None:
    if _wakeup_descriptors:
        ours = _wakeup_descriptors.pop()
        if (current := signal.set_wakeup_fd(-1)) not in (ours, -1):
            signal.set_wakeup_fd(current)  # a simulator's event loop has taken it over since


after_fork(_release_signals)  # a signal to a simulator's fork is not one to the run
