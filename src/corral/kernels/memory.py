"""Arrays by their addresses, and buffers that vector instructions can read to the end."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from corral.core.jit import intrinsic
from corral.core.spaces import Array

CACHE_LINE_FLOATS = 16


def padded(size: int) -> int:
    """That many floats, rounded up to whole cache lines."""
    return -(-size // CACHE_LINE_FLOATS) * CACHE_LINE_FLOATS


def aligned_zeros(size: int) -> Array:
    """Float32 zeros that have their cache lines to themselves. A vector load that straddles two lines costs double."""
    spare = np.zeros(padded(size) + CACHE_LINE_FLOATS, np.float32)
    start = -spare.ctypes.data // 4 % CACHE_LINE_FLOATS
    return spare[start : start + size]


def on_stack(size: int) -> Callable[[], int]:
    """A function that gives a kernel the address of that many bytes on its stack, starting on a cache line."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.IntType(8), size)
        memory.align = 4 * CACHE_LINE_FLOATS
        return builder.ptrtoint(memory, ir.IntType(64))

    return intrinsic(lambda _: (types.intp(), emit))


def _array_at(dtype: Any) -> Any:
    result = types.Array(dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view, element = context.make_array(result)(context, builder), context.get_data_type(dtype)
        size = context.get_constant(types.intp, dtype.bitwidth // 8)
        populate_array(view, builder.inttoptr(arguments[0], element.as_pointer()), [arguments[1]], [size], size, None)
        return view._getvalue()

    def array_at(_: Any, address: Any, length: Any) -> Any:
        return result(types.intp, types.intp), emit

    return intrinsic(array_at)


floats_at, doubles_at, longs_at = map(_array_at, (types.float32, types.float64, types.int64))
