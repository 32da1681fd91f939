"""Arrays whose memory is used again once nothing refers to it.

The allocator would hand it back to the system after each gradient step, and fault it in anew for the next.
"""

import functools
import math
import weakref

import numpy as np

from corral.core.spaces import Array

_LINE = 64  # bytes


@functools.lru_cache(maxsize=64)
def _spares(size: int) -> list[memoryview]:
    return []


def empty(*shape: int) -> Array:
    """Uninitialised floats that start on a cache line."""
    size = 4 * math.prod(shape)
    spares = _spares(size)
    try:
        memory = spares.pop()
    except IndexError:
        fresh = np.empty(size + _LINE, np.uint8)
        memory = fresh[-fresh.ctypes.data % _LINE :][:size].data
    array = np.frombuffer(memory, np.float32)  # every view of it keeps it alive
    weakref.finalize(array, spares.append, memory)
    return array.reshape(shape)


def zeros(*shape: int) -> Array:
    array = empty(*shape)
    array.fill(0)
    return array


def release_spares() -> None:
    _spares.cache_clear()
