"""Takes the wrappers that keep running statistics out of an env, so that the policy can do their work.

Statistics inside an env never reach the policy file, differ from copy to copy, and start again or drift in every
evaluation. The wrappers are SB3's `VecNormalize`, and Gymnasium's and gym's `NormalizeObservation` and
`NormalizeReward`. The user's objects are not changed: the layers above a normaliser are copied.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector

from corral.core.errors import InputError
from corral.envs.adapters.foreign import descends_from
from corral.envs.engine.envs import Envs

_OBSERVATIONS, _REWARDS = "observations", "rewards"
_INNER_ATTRIBUTES = ("env", "venv", "foreign")
_CLIP_SETTINGS = {_OBSERVATIONS: "clip_obs", _REWARDS: "clip_reward"}
_METADATA_KEY = "replaced_normalizers"
_WAY_ON = "Remove the wrapper: Corral normalises by itself. Or set replace_normalizers=false."


@dataclass
class Replaced:
    """The work that removed wrappers leave to the policy and the learner."""

    observations: bool = False
    rewards: bool = False
    limits: dict[str, float] = field(default_factory=dict)  # by the name of the setting

    @classmethod
    def of(cls, envs: Envs) -> "Replaced":
        observations, rewards, limits = envs.metadata.get(_METADATA_KEY, (False, False, ()))
        return cls(observations, rewards, dict(limits))


def without_normalizers(env: Any) -> Any:
    """A wrapper for `make`. An env that has no normaliser comes back as it is."""
    replaced = Replaced()
    raw, _ = _rebuild(env, replaced)
    if raw is not env:
        vars(raw)["_with_normalizers"] = env  # some vector wrappers close their env when they are collected
        parts = [part for part in _CLIP_SETTINGS if getattr(replaced, part)]
        lines = [f"its wrapper that normalises {part} is left out, and Corral does that" for part in parts]
        raw.metadata = {
            **raw.metadata,
            "plan": [*raw.metadata.get("plan", ()), *lines],
            _METADATA_KEY: (replaced.observations, replaced.rewards, tuple(replaced.limits.items())),
        }
    return raw


def check_no_normalizer(envs: Envs) -> None:
    """For envs that are open already, from which no wrapper can be taken."""
    if _METADATA_KEY in envs.metadata:
        return
    batched, inside = envs.engine.batched_env, Replaced()
    if batched is not None:
        _rebuild(batched, inside)
    kinds = gymnasium.wrappers.NormalizeObservation, vector.NormalizeObservation
    if inside.observations or any(envs.is_wrapped(kind, 0)[0] for kind in kinds):
        raise InputError(
            f"{envs.name} was opened by corral.make with a wrapper that normalises observations, whose statistics "
            "are not the policy's. Pass the env and its wrappers themselves, or leave that wrapper out."
        )


def normalized_parts(layer: Any) -> set[str]:
    """What this one wrapper changes by running statistics: `observations`, `rewards`, both or neither."""
    if descends_from(layer, "stable_baselines3", "VecNormalize"):
        return {part for part, is_on in ((_OBSERVATIONS, layer.norm_obs), (_REWARDS, layer.norm_reward)) if is_on}
    names = {_OBSERVATIONS: "NormalizeObservation", _REWARDS: "NormalizeReward"}
    return {
        part for part, name in names.items() for package in ("gym", "gymnasium") if descends_from(layer, package, name)
    }


def _rebuild(layer: Any, replaced: Replaced) -> tuple[Any, set[str]]:
    """The layer with no normaliser beneath it, and the parts that used to leave it normalised."""
    attributes = getattr(layer, "__dict__", {})
    if isinstance(members := attributes.get("envs"), list) and members and hasattr(members[0], "step"):
        rebuilt = [_rebuild(member, replaced) for member in members]
        parts = set[str]().union(*(parts for _, parts in rebuilt))
        return (_copy(layer, envs=[member for member, _ in rebuilt]) if parts else layer), parts
    name = next((name for name in _INNER_ATTRIBUTES if _wraps(layer, name)), None)
    if name is None:
        _check_other_processes(layer)
        return layer, set()

    inner, parts = _rebuild(attributes[name], replaced)
    if own := normalized_parts(layer):
        for part in own:
            setattr(replaced, part, True)
            if limit := attributes.get(_CLIP_SETTINGS[part]):
                replaced.limits[_CLIP_SETTINGS[part]] = min(float(limit), 1e30)
        return _pass_through(inner), parts | own
    if not parts:
        return layer, parts
    for part in parts:
        if limit := _clipping_limit(layer, part):
            replaced.limits[_CLIP_SETTINGS[part]] = limit
            return _pass_through(inner), parts
    return _copy(layer, **{name: inner}), parts


def _wraps(layer: Any, name: str) -> bool:
    """An env's own `env` attribute may be anything, such as a game that it drives, so only wrappers count."""
    if name not in getattr(layer, "__dict__", {}):
        return False
    return name == "foreign" or any(kind.__name__.endswith("Wrapper") for kind in type(layer).__mro__)


def _copy(layer: Any, **changes: Any) -> Any:
    """`copy.copy` would go through pickling hooks and `__getattr__`, which wrappers pass on to their env."""
    copied = object.__new__(type(layer))
    vars(copied).update(vars(layer), **changes)
    return copied


def _pass_through(inner: Any) -> Any:
    """Gymnasium's envs get a new outer layer, which can take metadata of its own. The others have their adapter."""
    if isinstance(inner, gymnasium.Env):
        return gymnasium.Wrapper(inner)
    return VectorWrapper(inner) if isinstance(inner, gymnasium.vector.VectorEnv) else inner


def _clipping_limit(layer: Any, part: str) -> float | None:
    """The limit to which a wrapper clips normalised values, or None if it lets values through.

    CleanRL's scripts clip after each normaliser. Left in place, such a wrapper would clip the raw values.
    """
    function, shape = _value_function(layer, part)
    if function is None:
        return None
    try:
        given = np.stack([np.full(shape, value) for value in (-1e4, -0.25, 0.25, 1e4)])
        found = np.stack([np.asarray(function(values.copy()[()]), float) for values in given])
    except Exception:  # it needs more than a value, so it is no plain function of one
        return None
    limit = float(found.max())
    if found.shape == given.shape and 0.25 < limit < 1e4 and np.allclose(found, given.clip(-limit, limit)):
        return limit
    if np.isclose(found[0], -1e4, 0.01).any() and np.isclose(found[-1], 1e4, 0.01).any():
        return None
    raise InputError(
        f"The wrapper {type(layer).__name__} changes {part} that another has normalised, so Corral cannot take the "
        f"normaliser's place. {_WAY_ON}"
    )


def _value_function(layer: Any, part: str) -> tuple[Callable[[Any], Any] | None, tuple[int, ...]]:
    """The method through which a wrapper changes observations or rewards, and the shape that it takes."""
    is_batched = hasattr(layer, "single_observation_space")
    name = part if is_batched else part.removesuffix("s")
    function = getattr(layer, name) if callable(getattr(type(layer), name, None)) else None
    if part == _REWARDS:
        return function, (layer.num_envs,) if is_batched else ()
    if function is None or type(layer).__name__ in ("DelayObservation", "FrameStack"):  # these hold values back
        return None, ()
    return function, layer.env.observation_space.shape or ()


def _check_other_processes(batch: Any) -> None:
    if isinstance(batch, AsyncVectorEnv):
        normalizes = any(batch.call("has_wrapper_attr", "obs_rms"))
    elif descends_from(batch, "stable_baselines3", "SubprocVecEnv"):
        normalizes = any(batch.env_is_wrapped(gymnasium.wrappers.NormalizeObservation))
    else:
        return
    if normalizes:
        raise InputError(
            f"The envs inside {type(batch).__name__} normalise observations in their own processes, from where the "
            "statistics cannot reach the policy file. Pass the function that builds one env, "
            "and Corral will start workers of its own."
        )
