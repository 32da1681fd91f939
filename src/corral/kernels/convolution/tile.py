"""The inner loops, as LLVM vectors, for matrices that find their rows and columns through tables.

Each is a `products.Matrix`: its values, its row offsets and its column offsets.
"""

from functools import reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from corral.core.jit import intrinsic
from corral.kernels.tile import LANES

STRIP = 16  # columns that are loaded and stored together: a cache line
ROWS, STRIPS = 6, max(LANES // 8, 1)  # of a tile, whose sums fill twelve registers

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), STRIP)
_PAIR = types.UniTuple(types.intp, 2)


class _Emitter:
    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.context, self.builder = context, builder
        self.arguments = list(map(self._unpack, signature.args, arguments))

    def _unpack(self, kind: Any, value: Any) -> Any:
        """A tuple as a list, and an array as a pointer."""
        if isinstance(kind, types.BaseTuple):
            return list(map(self._unpack, kind, cgutils.unpack_tuple(self.builder, value)))
        if isinstance(kind, types.Array):
            return self.context.make_array(kind)(self.context, self.builder, value).data
        return value

    def at(self, pointer: Any, index: Any, plus: int = 0) -> Any:
        return self.builder.gep(pointer, [self.builder.add(index, _LONG(plus))])

    def follow(self, values: Any, table: Any, index: Any, plus: int = 0) -> Any:
        """The address of `values[table[index + plus]]`."""
        return self.at(values, self.builder.load(self.at(table, index, plus)))

    def load(self, address: Any, kind: Any = _VECTOR) -> Any:
        return self.builder.load(self.builder.bitcast(address, kind.as_pointer()), align=4)

    def store(self, strip: Any, address: Any) -> None:
        self.builder.store(strip, self.builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    def repeat(self, scalar: Any) -> Any:
        first = self.builder.insert_element(_VECTOR(None), scalar, _INT(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_INT, STRIP)(None))

    def multiply_add(self, *operands: Any) -> Any:
        kind, name = ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fmuladd.v{STRIP}f32"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), operands)


def _emit_tile(code: _Emitter, rows: range, columns: range) -> None:
    builder, (out, a, b, start, (top, left), _, (first, last), adds, floor) = code.builder, code.arguments
    sums = {place: cgutils.alloca_once_value(builder, _VECTOR(None)) for place in product(rows, columns)}
    a_rows = {row: code.follow(a[0], a[1], top, row) for row in rows}
    b_strips = {column: code.follow(b[0], b[2], left, column) for column in columns}
    with cgutils.for_range(builder, last, start=first) as loop:
        parts = {column: code.load(code.follow(strip, b[1], loop.index)) for column, strip in b_strips.items()}
        for (row, column), total in sums.items():
            factor = code.repeat(builder.load(code.follow(a_rows[row], a[2], loop.index)))
            builder.store(code.multiply_add(factor, parts[column], builder.load(total)), total)

    targets = [code.follow(code.follow(out[0], out[1], top, row), out[2], left, column) for row, column in sums]
    floor = code.repeat(floor)
    for ((_, column), total), target in zip(sums.items(), targets, strict=True):  # in turn, since they may overlap
        value = builder.fadd(builder.load(total), code.load(builder.select(adds, target, code.at(start, left, column))))
        code.store(builder.select(builder.fcmp_ordered("<", value, floor), floor, value), target)  # a NaN stays


@intrinsic
def multiply_tile(
    _: Any, out: Any, a: Any, b: Any, start: Any, corner: Any, size: Any, depths: Any, adds: Any, floor: Any
) -> Any:
    """Over `depths`, a tile of `out = max((out if adds else start) + a @ b, floor)`. `size` is in rows and strips."""

    def emit(*arguments: Any) -> None:
        code = _Emitter(*arguments)
        builder, (height, strips) = code.builder, code.arguments[5]
        for rows, wide in product(range(1, ROWS + 1), range(1, STRIPS + 1)):
            fits = builder.icmp_signed("==", height, _LONG(rows)), builder.icmp_signed("==", strips, _LONG(wide))
            with builder.if_then(builder.and_(*fits)):
                _emit_tile(code, range(rows), range(0, wide * STRIP, STRIP))

    return types.void(out, a, b, start, _PAIR, _PAIR, _PAIR, types.boolean, types.float32), emit


def _emit_sift(code: _Emitter, count: Any, lanes: int) -> None:
    builder, (kept, a, b, (top, bottom), (first, last), _) = code.builder, code.arguments
    rows = [builder.add(top, _LONG(row)) for row in range(ROWS)]
    a_rows = [code.follow(a[0], a[1], builder.select(builder.icmp_signed("<", row, bottom), row, top)) for row in rows]
    words = ir.VectorType(_INT, lanes)
    with cgutils.for_range_slice(builder, first, last, _LONG(lanes)) as (depth, _):
        column = builder.load(code.at(a[2], depth))
        bits = reduce(builder.or_, [code.load(code.at(a_row, column), words) for a_row in a_rows])
        mask = builder.bitcast(builder.icmp_unsigned("!=", bits, words(None)), ir.IntType(lanes))
        mask, slot = builder.zext(mask, _LONG), builder.load(count)
        for lane in range(lanes):  # each is written, and perhaps overwritten: a branch could not be predicted
            builder.store(builder.add(column, _LONG(lane)), code.at(kept[0], slot))
            builder.store(builder.load(code.at(b[1], depth, lane)), code.at(kept[1], slot))
            slot = builder.add(slot, builder.and_(builder.lshr(mask, _LONG(lane)), _LONG(1)))
        builder.store(slot, count)


@intrinsic
def sift(_: Any, kept: Any, a: Any, b: Any, rows: Any, depths: Any, in_strips: Any) -> Any:
    """Count the `depths` at which any of a tile's `rows` of `a` is not zero. Keep their columns of `a`, rows of `b`."""

    def emit(*arguments: Any) -> Any:
        code = _Emitter(*arguments)
        count = cgutils.alloca_once_value(code.builder, _LONG(0))
        with code.builder.if_else(code.arguments[-1]) as branches:
            for branch, lanes in zip(branches, (STRIP, 1), strict=True):
                with branch:
                    _emit_sift(code, count, lanes)
        return code.builder.load(count)

    return types.intp(kept, a, b, _PAIR, _PAIR, types.boolean), emit


@intrinsic
def gate_strip(_: Any, totals: Any, slopes: Any, outputs: Any) -> Any:
    """Clear the slopes whose outputs are not positive, then add them to the totals."""

    def emit(*arguments: Any) -> None:
        code = _Emitter(*arguments)
        builder, (totals, slopes, outputs) = code.builder, code.arguments
        is_cut_off = builder.fcmp_ordered("<=", code.load(outputs), _VECTOR(None))
        gated = builder.select(is_cut_off, _VECTOR(None), code.load(slopes))
        code.store(gated, slopes)
        code.store(builder.fadd(code.load(totals), gated), totals)

    return types.void(totals, slopes, outputs), emit
