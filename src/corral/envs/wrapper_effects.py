"""Finds out what one wrapper does to observations and rewards: by its class, or by giving it test values."""

import copy
import math
import re
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.envs.adapters.foreign import descends_from

OBSERVATIONS, REWARDS = "observations", "rewards"

_NORMALIZER_CLASSES = {OBSERVATIONS: "NormalizeObservation", REWARDS: "NormalizeReward"}
_MEAN_ATTRIBUTE = re.compile(r"_*((obs?|observation|state|running)_)?_*(mean|mu|M)_?")
_LARGEST_TESTED_OBSERVATION = 2**15
_TEST_STEPS, _COMPARED_STEPS = 64, 16
_SMALL, _LARGE = 0.25, 1e4
_TEST_VALUES = np.array([-_LARGE, -_SMALL, 0, _SMALL, _LARGE])


def copy_wrapper(layer: Any, **changes: Any) -> Any:
    """A shallow copy. `copy.copy` would use pickling hooks and `__getattr__`, which wrappers pass on to their env."""
    copied = object.__new__(type(layer))
    vars(copied).update(vars(layer), **changes)
    return copied


def normalized_parts(layer: Any) -> set[str]:
    """What this one wrapper normalises by running statistics: `observations`, `rewards`, both or neither."""
    if descends_from(layer, "stable_baselines3", "VecNormalize"):
        return {part for part, is_on in ((OBSERVATIONS, layer.norm_obs), (REWARDS, layer.norm_reward)) if is_on}
    for part, name in _NORMALIZER_CLASSES.items():
        if descends_from(layer, "gym", name) or descends_from(layer, "gymnasium", name):
            return {part}
    if isinstance(layer, gymnasium.Wrapper) and _looks_like_normalizer(layer):
        try:
            return _normalized_in_trial(layer)
        except Exception:  # it needs its real env, so it does more than normalise
            return set()
    return set()


def _looks_like_normalizer(layer: gymnasium.Wrapper[Any, Any, Any, Any]) -> bool:
    """Whether it keeps a mean and the observation's shape. Other wrappers are spared the trial, which runs them."""
    own = [value for value in vars(layer).values() if value is not layer.env]
    names = (name for holder in (layer, *own) for name in getattr(holder, "__dict__", ()))
    if not any(isinstance(name, str) and _MEAN_ATTRIBUTE.fullmatch(name) for name in names):
        return False
    shape = layer.env.observation_space.shape
    return bool(shape and shape == layer.observation_space.shape and math.prod(shape) <= _LARGEST_TESTED_OBSERVATION)


def _normalized_in_trial(layer: Any) -> set[str]:
    """Tests a user's own wrapper. One that only normalises gives the same output whatever the units of its input."""
    generator = np.random.default_rng(0)
    observations = generator.normal(size=(_TEST_STEPS, *layer.env.observation_space.shape))
    rewards = generator.normal(size=_TEST_STEPS)
    plain, scaled = _play(layer, observations, rewards), _play(layer, 20 * observations + 50, 20 * rewards)
    parts = set()
    for part, values in ((OBSERVATIONS, observations), (REWARDS, rewards)):
        given = values[-_COMPARED_STEPS:]
        follows_input = plain[part].shape == given.shape and np.corrcoef(plain[part].flat, given.flat)[0, 1] > 0.95
        if follows_input and np.allclose(plain[part], scaled[part], atol=0.05):
            parts.add(part)
        elif not np.allclose(plain[part], given, atol=1e-4):
            return set()
    return parts


def _play(layer: Any, observations: Array, rewards: Array) -> dict[str, Array]:
    """The last outputs of a copy of the wrapper, when it is put on an env that returns these values."""
    scripted = _ScriptedEnv(layer.env, observations, rewards)
    copied = copy_wrapper(layer, **copy.deepcopy(vars(layer), {id(layer.env): scripted}))
    copied.reset()
    steps = [copied.step(scripted.action)[:2] for _ in rewards][-_COMPARED_STEPS:]
    return {OBSERVATIONS: np.array([step[0] for step in steps]), REWARDS: np.ravel([step[1] for step in steps])}


class _ScriptedEnv(gymnasium.Env[Any, Any]):
    def __init__(self, env: Any, observations: Array, rewards: Array) -> None:
        self.observation_space, self.action_space = env.observation_space, copy.deepcopy(env.action_space)
        self.action = self.action_space.sample()
        self._first, self._steps = observations[0], zip(observations, rewards, strict=True)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._first.copy(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if action is not self.action:
            raise ValueError("The wrapper changes actions.")
        observation, reward = next(self._steps)
        return observation.copy(), float(reward), False, False, {}


def rescaling_limit(layer: Any, part: str) -> float | None:
    """Tests a wrapper that lies above a normaliser, and so would see raw values once the normaliser is removed.

    Args:
        layer: The wrapper.
        part: `observations` or `rewards`, whichever is normalised beneath it.

    Returns:
        None if the wrapper passes values on, and can stay. If it only clips, scales or squashes each value, it can be
        removed too: the result is then the limit to which it clips, or infinity.

    Raises:
        InputError: It changes the values in any other way.
    """
    function, shape = _value_function(layer, part)
    if function is None:
        return None
    # Neighbouring entries get different values, which reveals a wrapper that mixes them.
    ranks = (np.arange(len(_TEST_VALUES))[:, None] + np.arange(math.prod(shape))) % len(_TEST_VALUES)
    given = _TEST_VALUES[ranks].reshape(len(_TEST_VALUES), *shape)
    try:
        lowest, highest, *outputs = (
            np.asarray(function(values.copy()[()]), float)
            for values in (np.full(shape, -_LARGE), np.full(shape, _LARGE), *given)
        )
        found = np.stack(outputs)
    except Exception:  # it needs more than a value, so it is not a plain function of one
        return None
    if np.isclose(lowest, -_LARGE, 0.01).any() and np.isclose(highest, _LARGE, 0.01).any():
        return None
    if found.shape == given.shape:
        limit = float(found.max())
        if limit > _SMALL and np.allclose(found, given.clip(-limit, limit)):
            return limit
        in_order = np.take_along_axis(found.reshape(ranks.shape), ranks.argsort(axis=0), axis=0)
        # Adding a constant to rewards changes the task, since it favours long or short episodes.
        if (np.diff(in_order, axis=0) > 0).all() and not (part == REWARDS and found[given == 0].any()):
            return math.inf
    raise InputError(
        f"The wrapper {type(layer).__name__} changes {part} that another wrapper has normalised, so Corral cannot "
        "replace the normaliser. Remove the normaliser, as Corral normalises by itself, "
        "or set replace_normalizers=false."
    )


def _value_function(layer: Any, part: str) -> tuple[Callable[[Any], Any] | None, tuple[int, ...]]:
    """The method through which a wrapper changes observations or rewards, and the shape that it takes."""
    is_batched = hasattr(layer, "single_observation_space")
    name = part if is_batched else part.removesuffix("s")
    function = getattr(layer, name) if callable(getattr(type(layer), name, None)) else None
    if part == REWARDS:
        return function, (layer.num_envs,) if is_batched else ()
    if function is None or type(layer).__name__ in ("DelayObservation", "FrameStack"):  # these return earlier values
        return None, ()
    return function, layer.env.observation_space.shape or ()
