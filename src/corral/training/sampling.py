"""Times a collector alone: the envs, the policy and the transfer to the learner, with no update."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from corral.core.cores import single_threaded_blas
from corral.integrations.ray.fragments import Fragment
from corral.nn.weights import to_arrays
from corral.runs.agent import Agent
from corral.runs.config import Config
from corral.runs.devices import choose_device
from corral.runs.preset_arguments import with_env_kwargs
from corral.training.assembly import new_agent, open_training_envs


class Sampling(NamedTuple):
    plan: list[str]
    rollout_steps: int
    steps_per_second: float
    bytes_per_step: float  # of the fragments that workers send back
    weight_bytes: int


def time_sampling(env: Any, seconds: float, settings: Mapping[str, Any]) -> Sampling:
    given = with_env_kwargs(Config.parse({**settings, "env": env}))
    given.check_algorithm()
    with open_training_envs(given) as envs, single_threaded_blas():
        agent = new_agent(given, envs, choose_device(given.device))
        agent.collect()  # compiles, and fills caches
        rate = sampling_rate(agent, seconds)
        fragment, steps = Fragment.of(agent.rollout), agent.rollout.valid.size
        size = sum(array.nbytes for array in (*fragment.arrays, *fragment.finals)) / steps
        weights = sum(array.nbytes for array in to_arrays(agent.policy).values())
        return Sampling([f"{envs.name} x {envs.num_envs}", *envs.plan], steps, rate, size, weights)


def sampling_rate(agent: Agent, seconds: float) -> float:
    steps, elapsed, started = 0, 0.0, time.perf_counter()
    while elapsed < seconds:
        steps += agent.collect()
        agent.envs.pop_episodes()
        elapsed = time.perf_counter() - started
    return steps / elapsed
