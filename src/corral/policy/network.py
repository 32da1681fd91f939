"""What a policy asks of its network, whichever algorithm trains it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.spaces import Array
from corral.policy.encoders import Encoder
from corral.policy.settings import PolicySettings


class Network(nn.Module, ABC):
    actor_state_size = state_size = 0  # of the memory: the part that acting needs, and all of it

    def __init__(self, encoder: Encoder, settings: PolicySettings) -> None:
        super().__init__()
        self.encoder, self.settings = encoder, settings

    @abstractmethod
    def act(self, features: Tensor, memory: Tensor, mask: Tensor | None, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """A row of actions for each row of the encoder's output, and the new memory. The best ones without noise."""

    @abstractmethod
    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> Iterator[Array]:
        """The noise for each step. It comes from outside, so the kernels and every device draw the same actions."""

    @abstractmethod
    def acting_layers(self) -> list[nn.Module]:
        """From the encoder's or the memory's output to the last layer, whose outputs decide the action."""

    @abstractmethod
    def output_gains(self) -> dict[nn.Module, float]:
        """The gain of each last layer's orthogonal weights."""

    @abstractmethod
    def describe_layers(self) -> list[str]: ...

    def describe(self) -> str:
        count = sum(parameter.numel() for parameter in self.parameters())
        return "; ".join([*self.encoder.labels, *self.describe_layers(), f"{count:,} parameters"])

    def describe_widths(self, **sides: list[int]) -> str:
        shapes = (f"{side} {'x'.join(map(str, widths)) or 'linear'}" for side, widths in sides.items())
        return ", ".join(shapes) + f" {self.settings.activation}" * any(sides.values())

    def initialize_orthogonally(self) -> None:
        """Hidden layers get a gain of √2. Users' modules keep their weights."""
        gains = self.output_gains()

        def visit(module: nn.Module) -> None:
            if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
                with torch.no_grad():
                    gain = gains.get(module, math.sqrt(2))
                    module.weight.copy_(nn.init.orthogonal_(torch.empty(module.weight.shape), gain))
                    if module.bias is not None:
                        module.bias.zero_()
            for child in module.children():
                if not getattr(child, "keeps_its_weights", False):
                    visit(child)

        visit(self)
