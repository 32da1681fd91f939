"""Reward scaling and the limit on stray rewards, for the learner only: logs always show raw returns."""

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.spaces import Array
from corral.data.rollout import Rollout
from corral.kernels.returns import running_returns
from corral.nn.statistics import EPSILON, RunningMoments

_REPEATS = 4  # a size of reward that has come this often is the task's own, and no fault of the simulator
_HEADROOM = 10  # how many times that size a rarer reward may count for


class ReturnMoments(RunningMoments):
    """The moments of the discounted return, and the largest sizes of reward so far in rising order."""

    largest_rewards: Tensor

    def __init__(self) -> None:
        super().__init__(1)
        self.register_buffer("largest_rewards", torch.zeros(_REPEATS, dtype=torch.float64))

    @property
    def repeated_size(self) -> float:
        """The largest size that `_REPEATS` rewards have reached, or 1 before that many have been paid."""
        return float(self.largest_rewards.numpy()[0]) or 1.0

    def scale(self) -> Tensor:
        # The usual epsilon would drown tiny rewards.
        return (self.variance + min(EPSILON, max(self.repeated_size / 100, 1e-100) ** 2)).rsqrt()


class RewardScaler(nn.Module):
    """Divides rewards by the deviation of the discounted return. One scale holds for a whole rollout."""

    carry: Tensor

    def __init__(self, envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.moments = ReturnMoments()
        self.register_buffer("carry", torch.zeros(envs, dtype=torch.float64))

    def observe(self, rollout: Rollout) -> None:
        """Add the rollout to the statistics of the return, and to those of `raw_limit`."""
        self.observe_sizes(rollout.rewards)
        limit = _HEADROOM * self.moments.repeated_size
        returns = np.empty_like(rollout.rewards)
        running_returns(returns, self.carry.numpy(), rollout.rewards.clip(-limit, limit), rollout.ages, self.gamma)
        self.moments.observe(returns, rollout.valid)

    def observe_sizes(self, rewards: Array) -> None:
        """All that `raw_limit` needs, where rewards are not scaled."""
        largest, sizes = self.moments.largest_rewards.numpy(), np.abs(rewards)
        if len(larger := sizes[sizes > largest[0]]):
            largest[:] = np.sort(np.concatenate([largest, larger]))[-_REPEATS:]

    def scale(self) -> float:
        return float(self.moments.scale())

    def raw_limit(self) -> float:
        """The most that an unscaled reward counts for. It rises once large rewards recur."""
        return _HEADROOM * max(self.moments.repeated_size, 1.0)
