"""Checking that what a simulator returns fits its spaces."""

from typing import Any

import numpy as np

from corral.core.spaces import Array, Layout, Leaf
from corral.envs.engine.faults import UnusableError


def as_array(value: Any) -> Array:
    """Also for a PyTorch tensor that has a gradient or is on a GPU."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def unfit_value(array: Array, dtype: np.dtype[Any]) -> Any | None:
    """A value that a cast to an integer or boolean dtype would change: a fraction, NaN, or one out of range."""
    if array.dtype == dtype or dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return None
    with np.errstate(invalid="ignore"):
        changed = array.astype(dtype) != array
    return array[changed][0] if changed.any() else None


def check_fit(leaf: Leaf, array: Array) -> None:
    if (value := unfit_value(array, leaf.dtype)) is not None:
        where = f" in key {leaf.name!r}" if leaf.path else ""
        raise UnusableError(f"the observation value {value}{where}, which its space's dtype, {leaf.dtype}, cannot hold")


def checked_leaves(layout: Layout, observation: Any, *batch_shape: int, rows: Array | None = None) -> list[Array]:
    """An observation's arrays. In silence, NumPy would spread a wrong shape over the buffer, and cut off fractions.

    Of a batch, `rows` are the ones that will be read.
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
        check_fit(leaf, array if rows is None else array[rows])
        arrays.append(array)
    return arrays
