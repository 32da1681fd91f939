"""Products of matrices whose element (i, j) is `values[rows[i] + columns[j]]`. Nothing here checks shapes.

All the patches of a batch of images are such a matrix, and so is its transpose, without a value being copied.
About half of what leaves a ReLU is zero, in either direction, and the products skip that.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import float32

from corral.core.jit import inline, kernel, lean_kernel
from corral.core.spaces import Array
from corral.kernels.convolution.memory import empty
from corral.kernels.convolution.tile import ROWS, STRIP, STRIPS, gate_strip, multiply_tile, sift
from corral.kernels.matrices import prefetch, transpose, window

_LEAD = 16_384  # floats by which the prefetch is ahead
_NOTHING = np.zeros(0, np.float32)


class Matrix(NamedTuple):
    values: Array
    rows: Array
    columns: Array

    def transposed(self) -> "Matrix":
        return Matrix(self.values, self.columns, self.rows)

    def only(self, columns: slice | Array) -> "Matrix":
        return Matrix(self.values, self.rows, self.columns[columns])


@functools.lru_cache(maxsize=256)
def offsets(*axes: tuple[int, int]) -> Array:
    """The table that runs through these axes, each a length and a stride. The last is the fastest."""
    table = np.zeros(1, np.int64)
    for length, stride in axes:
        table = np.add.outer(table, np.arange(length) * stride).ravel()
    return table


def plain(array: Array) -> Matrix:
    """A two-dimensional array, stored row after row. It is copied unless it already is."""
    height, width = array.shape
    if not array.flags.c_contiguous:
        source, array = array, empty(height, width)
        if source.flags.f_contiguous:
            transpose_each(array.reshape(1, -1), source.T.reshape(1, -1), height)
        else:
            array[:] = source
    return Matrix(array.ravel(), offsets((height, width)), offsets((width, 1)))


def multiply(
    out: Matrix, a: Matrix, b: Matrix, block: int, start: Array = _NOTHING, floor: float = -math.inf, sifts: bool = True
) -> None:
    """`out = max(start + a @ b, floor)`, with `start` in every row. Without a `start`, add to `out`.

    The columns of `out` and `b` must come in whole, contiguous strips. The rows of `out` may overlap.
    It takes `block` rows of `b` at a time, which should fit in the cache. It `sifts` the zeros out of `a`.
    """
    _multiply(out, a, b, block, start, floor, sifts)


@inline
def _comes_in_strips(table: Array) -> bool:
    """Whether an ascending table is all runs of a strip, which can be read as vectors."""
    found = len(table) % STRIP == 0
    for first in range(0, len(table) - STRIP + 1, STRIP):
        found &= table[first + STRIP - 1] - table[first] == STRIP - 1
    return found


@kernel
def _multiply(out: Matrix, a: Matrix, b: Matrix, block: int, start: Array, floor: float, sifts: bool) -> None:
    height, depth, width = len(a.rows), len(b.rows), len(b.columns)
    # A tile skips the zeros of `a` by getting shorter tables, which `sift` fills.
    kept = np.empty(block, np.int64), np.empty(block, np.int64)
    in_strips = _comes_in_strips(a.columns)
    a_used = Matrix(a.values, a.rows, kept[0] if sifts else a.columns)
    b_used = Matrix(b.values, kept[1] if sifts else b.rows, b.columns)
    # The larger factor comes from memory, in an order that the CPU cannot foresee: fetch it in step with the work.
    stream = a.values if len(a.values) > len(b.values) else b.values
    pace, fetched, due = len(stream) / (height * depth * width), _LEAD, float(_LEAD)
    for first in range(0, depth, block):
        last, top = min(first + block, depth), 0
        adds, lowest = first > 0 or len(start) == 0, float32(floor if last == depth else -math.inf)
        while top < height:
            rest = height - top
            rows = rest if rest <= ROWS else min(rest // 2, ROWS)  # two middling tiles beat a full and a thin one
            depths = (0, sift(kept, a, b, (top, top + rows), (first, last), in_strips)) if sifts else (first, last)
            for left in range(0, width, STRIPS * STRIP):
                strips = min(STRIPS, (width - left) // STRIP)
                due += pace * rows * strips * STRIP * (last - first)
                while fetched < min(int(due), len(stream)):
                    prefetch(stream, fetched)
                    fetched += STRIP
                multiply_tile(out, a_used, b_used, start, (top, left), (rows, strips), depths, adds, lowest)
            top += rows


def through_relu(slopes: Matrix, outputs: Matrix) -> Array:
    """Clear the slope of each output that the ReLU cut off. Returns the sum of each column: the bias's gradient."""
    totals = np.zeros(len(slopes.columns), np.float32)
    _gate(totals, slopes.values, outputs.values, slopes.rows)
    return totals


@lean_kernel
def _gate(totals: Array, slopes: Array, outputs: Array, rows: Array) -> None:
    for row in rows:
        for left in range(0, len(totals), STRIP):
            at = row + left
            gate_strip(window(totals, left, STRIP), window(slopes, at, STRIP), window(outputs, at, STRIP))


@lean_kernel
def transpose_each(targets: Array, sources: Array, width: int) -> None:
    """Each row of `sources` is a flat matrix of this width."""
    size = sources.shape[1]
    for i in range(len(sources)):
        transpose(window(targets, i * size, size), window(sources, i * size, size), size // width, width)
