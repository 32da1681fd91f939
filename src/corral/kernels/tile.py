"""The innermost loop of a matrix product, written as LLVM vectors so that it runs at the FMA peak.

At 64x64, BLAS spends as long on packing and dispatch as on arithmetic, and brings threads of its own.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from corral.core.jit import intrinsic


def _register_plan() -> tuple[int, int, int]:
    """Floats in a vector, then the rows and vectors of a tile whose sums all fit in registers."""
    features = numba.config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    if "+avx512f" in features:
        return 16, 4, 4
    if "+avx" in features:
        return 8, 6, 2
    return 4, 4, 4


LANES, WIDE_ROWS, _WIDE_VECTORS = _register_plan()
WIDE_COLUMNS = LANES * _WIDE_VECTORS
SHORT_ROWS, NARROW_ROWS, DOT_ROWS = 2, 8, min(LANES, 8)
SQUARE = max(LANES, 8)

# A product ends as it is, or in a ReLU. Any other ending is the address of a ReLU's outputs, laid out as the
# product is, and takes the product back through that ReLU.
PLAIN, RELU = 0, 1

_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()
# A matrix is its address, then its row and column strides, all in bytes.
_MATRIX = types.UniTuple(types.intp, 3)


class Vectors:
    """Emits operations on vectors of one width, of which only the first `used` lanes touch memory."""

    def __init__(self, builder: Any, lanes: int, used: Any | None) -> None:
        self.builder, self.lanes = builder, lanes
        self.type = ir.VectorType(_FLOAT, lanes)
        self.zero = ir.Constant(self.type, None)
        self.mask = None
        if used is not None:
            positions = ir.Constant(ir.VectorType(_INT, lanes), [_INT(lane) for lane in range(lanes)])
            self.mask = builder.icmp_signed("<", positions, self.repeat(builder.trunc(used, _INT)))

    def repeat(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _INT(0))
        return self.builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT, self.lanes), None))

    def load(self, row: Any, vector: int) -> Any:
        if self.mask is None:
            return self.builder.load(self._pointer(row, vector), align=4)
        arguments = self._pointer(row, vector), _INT(4), self.mask, self.zero
        return self._call(f"llvm.masked.load.v{self.lanes}f32.p0", self.type, *arguments)

    def store(self, value: Any, row: Any, vector: int) -> None:
        if self.mask is None:
            self.builder.store(value, self._pointer(row, vector), align=4)
        else:
            arguments = value, self._pointer(row, vector), _INT(4), self.mask
            self._call(f"llvm.masked.store.v{self.lanes}f32.p0", ir.VoidType(), *arguments)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call(f"llvm.fmuladd.v{self.lanes}f32", self.type, a, b, c)

    def _pointer(self, row: Any, vector: int) -> Any:
        return self.builder.gep(self.builder.inttoptr(row, self.type.as_pointer()), [_LONG(vector)])

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)


def _rows_of_tile(builder: Any, top: Any, height: Any, rows: int) -> list[Any]:
    """Past the bottom edge the last row is done again, which saves a variant for each remainder."""
    last = builder.sub(height, _LONG(1))
    indices = [builder.add(top, _LONG(row)) for row in range(rows)]
    return [builder.select(builder.icmp_signed("<", index, last), index, last) for index in indices]


def _address(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    return builder.add(matrix[0], builder.add(builder.mul(row, matrix[1]), builder.mul(column, matrix[2])))


def _float_at(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    return builder.inttoptr(_address(builder, matrix, row, column), _FLOAT.as_pointer())


def _tile(rows: int, vectors: int, lanes: int, masked: bool, sifted: bool = False) -> Callable[..., None]:
    """A function that sets one tile of `out` to `ending(start + a @ b)`. A `start` at address 0 is all zeros.

    Its `matrices` are (out, start, a, b). If it is `sifted`, it multiplies only the `depth` columns of `a` in `kept`.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        matrices, top, left, height, width, depth, ending, kept = arguments
        out, start, a, b = (cgutils.unpack_tuple(builder, one) for one in cgutils.unpack_tuple(builder, matrices))
        if sifted:  # its rows are always contiguous, and with AVX2 the loop is 1.7 times as fast for knowing that
            a[2] = _LONG(4)
        simd = Vectors(builder, lanes, builder.sub(width, left) if masked else None)
        indices = _rows_of_tile(builder, top, height, rows)
        sums = [[cgutils.alloca_once_value(builder, simd.zero) for _ in range(vectors)] for _ in indices]

        def beside(matrix: Any) -> Iterator[tuple[Any, Any, int]]:
            """Each sum, with the address of its row in that matrix, and its place in the row."""
            for index, row_sums in zip(indices, sums, strict=True):
                row = _address(builder, matrix, index, left)
                yield from ((total, row, vector) for vector, total in enumerate(row_sums))

        with builder.if_then(builder.icmp_signed("!=", start[0], _LONG(0))):
            for total, row, vector in beside(start):
                builder.store(simd.load(row, vector), total)
        with cgutils.for_range(builder, depth) as loop:
            k = loop.index
            if sifted:
                k = builder.zext(builder.load(builder.inttoptr(builder.add(kept, k), _BYTES)), _LONG)
            b_row = [simd.load(_address(builder, b, k, left), vector) for vector in range(vectors)]
            for index, row_sums in zip(indices, sums, strict=True):
                factor = simd.repeat(builder.load(_float_at(builder, a, index, k)))
                for part, total in zip(b_row, row_sums, strict=True):
                    builder.store(simd.multiply_add(factor, part, builder.load(total)), total)
        with builder.if_then(builder.icmp_signed("==", ending, _LONG(RELU))):
            for total in itertools.chain(*sums):
                value = builder.load(total)
                builder.store(builder.select(builder.fcmp_ordered("<", value, simd.zero), simd.zero, value), total)
        with builder.if_then(builder.icmp_signed(">", ending, _LONG(RELU))):
            for total, row, vector in beside([ending, *out[1:]]):
                is_open = builder.fcmp_ordered(">", simd.load(row, vector), simd.zero)
                builder.store(builder.select(is_open, builder.load(total), simd.zero), total)
        for total, row, vector in beside(out):
            simd.store(builder.load(total), row, vector)

    def tile(
        _: Any, matrices: Any, top: Any, left: Any, height: Any, width: Any, depth: Any, ending: Any, kept: Any
    ) -> Any:
        return types.void(types.UniTuple(_MATRIX, 4), *[types.intp] * 7), emit

    return intrinsic(tile)


wide_tile = _tile(WIDE_ROWS, _WIDE_VECTORS, LANES, masked=False)
sifted_tile = _tile(WIDE_ROWS, _WIDE_VECTORS, LANES, masked=False, sifted=True)
short_tile = _tile(SHORT_ROWS, _WIDE_VECTORS, LANES, masked=False)
narrow_tile = _tile(NARROW_ROWS, 1, LANES, masked=True)


def _set_bits() -> list[int]:
    """For each byte, the positions of its ones, as the bytes of an integer."""
    positions = (bytes(bit for bit in range(8) if byte >> bit & 1) for byte in range(256))
    return [int.from_bytes(found, sys.byteorder) for found in positions]


@intrinsic
def sift(_: Any, kept: Any, a: Any, top: Any, height: Any, depth: Any) -> Any:
    """Write the columns of `a` that are not zero throughout a wide tile's rows to `kept`, as bytes, and count them.

    `depth` is from 16 to 256, and `kept` has room for 8 more.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kept, a, (top, height, depth) = arguments[0], cgutils.unpack_tuple(builder, arguments[1]), arguments[2:]
        indices, count = _rows_of_tile(builder, top, height, WIDE_ROWS), cgutils.alloca_once_value(builder, _LONG(0))
        positions = cgutils.global_constant(builder, "set_bits", ir.ArrayType(_LONG, 256)(_set_bits()))
        words, last = ir.VectorType(_INT, 16), builder.sub(depth, _LONG(16))
        with cgutils.for_range_slice(builder, _LONG(0), depth, _LONG(16)) as (first, _):
            read = builder.select(builder.icmp_signed("<", first, last), first, last)  # not past the row's end
            parts = (builder.inttoptr(_address(builder, a, index, read), words.as_pointer()) for index in indices)
            bits = functools.reduce(builder.or_, [builder.load(part, align=4) for part in parts])
            mask = builder.bitcast(builder.icmp_unsigned("!=", bits, words(None)), ir.IntType(16))
            mask = builder.lshr(builder.zext(mask, _LONG), builder.sub(first, read))
            for half in (0, 8):
                byte, slot = builder.and_(builder.lshr(mask, _LONG(half)), _LONG(255)), builder.load(count)
                offset = builder.mul(builder.add(first, _LONG(half)), _LONG(0x0101010101010101))
                found = builder.add(builder.load(builder.gep(positions, [_INT(0), byte])), offset)
                builder.store(found, builder.inttoptr(builder.add(kept, slot), _LONG.as_pointer()), align=1)
                builder.store(builder.add(slot, builder.ctpop(byte)), count)
        return builder.load(count)

    return types.intp(types.intp, _MATRIX, types.intp, types.intp, types.intp), emit


@intrinsic
def dot_tile(_: Any, out: Any, start: Any, a: Any, column: Any, top: Any, left: Any, height: Any, depth: Any) -> Any:
    """Set `DOT_ROWS` rows of column `left` of `out` to `start + a @ column`. The vectors run along the depth."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, start, a = (cgutils.unpack_tuple(builder, matrix) for matrix in arguments[:3])
        column, top, left, height, depth = arguments[3:]
        indices, simd = _rows_of_tile(builder, top, height, DOT_ROWS), Vectors(builder, LANES, None)
        sums = [cgutils.alloca_once_value(builder, simd.zero) for _ in indices]

        def accumulate(simd: Vectors, k: Any) -> None:
            part = simd.load(builder.add(column, builder.mul(k, _LONG(4))), 0)
            for index, total in zip(indices, sums, strict=True):
                row = simd.load(_address(builder, a, index, k), 0)
                builder.store(simd.multiply_add(row, part, builder.load(total)), total)

        def add_neighbours(one: Any, other: Any) -> Any:
            halves = (ir.VectorType(_INT, LANES)(list(range(first, 2 * LANES, 2))) for first in (0, 1))
            return builder.fadd(*(builder.shuffle_vector(one, other, half) for half in halves))

        whole = builder.and_(depth, _LONG(-LANES))
        with cgutils.for_range_slice(builder, _LONG(0), whole, _LONG(LANES)) as (k, _):
            accumulate(simd, k)
        with builder.if_then(builder.icmp_signed("<", whole, depth)):
            accumulate(Vectors(builder, LANES, builder.sub(depth, whole)), whole)
        totals = [builder.load(total) for total in sums]
        for _round in range(LANES.bit_length() - 1):  # this leaves one vector, with a lane for each row
            totals = list(map(add_neighbours, totals[::2], totals[1::2] or totals))
        starts = [cgutils.alloca_once_value(builder, _FLOAT(0)) for _ in indices]
        with builder.if_then(builder.icmp_signed("!=", start[0], _LONG(0))):
            for index, value in zip(indices, starts, strict=True):
                builder.store(builder.load(_float_at(builder, start, index, left)), value)
        for lane, (index, value) in enumerate(zip(indices, starts, strict=True)):
            result = builder.fadd(builder.load(value), builder.extract_element(totals[0], _INT(lane)))
            builder.store(result, _float_at(builder, out, index, left))

    return types.void(*[_MATRIX] * 3, *[types.intp] * 5), emit


@intrinsic
def transpose_square(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Transpose `SQUARE` rows and columns in registers. Addresses and row strides are in bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        simd, middle = Vectors(builder, SQUARE, None), SQUARE // 2

        def row(base: Any, stride: Any, index: int) -> Any:
            return builder.add(base, builder.mul(stride, _LONG(index)))

        def interleave(a: Any, b: Any, half: int) -> Any:
            order = [middle * half + lane // 2 + SQUARE * (lane % 2) for lane in range(SQUARE)]
            return builder.shuffle_vector(a, b, ir.VectorType(_INT, SQUARE)(order))

        block = [simd.load(row(arguments[2], arguments[3], index), 0) for index in range(SQUARE)]
        for _round in range(middle.bit_length()):  # each perfect shuffle swaps one bit of the row and the column
            block = [interleave(block[i], block[i + middle], half) for i in range(middle) for half in range(2)]
        for index, value in enumerate(block):
            simd.store(value, row(arguments[0], arguments[1], index), 0)

    return types.void(*[types.intp] * 4), emit
