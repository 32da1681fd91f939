"""Starts the guard process of `guard_main.py`, and talks to it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.runs.faults.signals import ENDING_SIGNALS


class CrashGuard:
    """Only the main thread can have one, since only it can redirect signals."""

    def __init__(self) -> None:
        reader, self._signal_pipe = os.pipe()
        program = Path(__file__).with_name("guard_main.py")
        # It inherits the mask. It stays in our process group, so that Ctrl-Z suspends it too.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", program, str(os.getpid()), str(reader)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[reader],
            )
        except BaseException:
            os.close(self._signal_pipe)
            raise
        finally:
            os.close(reader)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._process.stdin
        assert self._process.stdout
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
            with self._process:
                self.dismiss()
            os.close(self._signal_pipe)


_signal_pipes: list[int] = []


def _release_signals() -> None:
    if _signal_pipes:
        _signal_pipes.clear()
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):  # a signal to a simulator's fork is not one to the run
    os.register_at_fork(after_in_child=_release_signals)
