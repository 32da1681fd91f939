"""What a gradient step consists of, and what every back end offers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from corral.backends.optimizer import Optimizer

Module = TypeVar("Module", bound=nn.Module)


class LossOutput(NamedTuple):
    """Each tensor holds one number."""

    loss: Tensor
    stop: Tensor  # true to end the update before this step
    metrics: dict[str, Tensor]


class Objective(NamedTuple):
    """A loss, and the optimisers that minimise it in every `every`-th gradient step."""

    name: str
    compute: Callable[[Any], LossOutput]
    optimizers: Sequence[Optimizer]
    every: int

    def figure_names(self, output: LossOutput) -> list[str]:
        """The names of what a step records after `stop`: first the figures that must be finite, then the metrics."""
        norms = [optimizer.name.removesuffix("optimizer") + "gradient_norm" for optimizer in self.optimizers]
        return [self.name, *norms, *output.metrics]


class TargetNetwork(Generic[Module]):
    """A copy of a module that lags behind it by Polyak averaging, after every `every`-th gradient step."""

    def __init__(self, source: Module, tau: float, every: int | None) -> None:
        self.module, self.tau, self.every = copy.deepcopy(source).eval().requires_grad_(False), tau, every
        self.parameters = [parameter.data for parameter in self.module.parameters()]
        self._source = source

    @property
    def source_parameters(self) -> list[Tensor]:
        """Looked up each time, since an optimiser moves them into its vector."""
        return [parameter.data for parameter in self._source.parameters()]

    def polyak_update(self, tau: float) -> None:
        """target += tau * (source - target). Buffers, such as those of batch normalisation, are copied."""
        torch._foreach_lerp_(self.parameters, self.source_parameters, tau)
        for own, source in self.buffer_pairs():
            own.copy_(source)

    def buffer_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer of the target, with its source's."""
        return list(zip(self.module.buffers(), self._source.buffers(), strict=True))


Step = Objective | TargetNetwork[Any]


class UpdateResult(NamedTuple):
    steps: int  # minibatches that were begun
    totals: Mapping[str, tuple[float, int]]  # the sum of each figure, and over how many steps
    finite: bool  # false where a loss or a gradient was not, and the update ended before that step


class Backend(ABC):
    @abstractmethod
    def train_minibatches(self, count: int, done: int) -> UpdateResult:
        """Take a gradient step on each of the data source's first `count` minibatches, after `done` earlier steps."""
