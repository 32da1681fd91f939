"""PettingZoo's two APIs in the joint form."""

import functools
import pkgutil
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError, import_extra, suggestion
from corral.core.spaces import Layout, Space, bounds_of
from corral.envs.adapters.foreign import ForeignEnv
from corral.envs.engine.block import Info
from corral.envs.engine.faults import UnusableError
from corral.envs.engine.infos import episode_metrics
from corral.envs.multi_agent.joint import ACTS, LENGTH, RETURN, REWARD, STATE, TERMINATED, TRUNCATED, joint_spaces

MASK = "action_mask"
_NAMES = r"(pettingzoo|mpe2)(\.\w+)+_v\d+|(atari|butterfly|classic|mpe|sisl)/\w+[-_]v\d+"
_ONLY_CHECKING = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper")  # and slow, since each attribute passes them


def has_several_agents(env: Any) -> bool:
    return callable(getattr(env, "action_space", None)) and hasattr(env, "step") and hasattr(env, "observation_space")


def factory_in(module: ModuleType) -> Callable[..., Any] | None:
    """That of a module such as `tictactoe_v3`."""
    return getattr(module, "env", None) or getattr(module, "parallel_env", None)


def find_factory(name: str) -> Callable[..., Any] | None:
    """For a module of PettingZoo or mpe2, or an id in PettingZoo's registry. None for any other name."""
    if re.fullmatch(_NAMES, name):
        import_extra("pettingzoo", "pettingzoo")
        try:
            module = import_module(name if "." in name else "mpe2" if name.startswith("mpe/") else "pettingzoo")
        except ImportError as error:
            raise InputError(f"Cannot import {name}: {str(error).splitlines()[0]}.{_similar_module(name)}") from None
        if "." in name:
            return factory_in(module)
    pettingzoo = sys.modules.get("pettingzoo")
    for kind in ("aec", "parallel"):
        for known in getattr(pettingzoo, f"{kind}_registry", ()):
            if re.sub(r"_(?=v\d+$)", "-", name) in (known, known.rpartition("/")[2]):
                return functools.partial(pettingzoo.make, kind, known)  # type: ignore[union-attr]
    return None


def _similar_module(name: str) -> str:
    """The version at the end of a name changes often."""
    package = name.rpartition(".")[0]
    modules = pkgutil.iter_modules(getattr(sys.modules.get(package), "__path__", []))
    return suggestion(name, [other for module in modules if (other := f"{package}.{module.name}") != name])


def to_joint(env: Any, wants_state: bool = False) -> "JointEnv":
    """A turn-based env whose agents really move at once, as it declares, is stepped a whole cycle at a time."""
    env = env.aec_env if type(env).__name__ == "aec_to_parallel_wrapper" else env
    while type(env).__name__ in _ONLY_CHECKING:
        env = env.env
    if not hasattr(env, "possible_agents"):
        raise InputError(f"{type(env).__name__} needs possible_agents, the list of all agents that may ever take part.")
    if not hasattr(env, "last"):
        return ParallelAgents(env, wants_state)
    if getattr(env, "metadata", {}).get("is_parallelizable"):
        return ParallelAgents(import_module("pettingzoo.utils.conversions").aec_to_parallel_wrapper(env), wants_state)
    return AgentsInTurn(env, wants_state)


def _blank(space: Space) -> Any:
    """What an agent shows before it has joined."""
    layout = Layout(space)
    values = (np.clip(np.zeros(leaf.shape), *bounds_of(leaf.space)).astype(leaf.dtype) for leaf in layout.leaves)
    return layout.unflatten(list(values))


class JointEnv(ForeignEnv):
    """Its constructor resets the env once, to see whether its infos hold action masks."""

    def __init__(self, env: Any, wants_state: bool) -> None:
        self._agents = list(env.possible_agents)
        self._numbers = {agent: number for number, agent in enumerate(self._agents)}
        self._names = list(map(str, self._agents))
        self._status, self._returns = np.zeros((len(self._agents), 4)), np.zeros(len(self._agents))
        self._metrics, self._infos, self._steps, self._acting = dict[str, float](), Info(), 0, list[Any]()
        observed, acted = (list(map(space, self._agents)) for space in (env.observation_space, env.action_space))
        has_own_key = any(isinstance(one, spaces.Dict) and STATE in one.spaces for one in observed)
        self._wants_state = wants_state and not has_own_key
        infos = _infos_of_a_reset(env)
        mask = next((info[MASK] for info in infos.values() if isinstance(info, Mapping) and MASK in info), None)
        self._has_masks_in_info = mask is not None and not any(
            isinstance(one, spaces.Dict) and MASK in one.spaces for one in observed
        )
        if self._has_masks_in_info:
            sizes = (spaces.flatdim(space) for space in acted)
            observed = [
                spaces.Dict({"observation": one, MASK: spaces.MultiBinary(size)})
                for one, size in zip(observed, sizes, strict=True)
            ]
        self._blanks, self._action_spaces = list(map(_blank, observed)), acted
        self._shown = list(self._blanks)
        self.observation_space, self.action_space = joint_spaces(
            observed, acted, _state_space(env) if self._wants_state else None
        )
        self.render_mode = getattr(env, "render_mode", None)
        self.metadata = {
            **getattr(env, "metadata", {}),
            "joint_agents": self._names,
            "takes_turns": isinstance(self, AgentsInTurn),
            "has_masks_in_info": self._has_masks_in_info,
        }
        self.foreign = env

    @abstractmethod
    def _begin(self, seed: int | None, options: Info | None) -> None:
        """Reset the env, and call `_report` for each agent that must act."""

    @abstractmethod
    def _advance(self, actions: dict[Any, Any]) -> None:
        """Apply them, and call `_report` for each agent that must act or has ended."""

    def _report(
        self, agent: Any, observation: Any, reward: float, terminated: bool, truncated: bool, info: Any
    ) -> None:
        if (number := self._numbers.get(agent)) is None:
            raise UnusableError(f"the agent {agent!r}, which is not in possible_agents")
        has_ended, name = bool(terminated or truncated), self._names[number]
        if observation is not None and self._has_masks_in_info:
            mask = np.hstack(info[MASK]) if MASK in info else np.ones_like(self._blanks[number][MASK])
            observation = {"observation": observation, MASK: mask}
        if observation is not None:
            self._shown[number] = observation
        elif not has_ended:
            raise UnusableError(f"no observation for {name}")
        status = self._status[number]
        status[REWARD], status[TERMINATED], status[TRUNCATED], status[ACTS] = (
            reward,
            terminated,
            truncated,
            not has_ended,
        )
        if not has_ended:
            self._acting.append(agent)
        if info:
            self._infos[name] = info
            if has_ended:
                self._metrics |= {f"{name}/{key}": value for key, value in episode_metrics(info, False).items()}

    def _clear(self) -> None:
        self._status.fill(0)
        self._acting.clear()
        self._infos.clear()

    def _observation(self) -> dict[str, Any]:
        self._returns += self._status[:, REWARD]
        observation = {"agents": tuple(self._shown), "status": self._status.copy()}
        return observation | {STATE: self.foreign.state()} if self._wants_state else observation

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        self._clear()
        self._shown, self._metrics, self._steps = list(self._blanks), {}, 0
        self._returns.fill(0)
        self._begin(seed, options)
        if not self._acting:
            raise UnusableError("no agent that can act")
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        actions = {agent: action[self._numbers[agent]] for agent in self._acting}
        self._clear()
        self._advance(actions)
        self._steps += 1
        observation, info = self._observation(), dict(self._infos)
        if is_over := not self._acting:
            returns = {
                f"{name}/{RETURN}": total for name, total in zip(self._names, self._returns.tolist(), strict=True)
            }
            info["episode_metrics"] = self._metrics | returns | {LENGTH: self._steps}
        is_cut = is_over and bool(self._status[:, TRUNCATED].any())
        return (
            observation,
            float(self._status[:, REWARD].sum()) / len(self._agents),
            is_over and not is_cut,
            is_cut,
            info,
        )

    def render(self) -> Any:
        return self.foreign.render()

    def made_legal(self, action: Any) -> tuple[Any, ...]:
        """For those who try the env out at random: each choice that a mask forbids moves on to one that it allows."""
        legal = list(action)
        for number, (shown, space) in enumerate(zip(self._shown, self._action_spaces, strict=True)):
            if isinstance(shown, Mapping) and MASK in shown and isinstance(space, spaces.Discrete):
                allowed = np.flatnonzero(shown[MASK]) + space.start
                if len(allowed) and legal[number] not in allowed:
                    legal[number] = allowed[legal[number] % len(allowed)]
        return tuple(legal)


def _infos_of_a_reset(env: Any) -> Mapping[Any, Any]:
    result = env.reset()
    if hasattr(env, "last"):
        return dict(env.infos)
    if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(part, Mapping) for part in result)):
        raise InputError(f"{type(env).__name__}.reset must return the observations and the infos, as dicts by agent.")
    return dict(result[1])


def _state_space(env: Any) -> Space:
    try:
        shape = np.shape(env.state())
    except (AttributeError, NotImplementedError):
        raise InputError(f"critic_obs_keys={STATE} needs the env's state(), and it has none.") from None
    space: Space = getattr(env, "state_space", None) or spaces.Box(-np.inf, np.inf, shape)
    return space


class ParallelAgents(JointEnv):
    def __init__(self, env: Any, wants_state: bool) -> None:
        self._ended = set[Any]()  # those that the env still lists
        super().__init__(env, wants_state)

    def _begin(self, seed: int | None, options: Info | None) -> None:
        observations, infos = self.foreign.reset(seed=seed, options=options)
        self._ended.clear()
        for agent in self.foreign.agents:
            self._report(agent, observations.get(agent), 0.0, False, False, infos.get(agent, {}))

    def _advance(self, actions: dict[Any, Any]) -> None:
        observations, rewards, terminations, truncations, infos = self.foreign.step(actions)
        present = dict.fromkeys(self.foreign.agents)
        self._ended.intersection_update(present)
        for agent in actions | present:
            if agent not in self._ended:
                truncated = truncations.get(agent, False)
                terminated = terminations.get(agent, False) or not (truncated or agent in present)
                self._report(
                    agent, observations.get(agent), rewards.get(agent, 0.0), terminated, truncated, infos.get(agent, {})
                )
                if (terminated or truncated) and agent in present:
                    self._ended.add(agent)


class AgentsInTurn(JointEnv):
    def _begin(self, seed: int | None, options: Info | None) -> None:
        self.foreign.reset(seed=seed, options=options)
        self._find_next_mover()

    def _advance(self, actions: dict[Any, Any]) -> None:
        env, present = self.foreign, list(self.foreign.agents)
        env.step(*actions.values())
        for agent in present:
            if agent not in env.agents:  # it has left without the last turn that PettingZoo asks for
                reward = env._cumulative_rewards.get(agent, env.rewards.get(agent, 0.0))
                is_cut = bool(env.truncations.get(agent))
                self._report(agent, None, reward, not is_cut, is_cut, env.infos.get(agent, {}))
        self._find_next_mover()

    def _find_next_mover(self) -> None:
        """An agent that has ended gets one more turn, in which it learns so and passes None."""
        env = self.foreign
        while env.agents and not self._acting:
            if self._status[self._numbers.get(agent := env.agent_selection, 0), TERMINATED:ACTS].any():
                raise UnusableError(f"{agent!r} as the next agent after step(None), which should have removed it")
            self._report(agent, *env.last())
            if not self._acting:
                env.step(None)
