"""PPO's minibatches: sequences of steps, gathered on the policy's device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corral.collect.gather import InputGatherer
from corral.collect.rollout import Rollout
from corral.core.spaces import Array
from corral.kernels.ppo import WEIGHT
from corral.policy.policy import Policy


class Minibatch(NamedTuple):
    """Rows go step by step, and within a step sequence by sequence."""

    inputs: dict[str, Tensor]
    mask: Tensor | None
    state: Tensor  # (sequences, state size): what entered each
    keep: Tensor  # (steps, sequences): 0 where an episode starts
    targets: Tensor


class DeviceRollout:
    """A rollout on the policy's device, cut into sequences. Sequence `part * envs + env` is part of one env."""

    def __init__(self, policy: Policy, rollout: Rollout, targets: Array) -> None:
        def rows_of(array: Array) -> Tensor:
            return torch.from_numpy(array).flatten(0, 1).to(policy.device)

        self.envs, self.length = rollout.envs, rollout.sequence_length
        self.inputs = InputGatherer(policy.preprocessor, rollout)
        self.targets = torch.from_numpy(targets).to(policy.device)
        self.masks = rows_of(rollout.current(rollout.masks)) if rollout.masks.size else None
        self.states, self.keep = rows_of(rollout.states), rows_of((rollout.ages > 0).astype(np.float32))
        self.step_offsets = torch.arange(self.length, device=policy.device)[:, None] * self.envs

    def minibatch(self, sequences: Tensor) -> Minibatch:
        """Sequence -1 is padding, whose rows weigh nothing."""
        real, sequences = sequences >= 0, sequences.clamp(min=0)
        grid = sequences + sequences // self.envs * (self.envs * (self.length - 1)) + self.step_offsets
        rows, targets = grid.flatten(), self.targets[grid]
        targets[..., WEIGHT] *= real
        mask = None if self.masks is None else self.masks[rows]
        return Minibatch(self.inputs(rows), mask, self.states[sequences], self.keep[grid], targets.flatten(0, 1))
