"""The APIs of batched simulators that take and give PyTorch tensors, each behind the same `reset` and `step`."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.spaces import Space
from corral.envs.adapters.foreign import descends_from
from corral.envs.adapters.legacy_gym import convert_space
from corral.envs.completion import complete
from corral.envs.engine.faults import UnusableError
from corral.envs.engine.reach import reach_of
from corral.envs.engine.reset_rules import declared_rule
from corral.envs.engine.wrapper_chains import owner_of, wrapper_chain

Tensor = Any  # this package does not import PyTorch; a simulator that uses it already has


class TensorStep(NamedTuple):
    """The simulator may overwrite these in its next step."""

    observations: Any
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    extras: Mapping[str, Any]


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def attribute(env: Any, name: str, default: Any = None) -> Any:
    """Gymnasium's wrappers do not pass attributes on."""
    return getattr(owner_of(env, name), name, default)


class TensorApi:
    """Gymnasium's five values, as Isaac Lab and mjlab return them. The other APIs derive from this one."""

    can_reset = True
    notes: tuple[str, ...] = ()  # for the plan

    def __init__(self, env: Any) -> None:
        self.env, self.count = env, int(attribute(env, "num_envs"))

    def reset_rule(self) -> str | None:
        follows_isaac_lab = attribute(self.env, "episode_length_buf") is not None
        return declared_rule(self.env) or ("same_step" if follows_isaac_lab else None)

    def action_space(self) -> Space:
        if (single := attribute(self.env, "single_action_space")) is not None:
            return _as_gymnasium(single)
        return _one_of(_as_gymnasium(self.env.action_space), self.count)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Mapping[str, Any]]:
        complete(self.env)
        observations, extras = _values(self.env.reset(seed=seed, options=options), 2)
        return observations, extras

    def step(self, actions: Any) -> TensorStep:
        observations, rewards, terminated, truncated, extras = _values(self.env.step(actions), 5)
        terminated, truncated = self._flags(terminated), self._flags(truncated)
        if getattr(attribute(self.env, "cfg"), "is_finite_horizon", False):  # the time limit is part of the task
            terminated, truncated = terminated | truncated, truncated & False
        return TensorStep(observations, rewards, terminated, truncated, extras)

    def _flags(self, values: Any) -> Tensor:
        return sys.modules["torch"].as_tensor(values).reshape(self.count).bool()


class RslRlApi(TensorApi):
    """rsl_rl's `VecEnv`. Before its version 3, the groups other than `policy` are in `extras["observations"]`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.can_reset = hasattr(env, "reset")

    def reset_rule(self) -> str:
        return "same_step"

    def action_space(self) -> Space:
        """Its wrappers declare their safety limit, such as ±100, as bounds. Actions must not be scaled to those."""
        return spaces.Box(-np.inf, np.inf, (int(self.env.num_actions),))

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Mapping[str, Any]]:
        if options:
            raise InputError("An rsl_rl VecEnv takes no reset options.")
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        if self.can_reset:
            self.env.reset()
        found = self.env.get_observations()
        return self._grouped(*found) if isinstance(found, tuple) else found, {}

    def step(self, actions: Any) -> TensorStep:
        observations, rewards, dones, extras = _values(self.env.step(actions), 4)
        dones = self._flags(dones)
        # Some simulators refresh `time_outs` only in steps that end an episode.
        truncated = dones & (self._flags(extras["time_outs"]) if "time_outs" in extras else False)
        others = {key: value for key, value in extras.items() if key != "observations"}
        return TensorStep(self._grouped(observations, extras), rewards, dones & ~truncated, truncated, others)

    @staticmethod
    def _grouped(observations: Any, extras: Mapping[str, Any]) -> Any:
        has_groups = is_tensor(observations) and extras.get("observations")
        return {**extras["observations"], "policy": observations} if has_groups else observations


class VmasApi(TensorApi):
    """A VMAS scenario as one task, with a key for each agent. VMAS leaves the resets to its caller."""

    notes = ("one policy plays all the agents, for their mean reward",)

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if any(agent.adversary for agent in env.agents):
            raise InputError("This VMAS scenario has adversaries. Corral trains only those whose agents cooperate.")
        self._names = [agent.name for agent in env.agents]

    def reset_rule(self) -> str:
        return "same_step"

    def action_space(self) -> Space:
        each = (convert_space(self.env.get_agent_action_space(agent)) for agent in self.env.agents)
        return spaces.Dict(list(zip(self._names, each, strict=True)))

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Mapping[str, Any]]:
        if options:
            raise InputError("A VMAS env takes no reset options.")
        return self._by_name(self.env.reset(seed=seed)), {}

    def step(self, actions: Any) -> TensorStep:
        env = self.env
        observations, rewards, *flags, infos = env.step([actions[name] for name in self._names])
        terminated = env.scenario.done().clone() if len(flags) == 1 else flags[0]
        ended, extras = flags[0] | flags[-1], self._by_name(infos)
        if rows := ended.nonzero().flatten().tolist():
            extras["final_obs"] = self._by_name(observations)
            if len(rows) == self.count:
                env.reset(return_observations=False)
            else:
                for row in rows:
                    env.reset_at(row, return_observations=False)
            observations = env.get_from_scenario(True, False, False, False)[0]
        reward = sum(self._by_name(rewards).values()) / len(self._names)
        return TensorStep(self._by_name(observations), reward, terminated, ended & ~terminated, extras)

    def _by_name(self, values: Any) -> dict[str, Any]:
        return dict(values) if isinstance(values, dict) else dict(zip(self._names, values, strict=True))


def tensor_api_of(env: Any) -> TensorApi | None:
    """The API that this env would have, if it may be a tensor simulator. Only its observations can prove that."""
    if "torch" not in sys.modules or not hasattr(env, "step") or attribute(env, "num_envs") is None:
        return None
    if descends_from(env, "vmas", "Environment"):
        return VmasApi(env)
    if hasattr(env, "get_observations") and hasattr(env, "num_actions") and not hasattr(env, "single_action_space"):
        return RslRlApi(env)
    has_actions = attribute(env, "single_action_space") is not None or hasattr(env, "action_space")
    has_other_api = hasattr(env, "step_async") or descends_from(env, "corral") or descends_from(env, "gym")
    if has_other_api or not (has_actions and hasattr(env, "reset")):
        return None
    holds_tensors = any(is_tensor(x) for layer in wrapper_chain(env) for x in getattr(layer, "__dict__", {}).values())
    return TensorApi(env) if holds_tensors or attribute(env, "device") is not None or reach_of(env).uses_torch else None


def _values(result: Any, count: int) -> Any:
    if not isinstance(result, tuple | list) or len(result) != count:
        given = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise UnusableError(f"{given}, where its API has {count} values")
    return result


def _as_gymnasium(space: Any) -> Space:
    if descends_from(space, "mjlab", "Box"):
        return spaces.Box(np.full(space.shape, space.low, np.float32), np.full(space.shape, space.high, np.float32))
    return convert_space(space)


def _one_of(space: Space, count: int) -> Space:
    """One env's part of a batched space. A space that is not batched stays as it is."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _one_of(child, count)) for key, child in space.spaces.items()])
    if isinstance(space, spaces.MultiDiscrete) and len(space.nvec) == count:
        return space[0]
    if isinstance(space, spaces.Box) and len(space.shape) > 1 and space.shape[0] == count:
        return spaces.Box(space.low[0], space.high[0], dtype=space.low.dtype.type)
    return space
