"""Opens a run's envs and builds its agent, for sampling on this machine or on Ray."""

import functools

import numpy as np
import torch

from corral.algorithms.registry import algorithm_for_acting
from corral.data.actors import choose_actor
from corral.data.collector import Collector
from corral.data.local import LocalCollector
from corral.envs.engine.envs import Envs
from corral.integrations.ray.collector import RayCollector
from corral.integrations.ray.engine import RayEngine
from corral.nn.policy import Policy
from corral.runs import presets
from corral.runs.agent import Agent
from corral.runs.config import Config
from corral.runs.new_policy import complete_config, new_policy
from corral.runs.opening import open_envs, training_options
from corral.runs.storage.stored_config import (
    without_credentials,
)


def open_training_envs(given: Config) -> Envs:
    """Here, or on Ray's workers."""
    without_credentials(dict(given))  # from here on, no message shows them
    options, count = training_options(given) | {"seed": given.seed}, presets.default_env_count(given)
    if given.collector == "local":
        return open_envs(options, given.action_mask, count)
    options |= {
        "algo": algorithm_for_acting(given.algo),
        "encoder": given.encoder,
        "encoder_kwargs": given.encoder_kwargs,
    }
    return RayEngine(given, options, functools.partial(open_envs, action_mask=given.action_mask), count).as_envs()


def new_agent(given: Config, envs: Envs, device: torch.device, parent: Policy | None = None) -> Agent:
    """From the user's settings, the envs that they opened, the device on offer and any policy to start from."""
    config = complete_config(given, envs, device)
    policy, fast_paths = new_policy(config, envs, device, parent), (config.kernels, config.cuda_graphs)

    def new_collector(generator: np.random.Generator) -> Collector:
        if config.collector == "ray":
            return RayCollector(envs, policy, generator, *fast_paths)
        return LocalCollector(envs, policy, choose_actor(policy, envs.num_envs, *fast_paths), generator)

    return Agent(config, envs, policy, new_collector)
