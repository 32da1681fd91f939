"""Finds and kills the processes that a process has started.

A guard runs this file by its path once the parent is gone, so it imports nothing of Corral.
"""

import atexit
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

SIGKILL = 9  # Windows has no name for it
THREAD_CHILDREN = Path("/proc/thread-self/children")


class ProcessTree:
    """Processes to end together: a process group, and descendants, which may have left that group."""

    def __init__(self, group: int | None = None) -> None:
        self._members: set[psutil.Process] = set()
        self._groups = [] if group is None else [group]

    def add_descendants(self, process_id: int) -> None:
        """Call this while that process lives, since nothing leads to its descendants afterwards."""
        with suppress(psutil.Error):
            for process in psutil.Process(process_id).children(recursive=True):
                self._add(process)

    def add(self, process_id: int) -> None:
        """That process and its descendants."""
        with suppress(psutil.Error):
            self._add(psutil.Process(process_id))
        self.add_descendants(process_id)

    def _add(self, process: psutil.Process) -> None:
        self._members.add(process)
        with suppress(OSError):
            if sys.platform != "win32" and os.getpgid(process.pid) == process.pid and process.pid not in self._groups:
                self._groups.insert(0, process.pid)  # the first group stays last, since a guard is itself in it

    def terminate(self) -> None:
        for group in self._groups:
            signal_group(group, signal.SIGTERM)

    def kill(self) -> None:
        for process in self._members:
            with suppress(psutil.Error):
                process.kill()
        for group in self._groups:
            signal_group(group, SIGKILL)


def signal_group(group: int, number: int) -> None:
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
            os.killpg(group, number)


def child_ids(process_id: int | None = None) -> set[int]:
    try:
        return {child.pid for child in psutil.Process(process_id).children()}
    except psutil.Error:
        return set()


def lists_children() -> bool:
    return sys.platform == "linux" and THREAD_CHILDREN.exists()


def descendant_ids() -> list[int]:
    """Those of this process. Linux lists each thread's children, which is far quicker than psutil's search."""
    if not lists_children():
        try:
            return [process.pid for process in psutil.Process().children(recursive=True)]
        except psutil.Error:
            return []
    found = [os.getpid()]
    for process_id in found:
        with suppress(OSError):  # it has ended meanwhile
            for thread in Path(f"/proc/{process_id}/task").iterdir():
                with suppress(OSError):
                    found += map(int, (thread / "children").read_bytes().split())
    return found[1:]


def kill_children(process_ids: set[int]) -> None:
    """End those of these children that are still there, with their descendants."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            # Python starts one tracker for the whole program, whoever needs it first.
            if child.pid in process_ids and "resource_tracker" not in " ".join(child.cmdline()):
                tree = ProcessTree()
                tree.add(child.pid)
                tree.kill()
                child.wait(1)


def kill_descendants_at_exit() -> None:
    """Once this process has ended, nobody could find those of them that have left its group.

    Exit handlers run in reverse, so call this before any simulator can add its own.
    """

    def kill_descendants() -> None:
        tree = ProcessTree()
        tree.add_descendants(os.getpid())
        tree.kill()

    atexit.register(kill_descendants)


def _end_orphan(group: int, grace_seconds: float, needs_sigterm: bool, process_id: int) -> None:
    """End the child that this guard was told of, and then the guard's own group. An id of 0 means no child."""
    tree, deadline = ProcessTree(group), time.monotonic() + grace_seconds
    if process_id:
        tree.add(process_id)
    if needs_sigterm:
        tree.terminate()
    if process_id:
        with suppress(psutil.Error):
            child = psutil.Process(process_id)
            while child.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)
            tree.add(process_id)
    tree.kill()


if __name__ == "__main__" and sys.platform != "win32":
    _end_orphan(os.getpgrp(), float(sys.argv[1]), sys.argv[2] == "True", int(sys.argv[3]))
