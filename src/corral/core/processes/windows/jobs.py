"""A job object, which holds a child and all its descendants. Windows ends them when this process ends in any way."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

assert sys.platform == "win32"

from corral.core.processes.windows import kernel32, links, signals

_SUSPENDED = 0x4
_MAY_JOIN_JOB = 0x100 | 0x1  # the rights to set a process's quota and to end it
_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE, _NO_CRASH_DIALOG = 0x2000, 0x400  # a crashed child would wait for a click, and look hung


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows, of which only the flags are used."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("rest", ctypes.c_int64 * 15))


class JobObject:
    """If this process dies, the child has no grace period."""

    def __init__(self, grace_seconds: float, needs_sigterm: bool) -> None:
        self._handle: int | None = kernel32.create_job(None, None)
        self._child = 0
        limits = _Limits(flags=_KILL_ON_CLOSE | _NO_CRASH_DIALOG)
        kernel32.set_job_information(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))

    @staticmethod
    def helper_ids() -> set[int]:
        return set()

    def open(
        self, command: Sequence[str | Path], descriptors: Collection[int], variables: Mapping[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        """The child is suspended until it is in the job, so that none of its own children can start outside."""
        process = _open(command, descriptors, variables, _SUSPENDED, **options)
        try:
            handle = kernel32.open_process(_MAY_JOIN_JOB, False, process.pid)
            try:
                kernel32.assign_to_job(self._handle, handle)
            finally:
                kernel32.close_handle(handle)
            psutil.Process(process.pid).resume()
        except BaseException:
            with process:
                process.kill()
            raise
        return process

    def set_child(self, process_id: int) -> None:
        self._child = process_id

    def note_descendants(self, process_id: int) -> None:
        """None can leave the job."""

    def terminate(self) -> None:
        if self._child and self._handle and not signals.send_sigterm(self._child):
            kernel32.terminate_job(self._handle, 1)

    def close(self) -> None:
        """Kill every process in the job."""
        handle, self._handle = self._handle, None
        if handle:
            kernel32.terminate_job(handle, 1)  # closing alone would give them the status 0
            kernel32.close_handle(handle)


def open_monitor(
    command: Sequence[str], descriptors: Collection[int], blocked: Iterable[int]
) -> subprocess.Popen[bytes]:
    return _open(command, descriptors, {}, 0, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def _open(
    command: Sequence[str | Path],
    descriptors: Collection[int],
    variables: Mapping[str, str],
    flags: int,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """In a new process group, which Ctrl-C does not reach."""
    environment = {**os.environ, **variables}
    # A virtual environment's python.exe only starts the real one, whose id we need. This variable names the former.
    if command[0] == sys.executable and (real := getattr(sys, "_base_executable", sys.executable)) != sys.executable:
        command, environment["__PYVENV_LAUNCHER__"] = [real, *command[1:]], sys.executable
    if descriptors:
        assert options["stdin"] == subprocess.DEVNULL
        options["stdin"] = subprocess.PIPE
    process = subprocess.Popen(
        command, env=environment, creationflags=flags | subprocess.CREATE_NEW_PROCESS_GROUP, **options
    )
    if descriptors and process.stdin:
        with suppress(OSError), process.stdin as pipe:  # its exit status tells if it has died
            pipe.write(links.shared_with(process.pid, descriptors))
        process.stdin = None
    return process
