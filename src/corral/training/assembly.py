"""Builds the parts of a run: the policy to start from, the envs and the agent, on this machine or on Ray."""

import functools
from typing import Any

import numpy as np
import torch

from corral.algorithms.registry import ALGORITHMS, AUTO, CLONER, DEFAULT_ALGORITHM, algorithm_for_acting, names_code
from corral.core.errors import InputError
from corral.data.actors import choose_actor
from corral.data.collector import Collector
from corral.data.local import LocalCollector
from corral.data.on_device import DeviceCollector
from corral.envs.adapters.tensors import tensor_device
from corral.envs.engine.envs import Envs
from corral.envs.fingerprint import Fingerprint
from corral.envs.multi_agent.joint import Roster
from corral.envs.multi_agent.views import roster_of
from corral.envs.resolve import tensor_env_count
from corral.integrations.minari.reading import read_demonstrations
from corral.integrations.ray.collector import RayCollector
from corral.integrations.ray.engine import RayEngine
from corral.nn.lineup import Lineup
from corral.nn.policy import Policy
from corral.runs import presets
from corral.runs.agent import Agent
from corral.runs.config import Config
from corral.runs.devices import why_rollouts_use_host
from corral.runs.multi_agent.seats import Seats
from corral.runs.multi_agent.sides import assign_policies, checked_sides, find_sides
from corral.runs.multi_agent.team import Team
from corral.runs.new_policy import complete_config, new_policy
from corral.runs.opening import open_envs, training_options
from corral.runs.storage import stored_config
from corral.runs.storage.loading import load

_EPISODES_FOR_A_RATING = 64  # against each opponent


def load_parent(given: Config, trust: bool) -> Policy | None:
    """The policy that `init_from` names, if any. Code that the user gives replaces the code that its file names."""
    if not given.init_from:
        return None
    encoder = given.encoder if isinstance(given.encoder, type) else None
    algo = given.algo if isinstance(given.algo, type) or names_code(given.algo) else None
    return load(given.init_from, trust, encoder=encoder, algo=algo)


def with_parents_settings(given: Config, parent: Policy) -> Config:
    """Where the user gave none. A run that starts from a clone goes on to learn from rewards."""
    inherited = dict(parent.settings)
    if _is_clone(parent):
        inherited["algo"] = DEFAULT_ALGORITHM
        if given.algo == AUTO or given.algorithm.learns_from_envs:
            inherited["normalize"] = parent.settings.normalizes_observations or "reward"
    return Config.parse(inherited | given.given() | ({"algo": inherited["algo"]} if given.algo == AUTO else {}))


def _is_clone(policy: Policy) -> bool:
    return ALGORITHMS.get(policy.settings.algo) is CLONER


def open_training_envs(given: Config, count: int | None = None) -> Envs:
    """Open them on this machine, or on Ray's workers. `count` replaces the algorithm's default number."""
    stored_config.without_credentials(given.given())  # from here on, no message shows them
    options, count = training_options(given) | {"seed": given.seed}, count or presets.default_env_count(given)
    if given.collector == "local":
        return _open_tensor_envs(given, options) or open_envs(options, given.action_mask, count)
    options |= {
        "algo": algorithm_for_acting(given.algo),
        "encoder": given.encoder,
        "encoder_kwargs": given.encoder_kwargs,
    }
    return RayEngine(given, options, functools.partial(open_envs, action_mask=given.action_mask), count).as_envs()


def _open_tensor_envs(given: Config, options: dict[str, Any]) -> Envs | None:
    """A tensor simulator may allow no second start, so it gets its large batch before it is known to be one."""
    is_free = not (given.n_envs or "num_envs" in given.env_kwargs or given.algorithm.off_policy)
    if not (is_free and (count := tensor_env_count(given.env))):
        return None
    if tensor_device(envs := open_envs(options, given.action_mask, count)):
        return envs
    envs.close()
    return None


def new_agent(given: Config, envs: Envs, device: torch.device, parent: Policy | None = None) -> Agent:
    """Fill in the defaults, and build the policy, the algorithm and the collector.

    Args:
        given: The user's settings.
        envs: From `open_training_envs`.
        device: The one that is available. With `device=auto`, a small MLP stays on the CPU.
        parent: A policy whose weights and statistics the new one starts from.
    """
    if roster := roster_of(envs):
        return _new_team(given, envs, roster, device, parent)
    for name in ("policies", "sides"):
        if getattr(given, name):
            raise InputError(f"The setting {name} needs an env with several agents, and {envs.name} has one.")
    return _new_learner(complete_config(given, envs, device), envs, device, parent)


def _new_team(given: Config, envs: Envs, roster: Roster, device: torch.device, parent: Policy | None) -> Team:
    if given.overlap is True or given.ray_overlap or given.demonstrations or not given.algorithm.learns_from_envs:
        raise InputError("overlap and demonstrations do not work with several agents.")
    names = assign_policies(roster, given.policies)
    sides = checked_sides(roster, given.sides) if given.sides else find_sides(envs, given)
    values = (
        given.given()
        | {"sides": sides, "overlap": False}
        | ({"action_mask": "env"} if roster.has_masks_in_info else {})
    )
    seats = {
        name: Envs(Seats(envs, [agent for agent in names if names[agent] == name], sides))
        for name in dict.fromkeys(names.values())
    }
    defaults = {"eval_episodes": _EPISODES_FOR_A_RATING} if len(sides) > 1 and not presets.family_of(given).name else {}
    config, members = complete_config(given.with_algorithm(defaults | values), next(iter(seats.values())), device), {}
    for number, (name, own) in enumerate(seats.items()):
        agent = next(agent for agent in names if names[agent] == name)
        start = (
            parent.lineup.policy_for(agent) if parent and parent.lineup and len(parent.lineup.policies) > 1 else parent
        )
        members[name] = _new_learner(
            config.model_copy(update={"seed": config.seed + number * 2**32, "collector": "local"}), own, device, start
        )
    lineup = Lineup(names, sides, {name: member.policy for name, member in members.items()})
    return Team(config.model_copy(update={"n_envs": envs.num_envs}), envs, members, lineup)


def _new_learner(config: Config, envs: Envs, device: torch.device, parent: Policy | None) -> Agent:
    policy, fast_paths = new_policy(config, envs, device, parent), (config.kernels, config.cuda_graphs)

    def new_collector(generator: np.random.Generator) -> Collector:
        if config.collector == "ray":
            return RayCollector(envs, policy, generator, *fast_paths)
        kind = LocalCollector if why_rollouts_use_host(config, envs, policy) else DeviceCollector
        return kind(envs, policy, choose_actor(policy, envs.num_envs, *fast_paths), generator)

    if demonstrations := read_demonstrations(config.demonstrations) if config.demonstrations else None:
        demonstrations.check_fit(policy)
    agent = Agent(config, envs, policy, new_collector, demonstrations)
    agent.algorithm.has_cloned = parent is not None and _is_clone(parent) and agent.algorithm.learns_from_envs
    return agent


def record_recipe(policy: Policy, config: Config, simulator: Fingerprint) -> None:
    """Give the policy the settings that rebuild its env, and refuse a network that no file could describe."""
    data = stored_config.to_data(config)
    for name in ("encoder_kwargs", *config.algorithm.network_settings):
        if not stored_config.is_saved(data[name]):
            raise InputError(f"{name} must be plain data, since the policy file stores it.")
    for one in policy.lineup.policies.values() if policy.lineup else [policy]:
        one.env, one.simulator = {name: data[name] for name in stored_config.RECIPE}, simulator
