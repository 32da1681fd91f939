"""Where a walker can go: along equal heights and up ramps both ways, and down ledges one way.

The graph has two nodes for each cell. Node `2 * cell` is its top; the other is the low half of a corner.
"""

import numpy as np

from corral.core.jit import inline, kernel, subroutine
from corral.core.spaces import Array
from corral.sims.tiles.scratch import Record, clear_queue, pop, push
from corral.sims.tiles.tile_set import EDGE_HEIGHTS, HIGHS, IS_CORNER, IS_RAMP, ROTATIONS, beside

# A route costs CELL for each cell and 1 for each ramp, so of two equally long ones the flatter wins.
CELL = 4096
UNREACHABLE = 2**30
_DIAGONAL = 4
_HALF_AT_SIDE = (IS_CORNER[:, None] & (HIGHS[:, None] > EDGE_HEIGHTS)).astype(np.int64)


@inline
def _link(tiles: Array, size: int, node: int, side: int) -> tuple[int, float]:
    """The node across one side, or -1, and how much higher it is there."""
    tile = tiles[node >> 1]
    if side == _DIAGONAL:
        return node ^ 1 if IS_CORNER[tile] else -1, 1.0 if node & 1 else -1.0
    cell = beside(size, node >> 1, side)
    if cell < 0 or _HALF_AT_SIDE[tile, side] != node & 1:
        return -1, 0.0
    other, facing = tiles[cell], side ^ 2
    return 2 * cell + _HALF_AT_SIDE[other, facing], EDGE_HEIGHTS[other, facing] - EDGE_HEIGHTS[tile, side]


@inline
def _cost(tiles: Array, node: int, side: int) -> int:
    """Of leaving a node by one side."""
    tile = tiles[node >> 1]
    return 0 if side == _DIAGONAL else CELL + int(IS_RAMP[tile] and ROTATIONS[tile] == side)


@subroutine
def search(scratch: Record, tiles: Array, size: int, goal: int) -> None:
    """Fill `scratch.cost` with the cost from each node to the top of the cell `goal`."""
    clear_queue(scratch, 2 * size * size)
    for node in range(2 * size * size):
        scratch.cost[node] = UNREACHABLE
    scratch.cost[2 * goal] = 0
    push(scratch, 2 * goal)
    while scratch.head < scratch.tail:
        node = pop(scratch)
        for side in range(5):
            other, rise = _link(tiles, size, node, side)
            if other >= 0 and rise >= 0:
                cost = scratch.cost[node] + _cost(tiles, other, side if side == _DIAGONAL else side ^ 2)
                if cost < scratch.cost[other]:
                    scratch.cost[other] = cost
                    push(scratch, other)


@kernel
def fill_costs(memory: Array, tiles: Array, size: int, goals: Array, costs: Array) -> None:
    """`costs[i, cell]` becomes the cost from that cell to `goals[i]`."""
    scratch = memory[0]
    for index in range(len(goals)):
        search(scratch, tiles, size, goals[index])
        for cell in range(size * size):
            costs[index, cell] = scratch.cost[2 * cell]


@kernel
def trace_route(memory: Array, tiles: Array, size: int, start: int, goal: int, cells: Array) -> int:
    """Write the cells of a cheapest route, both ends included, and return its cost."""
    scratch = memory[0]
    search(scratch, tiles, size, goal)
    node, total = 2 * start, int(scratch.cost[2 * start])
    cells[0] = start
    while 0 < scratch.cost[node] < UNREACHABLE:
        for side in range(5):
            other, rise = _link(tiles, size, node, side)
            if other >= 0 and rise <= 0 and scratch.cost[other] + _cost(tiles, node, side) == scratch.cost[node]:
                node = other
                break
        cells[total // CELL - scratch.cost[node] // CELL] = node >> 1
    return total


@subroutine
def label_regions(scratch: Record, tiles: Array, size: int) -> int:
    """Give cells that reach each other one label in `scratch.cells`, and return that of the largest region."""
    marks = scratch.cost  # a node's label, or a negative mark of the last flood that reached it
    clear_queue(scratch, 2 * size * size)
    for node in range(2 * size * size):
        marks[node] = -1
    for first in range(size * size):
        reached = -2 - first
        for forward in (True, False):  # the region is what the backward flood finds within the forward one
            if marks[2 * first] < 0:
                marks[2 * first] = reached if forward else first
                push(scratch, 2 * first)
            while scratch.head < scratch.tail:
                node = pop(scratch)
                for side in range(5):
                    other, rise = _link(tiles, size, node, side)
                    if other < 0 or marks[other] >= 0 or (rise > 0 if forward else rise < 0):
                        continue
                    if (marks[other] == reached) != forward:
                        marks[other] = reached if forward else first
                        push(scratch, other)
        scratch.cells[first] = marks[2 * first]

    largest, counts = 0, scratch.cost
    for cell in range(size * size):
        counts[cell] = 0
        counts[scratch.cells[cell]] += 1
    for cell in range(size * size):
        if counts[cell] > counts[largest]:
            largest = cell
    return largest


@kernel
def largest_region(memory: Array, tiles: Array, size: int) -> int:
    return label_regions(memory[0], tiles, size)
