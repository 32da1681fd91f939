"""Wave function collapse. A cell's options are 86 bits, so that narrowing them is a few table look-ups."""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from corral.core.jit import inline, kernel, subroutine
from corral.core.spaces import Array
from corral.sims.rng import uniform
from corral.sims.tiles.scratch import Record, clear_queue, pop, push
from corral.sims.tiles.tile_set import IS_RAMP, RULES, TABLES, TILES, WEIGHTS, beside

UNDECIDED = len(TILES)
_NIBBLES = 22
_ONE = np.uint64(1)


def _bits(flags: Array) -> Array:
    """The last axis, one flag for each tile, as two words."""
    padded = np.zeros((*flags.shape[:-1], 128), bool)
    padded[..., : flags.shape[-1]] = flags
    return np.packbits(padded, axis=-1, bitorder="little").view("<u8")


def _supports() -> Array:
    """For each four tiles and each subset of them, the tiles that some member allows on each side."""
    allowed = np.zeros((_NIBBLES * 4, 4, 2), np.uint64)
    allowed[: len(TILES)] = _bits(RULES > 0)
    members = (np.arange(16)[:, None] >> np.arange(4) & 1).astype(np.uint64)
    return np.asarray(np.bitwise_or.reduce(allowed.reshape(_NIBBLES, 1, 4, 4, 2) * members[..., None, None], axis=2))


def _with_logarithms(weights: Array) -> Array:
    return np.stack([weights, np.log(np.maximum(weights, 1e-9))], axis=-1)


_SUPPORTS = _supports()
_IN_TABLE = _bits(np.array([[tile.shape in shapes for tile in TILES] for shapes in TABLES.values()]))
_AT_BORDER = _bits(~IS_RAMP)
_WEIGHTS = _with_logarithms(WEIGHTS)
_FAVOURS = _with_logarithms(np.concatenate([RULES, np.ones((1, 4, len(TILES)))]))  # the undecided favour none


@inline
def _tile_beside(tiles: Array, size: int, cell: int, side: int) -> int:
    other = beside(size, cell, side)
    return int(tiles[other]) if other >= 0 else UNDECIDED


@subroutine
def _weigh(
    scratch: Record, tiles: Array, size: int, cell: int, kept: int, parent_weight: float, enough: float
) -> tuple[float, float, int]:
    """Add up the options' weights until there is `enough`. Returns the sum, the sum of w log w, and the last tile."""
    north, west = _tile_beside(tiles, size, cell, 0), _tile_beside(tiles, size, cell, 1)
    south, east = _tile_beside(tiles, size, cell, 2), _tile_beside(tiles, size, cell, 3)
    total, information, tile = 0.0, 0.0, 0
    for word in range(2):
        bits = scratch.options[cell, word]
        while bits:
            tile = 64 * word + int(np.int64(trailing_zeros(bits)))
            bits &= bits - _ONE
            weight = _WEIGHTS[tile, 0] * _FAVOURS[north, 2, tile, 0] * _FAVOURS[west, 3, tile, 0]
            weight *= _FAVOURS[south, 0, tile, 0] * _FAVOURS[east, 1, tile, 0]
            logarithm = _WEIGHTS[tile, 1] + _FAVOURS[north, 2, tile, 1] + _FAVOURS[west, 3, tile, 1]
            logarithm += _FAVOURS[south, 0, tile, 1] + _FAVOURS[east, 1, tile, 1]
            if tile == kept:
                weight, logarithm = weight * parent_weight, logarithm + math.log(parent_weight)
            total, information = total + weight, information + weight * logarithm
            if total > enough:
                return total, information, tile
    return total, information, tile


@inline
def _narrow(scratch: Record, cell: int, first: np.uint64, second: np.uint64) -> bool:
    """Keep only these options of a cell. False if that leaves none."""
    if cell < 0:
        return True
    first, second = first & scratch.options[cell, 0], second & scratch.options[cell, 1]
    if first != scratch.options[cell, 0] or second != scratch.options[cell, 1]:
        scratch.options[cell, 0], scratch.options[cell, 1], scratch.stale[cell] = first, second, True
        push(scratch, cell)
    return bool(first | second)


@subroutine
def _propagate(scratch: Record, size: int) -> bool:
    while scratch.head < scratch.tail:
        cell = pop(scratch)
        north0 = north1 = west0 = west1 = south0 = south1 = east0 = east1 = np.uint64(0)
        for nibble in range(_NIBBLES):
            subset = scratch.options[cell, nibble >> 4] >> np.uint64(4 * (nibble & 15)) & np.uint64(15)
            north0, north1 = north0 | _SUPPORTS[nibble, subset, 0, 0], north1 | _SUPPORTS[nibble, subset, 0, 1]
            west0, west1 = west0 | _SUPPORTS[nibble, subset, 1, 0], west1 | _SUPPORTS[nibble, subset, 1, 1]
            south0, south1 = south0 | _SUPPORTS[nibble, subset, 2, 0], south1 | _SUPPORTS[nibble, subset, 2, 1]
            east0, east1 = east0 | _SUPPORTS[nibble, subset, 3, 0], east1 | _SUPPORTS[nibble, subset, 3, 1]
        if not (
            _narrow(scratch, beside(size, cell, 0), north0, north1)
            and _narrow(scratch, beside(size, cell, 1), west0, west1)
            and _narrow(scratch, beside(size, cell, 2), south0, south1)
            and _narrow(scratch, beside(size, cell, 3), east0, east1)
        ):
            return False
    return True


@subroutine
def _attempt(scratch: Record, tiles: Array, size: int, table: int, parent: Array, parent_weight: float) -> bool:
    cells = size * size
    clear_queue(scratch, cells)
    for cell in range(cells):
        tiles[cell], scratch.stale[cell] = UNDECIDED, True
        scratch.options[cell, 0], scratch.options[cell, 1] = _IN_TABLE[table, 0], _IN_TABLE[table, 1]
        if min(beside(size, cell, 0), beside(size, cell, 1), beside(size, cell, 2), beside(size, cell, 3)) < 0:
            _narrow(scratch, cell, _AT_BORDER[0], _AT_BORDER[1])
    for _ in range(cells):
        if not _propagate(scratch, size):
            return False
        chosen, least = 0, math.inf
        for cell in range(cells):
            if scratch.stale[cell] and tiles[cell] == UNDECIDED:
                total, information, _ = _weigh(scratch, tiles, size, cell, int(parent[cell]), parent_weight, math.inf)
                tie_break = 1e-6 * uniform(scratch)  # far above rounding, so every machine makes the same level
                scratch.entropy[cell], scratch.stale[cell] = math.log(total) - information / total + tie_break, False
            if scratch.entropy[cell] < least:
                chosen, least = cell, scratch.entropy[cell]
        kept = int(parent[chosen])
        total = _weigh(scratch, tiles, size, chosen, kept, parent_weight, math.inf)[0]
        tile = _weigh(scratch, tiles, size, chosen, kept, parent_weight, total * uniform(scratch))[2]
        tiles[chosen], scratch.entropy[chosen] = tile, math.inf
        bit, none = _ONE << np.uint64(tile & 63), np.uint64(0)
        _narrow(scratch, chosen, bit if tile < 64 else none, none if tile < 64 else bit)
        for side in range(4):
            if beside(size, chosen, side) >= 0:
                scratch.stale[beside(size, chosen, side)] = True
    return True


@subroutine
def collapse(scratch: Record, tiles: Array, size: int, table: int, parent: Array, parent_weight: float) -> None:
    """Fill `tiles`, with the weight of each cell's tile in `parent` multiplied by `parent_weight`.

    For a level with no parent, pass `tiles` itself: a cell is undecided whenever it is weighed.
    """
    while not _attempt(scratch, tiles, size, table, parent, parent_weight):
        pass


@kernel
def generate(memory: Array, tiles: Array, size: int, table: int, parent: Array, parent_weight: float) -> None:
    collapse(memory[0], tiles, size, table, parent, parent_weight)
