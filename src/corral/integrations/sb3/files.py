"""Reads SB3's model zip and `vecnormalize.pkl` as data, within limits, and without SB3."""

import base64
import io
import json
import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from corral.core.errors import InputError
from corral.core.space_json import MAX_ELEMENTS
from corral.core.spaces import Array, Layout, Space
from corral.integrations.sb3.inert_pickle import StandIn, read_pickle, to_array, to_dtype

MAX_DATA_BYTES = 2**28  # the model's description, and vecnormalize.pkl; both hold a batch of observations
MAX_WEIGHT_BYTES = 2**30
_POLICIES = {
    f"{module}.{prefix}{kind}": "ppo"
    for module, prefixes in (
        ("stable_baselines3.common.policies", ("", "MultiInput")),
        ("sb3_contrib.common.recurrent.policies", ("Recurrent", "RecurrentMultiInput")),
    )
    for prefix in prefixes
    for kind in ("ActorCriticPolicy", "ActorCriticCnnPolicy")
} | {
    f"{'sb3_contrib' if algo == 'tqc' else 'stable_baselines3'}.{algo}.policies.{kind}Policy": algo
    for algo in ("dqn", "sac", "td3", "tqc")  # DDPG has the policy of TD3
    for kind in (algo.upper(), "Cnn", "MultiInput")
}
_IMPORTED = "PPO, A2C, RecurrentPPO, DQN, SAC, TD3, DDPG and TQC"
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, AssertionError, OverflowError, RuntimeError)
_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, pickle.UnpicklingError)


@dataclass(frozen=True)
class SavedModel:
    algo: str
    observation_space: Space  # as the network sees it: stacked, and images with channels first
    action_space: Space
    options: dict[str, Any]  # its policy_kwargs
    weights: dict[str, Tensor]
    use_sde: bool
    sde_sample_freq: int
    steps: int
    latest: dict[str, Array]  # by key, each env's latest observation as the network saw it
    raw_latest: dict[str, Array]  # SB3's `_last_original_obs`
    exploration_rate: float


@dataclass(frozen=True)
class Moments:
    mean: Array
    variance: Array  # with the epsilon added
    count: float


@dataclass(frozen=True)
class SavedNormalizer:
    observation_space: Space
    moments: dict[str, Moments]  # by key; the key is empty where the space is no Dict
    clip: float
    scales_rewards: bool
    latest: dict[str, Array]  # by key, each env's latest raw observation


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (*_MALFORMED, *_DAMAGED) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is damaged or is not {kind}: {reason.rstrip('.')}.") from None


def read_model(path: Path) -> SavedModel:
    with _reading(path, "an SB3 model"), zipfile.ZipFile(path) as archive:
        data = json.loads(_member(archive, "data", MAX_DATA_BYTES))

        def entry(key: str) -> Any:
            is_pickled = isinstance(data[key], dict) and ":serialized:" in data[key]
            return read_pickle(base64.b64decode(data[key][":serialized:"])) if is_pickled else data[key]

        if (policy := entry("policy_class").name) not in _POLICIES:
            name = "a class of its own" if policy.startswith("cloudpickle") else policy
            raise InputError(f"its policy is {name}. Corral imports those of {_IMPORTED}.")
        return SavedModel(
            _POLICIES[policy],
            _to_space(entry("observation_space")),
            _to_space(entry("action_space")),
            dict(entry("policy_kwargs").items()),
            _read_weights(_member(archive, "policy.pth", MAX_WEIGHT_BYTES)),
            bool(data.get("use_sde")),
            int(data.get("sde_sample_freq", -1)),
            int(to_array(entry("num_timesteps"))),
            _to_observations(entry("_last_obs") if "_last_obs" in data else None),
            _to_observations(entry("_last_original_obs") if "_last_original_obs" in data else None),
            float(to_array(entry("exploration_rate"))) if "exploration_rate" in data else 0.0,
        )


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    """Also from inside a folder, as after unpacking the zip and packing it again."""
    found = [info for info in archive.infolist() if info.filename.rpartition("/")[2] == name]
    if len(found) != 1:
        raise ValueError(f"it has {len(found) or 'no'} files named {name}")
    if found[0].file_size > limit:
        raise InputError(f"its {name} is larger than the limit of {limit:,} bytes.")
    if found[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it has an unusual compression")  # the others unpack with no bound on memory
    with archive.open(found[0]) as file:
        return file.read(found[0].file_size)


def _read_weights(data: bytes) -> dict[str, Tensor]:
    too_large = InputError(f"its weights are larger than the limit of {MAX_WEIGHT_BYTES:,} bytes.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(info.file_size for info in archive.infolist()) > MAX_WEIGHT_BYTES:
            raise too_large
    try:
        weights = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # PyTorch's own message advises loading it unsafely
        raise ValueError("policy.pth holds more than tensors") from None
    if not all(isinstance(name, str) and isinstance(value, Tensor) for name, value in weights.items()):
        raise ValueError("policy.pth holds more than tensors")
    if 4 * sum(value.numel() for value in weights.values()) > MAX_WEIGHT_BYTES:
        raise too_large
    for name, value in weights.items():
        if not value.isfinite().all():
            raise InputError(f"its {name} holds NaN or infinity.")
    return {name: value.float() for name, value in weights.items()}


def read_normalizer(path: Path) -> SavedNormalizer:
    with _reading(path, "a saved VecNormalize"):
        with path.open("rb") as file:
            data = file.read(MAX_DATA_BYTES + 1)
        if len(data) > MAX_DATA_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_DATA_BYTES:,} bytes.")
        saved = read_pickle(data)
        if not isinstance(saved, StandIn) or saved.short_name != "VecNormalize":
            raise ValueError(f"it holds {saved if isinstance(saved, StandIn) else type(saved).__name__}")
        state = saved.state
        space, moments = _to_space(state["observation_space"]), {}
        if state["norm_obs"]:
            by_key = _items(state["obs_rms"]) if isinstance(space, spaces.Dict) else {"": state["obs_rms"]}
            keys = state.get("norm_obs_keys") or by_key
            for leaf in Layout(space).leaves:
                if leaf.name in keys:
                    moments[leaf.name] = _to_moments(by_key[leaf.name].state, state["epsilon"], leaf.shape)
        clip = min(float(to_array(state["clip_obs"])), float(np.finfo(np.float32).max))
        return SavedNormalizer(space, moments, clip, bool(state["norm_reward"]), _to_observations(state.get("old_obs")))


def _to_observations(saved: Any) -> dict[str, Array]:
    if saved is None:
        return {}
    is_dict = isinstance(saved, dict) or (isinstance(saved, StandIn) and saved.short_name == "OrderedDict")
    return {key: to_array(value) for key, value in (_items(saved) if is_dict else {"": saved}).items()}


def _to_moments(state: Mapping[str, Any], epsilon: Any, shape: tuple[int, ...]) -> Moments:
    mean, variance = (to_array(state[key]).astype(np.float64).reshape(shape) for key in ("mean", "var"))
    variance = variance + float(to_array(epsilon))
    if not (np.isfinite(mean).all() and (variance > 0).all()):
        raise ValueError("its statistics are not finite and positive")
    return Moments(mean, variance, float(to_array(state["count"])))


def _items(mapping: Any) -> dict[str, Any]:
    return dict(mapping.items if isinstance(mapping, StandIn) else mapping.items())  # an OrderedDict or a dict


def _to_space(saved: StandIn) -> Space:
    """Gymnasium's and gym's spaces are stored alike. SB3 nests no deeper than one Dict."""
    children = _items(saved.state["spaces"]) if saved.short_name == "Dict" else {"": saved}
    leaves, elements = [], 0
    for key, child in children.items():
        if not isinstance(key, str):
            raise ValueError("a Dict space has a key that is no text")
        shape = tuple(int(to_array(size)) for size in child.state.get("_shape", child.state.get("shape")) or ())
        elements += abs(math.prod(shape[:32]))
        if elements > MAX_ELEMENTS or len(shape) > 32:
            raise InputError(f"a space has more than the limit of {MAX_ELEMENTS:,} elements.")
        leaves.append((key, _to_leaf(child.short_name, child.state, shape)))
    return spaces.Dict(leaves) if saved.short_name == "Dict" else leaves[0][1]


def _to_leaf(kind: str, state: Mapping[str, Any], shape: tuple[int, ...]) -> Space:
    def array(key: str) -> Array:
        return to_array(state[key]).reshape(shape).copy()

    if "start" in state and array("start").any():
        raise InputError(f"its {kind} space does not start at 0, which SB3 overlooks.")
    match kind:
        case "Box":
            return spaces.Box(array("low"), array("high"), shape, to_dtype(state["dtype"]).type)
        case "Discrete":
            return spaces.Discrete(int(array("n")))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(array("nvec"))
        case "MultiBinary":
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    raise InputError(f"it has a {kind} space, which SB3's own policies do not take.")
