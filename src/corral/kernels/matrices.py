"""Float32 linear algebra and activations for other kernels. Nothing here allocates or checks shapes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from corral.core.jit import inline, intrinsic, subroutine
from corral.core.spaces import Array
from corral.kernels import tile
from corral.kernels.memory import floats_at, longs_at, on_stack

Strided = tuple[int, int, int]  # address, row stride, column stride; in bytes
ZEROS: Strided = (0, 0, 0)
_DEEP, _DEPTH_OF_A_BLOCK = 256, 100
_THIN = tile.LANES // 4  # so few columns would leave most of a vector unused
_WORTH_SIFTING, _SIFTED_TILES, _KEPT = 128, 32, _DEEP + 8  # columns; tiles in a product; bytes for each

_thin_matrix, _panel = on_stack(4 * _THIN * _DEEP), on_stack(4 * _DEEP * tile.WIDE_COLUMNS)
_kept_columns, _kept_counts = on_stack(_SIFTED_TILES * _KEPT), on_stack(8 * _SIFTED_TILES)


@intrinsic
def strided(_: Any, array: Any) -> Any:
    """A matrix as `multiply` takes it. A vector stands for a matrix that repeats it in every row."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        long = ir.IntType(64)
        strides = [long(0), *cgutils.unpack_tuple(builder, view.strides)][-2:]
        return context.make_tuple(builder, signature.return_type, [builder.ptrtoint(view.data, long), *strides])

    return types.UniTuple(types.intp, 3)(array), emit


@intrinsic
def window(_: Any, flat: Any, offset: Any, length: Any) -> Any:
    """`flat[offset : offset + length]` of any contiguous array, without a slice's bounds arithmetic."""
    result = types.Array(flat.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(flat)(context, builder, arguments[0])
        view = context.make_array(result)(context, builder)
        data = builder.gep(source.data, [arguments[1]])
        populate_array(view, data, [arguments[2]], [source.itemsize], source.itemsize, meminfo=None)
        return view._getvalue()

    return result(flat, types.intp, types.intp), emit


@intrinsic
def prefetch(_: Any, flat: Any, offset: Any) -> Any:
    """Start to fetch the cache line of an element of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(flat)(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        word = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, word(0), word(2), word(1)])

    return types.void(flat, types.intp), emit


@inline
def by_rows(flat: Array, offset: int, width: int) -> Strided:
    """The matrix that is stored row after row from `offset`."""
    return strided(flat)[0] + 4 * offset, 4 * width, 4


@inline
def multiply(out: Strided, start: Strided, a: Strided, b: Strided, height: int, width: int, depth: int) -> None:
    """out = start + a @ b, where a is (height, depth) and b is (depth, width).

    One of `a` and `b` may be transposed. `start` may be `out` itself, a bias or `ZEROS`.
    """
    multiply_and_end(out, start, a, b, height, width, depth, tile.PLAIN)


@subroutine
def multiply_and_end(
    out: Strided, start: Strided, a: Strided, b: Strided, height: int, width: int, depth: int, ending: int
) -> None:
    """`multiply`, with one of the endings in `tile`. A row's result does not depend on the rows beside it."""
    # Every tile reads the same columns of b. In a deep product those fit in the nearest cache only block by block.
    block = _DEPTH_OF_A_BLOCK if depth > _DEEP and width > _THIN else _DEEP
    is_thin, spare = width <= _THIN and ending == tile.PLAIN and depth >= 16, _thin_matrix()
    for done in range(0, max(depth, 1), block):
        a_block, b_block = (a[0] + done * a[2], a[1], a[2]), (b[0] + done * b[1], b[1], b[2])
        length, before = min(block, depth - done), out if done else start
        if not is_thin:
            _multiply_block(
                (out, before, a_block, b_block), height, width, length, ending if done + block >= depth else 0
            )
        elif a[2] == 4:
            for left in range(width):
                for k in range(length):
                    floats_at(spare + 4 * k, 1)[0] = floats_at(b_block[0] + k * b[1] + left * b[2], 1)[0]
                for top in range(0, height, tile.DOT_ROWS):
                    tile.dot_tile(out, before, a_block, spare, top, left, height, length)
        else:  # the transposed product is wide
            for top in range(0, height, _DEEP):
                rows, part = min(_DEEP, height - top), (a_block[0] + 4 * top, a[2], 4)
                _multiply_block(((spare, 4 * _DEEP, 4), ZEROS, (b_block[0], 4, b[1]), part), width, rows, length, 0)
                for left in range(width):
                    for row in range(top, top + rows):
                        value = floats_at(spare + 4 * (left * _DEEP + row - top), 1)[0]
                        if before[0]:
                            value += floats_at(before[0] + row * before[1] + 4 * left, 1)[0]
                        floats_at(out[0] + row * out[1] + 4 * left, 1)[0] = value


@subroutine
def _multiply_block(matrices: tuple[Strided, ...], height: int, width: int, depth: int, ending: int) -> None:
    # Half of what leaves a ReLU is zero, and more of what goes back through one. Products skip that where it
    # pays to look.
    a, kept, counts = matrices[2], _kept_columns(), longs_at(_kept_counts(), 0)
    pays = width >= (tile.WIDE_COLUMNS if ending > tile.RELU else _WORTH_SIFTING)
    sifts = pays and a[2] == 4 and depth >= 16 and height <= _SIFTED_TILES * tile.WIDE_ROWS
    tall = height - tile.SHORT_ROWS  # the rows from here on fit in a short tile
    for top in range(0, tall if sifts else 0, tile.WIDE_ROWS):
        counts[top // tile.WIDE_ROWS] = tile.sift(kept + top // tile.WIDE_ROWS * _KEPT, a, top, height, depth)
    b, panel = matrices[3], _panel()
    for left in range(0, width, tile.WIDE_COLUMNS):
        columns, used = min(tile.WIDE_COLUMNS, width - left), matrices
        if b[2] != 4:  # Transposing a few columns at a time keeps the copy in cache, and on this core.
            _transpose(panel, 4 * tile.WIDE_COLUMNS, b[0] + left * b[2], b[2], columns, depth)
            used = matrices[0], matrices[1], a, (panel - 4 * left, 4 * tile.WIDE_COLUMNS, 4)
        if columns < tile.WIDE_COLUMNS:
            for part in range(left, width, tile.LANES):
                for top in range(0, height, tile.NARROW_ROWS):
                    tile.narrow_tile(used, top, part, height, width, depth, ending, 0)
            break
        for top in range(0, height, tile.WIDE_ROWS):
            index = top // tile.WIDE_ROWS
            if top >= tall:
                tile.short_tile(used, top, left, height, width, depth, ending, 0)
            elif sifts and counts[index] < depth:
                tile.sifted_tile(used, top, left, height, width, counts[index], ending, kept + index * _KEPT)
            else:
                tile.wide_tile(used, top, left, height, width, depth, ending, 0)


@inline
def transpose(target: Array, source: Array, height: int, width: int) -> None:
    """Write the flat (height, width) matrix `source` to `target` as (width, height)."""
    _transpose(strided(target)[0], 4 * height, strided(source)[0], 4 * width, height, width)


@subroutine
def _transpose(target: int, target_stride: int, source: int, source_stride: int, height: int, width: int) -> None:
    side = tile.SQUARE
    if height < side or width < side:
        for column in range(width):
            for row in range(height):
                value = floats_at(source + row * source_stride + 4 * column, 1)[0]
                floats_at(target + column * target_stride + 4 * row, 1)[0] = value
        return
    for block_row in range(0, height, side):
        for block_column in range(0, width, side):
            top, left = min(block_row, height - side), min(block_column, width - side)  # edge blocks overlap
            corners = target + left * target_stride + 4 * top, source + top * source_stride + 4 * left
            tile.transpose_square(corners[0], target_stride, corners[1], source_stride)


@inline
def clamp(value: float, low: float, high: float) -> float:
    """Clip, and let a NaN through so that it is noticed."""
    value = high if value > high else value
    return low if value < low else value
