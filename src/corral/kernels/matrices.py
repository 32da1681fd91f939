"""Float32 linear algebra and activations for other kernels. Nothing here allocates or checks shapes."""

from typing import Any

from llvmlite import ir
from numba import float32, types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from corral.core.jit import inline, intrinsic, subroutine
from corral.core.spaces import Array
from corral.kernels import tile

Strided = tuple[int, int, int]  # address, row stride, column stride; in bytes
ZEROS: Strided = (0, 0, 0)
_DEEP, _DEPTH_OF_A_BLOCK = 256, 100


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
def transposed(matrix: Strided) -> Strided:
    return matrix[0], matrix[2], matrix[1]


@subroutine
def multiply(out: Strided, start: Strided, a: Strided, b: Strided, height: int, width: int, depth: int) -> None:
    """out = start + a @ b, where a is (height, depth) and b is (depth, width).

    Only `a` may be transposed. `start` may be `out` itself, a bias or `ZEROS`.
    """
    # Every tile reads the same columns of b. In a deep product those fit in the nearest cache only block by block.
    block = _DEPTH_OF_A_BLOCK if depth > _DEEP else _DEEP
    for done in range(0, max(depth, 1), block):
        a_block, b_block = (a[0] + done * a[2], a[1], a[2]), (b[0] + done * b[1], b[1], b[2])
        _multiply_block(out, out if done else start, a_block, b_block, height, width, min(block, depth - done))


@inline
def _multiply_block(out: Strided, start: Strided, a: Strided, b: Strided, height: int, width: int, depth: int) -> None:
    left = 0
    while left < width:
        if width - left >= tile.WIDE_COLUMNS:
            for top in range(0, height, tile.WIDE_ROWS):
                tile.wide_tile(out, start, a, b, top, left, height, width, depth)
            left += tile.WIDE_COLUMNS
            continue
        for top in range(0, height, tile.NARROW_ROWS):
            if width - left > tile.THIN_COLUMNS:
                tile.narrow_tile(out, start, a, b, top, left, height, width, depth)
            else:
                tile.thin_tile(out, start, a, b, top, left, height, width, depth)
        left += tile.LANES


@subroutine
def transpose(target: Array, source: Array, height: int, width: int) -> None:
    """Write the flat (height, width) matrix `source` to `target` as (width, height)."""
    if height < 8 or width < 8:
        for column in range(width):
            for row in range(height):
                target[column * height + row] = source[row * width + column]
        return
    for block_row in range(0, height, 8):
        for block_column in range(0, width, 8):
            top, left = min(block_row, height - 8), min(block_column, width - 8)  # edge blocks overlap
            tile.transpose_8x8(
                strided(target)[0] + 4 * (left * height + top),
                4 * height,
                strided(source)[0] + 4 * (top * width + left),
                4 * width,
            )


@inline
def clamp(value: float, low: float, high: float) -> float:
    """Clip, and let a NaN through so that it is noticed."""
    value = high if value > high else value
    return low if value < low else value


@inline
def tanh(value: float) -> float:
    """A minimax rational fit on [-8, 8], good to float32 rounding. Unlike libm's, it vectorises."""
    x = clamp(value, float32(-8), float32(8))
    u = x * x
    odd = float32(3.57431069e-3) + u * (float32(2.19390788e-5) + u * float32(1.52923919e-8))
    even = float32(2.61747939e-2) + u * (float32(3.41571422e-4) + u * float32(8.54766753e-7))
    numerator = float32(1) + u * (float32(0.134467931) + u * odd)
    denominator = float32(1) + u * (float32(0.467801224) + u * even)
    return x * numerator / denominator


@inline
def sigmoid(value: float) -> float:
    return float32(0.5) + float32(0.5) * tanh(float32(0.5) * value)
