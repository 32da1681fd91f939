"""Reward scaling, for the learner only: logs always show raw returns."""

import numpy as np
import torch
from torch import Tensor, nn

from corral.collect.rollout import Rollout
from corral.kernels.returns import running_returns
from corral.policy.statistics import RunningMoments


class RewardScaler(nn.Module):
    """Divides rewards by the deviation of the discounted return. One scale holds for a whole rollout."""

    carry: Tensor

    def __init__(self, envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.moments = RunningMoments(1)
        self.register_buffer("carry", torch.zeros(envs, dtype=torch.float64))

    def observe(self, rollout: Rollout) -> None:
        returns = np.empty_like(rollout.rewards)
        running_returns(returns, self.carry.numpy(), rollout.rewards, rollout.ages, self.gamma)
        self.moments.observe(returns, rollout.valid)

    def scale(self) -> float:
        return float(self.moments.scale())
