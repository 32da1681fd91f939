"""A process group that ends when this process does, even by SIGKILL.

A child that is stuck in native code cannot notice that its parent has died, so another process must. That is the
group's guard: a shell, which costs almost nothing, reading from a pipe that only this process holds open.
"""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.core.processes import descendants

assert sys.platform != "win32"

# Schedulers signal every process of a job, which the guard must survive. The last id that it reads is the child's.
# At the end of its input it runs `descendants.py`. Should Python fail to start, it still kills the group.
_GUARD = """
trap '' HUP INT TERM
child=0
while read line; do child=$line; done
"$0" -P "$1" "$2" "$3" "$child" || sleep 2
kill -s KILL 0
"""
_open_groups: "weakref.WeakSet[GuardedGroup]" = weakref.WeakSet()


class GuardedGroup:
    """The guard leads the group, so the group's id cannot pass to another process before `close`."""

    def __init__(self, grace_seconds: float, needs_sigterm: bool) -> None:
        """The arguments are those of `start_process`."""
        arguments = [sys.executable, descendants.__file__, str(grace_seconds), str(needs_sigterm)]
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        assert self._guard.stdin
        self.id, self._pipe = self._guard.pid, self._guard.stdin
        self._tree = descendants.ProcessTree(self.id)
        _open_groups.add(self)

    @staticmethod
    def helper_ids() -> set[int]:
        """Those of the guards."""
        return {group.id for group in list(_open_groups) if not group._pipe.closed}

    def open(
        self, command: Sequence[str | Path], descriptors: Collection[int], variables: Mapping[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        environment = {**os.environ, **variables} if variables else None
        return subprocess.Popen(command, pass_fds=descriptors, env=environment, process_group=self.id, **options)

    def set_child(self, process_id: int) -> None:
        """Tell the guard whose descendants to end. Pass 0 once the child has ended, as its id may be used again."""
        with suppress(OSError, ValueError):  # the guard is gone
            self._pipe.write(b"%d\n" % process_id)

    def note_descendants(self, process_id: int) -> None:
        """Some may have left the group, and can be found only while the child lives."""
        self._tree.add(process_id)

    def terminate(self) -> None:
        self._tree.terminate()

    def close(self) -> None:
        """Kill every process in the group, and the descendants that were noted."""
        if not self._pipe.closed:
            self._tree.kill()
            self._pipe.close()
            self._guard.wait()


def open_monitor(
    command: Sequence[str], descriptors: Collection[int], blocked: Iterable[int]
) -> subprocess.Popen[bytes]:
    """It stays in this process's group, so that Ctrl-Z suspends both."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)  # which the child inherits
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=descriptors)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _disown_groups() -> None:
    """A fork of this process must neither keep the groups alive nor end them."""
    for group in _open_groups:
        group._pipe.close()


os.register_at_fork(after_in_child=_disown_groups)
