"""Which cores a process runs on. Only Linux lets a program choose, so elsewhere nothing here has an effect."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

current_core: Callable[[], int] = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: -1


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
