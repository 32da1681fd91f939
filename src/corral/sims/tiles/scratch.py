"""Working memory: one record for each thread, so that kernels allocate nothing."""

from typing import Any, TypeAlias

import numpy as np

from corral.core.jit import inline
from corral.core.spaces import Array
from corral.sims.tiles.tile_set import MAX_CELLS

Record: TypeAlias = Any  # one element of a structured array, whose fields compiled code reads as attributes

MAX_AGENTS = 64
_NODES = 2 * MAX_CELLS

SCRATCH = np.dtype(
    [
        ("random_state", np.uint64),
        ("head", np.int64),
        ("tail", np.int64),
        ("queue", np.int16, _NODES),
        ("queued", np.uint8, _NODES),
        ("options", np.uint64, (MAX_CELLS, 2)),  # a bit for each tile that a cell may still become
        ("entropy", np.float64, MAX_CELLS),
        ("stale", np.uint8, MAX_CELLS),
        ("cost", np.int32, _NODES),
        ("cells", np.int16, MAX_CELLS),
        ("ranges", np.float64, MAX_AGENTS),
    ],
    align=True,
)


def new_scratch() -> Array:
    return np.zeros(1, SCRATCH)


@inline
def clear_queue(scratch: Record, items: int) -> None:
    scratch.head = scratch.tail = 0
    for item in range(items):
        scratch.queued[item] = False


@inline
def push(scratch: Record, item: int) -> None:
    """An item waits in the queue only once at a time, so the ring never overflows."""
    if not scratch.queued[item]:
        scratch.queued[item] = True
        scratch.queue[scratch.tail % _NODES] = item
        scratch.tail += 1


@inline
def pop(scratch: Record) -> int:
    item: int = scratch.queue[scratch.head % _NODES]
    scratch.head += 1
    scratch.queued[item] = False
    return item
