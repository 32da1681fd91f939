"""Starts a child process, watches it, and ends it with all its descendants."""

import json
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol

from corral.core.processes.descendants import THREAD_CHILDREN, child_ids, lists_children
from corral.core.processes.system import Group, open_monitor

PIPE, NOWHERE, WITH_STDOUT = subprocess.PIPE, subprocess.DEVNULL, subprocess.STDOUT
Stream = int | IO[bytes] | None  # a descriptor or a file, `PIPE`, `NOWHERE`, or None for this process's own

_CALL_FUNCTION = (
    "import importlib, json, sys; sys.path[:], modules, function, arguments = json.loads(sys.argv.pop());"
    "getattr([*map(importlib.import_module, modules)][-1], function)(*arguments)"
)
_POLL_SECONDS = 0.002
_started: "weakref.WeakSet[ChildProcess]" = weakref.WeakSet()


class Process(Protocol):
    """The part of `Popen` that a fork can offer too."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int | None: ...

    def kill(self) -> None: ...


class ChildProcess:
    """A running child. In a fork of the parent, nothing here ends it.

    Attributes:
        pid: The child's process id.
        stdin: Our end of its input, if that is a `PIPE`. The caller closes it.
        stdout: Likewise, of its output.
    """

    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(self, process: Process, group: Group | None, grace_seconds: float = 0) -> None:
        self.pid, self.grace_seconds = process.pid, grace_seconds
        self._process, self._group = process, group
        self._owner, self._lock = os.getpid(), threading.RLock()
        self._status: int | None = None
        self._was_terminated = self._is_closed = False
        if group:
            group.set_child(self.pid)
        _started.add(self)

    def poll(self) -> int | None:
        """The exit status, which is negative for a signal, or None while it runs."""
        if self._status is None and (status := self._process.poll()) is not None:
            self._status = status
            if self._group:
                self._group.set_child(0)
        return self._status

    def wait(self, seconds: float | None = None) -> int | None:
        """As `poll`, once the child has ended or that long has passed."""
        if seconds is None:
            self._process.wait()
        deadline = time.monotonic() + (seconds or 0)
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return self._status

    def terminate(self) -> None:
        """Send SIGTERM, once, to the child and to what it has started. See `obey_terminate` for Windows."""
        if self._group and os.getpid() == self._owner and not (self._is_closed or self._was_terminated):
            self._was_terminated = True
            self._find_descendants()
            self._group.terminate()

    def close(self) -> None:
        """Give the child its grace period to end by itself, and then `kill`."""
        close_processes([self])

    def kill(self) -> None:
        """End the child and every process that it started, at once. Any thread may call this, more than once."""
        if os.getpid() != self._owner:
            return
        with self._lock:
            if self._is_closed:
                return
            self._find_descendants()
            self._is_closed = True
            if self._group:
                self._group.close()
            with suppress(PermissionError):  # on Windows, when it is already on its way out
                self._process.kill()
            self.wait()

    def _find_descendants(self) -> None:
        if self._group and self.poll() is None:
            self._group.note_descendants(self.pid)


def start_process(
    command: Sequence[str | Path],
    *,
    grace_seconds: float = 0,
    needs_sigterm: bool = False,
    stdin: Stream = NOWHERE,
    stdout: Stream = None,
    stderr: Stream = None,
    descriptors: Collection[int] = (),
    variables: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> ChildProcess:
    """Start a child that ends, with its descendants, when it is closed or when this process ends in any way.

    It has a process group of its own, which Ctrl-C does not reach, so the parent decides when it stops.

    Args:
        command: The program and its arguments.
        grace_seconds: How long it may take to end by itself, on `close` or, except on Windows, after our death.
        needs_sigterm: Send it SIGTERM on the parent's death, because it would not notice otherwise.
        stdin: Its input.
        stdout: Its output.
        stderr: Its error output.
        descriptors: Those that it gets, through `inherited`. It then has no input.
        variables: Environment variables, in addition to this process's.
        folder: Its working folder.

    Raises:
        OSError: The program cannot be run.
    """
    group = Group(grace_seconds, needs_sigterm)
    try:
        process = group.open(
            command, descriptors, variables or {}, stdin=stdin, stdout=stdout, stderr=stderr, cwd=folder
        )
    except BaseException:
        group.close()
        raise
    child = ChildProcess(process, group, grace_seconds)
    if process.stdin:
        child.stdin = process.stdin
    if process.stdout:
        child.stdout = process.stdout
    return child


def start_monitor(command: Sequence[str], descriptors: Collection[int], blocked: Iterable[int]) -> ChildProcess:
    """Start a child that watches this process, and so must outlive it. It ends by itself, and starts no others.

    Args:
        command: The program and its arguments.
        descriptors: Those that it inherits.
        blocked: The signals that never reach it.
    """
    return ChildProcess(open_monitor(command, descriptors, blocked), None)


def python_command(function: str, *arguments: Any, preload: str = "corral", unbuffered: bool = False) -> list[str]:
    """A command that calls a function in a new interpreter, with our `sys.path` and without the user's main module.

    Args:
        function: As `package.module:name`.
        arguments: Its arguments, which travel as JSON.
        preload: A module to import first.
        unbuffered: Whether what it prints is written at once.
    """
    module, name = function.split(":")
    call = json.dumps([list(map(str, sys.path)), [preload, module], name, arguments])
    return [sys.executable, "-uP" if unbuffered else "-P", "-c", _CALL_FUNCTION, call]


def close_processes(children: Sequence[ChildProcess]) -> None:
    """Close them side by side, so that their grace periods overlap. Ctrl-C cuts the wait short."""
    start = time.monotonic()
    try:
        for child in children:
            child.wait(start + child.grace_seconds - time.monotonic())
    finally:
        for child in children:
            child.kill()


def started_here() -> set[int]:
    """The children that other code has started: in this thread where the system tells, or else in any."""
    found = set(map(int, THREAD_CHILDREN.read_text().split())) if lists_children() else child_ids()
    ours = Group.helper_ids() | {child.pid for child in list(_started) if not child._is_closed}
    return found - ours
