"""`total_steps`, over which the schedules run, when a `learn` call goes beyond it."""

import math

from corral.runs.agent import Agent
from corral.runs.config import Config
from corral.runs.progress import Progress

_STOP_LEARNING_AT_ZERO = ("learning_rate", "clip_range", "clip_range_vf", "clip_reward")


def stretch_horizon(agent: Agent, progress: Progress) -> bool:
    """Record in the agent's config how far the schedules run, in steps or in time. Returns whether that has changed."""
    config, steps, seconds = agent.config, None, None
    if progress.goal_seconds is None:
        steps = horizon_for(
            config, progress.has_chosen_horizon, progress.steps, progress.goal, agent.rollout.valid.size
        )
    else:
        seconds, progress.has_chosen_horizon = float(f"{progress.goal_seconds:.4g}"), False
    if has_changed := (steps, seconds) != (config.total_steps, config.total_time):
        agent.config = config.model_copy(update={"total_steps": steps, "total_time": seconds})
    return has_changed


def horizon_for(config: Config, is_chosen: bool, start: int, goal: int, rollout_steps: int) -> int:
    """The horizon for training from step `start` to `goal`.

    It stretches to the goal. One that the user chose stays, unless nothing would be learned beyond it.

    Args:
        config: Holds the horizon so far, as `total_steps`, and the schedules.
        is_chosen: Whether the user gave `total_steps`.
        start: The run's steps before this `learn` call.
        goal: Its steps after it.
        rollout_steps: The env steps between two updates.
    """
    horizon = config.total_steps or goal
    last_update = start + (math.ceil((goal - start) / rollout_steps) - 1) * rollout_steps
    schedules = (getattr(config, name) for name in _STOP_LEARNING_AT_ZERO)
    ends_learning = any(isinstance(schedule, list) and schedule[-1] == 0 for schedule in schedules)
    stretches = not is_chosen or (ends_learning and last_update >= horizon)
    return max(horizon, goal) if stretches else horizon
