"""Deep Q-learning (Mnih et al. 2015), with double targets (van Hasselt et al. 2016, arXiv:1509.06461).

This file defines the algorithm through autograd, for any policy and device. For MLPs on the CPU,
`off_policy_kernels` replaces `DQN.descend` with the same maths in Numba.
"""

from typing import cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from corral.algos.off_policy import Minibatch, OffPolicyLearner, OffPolicySettings, Target
from corral.collect.hindsight import RewardFunction
from corral.collect.replay import Batch
from corral.collect.rollout import Rollout
from corral.core.spaces import Array
from corral.policy.flat import FlatParameters
from corral.policy.graphs import Graph
from corral.policy.policy import Policy
from corral.policy.q_network import QNetwork, best_allowed


class DQNSettings(OffPolicySettings):
    double_q: bool = True
    """The trained network chooses the next action, and the target network values it."""
    exploration_initial_eps: float = Field(1.0, ge=0, le=1)
    """The share of random actions at first."""
    exploration_final_eps: float = Field(0.05, ge=0, le=1)
    """The share that it falls to."""
    exploration_fraction: float = Field(0.1, ge=0, le=1)
    """The part of `total_steps` over which it falls."""


def td_targets(rewards: Tensor, discounts: Tensor, choosing: Tensor, valuing: Tensor, mask: Tensor | None) -> Tensor:
    """y = r + discount * valuing[argmax choosing], over the allowed actions.

    `choosing` and `valuing` are (rows, actions) values of the next observations. Plain DQN passes the same twice.
    """
    return rewards + discounts * valuing.gather(1, best_allowed(choosing, mask)).squeeze(1)


class DQN(OffPolicyLearner):
    logged = ("loss", "q_value", "gradient_norm")

    def __init__(
        self,
        policy: Policy,
        flat: FlatParameters,
        settings: DQNSettings,
        envs: int,
        generator: np.random.Generator,
        compute_reward: RewardFunction,
    ) -> None:
        super().__init__(policy, settings, envs, generator, compute_reward)
        self.settings, self.network = settings, cast(QNetwork, policy.network)
        self.optimizer = self.add_optimizer("optimizer", flat)
        self.target = Target(self.network, flat)
        self.graph = Graph(self.step, self.network, settings.cuda_graphs)

    def explore(self, progress: float) -> dict[str, float]:
        settings = self.settings
        fallen = min(progress / settings.exploration_fraction, 1) if settings.exploration_fraction else 1
        rate = (1 - fallen) * settings.exploration_initial_eps + fallen * settings.exploration_final_eps
        self.network.exploration_rate.fill_(1 if self.acts_at_random else rate)
        return {"rollout/exploration_rate": rate}

    def remember(self, rollout: Rollout) -> int:
        added, interval = super().remember(rollout), self.settings.target_update_interval
        if moves := self.steps // interval - (self.steps - added) // interval:
            self.target.follow(1 - (1 - self.settings.tau) ** moves)
        return added

    def descend(self, batch: Batch, learning_rate: float, progress: float) -> Array:
        rate = torch.tensor(learning_rate, device=self.policy.device)
        with self.training(self.updates):
            return torch.stack([self.graph(minibatch, rate) for minibatch in self.minibatches(batch)]).cpu().numpy()

    def step(self, minibatch: Minibatch, learning_rate: Tensor) -> Tensor:
        """One gradient step on the Huber loss, with fixed shapes and no host sync."""
        network, target = self.network, self.target.module
        with torch.no_grad():
            valuing = target(target.encoder(minibatch.next_inputs))
            choosing = network(network.encoder(minibatch.next_inputs)) if self.settings.double_q else valuing
            targets = td_targets(minibatch.rewards, minibatch.discounts, choosing, valuing, minibatch.next_mask)
        values = network(network.encoder(minibatch.inputs)).gather(1, minibatch.actions.long()).squeeze(1)
        loss = torch.nn.functional.huber_loss(values, targets)
        norm = self.optimizer.minimize(loss, learning_rate)
        return torch.stack([loss, values.mean(), norm]).detach()
