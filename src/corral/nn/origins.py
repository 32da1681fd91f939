"""Keeps the precision of float64 and integer observations that lie far from zero, such as timestamps.

Frames are float32, in which 1e8 + 1 equals 1e8. So such a column is stored as its distance from an *origin*,
which the warm-up chooses and which never changes afterwards.
"""

import numpy as np
import torch
from torch import Tensor

from corral.core.spaces import Array
from corral.nn.statistics import FLOAT32_MAX, median_and_spread

_FAR = 2**10  # spreads from zero; float32 then resolves a spread into no more than 2**14 steps


def is_wide(dtype: np.dtype[np.generic]) -> bool:
    """Whether the type holds values that float32 does not."""
    return not np.can_cast(dtype, np.float32)


def choose_origins(values: Array) -> Array:
    """For each column of (rows, columns), its median if that is far from zero, and otherwise 0."""
    return origins_for(*median_and_spread(values.astype(np.float64)))


def origins_for(centers: Array, spreads: Array) -> Array:
    return np.where(np.abs(centers) / _FAR > np.where(spreads > 0, spreads, 1), centers, 0.0)


def subtract_origins(values: Tensor, origins: Tensor) -> Tensor:
    """The distances as float32. One that is too large for it becomes the largest."""
    if values.dtype == torch.int64:  # float64 would round away the last digits of a time in nanoseconds
        return (values - origins.long()).float()
    return (values.double() - origins).clamp(-FLOAT32_MAX, FLOAT32_MAX).float()


def write_distances(frames: Array, values: Array, origins: Array) -> None:
    """`subtract_origins` into `frames`. What is too large becomes infinite, and normalisation clips that too."""
    with np.errstate(over="ignore"):
        frames[...] = values - (origins.astype(np.int64) if values.dtype == np.int64 else origins)


def add_origins(frames: Array, origins: Array, dtype: np.dtype[np.generic]) -> Array:
    """The values that frames stand for, in the env's type."""
    if dtype.kind == "f":
        return np.asarray(frames + origins, dtype)
    return np.asarray(frames.astype(np.int64) + origins.astype(np.int64), dtype)
