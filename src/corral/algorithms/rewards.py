"""Reward scaling and the limit on stray rewards, for learning only: logs always show raw returns."""

import math

import numpy as np
import torch
from torch import Tensor

from corral.core.spaces import Array
from corral.data.rollout import Rollout
from corral.kernels.returns import running_returns
from corral.kernels.sequences import Call, Job
from corral.kernels.statistics import keep_largest
from corral.nn.statistics import EPSILON, RunningMoments

_REPEATS = 4  # a size of reward that has come this often is the task's own, and no fault of the simulator
_HEADROOM = 10  # how many times that size a rarer reward may count for


class ReturnMoments(RunningMoments):
    """The moments of the discounted return, and the largest sizes of reward so far in rising order."""

    largest_rewards: Tensor

    def __init__(self) -> None:
        super().__init__(1)
        self.register_buffer("largest_rewards", torch.zeros(_REPEATS, dtype=torch.float64))
        self.largest = self.largest_rewards.numpy()  # the same memory, which stays on the CPU

    @property
    def repeated_size(self) -> float:
        """The largest size that `_REPEATS` rewards have reached, or 1 before that many have been paid."""
        return self.largest.item(0) or 1.0


class RewardScaler:
    """Divides rewards by the deviation of the discounted return. One scale holds for a whole rollout."""

    def __init__(self, envs: int, gamma: float) -> None:
        self.gamma = gamma
        self.moments = ReturnMoments()
        self.carry = np.zeros(envs)  # each env's discounted return so far

    def observe(self, rollout: Rollout) -> None:
        """Add the rollout to the statistics of the return, and to those of `raw_limit`."""
        self.observe_sizes(rollout.rewards)
        limit = _HEADROOM * self.moments.repeated_size
        returns = np.empty_like(rollout.rewards)
        running_returns(returns, self.carry, rollout.rewards.clip(-limit, limit), rollout.ages, self.gamma)
        self.moments.observe(returns, rollout.valid)

    def observe_sizes(self, rewards: Array) -> None:
        """All that `raw_limit` needs, where rewards are not scaled."""
        self.observing_sizes(rewards)()

    def observing_sizes(self, rewards: Array) -> Job:
        """The same, for a contiguous array whose contents change."""
        return Call(keep_largest, (self.moments.largest, rewards.ravel()))

    def scale(self) -> float:
        moments = self.moments
        # The usual epsilon would drown tiny rewards.
        epsilon = min(EPSILON, max(moments.repeated_size / 100, 1e-100) ** 2)
        return 1 / math.sqrt(moments.variance.item() + epsilon)

    def raw_limit(self) -> float:
        """The most that an unscaled reward counts for. It rises once large rewards recur."""
        return _HEADROOM * max(self.moments.repeated_size, 1.0)
