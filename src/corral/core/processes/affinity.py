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
        # The mask is empty for a process whose threads are in several groups of 64 cores.
        return psutil.Process().cpu_affinity() or list(range(os.cpu_count() or 1))
    else:
        return list(range(os.cpu_count() or 1))


def fast_core_count() -> int:
    """The allowed cores, less Apple's efficiency cores. A step or an update would wait for whatever ran on those."""
    return (fast_apple_cores(_sysctl) if sys.platform == "darwin" else 0) or len(allowed_cores())


def fast_apple_cores(read: Callable[[str], bytes]) -> int:
    """Each kind of core is a level, the fastest first, and a chip may have two fast kinds. 0 if none is listed."""
    cores = 0
    for level in range(int.from_bytes(read("hw.nperflevels"), "little")):
        if not level or read(f"hw.perflevel{level}.name") not in (b"Efficiency\0", b""):
            cores += int.from_bytes(read(f"hw.perflevel{level}.logicalcpu"), "little")
    return cores


def _sysctl(name: str) -> bytes:
    """Empty where this macOS has no such name."""
    value, size = ctypes.create_string_buffer(128), ctypes.c_size_t(128)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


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
