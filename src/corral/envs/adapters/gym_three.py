"""OpenAI's `gym3`: batched, with no reset, no seed, no truncation and no final observation."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from corral.core.errors import InputError
from corral.core.spaces import Array, Space, set_spaces
from corral.envs.adapters.foreign import descends_from
from corral.envs.engine.infos import batch_infos


def is_gym3(env: Any) -> bool:
    return descends_from(getattr(env, "ac_space", None), "gym3") and hasattr(env, "act")


def convert_type(kind: Any, is_action: bool) -> Space:
    if descends_from(kind, "gym3", "DictType"):
        return spaces.Dict([(key, convert_type(child, is_action)) for key, child in kind.items()])
    element, dtype = kind.eltype, np.dtype(kind.eltype.dtype_name)
    if descends_from(element, "gym3", "Real"):
        return spaces.Box(-np.inf, np.inf, kind.shape, dtype.type)
    if not kind.shape:
        return spaces.Discrete(element.n)
    if dtype == np.uint8 and element.n == 256 and not is_action:  # an image
        return spaces.Box(0, 255, kind.shape, np.uint8)
    return spaces.MultiDiscrete(np.full(kind.shape, element.n))


def _as_typed(value: Any, kind: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_typed(value[key], child) for key, child in kind.items()}
    return np.asarray(value, kind.eltype.dtype_name)


class Gym3(VectorEnv):
    """A gym3 env as a vector env.

    gym3 has no reset. Unless the env can be built again, episodes that are under way at a reset go on, unlogged.
    """

    def __init__(self, env: Any) -> None:
        self.foreign, self.num_envs = env, env.num
        set_spaces(self, convert_type(env.ob_space, is_action=False), convert_type(env.ac_space, is_action=True))
        self.render_mode = "rgb_array" if "rgb" in env.get_info()[0] else None
        self.metadata = {
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "render_modes": [self.render_mode] if self.render_mode else [],
            "reports_episodes": True,
            "seedable": False,
            "plan": ["gym3 has no truncation: every ending counts as a termination"],
        }
        self._returns, self._lengths = np.zeros(env.num), np.zeros(env.num, np.int64)
        self._whole = np.zeros(env.num, bool)  # whether each episode was seen from its first step
        self._build: Callable[[int], Any] | None = None

    def rebuild_with(self, build: Callable[[int], Any]) -> None:
        self._build, self.metadata["seedable"] = build, True

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise InputError("A gym3 env takes no reset options.")
        if seed is not None and self._build:
            self.close_extras()
            self.foreign = self._build(next(one for one in np.ravel(seed).tolist() if one is not None))
        _, observations, first = self.foreign.observe()
        self._whole[:] = first
        self._returns[:] = self._lengths[:] = 0
        return observations, self._info()

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        self.foreign.act(_as_typed(actions, self.foreign.ac_space))
        rewards, observations, first = self.foreign.observe()
        ended, info = np.array(first, bool), self._info()
        self._returns += rewards
        self._lengths += 1
        if ended.any():
            info["episode"] = {"r": self._returns.copy(), "l": self._lengths.copy()}
            info["_episode"] = ended & self._whole
            self._returns[ended] = self._lengths[ended] = 0
            self._whole |= ended
        return observations, rewards, ended, np.zeros_like(ended), info

    def _info(self) -> dict[str, Any]:
        infos = ({key: value for key, value in info.items() if key != "rgb"} for info in self.foreign.get_info())
        return batch_infos(dict(enumerate(infos)), self.num_envs)

    def render(self) -> tuple[Any, ...]:
        return tuple(self.render_envs(list(range(self.num_envs))))

    def render_envs(self, indices: list[int]) -> list[Any]:
        infos = self.foreign.get_info()
        return [np.array(infos[index]["rgb"]) if "rgb" in infos[index] else None for index in indices]

    def callmethod(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.foreign.callmethod(name, *args, **kwargs)

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.foreign, "close"):
            self.foreign.close()
