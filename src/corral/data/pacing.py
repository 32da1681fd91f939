"""Whether envs step in lock-step or at their own pace. It changes the speed of a rollout, and nothing in it."""

from corral.data.rollout import Rollout
from corral.data.step_infos import RolloutWithInfos
from corral.envs.engine.envs import Envs

# The mean time for a step of all envs. Between the two nothing changes, since leaving lock-step itself shortens it.
_FAST_SECONDS, _SLOW_SECONDS = 0.5e-3, 1e-3


def may_leave_lock_step(envs: Envs, rollout: Rollout) -> bool:
    """Whether that could pay. A rollout ends when its last env does, so one of a single step gains nothing.

    Nor does a lone worker beside this process: it could never get ahead of the one that chooses its actions.
    """
    least_groups = 2 if envs.engine.steps_in_background else 3
    return envs.engine.groups >= least_groups and rollout.steps > 1 and not isinstance(rollout, RolloutWithInfos)


def may_start_early(envs: Envs, rollout: Rollout) -> bool:
    """Whether a `HeadStart` could pay. Off-policy rollouts are too short, and explore by a schedule."""
    return may_leave_lock_step(envs, rollout) and envs.engine.steps_in_background and not rollout.finals


def is_slow(step_seconds: float, was_slow: bool | None) -> bool:
    """Whether the envs take long enough to be worth acting for in several batches."""
    return step_seconds > (_FAST_SECONDS if was_slow else _SLOW_SECONDS)


def describe_pace(envs: Envs, rollout: Rollout) -> list[str]:
    """A line for the plan, if there is a choice."""
    if not may_leave_lock_step(envs, rollout):
        return []
    who = "each env" if envs.engine.groups == envs.num_envs else f"each of {envs.engine.groups} groups of envs"
    return [f"{who} steps at its own pace (in lock-step while steps take under {_SLOW_SECONDS * 1e3:g} ms)"]
