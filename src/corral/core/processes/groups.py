"""A process group that ends when this process does, even by SIGKILL.

A child that is stuck in native code cannot notice that its parent has died, so another process must. That is the
group's guard: a shell, which costs almost nothing, reading from a pipe that only this process holds open.
"""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress

from corral.core.processes import descendants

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
        _open_groups.add(self)

    def set_child(self, process_id: int) -> None:
        """Tell the guard whose descendants to end. Pass 0 once the child has ended, as its id may be used again."""
        with suppress(OSError, ValueError):  # the guard is gone
            self._pipe.write(b"%d\n" % process_id)

    def close(self) -> None:
        """Kill every process in the group."""
        if not self._pipe.closed:
            descendants.signal_group(self.id, signal.SIGKILL)
            self._pipe.close()
            self._guard.wait()


def guard_ids() -> set[int]:
    return {group.id for group in list(_open_groups) if not group._pipe.closed}


def after_fork(function: Callable[[], None]) -> None:
    """Run `function` in every later fork of this process, such as one that a simulator makes."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _disown_groups() -> None:
    """A fork of this process must neither keep the groups alive nor end them."""
    for group in _open_groups:
        group._pipe.close()


after_fork(_disown_groups)
