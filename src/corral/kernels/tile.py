"""The innermost loop of a matrix product, written as LLVM vectors so that it runs at the FMA peak.

At 64x64, BLAS spends as long on packing and dispatch as on arithmetic, and brings threads of its own.
"""

from collections.abc import Callable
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
NARROW_ROWS = 8
THIN_COLUMNS = LANES // 2

_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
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


def _tile(rows: int, vectors: int, lanes: int, masked: bool) -> Callable[..., None]:
    """A function that sets one tile of `out` to `start + a @ b`. A `start` at address 0 is all zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, start, a, b = (cgutils.unpack_tuple(builder, matrix) for matrix in arguments[:4])
        top, left, height, width, depth = arguments[4:]
        simd = Vectors(builder, lanes, builder.sub(width, left) if masked else None)
        last = builder.sub(height, _LONG(1))
        # Past the bottom edge the last row is done again, which saves a variant for each remainder.
        indices = [builder.add(top, _LONG(row)) for row in range(rows)]
        indices = [builder.select(builder.icmp_signed("<", index, last), index, last) for index in indices]
        sums = [[cgutils.alloca_once_value(builder, simd.zero) for _ in range(vectors)] for _ in indices]

        def address(matrix: Any, row: Any, column: Any) -> Any:
            offset = builder.add(builder.mul(row, matrix[1]), builder.mul(column, matrix[2]))
            return builder.add(matrix[0], offset)

        with builder.if_then(builder.icmp_signed("!=", start[0], _LONG(0))):
            for index, row_sums in zip(indices, sums, strict=True):
                for vector, total in enumerate(row_sums):
                    builder.store(simd.load(address(start, index, left), vector), total)
        with cgutils.for_range(builder, depth) as loop:
            b_row = [simd.load(address(b, loop.index, left), vector) for vector in range(vectors)]
            for index, row_sums in zip(indices, sums, strict=True):
                factor = builder.load(builder.inttoptr(address(a, index, loop.index), _FLOAT.as_pointer()))
                for part, total in zip(b_row, row_sums, strict=True):
                    builder.store(simd.multiply_add(simd.repeat(factor), part, builder.load(total)), total)
        for index, row_sums in zip(indices, sums, strict=True):
            for vector, total in enumerate(row_sums):
                simd.store(builder.load(total), address(out, index, left), vector)

    def tile(
        _: Any, out: Any, start: Any, a: Any, b: Any, top: Any, left: Any, height: Any, width: Any, depth: Any
    ) -> Any:
        return types.void(*[_MATRIX] * 4, *[types.intp] * 5), emit

    return intrinsic(tile)


wide_tile = _tile(WIDE_ROWS, _WIDE_VECTORS, LANES, masked=False)
narrow_tile = _tile(NARROW_ROWS, 1, LANES, masked=True)
thin_tile = _tile(NARROW_ROWS, 1, THIN_COLUMNS, masked=True)


@intrinsic
def transpose_8x8(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Transpose a block in registers. Addresses and row strides are in bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        simd = Vectors(builder, 8, None)

        def row(base: Any, stride: Any, index: int) -> Any:
            return builder.add(base, builder.mul(stride, _LONG(index)))

        def interleave(a: Any, b: Any, half: int) -> Any:
            order = [_INT(4 * half + lane // 2 + 8 * (lane % 2)) for lane in range(8)]
            return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, 8), order))

        block = [simd.load(row(arguments[2], arguments[3], index), 0) for index in range(8)]
        for _round in range(3):  # three perfect shuffles swap the three bits of row and column
            block = [interleave(block[i], block[i + 4], half) for i in range(4) for half in range(2)]
        for index, value in enumerate(block):
            simd.store(value, row(arguments[0], arguments[1], index), 0)

    return types.void(*[types.intp] * 4), emit
