"""Takes the wrappers that keep running statistics out of an env, so that the policy can do their work.

Statistics inside an env never reach the policy file, differ from copy to copy, and start again or drift in every
evaluation. The user's objects are not changed: the layers above a normaliser are copied. The exception is an env in a
subprocess of the user's vector env, which can only be changed in place.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import vector

from corral.core.errors import InputError
from corral.envs.engine.envs import Envs
from corral.envs.subprocess_envs import apply_to_envs, call_method, has_subprocesses
from corral.envs.wrapper_effects import OBSERVATIONS, REWARDS, copy_wrapper, normalized_parts, rescaling_limit

_INNER_ATTRIBUTES = ("env", "venv", "foreign")
_CLIP_SETTINGS = {OBSERVATIONS: "clip_obs", REWARDS: "clip_reward"}
_WRAPPERS = {
    OBSERVATIONS: (gymnasium.wrappers.NormalizeObservation, vector.NormalizeObservation),
    REWARDS: (gymnasium.wrappers.NormalizeReward, vector.NormalizeReward),
}
_METADATA_KEY = "replaced_normalizers"
_ORIGINAL = "_with_normalizers"


@dataclass
class Replaced:
    """The work that removed wrappers leave to the policy and the learner."""

    observations: bool = False
    rewards: bool = False
    limits: dict[str, float] = field(default_factory=dict)  # by the name of the setting

    @classmethod
    def of(cls, envs: Envs | gymnasium.Env[Any, Any]) -> "Replaced":
        observations, rewards, limits = envs.metadata.get(_METADATA_KEY, (False, False, ()))
        return cls(observations, rewards, dict(limits))

    @property
    def parts(self) -> list[str]:
        return [part for part in _CLIP_SETTINGS if getattr(self, part)]


def without_normalizers(env: Any) -> Any:
    """A wrapper for `make`. An env that has no normaliser comes back as it is."""
    replaced = Replaced()
    raw, _ = _rebuild(env, replaced)
    if raw is not env:
        vars(raw)[_ORIGINAL] = env  # some vector wrappers close their env when they are garbage collected
        lines = [f"its wrapper that normalises {part} is left out, and Corral does that" for part in replaced.parts]
        raw.metadata = {
            **raw.metadata,
            "plan": [*raw.metadata.get("plan", ()), *lines],
            _METADATA_KEY: (replaced.observations, replaced.rewards, tuple(replaced.limits.items())),
        }
    return raw


def check_no_normalizer(envs: Envs) -> None:
    """Refuse envs that normalise observations and are open already, since no wrapper can be taken from those."""
    if has_normalizer(envs, OBSERVATIONS):
        raise InputError(
            f"{envs.name} was opened by corral.make with a wrapper that normalises observations, whose statistics "
            "are not the policy's. Pass the env and its wrappers themselves, or leave that wrapper out."
        )


def has_normalizer(envs: Envs, part: str) -> bool:
    if _METADATA_KEY in envs.metadata:
        return False
    return _normalizes(part, envs.engine.batched_env) or any(envs.is_wrapped(kind, 0)[0] for kind in _WRAPPERS[part])


def _normalizes(part: str, layer: Any) -> bool:
    ask = functools.partial(_normalizes, part)
    if has_subprocesses(layer):
        return _may_normalize(layer) and any(apply_to_envs(layer, ask))
    inner = _members(layer) or [vars(layer)[name] for name in _INNER_ATTRIBUTES if _wraps(layer, name)]
    return part in normalized_parts(layer) or any(map(ask, inner))


def _rebuild(layer: Any, replaced: Replaced) -> tuple[Any, set[str]]:
    """Return the layer with no normaliser beneath it, and which of its outputs were normalised before.

    Args:
        layer: An env, a batch of envs or a wrapper.
        replaced: Collects what the removed wrappers did.
    """
    attributes = getattr(layer, "__dict__", {})
    if members := _members(layer):
        rebuilt = [_rebuild(member, replaced) for member in members]
        parts = set[str]().union(*(parts for _, parts in rebuilt))
        return (copy_wrapper(layer, envs=[member for member, _ in rebuilt]) if parts else layer), parts
    name = next((name for name in _INNER_ATTRIBUTES if _wraps(layer, name)), None)
    if name is None:
        parts = _remove_in_subprocesses(layer, replaced) if has_subprocesses(layer) else set()
        return (_pass_through(layer) if parts else layer), parts

    inner, parts = _rebuild(attributes[name], replaced)
    if own := normalized_parts(layer):
        for part in own:
            setattr(replaced, part, True)
            if isinstance(limit := attributes.get(_CLIP_SETTINGS[part]), int | float) and limit > 0:
                replaced.limits[_CLIP_SETTINGS[part]] = min(float(limit), 1e30)
        return _pass_through(inner), parts | own
    if not parts:
        return layer, parts
    for part in parts:
        if limit := rescaling_limit(layer, part):
            if math.isfinite(limit):
                replaced.limits[_CLIP_SETTINGS[part]] = limit
            return _pass_through(inner), parts
    return copy_wrapper(layer, **{name: inner}), parts


def _members(batch: Any) -> list[Any]:
    """The single envs of a `SyncVectorEnv`, a `DummyVecEnv` or the like."""
    members = getattr(batch, "__dict__", {}).get("envs")
    return members if isinstance(members, list) and members and hasattr(members[0], "step") else []


def _wraps(layer: Any, name: str) -> bool:
    """An env's own `env` attribute may be anything, such as a game that it drives, so only wrappers count."""
    if name not in getattr(layer, "__dict__", {}):
        return False
    return name == "foreign" or any(kind.__name__.endswith("Wrapper") for kind in type(layer).__mro__)


def _pass_through(inner: Any) -> Any:
    """Gymnasium's envs get a new outer layer, which can take metadata of its own. The others have their adapter."""
    if isinstance(inner, gymnasium.Env):
        return gymnasium.Wrapper(inner)
    return VectorWrapper(inner) if isinstance(inner, gymnasium.vector.VectorEnv) else inner


def _may_normalize(batch: Any) -> bool:
    """A quick test of the envs in subprocesses, which spares most of them from importing Corral."""
    return any(any(call_method(batch, "has_wrapper_attr", name)) for name in ("obs_rms", "return_rms", _ORIGINAL))


def _remove_in_subprocesses(batch: Any, replaced: Replaced) -> set[str]:
    if not _may_normalize(batch):
        return set()
    parts = set[str]()
    for found in apply_to_envs(batch, _remove_in_place):
        parts.update(found.parts)
        replaced.limits |= found.limits
    for part in parts:
        setattr(replaced, part, True)
    return parts


def _remove_in_place(env: gymnasium.Env[Any, Any]) -> Replaced:
    """The subprocess holds on to the outermost wrapper, so that object becomes a plain wrapper on the raw env."""
    original = copy_wrapper(env)
    if (raw := without_normalizers(original)) is not original:
        vars(env).clear()
        env.__class__ = gymnasium.Wrapper
        vars(env).update(vars(gymnasium.Wrapper(raw)))
    return Replaced.of(env)
