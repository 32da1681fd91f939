"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018, arXiv:1802.09477).

With one critic, no delay and no smoothing of the target it is DDPG (Lillicrap et al. 2016, arXiv:1509.02971).
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from corral.algorithms.base import Preset
from corral.algorithms.off_policy import ActorCriticSettings, OffPolicy, action_errors
from corral.data.replay_batches import ReplayBatch
from corral.nn.critics import Critics
from corral.nn.network import Exploration, NetworkSpec
from corral.nn.off_policy_network import OffPolicyNetwork

_REVERSION, _TIME_STEP = 0.15, 0.01  # of the Ornstein-Uhlenbeck process, as in SB3


class TD3Settings(ActorCriticSettings):
    ddpg: bool = False
    """Train as DDPG: the defaults become `n_critics=1`, `policy_delay=1` and `target_policy_noise=0`."""
    target_policy_noise: float = Field(0.2, ge=0)
    """The deviation of the noise on the target actor's actions, which smooths the critics' targets."""
    target_noise_clip: float = Field(0.5, ge=0)
    """The limit of that noise."""
    noise_std: float = Field(0.1, ge=0)
    """The deviation of the exploration noise, on actions between -1 and 1."""
    noise_type: Literal["normal", "ornstein-uhlenbeck"] = "normal"
    """Independent in each step, or drifting from zero at the start of each episode."""


class TD3Network(OffPolicyNetwork):
    """A deterministic actor and its critics. The state of Ornstein-Uhlenbeck noise goes where a memory's would."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.actor = spec.actor_mlp(self.encoder.width)
        self.output = spec.output_layer(self.actor.width, spec.action_size, gain=0.01)
        self.critic = Critics(spec, self.settings.n_critics)
        self.state_size = 0 if self.settings.noise_type == "normal" else spec.action_size

    def forward(self, features: Tensor) -> Tensor:
        """Actions in [-1, 1]."""
        return torch.tanh(self.output(self.actor(features)).float())

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        actions: Tensor = self(features)
        return actions if noise is None else (actions + self.settings.noise_std * noise).clamp(-1, 1)

    def explore(self, inputs: dict[str, Tensor], state: Tensor, mask: Tensor | None, noise: Tensor) -> Exploration:
        if self.state_size:
            state = state * (1 - _REVERSION * _TIME_STEP) + noise[:, : self.noise_size] * _TIME_STEP**0.5
            noise = torch.cat([state, noise[:, self.noise_size :]], dim=1)
        return super().explore(inputs, state, mask, noise)


class TD3(OffPolicy):
    Settings = TD3Settings
    Network = TD3Network
    network_settings = ("n_critics", "noise_std", "noise_type")
    settings: TD3Settings
    network: TD3Network
    unused_settings = (*OffPolicy.unused_settings, "target_update_interval")

    def setup(self) -> None:
        delay = self.settings.policy_delay
        self.target = self.add_target(self.network, every=delay)
        self.add_loss(self.critic_loss, self.add_optimizer("critic", self.network.critic))
        self.add_loss(self.actor_loss, self.add_optimizer("actor"), every=delay)

    def critic_loss(self, batch: ReplayBatch) -> Tensor:
        """sum_i mean((Q_i(s, a) - y)^2), with y = r + discount * min_i Q_target_i(s', actor_target(s') + noise)."""
        settings, target = self.settings, self.target
        with torch.no_grad():
            limit = settings.target_noise_clip
            noise = (settings.target_policy_noise * batch.next_noise).clamp(-limit, limit)
            next_actions = (target(target.encoder(batch.next_observations)) + noise).clamp(-1, 1)
            next_values = target.critic(batch.next_observations, next_actions).amin(1)
            targets = batch.rewards + batch.discounts * next_values
        errors: Tensor = self.network.critic(batch.observations, batch.actions) - targets[:, None]
        return errors.square().sum(1).mean()

    def actor_loss(self, batch: ReplayBatch) -> Tensor:
        """-mean(Q_1(s, actor(s)))"""
        actions = self.network(self.network.encoder(batch.observations))
        values: Tensor = self.network.critic(batch.observations, actions, count=1)
        return self.with_imitation(-values.mean(), batch, lambda: action_errors(actions, batch.actions, values[:, 0]))

    defaults = {"learning_rate": 1e-3, "policy_delay": 2}
    defaults_with = {"ddpg": {"n_critics": 1, "policy_delay": 1, "target_policy_noise": 0.0}}
    presets = {"Pendulum": Preset(20_000, gamma=0.98, net_arch=[64, 64])}
    search_space = {**OffPolicy.search_space, "noise_std": {"low": 0.05, "high": 0.5, "log": True}}
