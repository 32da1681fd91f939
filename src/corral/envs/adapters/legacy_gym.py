"""OpenAI's `gym`: the four-value step with its separate `seed`, and 0.26's five-value step."""

import inspect
import re
from importlib import import_module
from typing import Any

from gymnasium import spaces

from corral.core.errors import InputError, MissingExtraError
from corral.core.spaces import Space
from corral.envs.adapters.contract import Request
from corral.envs.adapters.foreign import ForeignEnv, descends_from
from corral.envs.unsized import Unsized


def is_gym_name(name: str) -> bool:
    return re.fullmatch(r"gym:.+-v\d+", name) is not None


def build_gym(request: Request) -> Any:
    try:
        gym = import_module("gym")
    except ModuleNotFoundError:
        raise MissingExtraError(f"{request.name} needs the old gym package. Run: pip install gym") from None
    kwargs = dict(request.kwargs)
    if request.render_mode and hasattr(gym.Env, "render_mode"):
        kwargs["render_mode"] = request.render_mode
    try:
        return gym.make(request.name.removeprefix("gym:"), **kwargs)
    except gym.error.UnregisteredEnv as error:
        raise InputError(f"gym has no such env. {error}") from None


def is_gym(env: Any) -> bool:
    return descends_from(env, "gym", "Env") or descends_from(getattr(env, "action_space", None), "gym")


def convert_space(space: Any, is_part: bool = False) -> Space:
    """Gymnasium's form of a `gym` space.

    Args:
        space: A `gym` space. A Gymnasium space comes back as it is.
        is_part: Whether it lies within another space. An unknown space is then left out, and not refused.
    """
    if isinstance(space, spaces.Space):
        return space
    if descends_from(space, "gym", "Box"):
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if descends_from(space, "gym", "Discrete"):
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if descends_from(space, "gym", "MultiDiscrete"):
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if descends_from(space, "gym", "MultiBinary"):
        return spaces.MultiBinary(space.n)
    if descends_from(space, "gym", "Tuple"):
        return spaces.Tuple(convert_space(child, True) for child in space.spaces)
    if descends_from(space, "gym", "Dict"):
        return spaces.Dict([(key, convert_space(child, True)) for key, child in space.spaces.items()])
    if is_part:
        return Unsized()
    raise InputError(
        f"Corral cannot take gym's {type(space).__name__} space. "
        "It takes Box, Discrete, MultiDiscrete and MultiBinary, in any nesting of Dict and Tuple."
    )


class LegacyGym(ForeignEnv):
    """A single `gym` env with Gymnasium's interface."""

    def __init__(self, env: Any) -> None:
        if descends_from(env, "gym", "VectorEnv"):
            raise InputError("Corral does not take gym's vector envs. Pass a function that builds one env.")
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)
        core = getattr(env, "unwrapped", env)
        self._reset_parameters = inspect.signature(core.reset).parameters
        self._render_takes_mode = hasattr(core, "render") and "mode" in inspect.signature(core.render).parameters
        metadata = getattr(env, "metadata", {})
        modes = list(metadata.get("render.modes") or metadata.get("render_modes") or ())
        frames_per_second = metadata.get("video.frames_per_second", metadata.get("render_fps"))
        self.metadata = {"render_modes": modes, "render_fps": frames_per_second}
        self.render_mode = getattr(env, "render_mode", None)
        if self._render_takes_mode and "rgb_array" in modes:  # the old API chooses at each call
            self.render_mode = "rgb_array"
        self.foreign = env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        arguments: dict[str, Any] = {"options": options} if options else {}
        if seed is not None:
            if "seed" not in self._reset_parameters and hasattr(self.foreign, "seed"):
                self.foreign.seed(seed)
            elif self._reset_parameters.keys() & {"seed", "kwargs"}:
                arguments["seed"] = seed
        result = self.foreign.reset(**arguments)
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space  # an observation can itself be a pair that ends in a dict
        last = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        return not (isinstance(last, spaces.Dict) and result[1].keys() == last.spaces.keys())

    def step(self, action: Any) -> Any:
        result = self.foreign.step(action)
        if len(result) == 5:
            return result
        observation, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated", False))
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        return self.foreign.render(mode="rgb_array") if self._render_takes_mode else self.foreign.render()
