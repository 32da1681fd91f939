"""Truncated quantile critics (Kuznetsov et al. 2020, arXiv:2005.04269).

The actor and the temperature are those of SAC. Each critic gives quantiles of the return, and overestimation is kept
down by dropping the highest of them from the target, in place of taking the lower of two values.
"""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from corral.algorithms.sac import SAC, SACNetwork, SACSettings
from corral.data.replay_batches import ReplayBatch
from corral.nn.network import NetworkSpec


class TQCSettings(SACSettings):
    n_quantiles: int = Field(25, ge=1, le=1000)
    """How many quantiles of the return each critic gives."""
    top_quantiles_to_drop_per_net: int = Field(2, ge=0)
    """For each critic, this many of all the critics' highest quantiles are left out of the target."""

    @model_validator(mode="after")
    def _keeps_a_quantile(self) -> Self:
        if self.top_quantiles_to_drop_per_net >= self.n_quantiles:
            raise ValueError(f"top_quantiles_to_drop_per_net must be less than n_quantiles, {self.n_quantiles}.")
        return self


class TQCNetwork(SACNetwork):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec, critic_outputs=spec.settings.n_quantiles)

    def describe_layers(self) -> list[str]:
        return [*super().describe_layers(), f"{self.settings.n_quantiles} quantiles each"]


def quantile_huber_loss(quantiles: Tensor, levels: Tensor, targets: Tensor) -> Tensor:
    """mean(|level - [error < 0]| * huber(error)), over every pair of a quantile and a target (Dabney et al. 2018).

    Args:
        quantiles: The estimates, as (rows, estimates).
        levels: The share of the returns that should lie below each estimate, as (estimates,).
        targets: Samples of the return, as (rows, samples).
    """
    errors = targets[:, None, :] - quantiles[:, :, None]
    slopes = errors.detach().clamp(-1, 1)  # Huber's derivative. The loss is stationary in it, so it needs no gradient.
    weights = torch.where(slopes < 0, 1 - levels[:, None], levels[:, None])
    return (weights * slopes * (errors - 0.5 * slopes)).mean()


class TQC(SAC):
    Settings = TQCSettings
    Network = TQCNetwork
    network_settings = ("n_critics", "n_quantiles")
    settings: TQCSettings

    def setup(self) -> None:
        super().setup()
        count, device = self.settings.n_quantiles, self.policy.device
        self.levels = ((torch.arange(count, device=device) + 0.5) / count).repeat(self.settings.n_critics)

    def critic_loss(self, batch: ReplayBatch) -> Tensor:
        """Quantile regression on y_k = r + discount * (z_k - temperature * log p(a')).

        The z_k are the target critics' quantiles for a sampled a', pooled, sorted, and without the highest.
        """
        settings = self.settings
        kept = settings.n_critics * (settings.n_quantiles - settings.top_quantiles_to_drop_per_net)
        with torch.no_grad():
            next_actions, next_log_probs = self.network(self.network.encoder(batch.next_observations), batch.next_noise)
            next_quantiles = self.target(batch.next_observations, next_actions).sort(1).values[:, :kept]
            soft_quantiles = next_quantiles - self.temperature() * next_log_probs[:, None]
            targets = batch.rewards[:, None] + batch.discounts[:, None] * soft_quantiles
        return quantile_huber_loss(self.network.critic(batch.observations, batch.actions), self.levels, targets)

    def value_for_actor(self, outputs: Tensor) -> Tensor:
        """The mean of all quantiles. None is dropped here, or the actor would be pessimistic twice over."""
        return outputs.mean(1)

    search_space = {**SAC.search_space, "top_quantiles_to_drop_per_net": [0, 1, 2, 5]}
