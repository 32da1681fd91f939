"""A batched simulator that takes and gives PyTorch tensors, as a vector env of arrays.

`step` serves all that works on arrays. A learner on the simulator's device calls `step_tensors` instead.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from corral.core.spaces import Array, Layout, Space, set_spaces
from corral.envs.adapters.tensor_apis import TensorApi, TensorStep, attribute, is_tensor, tensor_api_of
from corral.envs.engine.block import Info
from corral.envs.engine.endings import FINAL_OBSERVATION_KEYS
from corral.envs.engine.infos import PARTIAL_EPISODE
from corral.envs.engine.values import as_array
from corral.envs.engine.wrapper_chains import owner_of

_DEVICE_KEY = "tensor_device"
_SUMMARY_KEYS = ("log", "episode")  # of the extras: means over the episodes that ended last


def tensor_device(envs: Any) -> str | None:
    """Where these envs keep their tensors, if they are a tensor simulator. It holds under wrappers and in workers."""
    return (getattr(envs, "metadata", None) or {}).get(_DEVICE_KEY)


def adapt_tensors(env: Any) -> Any:
    """A `TensorEnv` if a reset shows this to be a batch of tensors, and otherwise the env itself."""
    if (api := tensor_api_of(env)) is None:
        return env
    observations = api.reset(None, None)[0]
    leaves = _leaves(observations)
    is_batch = bool(leaves) and all(is_tensor(leaf) and leaf.shape[:1] == (api.count,) for leaf in leaves)
    return TensorEnv(api, observations) if is_batch else env


class TensorEnv(VectorEnv):
    """Attributes that the adapter lacks are read and set on the simulator.

    Args:
        api: Steps the simulator.
        observations: Those of a reset. They give the space, unless the simulator declares one of Gymnasium's.
    """

    def __init__(self, api: TensorApi, observations: Any) -> None:
        env, self._api, self.num_envs = api.env, api, api.count
        self._torch, self.device = sys.modules["torch"], _leaves(observations)[0].device
        declared = attribute(env, "single_observation_space") if type(api) is TensorApi else None
        set_spaces(self, _observation_space(declared, observations), api.action_space())
        self._action_layout = Layout(self.single_action_space)
        self.render_mode = attribute(env, "render_mode")
        own = getattr(env, "metadata", None) or {}
        plan = [*own.get("plan", ()), f"a tensor simulator on {self.device}", *api.notes]
        self.metadata = {**own, "plan": plan, _DEVICE_KEY: str(self.device), "seedable": api.can_reset}
        self.metadata["render_modes"] = [self.render_mode] if self.render_mode else []
        if rule := api.reset_rule():
            self.metadata["autoreset_mode"] = AutoresetMode[rule.upper()]
        if isinstance(limit := attribute(env, "max_episode_length"), int | float):
            self.max_episode_steps = limit
        if hasattr(env, "get_state") and hasattr(env, "set_state"):
            self.get_state, self.set_state = self._get_state, self._set_state
        self._partial = np.zeros(api.count, bool)  # the episodes that did not begin at their first step
        self._takes_arrays: bool | None = None  # unknown until a step has worked
        self.foreign = env

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("foreign", "get_state", "set_state", "autoreset_mode"):
            raise AttributeError(name)
        return getattr(owner_of(self.foreign, name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "foreign" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(owner_of(self.foreign, name), name, value)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        first = None if seed is None else next(one for one in np.ravel(seed).tolist() if one is not None)
        is_whole_batch = "reset_mask" not in (options or {})
        with self._torch.no_grad():
            observations, extras = self._api.reset(first, options)
            ages = attribute(self.foreign, "episode_length_buf")
            if self._api.can_reset and is_whole_batch and is_tensor(ages):
                self._overwrite(ages, 0)  # some tasks stagger their episodes in a reset; evaluation needs whole ones
        if is_whole_batch:
            self._partial[:] = as_array(ages) != 0 if is_tensor(ages) else not self._api.can_reset
        return _to_arrays(observations), self.info_from(extras, np.zeros(self.num_envs, bool))

    def stagger_episodes(self, seed: int) -> None:
        """Start each env's clock at a random time, so that a short rollout sees all parts of an episode."""
        ages, limit = attribute(self.foreign, "episode_length_buf"), attribute(self.foreign, "max_episode_length")
        if is_tensor(ages) and limit is not None and np.isfinite(as_array(limit)).all():
            starts = (np.random.default_rng(seed).random(self.num_envs) * as_array(limit)).astype(np.int64)
            self._overwrite(ages, starts)
            self._partial[:] = True

    def _overwrite(self, tensor: Any, values: Any) -> None:
        with self._torch.inference_mode():  # the only mode that can change a tensor which was made in it
            tensor.copy_(self._torch.as_tensor(values))

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        leaves = (np.asarray(leaf) for leaf in self._action_layout.flatten(actions))
        tensors = [self._torch.tensor(leaf, device=self.device) for leaf in leaves]
        step = self.step_tensors([one.long() if one.dtype == self._torch.int32 else one for one in tensors])
        rewards, terminated, truncated = (np.array(_to_arrays(x)).reshape(self.num_envs) for x in step[1:4])
        info = self.info_from(step.extras, terminated | truncated)
        return _to_arrays(step.observations), rewards, terminated, truncated, info

    def step_tensors(self, actions: list[Any]) -> TensorStep:
        """Step with a tensor for each leaf of the action. Its extras must then go through `info_from`, in order."""
        with self._torch.no_grad():
            if self._takes_arrays is not None:
                return self._send(actions, self._takes_arrays)
            try:
                step, self._takes_arrays = self._send(actions, False), False
            except (TypeError, AttributeError) as error:  # it may give tensors and still take arrays
                try:
                    step, self._takes_arrays = self._send(actions, True), True
                except Exception:
                    raise error from None
            return step

    def _send(self, actions: list[Any], as_arrays: bool) -> TensorStep:
        step = self._api.step(self._action_layout.unflatten(_to_arrays(actions) if as_arrays else actions))
        lost = [key for key in FINAL_OBSERVATION_KEYS if key in step.extras and self._is_lost(step.extras[key], step)]
        return step._replace(extras={k: v for k, v in step.extras.items() if k not in lost}) if lost else step

    def _is_lost(self, finals: Any, step: TensorStep) -> bool:
        """Final observations that share memory with the new ones show the next episodes."""
        has_reset = self.metadata.get("autoreset_mode") is AutoresetMode.SAME_STEP
        return finals is None or (has_reset and not _addresses(finals).isdisjoint(_addresses(step.observations)))

    def info_from(self, extras: Mapping[str, Any], ended: Array) -> Info:
        """A step's info, as the engine reads it. `ended` marks the envs whose episodes ended in that step."""
        summaries = [key for key in _SUMMARY_KEYS if isinstance(extras.get(key), Mapping) and f"_{key}" not in extras]
        skipped = {*summaries, "time_outs", *(() if ended.any() else FINAL_OBSERVATION_KEYS)}  # stale
        info: Info = _to_arrays({key: value for key, value in extras.items() if key not in skipped})
        if ended.any():
            metrics: Info = {name: _mean(value) for key in summaries for name, value in extras[key].items()}
            if (self._partial & ended).any():
                metrics[PARTIAL_EPISODE] = np.where(self._partial, 1.0, np.nan)
                self._partial &= ~ended
            if metrics:
                info["episode_metrics"] = metrics | info.get("episode_metrics", {})
        return info

    def _get_state(self) -> dict[str, Any] | None:
        if not isinstance(state := self.foreign.get_state(), Mapping):
            return None

        def kind(value: Any) -> str:  # even a GPU's generator takes its state only from the CPU
            return "" if not is_tensor(value) else "cpu" if value.is_cpu and self.device.type != "cpu" else "tensor"

        own = {f"{kind(value)}/{key}": _to_arrays(value) for key, value in state.items()}
        return own | {"partial": self._partial.copy()}

    def _set_state(self, state: dict[str, Any]) -> None:
        self._partial[:], own, devices = state["partial"], {}, {"tensor": self.device, "cpu": "cpu"}
        for key, value in state.items():
            kind, is_own, name = key.partition("/")
            if is_own:
                own[name] = self._torch.tensor(value, device=devices[kind]) if kind else value
        self.foreign.set_state(own)

    def render(self) -> Any:
        return _to_arrays(self.foreign.render())

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.foreign, "close"):
            self.foreign.close()


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping | tuple):
        return [leaf for child in (value if isinstance(value, tuple) else value.values()) for leaf in _leaves(child)]
    return [value]


def _addresses(value: Any) -> set[int]:
    return {leaf.data_ptr() for leaf in _leaves(value) if is_tensor(leaf) and leaf.numel()}


def _to_arrays(value: Any) -> Any:
    """With a copy in place of each tensor, since the simulator may write over it."""
    if is_tensor(value):
        copy = value.detach().to("cpu", copy=True)
        return (copy.float() if copy.dtype == sys.modules["torch"].bfloat16 else copy).numpy()  # NumPy lacks that type
    if isinstance(value, Mapping):
        return {key: _to_arrays(child) for key, child in value.items()}
    return type(value)(map(_to_arrays, value)) if type(value) in (tuple, list) else value


def _mean(value: Any) -> float:
    array = np.asarray(_to_arrays(value))
    return float(array.mean()) if array.size and array.dtype.kind in "biuf" else np.nan


def _observation_space(declared: Any, observations: Any) -> Space:
    if not isinstance(declared, spaces.Space):
        return _space_of(observations)
    if isinstance(declared, spaces.Dict) and "policy" in declared.spaces and isinstance(observations, Mapping):
        # Isaac Lab's direct tasks may return groups that they do not declare, and rsl_rl uses those.
        others = [(key, _space_of(group)) for key, group in observations.items() if key not in declared.spaces]
        return spaces.Dict([*declared.spaces.items(), *others])
    return declared


def _space_of(observations: Any) -> Space:
    if isinstance(observations, Mapping):
        return spaces.Dict({key: _space_of(child) for key, child in observations.items()})
    if isinstance(observations, tuple):
        return spaces.Tuple(map(_space_of, observations))
    example = _to_arrays(observations[0])
    if example.dtype.kind in "fi":
        return spaces.Box(-np.inf, np.inf, example.shape, np.float64 if example.itemsize > 4 else np.float32)
    return spaces.Box(0, 1 if example.dtype == bool else 255, example.shape, np.uint8)
