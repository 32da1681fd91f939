"""SAC's networks: a Gaussian actor squashed by tanh, and two critics that share an encoder of their own."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.spaces import Array
from corral.kernels.distributions import HALF_LOG_TWO_PI
from corral.kernels.off_policy.sac import LOG_STD_LIMITS, SQUASH_EPSILON
from corral.policy.actions import ActionCoding
from corral.policy.encoders import Encoder
from corral.policy.heads import draw_noise, sde_log_std
from corral.policy.layers import dense, dense_stack
from corral.policy.network import Network
from corral.policy.settings import PolicySettings

_SDE_MEAN_LIMIT = 2.0


class TwinCritic(nn.Module):
    def __init__(self, encoder: Encoder, actions: int, settings: PolicySettings) -> None:
        super().__init__()
        widths = [encoder.width + actions, *settings.hidden_widths("vf")]
        self.encoder = encoder
        self.first, self.second = (
            dense_stack(widths[0], widths[1:], settings.activation).append(dense(widths[-1], 1)) for _ in range(2)
        )

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Both values, as (rows, 2)."""
        inputs = torch.cat([features, actions], dim=1)
        return torch.cat([self.first(inputs), self.second(inputs)], dim=1).float()


class SoftActorCritic(Network):
    exploration_rate: Tensor  # 1 while the run warms up on uniform actions, then 0

    def __init__(
        self, encoder: Encoder, critic_encoder: Encoder, coding: ActionCoding, settings: PolicySettings
    ) -> None:
        super().__init__(encoder, settings)
        self.width, widths = coding.width, [encoder.width, *settings.hidden_widths("pi")]
        # The order matters: the actor's parameters come before the critic's.
        self.log_std = (
            nn.Parameter(torch.full((widths[-1], self.width), settings.log_std_init)) if settings.use_sde else None
        )
        self.actor = dense_stack(encoder.width, widths[1:], settings.activation)
        self.output = dense(widths[-1], self.width * (1 if settings.use_sde else 2))
        self.critic = TwinCritic(critic_encoder, self.width, settings)
        self.normals = self.width * (widths[-1] if settings.use_sde else 1)  # that one row's action takes
        self.register_buffer("exploration_rate", torch.tensor(0.0))

    def forward(self, features: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1] and their log-probabilities, differentiable through the sampling.

        a = tanh(mean + std * normal)
        log p(a) = sum(log N(mean + std * normal; mean, std) - log(1 - a^2))
        """
        latent = self.actor(features)
        mean, log_std = self._outputs(latent)
        if self.log_std is None:
            log_std = log_std.clamp(*LOG_STD_LIMITS)
            scores, offsets = normal, normal * log_std.exp()
        else:
            std = sde_log_std(self.log_std, self.settings).exp()
            offsets = torch.matmul(latent[:, None], normal.unflatten(1, std.shape) * std).squeeze(1)
            log_std = 0.5 * (latent.square() @ std.square() + 1e-6).log()
            scores = offsets * (-log_std).exp()
        actions = torch.tanh(mean + offsets)
        terms = 0.5 * scores.square() + log_std + HALF_LOG_TWO_PI + (1 - actions.square() + SQUASH_EPSILON).log()
        return actions, -terms.sum(1)

    def _outputs(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.output(latent).float()
        mean, log_std = outputs[:, : self.width], outputs[:, self.width :]
        return mean if self.log_std is None else mean.clamp(-_SDE_MEAN_LIMIT, _SDE_MEAN_LIMIT), log_std

    def act(self, features: Tensor, memory: Tensor, mask: Tensor | None, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        if noise is None:
            return self._outputs(self.actor(features))[0].tanh(), memory
        uniform = 2 * (-noise[:, self.normals :]).exp() - 1
        return torch.where(self.exploration_rate > 0, uniform, self(features, noise[:, : self.normals])[0]), memory

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> Iterator[Array]:
        return draw_noise(generator, rows, steps, self.normals, self.width, self.settings)

    def acting_layers(self) -> list[nn.Module]:
        return [*self.actor, self.output]

    def output_gains(self) -> dict[nn.Module, float]:
        return {self.output: 0.01, self.critic.first[-1]: 1.0, self.critic.second[-1]: 1.0}

    def describe_layers(self) -> list[str]:
        widths = self.settings.hidden_widths
        return [self.describe_widths(actor=widths("pi"), critics=widths("vf"))]
