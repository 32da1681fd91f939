"""Soft actor-critic, with an automatic temperature (Haarnoja et al. 2018, arXiv:1812.05905).

This file defines the algorithm through autograd, for any policy and device. For MLPs on the CPU,
`off_policy_kernels` replaces `SAC.descend` with the same maths in Numba.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from corral.algos.learner import Groups
from corral.algos.off_policy import Minibatch, OffPolicyLearner, OffPolicySettings, Target
from corral.algos.schedules import value_at
from corral.collect.hindsight import RewardFunction
from corral.collect.replay import Batch
from corral.core.spaces import Array
from corral.policy.file import from_arrays, to_arrays
from corral.policy.flat import FlatParameters
from corral.policy.graphs import Graph
from corral.policy.policy import Policy
from corral.policy.soft_actor_critic import SoftActorCritic


class SACSettings(OffPolicySettings):
    target_entropy: float | Literal["auto"] = "auto"
    """What `ent_coef=auto` aims at. `auto` is minus the number of action values."""
    use_sde_at_warmup: bool = False
    """With `use_sde`, explore with gSDE before `learning_starts` too, in place of uniform actions."""


def soft_targets(rewards: Tensor, discounts: Tensor, values: Tensor, log_probs: Tensor, temperature: Tensor) -> Tensor:
    """y = r + discount * (min(Q1', Q2') - temperature * log p'), for a sampled next action. `values` is (rows, 2)."""
    return rewards + discounts * (values.amin(1) - temperature * log_probs)


class SAC(OffPolicyLearner):
    logged = ("critic_loss", "actor_loss", "entropy", "ent_coef", "critic_gradient_norm", "actor_gradient_norm")

    def __init__(
        self,
        policy: Policy,
        flat: FlatParameters,
        settings: SACSettings,
        envs: int,
        generator: np.random.Generator,
        compute_reward: RewardFunction,
    ) -> None:
        super().__init__(policy, settings, envs, generator, compute_reward)
        self.settings, self.network = settings, cast(SoftActorCritic, policy.network)
        of_actor, of_critic = flat.cut_before(self.network.critic)
        self.actor_optimizer = self.add_optimizer("actor_optimizer", of_actor)
        self.critic_optimizer = self.add_optimizer("critic_optimizer", of_critic)
        self.target = Target(self.network.critic, of_critic)
        self.graph = Graph(self.step, self.network, settings.cuda_graphs)

        start = settings.ent_coef.partition("_")[2] if isinstance(settings.ent_coef, str) else ""
        self.log_temperature = nn.Parameter(torch.tensor([math.log(float(start or 1))], device=flat.device))
        self.temperature = nn.ParameterDict({"logarithm": self.log_temperature})
        self.temperature_optimizer = self.add_optimizer("temperature_optimizer", FlatParameters(self.temperature))
        self.temperature_optimizer.max_grad_norm = math.inf
        self.tunes_temperature = isinstance(settings.ent_coef, str)
        self.target_entropy = (
            -float(self.network.width) if settings.target_entropy == "auto" else settings.target_entropy
        )

    @property
    def warms_up_at_random(self) -> bool:
        return super().warms_up_at_random and not (self.settings.use_sde_at_warmup and self.policy.settings.use_sde)

    def explore(self, progress: float) -> dict[str, float]:
        self.network.exploration_rate.fill_(self.acts_at_random)
        return {}

    def prepare(self, batch: Batch, progress: float) -> Array:
        """Set a temperature that is not tuned, and draw the noise for the batch's observations and next ones."""
        if not isinstance(weight := self.settings.ent_coef, str):
            self.log_temperature.data.fill_(math.log(max(value_at(weight, progress), 1e-30)))
        rows = batch.rows // self.settings.batch_size if self.policy.settings.use_sde else batch.rows
        return self.generator.standard_normal((2, rows, self.network.normals), np.float32)

    def descend(self, batch: Batch, learning_rate: float, progress: float) -> Array:
        device, count = self.policy.device, batch.rows // self.settings.batch_size
        rate, history = torch.tensor(learning_rate, device=device), []
        noises = torch.from_numpy(self.prepare(batch, progress)).to(device).chunk(count, dim=1)
        with self.training(self.updates):
            for index, (minibatch, noise) in enumerate(zip(self.minibatches(batch), noises, strict=True)):
                history.append(self.graph(minibatch, noise, rate))
                if (self.updates + index) % self.settings.target_update_interval == 0:
                    self.target.follow(self.settings.tau)
        return torch.stack(history).cpu().numpy()

    def step(self, minibatch: Minibatch, noise: Tensor, learning_rate: Tensor) -> Tensor:
        """A gradient step for the critics, the actor and the temperature, with fixed shapes and no host sync."""
        actor, critic, target = self.network, self.network.critic, self.target.module
        with torch.no_grad():
            temperature = self.log_temperature[0].exp()
            next_actions, next_log_probs = actor(actor.encoder(minibatch.next_inputs), noise[1])
            next_values = target(target.encoder(minibatch.next_inputs), next_actions)
            targets = soft_targets(minibatch.rewards, minibatch.discounts, next_values, next_log_probs, temperature)
        errors = critic(critic.encoder(minibatch.inputs), minibatch.actions) - targets[:, None]
        critic_loss = errors.square().mean()
        critic_norm = self.critic_optimizer.minimize(critic_loss, learning_rate)

        with torch.no_grad():
            features = critic.encoder(minibatch.inputs)
        actions, log_probs = actor(actor.encoder(minibatch.inputs), noise[0])
        actor_loss = (temperature * log_probs - critic(features, actions).amin(1)).mean()
        actor_norm = self.actor_optimizer.minimize(actor_loss, learning_rate)

        entropy = -log_probs.detach().mean()
        if self.tunes_temperature:
            self.temperature_optimizer.minimize(
                self.log_temperature[0] * (entropy - self.target_entropy), learning_rate
            )
        return torch.stack([critic_loss, actor_loss, entropy, temperature, critic_norm, actor_norm]).detach()

    def state(self) -> tuple[dict[str, Any], Groups]:
        header, groups = super().state()
        return header, groups | {"temperature": to_arrays(self.temperature)}

    def restore(self, header: Mapping[str, Any], groups: Groups) -> None:
        super().restore(header, groups)
        from_arrays(self.temperature, groups["temperature"])
