"""Corrects the spaces that EnvPool declares, where a learner would misread them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.spaces import Space


def with_true_bounds(space: Space) -> Space:
    """For floats with no bounds, EnvPool gives C++'s limits, of which the lower is the least positive number."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_true_bounds(child)) for key, child in space.spaces.items()])
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        limits = np.finfo(space.dtype)
        if (space.low == limits.tiny).all() and (space.high == limits.max).all():
            return spaces.Box(-np.inf, np.inf, space.shape, np.dtype(space.dtype).type)
    return space


def masked_choices(observations: Space, actions: Space) -> tuple[Space, Callable[[Any], Any] | None]:
    """An action space that fits the observed mask, and any function from its actions to the pool's.

    Jumanji's actions of several parts are integer boxes. The mask has a row for each part, or an axis for each.
    """
    mask = observations.spaces.get("action_mask") if isinstance(observations, spaces.Dict) else None
    if mask is None or not isinstance(actions, spaces.Box) or not np.issubdtype(actions.dtype, np.integer):
        return actions, None
    shape, dtype, low = tuple(mask.shape or ()), actions.dtype, actions.low
    choices = actions.high.astype(np.int64) - low + 1
    if shape == (*actions.shape, choices.max()):
        return spaces.MultiDiscrete(choices, start=low), lambda chosen: np.asarray(chosen, dtype)
    if actions.shape == (len(shape),):
        return spaces.Discrete(math.prod(shape)), lambda chosen: (
            np.stack(np.unravel_index(chosen, shape), axis=1) + low
        ).astype(dtype)
    return actions, None
