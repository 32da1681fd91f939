"""What the engine asks of the operating system about processes."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

current_core: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: -1


def spread_over_cores(process_ids: Sequence[int], taken: int | None) -> None:
    """Deal out the cores, but for the one that is `taken`, if there are enough to go round.

    Linux likes to wake a process on its waker's core, where the two would then take turns.
    """
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0) - {taken})
        for position, process_id in enumerate(process_ids if len(process_ids) <= len(cores) else ()):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(process_id, cores[position :: len(process_ids)])


def child_ids(process_id: int | None = None) -> set[int]:
    try:
        return {child.pid for child in psutil.Process(process_id).children()}
    except psutil.Error:
        return set()


def started_here() -> set[int]:
    """The children that this thread started, where the system tells, and in any case none of Corral's own."""
    try:
        return set(map(int, Path("/proc/thread-self/children").read_text().split()))
    except OSError:
        found = set()
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if not any("from corral." in word or word.startswith("corral.") for word in child.cmdline()):
                    found.add(child.pid)
        return found


def kill_descendants(process_id: int) -> None:
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(process_id).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_children(process_ids: set[int]) -> None:
    """End those of these children that are still there, with their descendants."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            # Python starts one tracker for the whole program, whoever needs it first.
            if child.pid in process_ids and "resource_tracker" not in " ".join(child.cmdline()):
                kill_descendants(child.pid)
                child.kill()
                child.wait(1)
