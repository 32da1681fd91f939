"""Which cores a process runs on. Processes are pinned only on Linux."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

current_core: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: -1


def allowed_cores() -> list[int]:
    """The numbers of the cores on which this process may run. macOS has no such limit."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    elif sys.platform == "win32":  # noqa: RET505 (mypy follows only this form)
        return psutil.Process().cpu_affinity()
    else:
        return list(range(os.cpu_count() or 1))


def fast_core_count() -> int:
    """The allowed cores, less Apple's efficiency cores. A step or an update would wait for whatever ran on those."""
    if sys.platform == "darwin":
        count, size = ctypes.c_int32(), ctypes.c_size_t(4)
        name = b"hw.perflevel0.logicalcpu"  # since macOS 12
        if ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0)) == 0:
            return count.value
    return len(allowed_cores())


def pin_to_share(process_id: int, position: int, shares: int, taken: int | None = None) -> None:
    """Keep a process on one of `shares` equal parts of our cores, less the one that is `taken`, if there are enough."""
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0) - {taken})
        if shares <= len(cores):
            with suppress(OSError):
                os.sched_setaffinity(process_id, cores[position::shares])


def spread_over_cores(process_ids: Sequence[int], taken: int | None) -> None:
    """Give each its own cores. Linux likes to wake a process on its waker's core, where the two would take turns."""
    for position, process_id in enumerate(process_ids):
        pin_to_share(process_id, position, len(process_ids), taken)


def unpin(process_ids: Sequence[int]) -> None:
    """Let these processes run on any of our cores."""
    for process_id in process_ids:
        pin_to_share(process_id, 0, 1)
