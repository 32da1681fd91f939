"""NumPy's assignment and random numbers as jobs of a `CallSequence`, with the same results."""

import ctypes
import functools

import numpy as np

from corral.core.jit import lean_kernel
from corral.core.spaces import Array
from corral.kernels.interpreter import call_kernel
from corral.kernels.sequences import Call, Job

_CONVERTIBLE = {np.dtype(name) for name in ("float32", "float64", "int64", "bool")}
_LARGE = 2**14  # bytes; from here on the cost of a call to NumPy no longer matters


@lean_kernel
def _copy_bytes(target: Array, source: Array) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@lean_kernel
def _convert(target: Array, source: Array) -> None:
    for row in range(target.shape[0]):
        for column in range(target.shape[1]):
            target[row, column] = source[row, column]


def as_bytes(array: Array) -> Array:
    """A contiguous array's own memory."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def assignment(target: Array, source: Array) -> list[Job]:
    """Jobs that do `target[...] = source`, for arrays of one shape that do not overlap."""
    if not target.size:
        return []
    if target.nbytes < _LARGE and not target.dtype.hasobject:
        if target.dtype == source.dtype and target.flags.c_contiguous and source.flags.c_contiguous:
            return [Call(_copy_bytes, (as_bytes(target), as_bytes(source)))]
        if target.ndim == 2 and {target.dtype, source.dtype} <= _CONVERTIBLE:
            return [Call(_convert, (target, source))]
    return [functools.partial(np.copyto, target, source, "unsafe")]


@lean_kernel
def _fill_rows(function: int, bit_generator: int, first: int, rows: int, row_bytes: int, columns: int) -> None:
    for row in range(rows):
        call_kernel(function, (bit_generator, columns, first + row * row_bytes))


@functools.cache
def _sampler_address(distribution: str) -> int | None:
    """NumPy exports these functions for extensions, as the section "C API for random" of its manual describes."""
    try:
        function = getattr(ctypes.CDLL(np.random._generator.__file__), f"random_{distribution}_fill_f")
    except (AttributeError, OSError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


def random_fill(target: Array, generator: np.random.Generator, distribution: str) -> list[Job]:
    """Jobs that fill some neighbouring columns of a float32 matrix. The caller must keep both alive.

    Args:
        target: Those columns.
        generator: Draws the numbers.
        distribution: `standard_normal` or `standard_exponential`.
    """
    if not target.size:
        return []
    if not (address := _sampler_address(distribution)):
        return [lambda: np.copyto(target, getattr(generator, distribution)(target.shape, np.float32))]
    rows = target.reshape(1, -1) if target.flags.c_contiguous else target
    places = generator.bit_generator.ctypes.bit_generator.value, rows.ctypes.data
    return [Call(_fill_rows, (address, *places, len(rows), rows.strides[0], rows.shape[1]))]
