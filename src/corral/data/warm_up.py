"""The steps before training, from which the preprocessor takes its first statistics."""

import math

from corral.data.collector import Collector
from corral.data.rollout import Rollout
from corral.nn.policy import Policy

_STEPS = 512  # over all envs
_LEAST_STEPS = 32  # for each env; among fewer, an outlier could not be told from the rest


def warm_up(collector: Collector, policy: Policy, envs: int, rollout_steps: int) -> None:
    """Step the freshly reset envs, fit the preprocessor to what they show, and reset them again."""
    preprocessor = policy.preprocessor
    steps = max(min(rollout_steps, math.ceil(_STEPS / envs)), _LEAST_STEPS)
    steps = math.ceil(min(steps, collector.most_warm_up_steps))
    if preprocessor.wide_vectors:  # a rollout's float32 frames may already have lost the signal
        experience = collector.record(steps)
        preprocessor.start_from_raw(experience.observations, experience.valid)
    else:
        rollout = Rollout(policy, steps, envs)
        collector.fill(rollout)
        preprocessor.observe([rollout.current(frames) for frames in rollout.frames], rollout.valid)
    collector.forget_warm_up()
