"""Checking that what a simulator returns fits its spaces."""

import math
from typing import Any

import numpy as np

from corral.core.spaces import Array, Layout, Leaf
from corral.envs.engine.faults import UnusableError

_FEW_NUMBERS = 64  # up to which lists compare faster than arrays


def as_array(value: Any) -> Array:
    """Like `np.asarray`, but it also takes a PyTorch tensor that has a gradient or is on a GPU."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def unfit_value(array: Array, dtype: np.dtype[Any]) -> Any | None:
    """A value that a cast to an integer or boolean dtype would change: a fraction, NaN, or one out of range."""
    if array.dtype == dtype or dtype.kind == "f":
        return None
    if array.size <= _FEW_NUMBERS and array.dtype.kind in "biuf":
        numbers = array.ravel().tolist()
        # Casting NaN or a huge float would make NumPy warn, so those take the slower way.
        if (array.dtype.kind != "f" or math.hypot(*numbers) < 2**31) and array.astype(
            dtype
        ).ravel().tolist() == numbers:
            return None
    if np.can_cast(array.dtype, dtype):
        return None
    with np.errstate(invalid="ignore"):
        changed = array.astype(dtype) != array
    return array[changed][0] if changed.any() else None


def check_fit(leaf: Leaf, array: Array) -> None:
    if (value := unfit_value(array, leaf.dtype)) is not None:
        where = f" in key {leaf.name!r}" if leaf.path else ""
        raise UnusableError(f"the observation value {value}{where}, which its space's dtype, {leaf.dtype}, cannot hold")


def checked_leaves(layout: Layout, observation: Any, *batch_shape: int, rows: Array | None = None) -> list[Array]:
    """An observation's arrays, checked. NumPy would silently broadcast a wrong shape, and cut off fractions.

    Args:
        layout: That of one env's observation space.
        observation: What the simulator returned.
        batch_shape: The leading dimensions, if this is a batch.
        rows: Which rows of a batch will be read. The values of the others are not checked.
    """
    arrays = []
    for leaf in layout.leaves:
        where = f" in key {leaf.name!r}" if leaf.path else ""
        try:
            array = as_array(leaf.pick(observation))
        except (LookupError, TypeError, ValueError):
            raise UnusableError(f"an observation with no array{where}") from None
        shape = (*batch_shape, *leaf.shape)
        if array.dtype.kind not in "biuf":
            raise UnusableError(f"an observation that is not made of numbers{where}")
        if array.shape != shape:
            if array.squeeze().shape != tuple(length for length in shape if length != 1):
                raise UnusableError(f"an observation of shape {array.shape}{where}; its space says {shape}")
            array = array.reshape(shape)
        if array.dtype != leaf.dtype:
            check_fit(leaf, array if rows is None else array[rows])
        arrays.append(array)
    return arrays
