"""Brings an action mask into the observation, from where envs commonly keep it."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError


class ExposeActionMask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Observes `{"observation": ..., "action_mask": ...}`, from `action_masks()` or `info["action_mask"]`."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.ask = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
        self.size = _mask_size(env.action_space)
        if not self.size:
            raise InputError("action_mask=env needs discrete actions, and this env has none.")
        mask_space = spaces.MultiBinary(self.size)
        self.observation_space = spaces.Dict(action_mask=mask_space, observation=env.observation_space)

    def _masked(self, observation: Any, info: dict[str, Any], ended: bool = False) -> dict[str, Any]:
        mask: Any = self.ask() if self.ask else info.get("action_mask")
        if mask is None and ended:  # nothing acts on it
            mask = np.ones(self.size)
        if mask is None:
            raise InputError('action_mask=env needs an action_masks() method or info["action_mask"].')
        in_parts = isinstance(mask, tuple | list) and len(mask) > 0 and np.ndim(mask[0]) > 0
        allowed = np.concatenate([np.ravel(part) for part in mask]) if in_parts else np.ravel(mask)
        if allowed.size != self.size:
            raise InputError(f"The env's action mask has {allowed.size} entries, and its actions need {self.size}.")
        return {"action_mask": (allowed != 0).astype(np.int8), "observation": observation}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._masked(observation, info), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._masked(observation, info, terminated or truncated), reward, terminated, truncated, info


def _mask_size(space: spaces.Space[Any]) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_mask_size, space.values() if isinstance(space, spaces.Dict) else space.spaces))
    if isinstance(space, spaces.MultiBinary):
        return 2 * int(np.prod(space.shape))
    return int(np.sum(getattr(space, "nvec", getattr(space, "n", 0))))
