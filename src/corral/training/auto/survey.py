"""Lets an untrained policy play for a moment, to see what kind of task the simulator is."""

import math
import statistics
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from corral.algorithms.proposals import Survey
from corral.core import clock
from corral.core.cores import available_cores
from corral.core.errors import CorralError
from corral.core.load import starved_seconds
from corral.core.processes.system import CPU_TICK
from corral.core.seeding import Stream, derive_seeds
from corral.data.rollout import Rollout
from corral.envs.adapters.tensors import tensor_device
from corral.envs.goal_rewards import GoalRewards, goal_names
from corral.runs.agent import Agent
from corral.training.endless import declared_limit

_CHUNK = 8  # steps between two looks at the clock, unless they take long
_SHARE_OF_BUDGET = 0.03
_MOST_STEPS_EACH, _MOST_STEPS = 1024, 16_384
_TENSOR_STEPS_EACH = 64  # or a large batch would show only the first steps of its episodes
_ENOUGH_EPISODES, _ENOUGH_STEPS = 8, 256
_WAITING_STEPS_AT_ONCE = 16
_LEAST_WARM_UP_STEPS = 3


class _Timing(NamedTuple):
    wall: float
    cpu: float
    in_envs: float  # acting for a single env may take many times as long as a cheap simulator does
    steps: int


def survey_simulator(scout: Agent, steps: float, seconds: float) -> Survey:
    """Without a budget in time, nothing in the result depends on a timing.

    Args:
        scout: An untrained agent, which plays. Its steps do not count, and it must not train afterwards.
        steps: The budget in env steps, or infinity.
        seconds: The budget in time, or infinity.
    """
    envs, policy, count = scout.envs, scout.policy, scout.envs.num_envs
    in_all = max(_MOST_STEPS, _TENSOR_STEPS_EACH * count if tensor_device(envs) else 0)
    most = min(_MOST_STEPS_EACH * count, in_all, _SHARE_OF_BUDGET * steps)
    rollout, goals = Rollout(policy, _CHUNK if seconds == math.inf else 1, count), _GoalCheck(scout)
    rewards, lengths, limits, timings = [], list[int](), list[int](), list[_Timing]()
    played, terminates, deadline = 0, False, math.inf
    scout.collector.reset(derive_seeds(scout.config.seed, Stream.SURVEY, count))
    while True:
        timings.append(_timed_fill(scout, rollout))
        deadline = min(deadline, clock.now() + _SHARE_OF_BUDGET * seconds)  # from the end of the first step
        rewards.append(rollout.rewards[rollout.valid])
        terminates |= bool((rollout.terminated & rollout.valid).any())
        ended = [int(episode.length) for episode in envs.pop_episodes()]
        lengths += ended
        limits += ended if (rollout.truncated & rollout.valid).any() else []
        goals.check_latest_step()
        played = played + rollout.valid.size
        is_enough = len(lengths) >= _ENOUGH_EPISODES and played >= _ENOUGH_STEPS
        if is_enough or played >= most or clock.now() >= deadline:
            break
        if rollout.steps < _CHUNK and _CHUNK * timings[-1].wall < (deadline - clock.now()) / 4:
            rollout = Rollout(policy, _CHUNK, count)

    paid = np.concatenate(rewards) if any(map(len, rewards)) else np.zeros(1)
    survey = Survey(
        inputs=sum(math.prod(shape) for shape, _ in policy.preprocessor.frame_types),
        has_images=bool(policy.preprocessor.images),
        has_goals=goals.holds,
        continuous_actions=policy.coding.gaussians,
        discrete_actions=list(policy.coding.choice_sizes),
        n_envs=None,
        is_batched=envs.engine.description.batch_size is not None,
        episode_length=statistics.fmean(lengths) if lengths else played / count,
        terminates=terminates,
        reward_rate=1 - int(np.unique(paid, return_counts=True)[1].max()) / len(paid),
        lowest_reward=float(paid.min()),
        highest_reward=float(paid.max()),
        time_limit=declared_limit(envs) or max(limits, default=math.inf),
        steps=steps,
        tensor_device=tensor_device(envs),
    )
    if seconds == math.inf:
        return survey
    total = _Timing(*np.sum(timings[1:] or timings, axis=0).tolist())  # the first steps may load or compile
    parallel_steps = _parallel_steps(scout, total.wall, total.cpu)
    return replace(survey, seconds=seconds, step_seconds=total.in_envs / total.steps, parallel_steps=parallel_steps)


def _timed_fill(scout: Agent, rollout: Rollout) -> _Timing:
    scout.collector.pop_env_seconds()
    started, cpu_started = clock.now(), _computing_seconds()
    scout.collector.fill(rollout)
    wall, cpu = clock.now() - started, _computing_seconds() - cpu_started
    in_envs = min(scout.collector.pop_env_seconds(), wall)  # only the clock leaves out compilation
    return _Timing(wall, cpu, in_envs, rollout.valid.size)


def _computing_seconds() -> float:
    """With the time spent queueing for a core, so that a busy machine does not look like an env that waits."""
    return time.process_time() + starved_seconds()


def _parallel_steps(scout: Agent, wall: float, cpu: float) -> int:
    """Several envs were timed as they will run. One that steps in this process and uses little of a core waits."""
    config, cores = scout.config, available_cores()
    if scout.envs.num_envs > 1 or config.backend == "inline":
        return 1
    is_here = config.backend == "auto" and not (config.step_timeout or config.max_restarts or config.workers)
    return _WAITING_STEPS_AT_ONCE if is_here and cpu + CPU_TICK < wall / 4 else cores


class _GoalCheck:
    """Whether the env has goals, and a `compute_reward` that gives the rewards of the steps that were looked at."""

    def __init__(self, scout: Agent) -> None:
        envs, self.rewards = scout.envs, GoalRewards(scout.algorithm.run.compute_reward)
        names = goal_names([vector.leaf.name for vector in scout.policy.preprocessor.vectors]) or []
        leaves = zip(envs.observation_layout.leaves, envs.buffers.observations, strict=True)
        by_name = {leaf.name: buffer for leaf, buffer in leaves}
        self.goals, self.buffers = [by_name[name] for name in names], envs.buffers
        self.holds = bool(names)

    def check_latest_step(self) -> None:
        buffers = self.buffers
        if self.holds and buffers.valid[0] and not (buffers.terminated[0] or buffers.truncated[0]):
            achieved, desired = (goal[:1].copy() for goal in self.goals)
            try:
                computed = self.rewards.one_by_one(achieved, desired, [{}])
                self.holds = bool(self.rewards.agree(computed, buffers.rewards[:1]).all())
            except CorralError:
                self.holds = False


def limit_warm_up(agent: Agent, survey: Survey) -> None:
    """On a slow simulator, the steps for the normaliser's first statistics could take much of a time budget."""
    if survey.step_seconds:
        affordable = survey.affordable_steps(n_envs=agent.envs.num_envs) / agent.envs.num_envs
        agent.collector.most_warm_up_steps = max(_SHARE_OF_BUDGET * affordable, _LEAST_WARM_UP_STEPS)


def describe_survey(survey: Survey) -> str:
    """A line for the plan."""
    has_ended = survey.terminates or survey.episode_length >= survey.time_limit
    parts = [f"episodes of {'about' if has_ended else 'at least'} {survey.episode_length:,.0f} steps"]
    if survey.lowest_reward == survey.highest_reward:
        parts.append(f"a reward of {survey.lowest_reward:.3g} in every step")
    else:
        usual = f", the same in {1 - survey.reward_rate:.1%} of steps" if survey.reward_rate < 0.5 else ""
        parts.append(f"rewards from {survey.lowest_reward:.3g} to {survey.highest_reward:.3g}{usual}")
    if survey.has_goals:
        parts.append("goals")
    if survey.step_seconds:
        parts.append(f"{survey.step_seconds * 1e6:,.0f} microseconds a step")
    return "; ".join(parts)
