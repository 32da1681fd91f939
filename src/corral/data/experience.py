"""Experience in the env's own terms, for users' code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.data.rollout import Rollout
from corral.envs.engine.envs import Envs


@dataclass(frozen=True)
class Experience:
    """Arrays of (steps, envs, ...). Observations and actions are raw, and nested like their spaces."""

    observations: Any
    actions: Any
    rewards: Array
    next_observations: Any  # where an episode ended, its last observation
    terminated: Array
    truncated: Array
    valid: Array  # false on filler steps and on steps lost to a crash
    has_final: Array  # false where the source hid the last observation; the one before stands in
    log_probs: Array | None  # these two are None for off-policy algorithms
    values: Array | None

    def __len__(self) -> int:
        return int(np.count_nonzero(self.valid))

    def __repr__(self) -> str:
        return "Experience(steps={}, envs={})".format(*self.valid.shape)


def record_experience(envs: Envs, rollout: Rollout, fill: Callable[[Callable[[], None]], None]) -> Experience:
    """`fill(after_step)` fills the rollout. That holds frames, so the raw values are copied after each step."""
    buffers, steps = envs.buffers, rollout.steps
    seen = envs.observation_layout.allocate(steps + 1, envs.num_envs)
    following = envs.observation_layout.allocate(steps, envs.num_envs)
    actions = envs.action_layout.allocate(steps, envs.num_envs)
    has_final = np.ones((steps, envs.num_envs), bool)
    for array, buffer in zip(seen, buffers.observations, strict=True):
        array[0] = buffer
    counter = iter(range(steps))

    def record() -> None:
        step = next(counter)
        ended = buffers.terminated | buffers.truncated
        has_final[step] = buffers.has_final | ~ended
        for array, buffer in zip(actions, buffers.actions, strict=True):
            array[step] = buffer
        for leaf, (observation, final) in enumerate(zip(buffers.observations, buffers.final_observations, strict=True)):
            seen[leaf][step + 1] = following[leaf][step] = observation
            following[leaf][step, ended] = final[ended]
            following[leaf][step, ~has_final[step]] = seen[leaf][step, ~has_final[step]]

    fill(record)
    return Experience(
        observations=envs.observation_layout.unflatten([array[:-1] for array in seen]),
        actions=envs.action_layout.unflatten(actions),
        rewards=rollout.rewards,
        next_observations=envs.observation_layout.unflatten(following),
        terminated=rollout.terminated,
        truncated=rollout.truncated,
        valid=rollout.valid,
        has_final=has_final,
        log_probs=None if rollout.finals else rollout.log_probs,
        values=None if rollout.finals else rollout.values[:-1],
    )
