"""DQN's network: a value for each action, and epsilon-greedy choice among them."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.spaces import Array
from corral.policy.actions import ActionCoding
from corral.policy.encoders import Encoder
from corral.policy.layers import dense, dense_stack
from corral.policy.network import Network
from corral.policy.settings import PolicySettings


def best_allowed(values: Tensor, mask: Tensor | None) -> Tensor:
    """The column of each row's highest value, as (rows, 1)."""
    return (values if mask is None else torch.where(mask, values, -torch.inf)).argmax(1, keepdim=True)


class QNetwork(Network):
    exploration_rate: Tensor

    def __init__(self, encoder: Encoder, coding: ActionCoding, settings: PolicySettings) -> None:
        super().__init__(encoder, settings)
        widths = [encoder.width, *settings.hidden_widths("vf")]
        self.hidden = dense_stack(encoder.width, widths[1:], settings.activation)
        self.output = dense(widths[-1], coding.logits + settings.dueling)
        self.register_buffer("exploration_rate", torch.tensor(0.05))

    def forward(self, features: Tensor) -> Tensor:
        """Q(s, a). When duelling it is V(s) + A(s, a) - mean A(s, ·) (Wang et al. 2016, arXiv:1511.06581)."""
        outputs: Tensor = self.output(self.hidden(features)).float()
        if not self.settings.dueling:
            return outputs
        advantages, value = outputs[:, :-1], outputs[:, -1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def act(self, features: Tensor, memory: Tensor, mask: Tensor | None, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        values = self(features)
        actions = best_allowed(values, mask)
        if noise is not None:
            ranks = (torch.ones_like(values) if mask is None else mask.float()).cumsum(1)
            count = ranks[:, -1:]
            drawn = (ranks <= torch.minimum((noise[:, 1:] * count).floor(), count - 1)).sum(1, keepdim=True)
            actions = torch.where(noise[:, :1] < self.exploration_rate, drawn, actions)
        return actions.float(), memory

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> Iterator[Array]:
        """Two uniform numbers: whether to explore, and which allowed action to take then."""
        return iter(generator.random((steps, rows, 2), np.float32))

    def acting_layers(self) -> list[nn.Module]:
        return [*self.hidden, self.output]

    def output_gains(self) -> dict[nn.Module, float]:
        return {self.output: 1.0}

    def describe_layers(self) -> list[str]:
        return [self.describe_widths(Q=self.settings.hidden_widths("vf")) + ", duelling" * self.settings.dueling]
