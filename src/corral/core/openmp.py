"""Keeps PyTorch's threads from spinning on a busy machine, where that makes them ten times slower.

Their number cannot follow the load, since PyTorch's sums depend on it. How long they spin is fixed when GNU OpenMP is
loaded, with one exception: it spins only briefly while it has more threads than there are cores. So a few are added.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from corral.core.load import spare_cores


@functools.cache
def _library() -> ctypes.CDLL | None:
    """The one that PyTorch has loaded. Its builds for other systems have another."""
    if sys.platform == "linux":
        with suppress(OSError):
            return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    return None


@contextmanager
def spinning_only_if_spare(threads: int) -> Iterator[None]:
    """For a block in which PyTorch has that many threads."""
    if spare_cores(threads) >= threads or (library := _library()) is None:
        yield
        return
    has_team, is_over = threading.Event(), threading.Event()

    def keep_a_team() -> None:
        """It sleeps after an empty job, and lasts as long as the thread that started it."""
        try:
            size = max(library.omp_get_num_procs() - threads, 0) + 2
            library.GOMP_parallel(library.omp_get_thread_num, None, size, 0)
        finally:
            has_team.set()
        is_over.wait()

    keeper = threading.Thread(target=keep_a_team, name="corral-openmp", daemon=True)
    try:
        keeper.start()
        has_team.wait()
        yield
    finally:
        is_over.set()
