"""The distribution over a row of actions: independent Gaussians, and a masked categorical for each choice."""

import math
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.nn.network import NetworkSpec
from corral.nn.settings import PolicySettings

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
MASKED_LOGIT = -1e8

Noise = TypeVar("Noise", Array, Tensor)


class Distribution(NamedTuple):
    """A part that the action space lacks is None."""

    mean: Tensor | None  # (batch, gaussians)
    log_std: Tensor | None  # (gaussians,), or (batch, gaussians) with gSDE
    log_probs: Tensor | None  # (batch, choices, the largest choice's size)

    def mode(self) -> Tensor:
        choices = None if self.log_probs is None else self.log_probs.argmax(2).float()
        return _side_by_side(self.mean, choices)

    def log_prob(self, actions: Tensor) -> Tensor:
        terms, gaussians = [], 0
        if self.mean is not None and self.log_std is not None:
            gaussians = self.mean.shape[1]
            scores = (actions[:, :gaussians] - self.mean) * (-self.log_std).exp()
            terms.append(-0.5 * scores.square() - self.log_std - HALF_LOG_TWO_PI)
        if self.log_probs is not None:
            terms.append(self.log_probs.gather(2, actions[:, gaussians:, None].long()).squeeze(2))
        return _side_by_side(*terms).sum(1)

    def entropy(self) -> Tensor:
        terms = []
        if self.mean is not None and self.log_std is not None:
            terms.append((self.log_std + (0.5 + HALF_LOG_TWO_PI)).expand_as(self.mean))
        if self.log_probs is not None:
            terms.append(-(self.log_probs.exp() * self.log_probs).sum(2))
        return _side_by_side(*terms).sum(1)


def _side_by_side(*parts: Tensor | None) -> Tensor:
    present = [part for part in parts if part is not None]
    return torch.cat(present, dim=1) if len(present) > 1 else present[0]


class ActionHead(nn.Module):
    slots: Tensor
    padding: Tensor

    def __init__(self, inputs: int, spec: NetworkSpec) -> None:
        super().__init__()
        coding, settings = spec.coding, spec.settings
        self.gaussians, self.logits, sizes = (
            coding.gaussians,
            coding.logits,
            np.array(coding.choice_sizes, int),
        )
        self.use_sde, self.settings = settings.use_sde, settings
        for name in ("use_sde", "noise_correlation"):
            if getattr(settings, name) and not self.gaussians:
                raise InputError(f"{name} needs continuous actions, and this env has none.")
        shape = (inputs, self.gaussians) if self.use_sde else (self.gaussians,)
        self.log_std = nn.Parameter(torch.full(shape, settings.log_std_init))
        self.output = spec.output_layer(inputs, self.gaussians + self.logits, gain=0.01)

        self.grid = (len(sizes), int(sizes.max(initial=0)))
        self.ragged = self.grid[0] * self.grid[1] != self.logits
        positions = np.arange(self.grid[1])
        slots = (np.cumsum(sizes) - sizes)[:, None] + np.minimum(positions, sizes[:, None] - 1)
        self.register_buffer("slots", torch.tensor(slots), persistent=False)
        self.register_buffer("padding", torch.tensor(positions >= sizes[:, None]), persistent=False)

    def forward(self, latent: Tensor, mask: Tensor | None) -> Distribution:
        outputs = self.output(latent).float()
        mean = log_std = log_probs = None
        if self.gaussians:
            mean, log_std = outputs[:, : self.gaussians], self.log_std.view_as(self.log_std)
            if self.use_sde:  # Raffin et al. 2021, arXiv:2005.05719
                log_std = 0.5 * (latent.detach().float().square() @ (2 * self._own_log_std()).exp() + 1e-6).log()
        if self.logits:
            logits = outputs[:, self.gaussians :]
            if mask is not None:
                logits = torch.where(mask, logits, MASKED_LOGIT)
            log_probs = self._by_choice(logits, 2 * MASKED_LOGIT).log_softmax(2)
        return Distribution(mean, log_std, log_probs)

    def _own_log_std(self) -> Tensor:
        return sde_log_std(self.log_std, self.settings)

    def _by_choice(self, values: Tensor, filler: float) -> Tensor:
        if self.ragged:
            return values[:, self.slots].masked_fill(self.padding, filler)
        return values.reshape(-1, *self.grid)

    def sample(self, distribution: Distribution, latent: Tensor, noise: Tensor) -> Tensor:
        normal, exponential = noise[:, : self.log_std.numel()], noise[:, self.log_std.numel() :]
        continuous = choices = None
        if distribution.mean is not None:
            offsets = normal.reshape(-1, *self.log_std.shape) * self._own_log_std().exp()
            continuous = distribution.mean + ((latent[:, :, None] * offsets).sum(1) if self.use_sde else offsets)
        if distribution.log_probs is not None:  # the Gumbel-max trick
            scores = distribution.log_probs - self._by_choice(exponential, 1.0).clamp(min=1e-30).log()
            choices = scores.argmax(2).float()
        return _side_by_side(continuous, choices)


def drift(last: Noise, fresh: Noise, correlation: float) -> Noise:
    """The next value of an AR(1) process. It is standard normal if the last one and the fresh noise are."""
    return correlation * last + math.sqrt(1 - correlation**2) * fresh


def sde_log_std(log_std: Tensor, settings: PolicySettings) -> Tensor:
    if not (settings.use_sde and settings.use_expln):
        return log_std
    return torch.where(log_std > 0, (log_std.clamp(min=0) + 1e-6).log1p().log1p(), log_std)
