"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347). A2C is its one-step special case.

This file defines the algorithm through autograd, for any policy and device. For MLPs on the CPU,
`ppo_kernels` replaces `PPO.descend` with the same maths in Numba. On a GPU, `PPO.step` is replayed
as a CUDA graph.
"""

import math
from typing import NamedTuple, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from corral.algos.learner import Learner, LearnerSettings, not_finite
from corral.algos.schedules import Schedule, value_at
from corral.algos.sequences import DeviceRollout, Minibatch
from corral.collect.rollout import Rollout
from corral.core.spaces import Array
from corral.kernels.ppo import ACTION, ADVANTAGE, LOG_PROB, RETURN, VALUE, WEIGHT, Objective
from corral.kernels.returns import generalized_advantages
from corral.policy.actor_critic import ActorCritic
from corral.policy.flat import FlatParameters
from corral.policy.graphs import Graph
from corral.policy.policy import Policy


class PPOSettings(LearnerSettings):
    n_epochs: int = Field(10, ge=1, le=10_000)
    """Passes over each rollout."""
    sequence_length: int | None = Field(None, ge=1)
    """Steps through which a memory is trained; divides `n_steps`. By default the longest that fits a minibatch."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """Trades the advantages' bias against their variance."""
    clip_range: Schedule = 0.2
    """How far a probability ratio may move from 1. Takes a schedule."""
    clip_range_vf: Schedule | None = None
    """How far a value may move from its rollout's estimate. Takes a schedule."""
    vf_coef: float = Field(0.5, ge=0)
    """The weight of the value loss."""
    target_kl: float | None = Field(None, gt=0)
    """An update stops at the first minibatch whose KL divergence is over 1.5 times this."""
    normalize_advantage: bool = True
    """Standardise the advantages of each minibatch."""


class Losses(NamedTuple):
    """Means over a minibatch."""

    policy: Tensor
    value: Tensor
    entropy: Tensor
    kl: Tensor
    clip_fraction: Tensor


def masked_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The mean over the rows of weight 1. Filler, lost and padded rows have weight 0."""
    return (values * weights).sum() / weights.sum().clamp(min=1)


def ppo_losses(log_probs: Tensor, entropy: Tensor, values: Tensor, targets: Tensor, objective: Objective) -> Losses:
    """With r = exp(log_prob - old log_prob), over (rows,) tensors and `targets` (rows, columns):

    policy = -mean(min(r * A, clip(r, 1 - c, 1 + c) * A))
    value = mean((V_old + clip(V - V_old, -c_v, c_v) - R)^2)
    kl = mean(r - 1 - log r)
    """
    weights, advantages = targets[:, WEIGHT], targets[:, ADVANTAGE]
    if objective.normalize_advantage:
        count, centered = weights.sum(), advantages - masked_mean(advantages, weights)
        deviation = ((centered.square() * weights).sum() / (count - 1).clamp(min=1)).sqrt()
        advantages = torch.where(count > 1, centered / (deviation + 1e-8), advantages)

    log_ratio = (log_probs - targets[:, LOG_PROB]) * weights
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - objective.clip_range, 1 + objective.clip_range)
    change = (values - targets[:, VALUE]).clamp(-objective.clip_range_vf, objective.clip_range_vf)
    return Losses(
        policy=-masked_mean(torch.minimum(advantages * ratio, advantages * clipped), weights),
        value=masked_mean((targets[:, VALUE] + change - targets[:, RETURN]).square(), weights),
        entropy=masked_mean(entropy, weights),
        kl=masked_mean((ratio - 1 - log_ratio).detach(), weights),
        clip_fraction=masked_mean((ratio != clipped).float(), weights),
    )


class PPO(Learner):
    def __init__(
        self,
        policy: Policy,
        flat: FlatParameters,
        settings: PPOSettings,
        envs: int,
        generator: np.random.Generator,
    ) -> None:
        super().__init__(policy, settings, envs, generator)
        self.settings, self.network = settings, cast(ActorCritic, policy.network)
        self.optimizer = self.add_optimizer("optimizer", flat)
        self.running = torch.ones((), dtype=torch.bool, device=flat.device)
        self.graph = Graph(self.step, self.network, settings.cuda_graphs)

    def update(self, rollout: Rollout, progress: float) -> dict[str, float]:
        settings = self.settings
        learning_rate = value_at(settings.learning_rate, progress)
        objective = Objective(
            clip_range=value_at(settings.clip_range, progress),
            clip_range_vf=math.inf if settings.clip_range_vf is None else value_at(settings.clip_range_vf, progress),
            ent_coef=value_at(cast(Schedule, settings.ent_coef), progress),
            vf_coef=settings.vf_coef,
            kl_limit=1.5 * (settings.target_kl or math.inf),
            normalize_advantage=settings.normalize_advantage,
        )
        targets = self.targets(rollout, progress)
        # Minibatches are made of sequences, which are single steps for a policy without memory.
        sequences = len(targets) // rollout.sequence_length
        order = np.stack([self.generator.permutation(sequences) for _ in range(settings.n_epochs)])
        per_batch = min(max(settings.batch_size // rollout.sequence_length, 1), sequences)

        history = self.descend(rollout, targets, order, per_batch, objective, learning_rate)
        if not np.isfinite(history).all():
            names = ("policy loss", "value loss", "entropy", "KL divergence", "clip fraction", "gradient")
            raise not_finite(dict(zip(names, history[-1], strict=True)), rollout.rewards, rollout.frames[0])
        self.updates += math.ceil(len(history) / math.ceil(sequences / per_batch))
        # Only now, so that the update saw exactly the inputs that the rollout did.
        self.policy.preprocessor.observe([rollout.current(frames) for frames in rollout.frames], rollout.valid)
        return self._metrics(history, targets, objective, learning_rate)

    def targets(self, rollout: Rollout, progress: float = 0) -> Array:
        """One row for each step, with the columns that `corral.kernels.ppo` names."""
        if self.policy.settings.normalizes_rewards:
            self.reward_scaler.observe(rollout)
            scale, limit = self.reward_scaler.scale(), value_at(self.settings.clip_reward, progress)
        else:
            self.reward_scaler.observe_sizes(rollout.rewards)
            scale, limit = 1.0, self.reward_scaler.raw_limit()
        with np.errstate(over="ignore"):
            rewards = np.clip(rollout.rewards * scale, -limit, limit)
        advantages = np.empty_like(rewards)
        ends = rollout.terminated, rollout.truncated, rollout.valid
        discounts = self.settings.gamma, self.settings.gae_lambda
        generalized_advantages(advantages, rewards, rollout.values, rollout.final_values, *ends, *discounts)
        targets = np.empty((rollout.steps, rollout.envs, ACTION + rollout.actions.shape[2]), np.float32)
        with np.errstate(over="ignore"):
            targets[..., WEIGHT], targets[..., ADVANTAGE] = rollout.valid, advantages
            targets[..., LOG_PROB], targets[..., ACTION:] = rollout.log_probs, rollout.actions
            targets[..., VALUE], targets[..., RETURN] = rollout.values[:-1], rollout.values[:-1] + advantages
        return targets.reshape(-1, targets.shape[2])

    def descend(
        self,
        rollout: Rollout,
        targets: Array,
        order: Array,
        per_batch: int,
        objective: Objective,
        learning_rate: float,
    ) -> Array:
        """Step through the minibatches. Returns the `Losses` and the gradient norm of each that was reached."""
        data, device = DeviceRollout(self.policy, rollout, targets), self.policy.device
        # The last minibatch is padded with -1, so that shapes never change.
        padded = np.pad(order, ((0, 0), (0, -order.shape[1] % per_batch)), constant_values=-1)
        # As a tensor, since a CUDA graph would keep the Python numbers that it was recorded with.
        numbers = torch.tensor([learning_rate, *objective[:-1]], device=device)
        # Looking at `running` waits for a GPU, so there it happens only once an epoch.
        look_every = 1 if device.type == "cpu" else padded.shape[1] // per_batch
        history = []
        self.running.fill_(True)
        with self.training(int(order[0] @ np.arange(order.shape[1])) + self.updates):
            for sequences in torch.from_numpy(padded).to(device).view(-1, per_batch):
                history.append(self.graph(data.minibatch(sequences), numbers))
                if len(history) % look_every == 0 and not self.running:
                    break
        table = torch.stack(history).cpu().numpy()
        return table[table[:, -1] > 0, :-1]

    def step(self, minibatch: Minibatch, numbers: Tensor) -> Tensor:
        """One gradient step, with fixed shapes and no host sync. Clears `running` at the KL limit or a NaN."""
        network, gradients, running = self.network, self.optimizer.flat.gradients, self.running
        inputs, mask, state, keep, targets = minibatch
        learning_rate, objective = numbers[0], Objective._make([*numbers[1:], self.settings.normalize_advantage])
        latent, values = network(network.encoder(inputs), state, keep)
        distribution = network.head(latent, mask)
        log_probs = distribution.log_prob(targets[:, ACTION:])
        losses = ppo_losses(log_probs, distribution.entropy(), values, targets, objective)

        gradients.zero_()
        (losses.policy + objective.vf_coef * losses.value - objective.ent_coef * losses.entropy).backward()
        with torch.no_grad():
            norm = torch.linalg.vector_norm(gradients)
            record = torch.stack([*losses, norm, running.float()])
            running &= (losses.kl <= objective.kl_limit) & norm.isfinite()
            self.optimizer.step(learning_rate, norm, running)
        return record

    def describe(self, rollout: Rollout) -> list[str]:
        rows, epochs = rollout.valid.size, self.settings.n_epochs
        passes = f"{epochs} epoch{'s' * (epochs > 1)} in minibatches of {min(self.settings.batch_size, rows):,}"
        return [f"rollouts of {rows:,} steps, {passes}"]

    def _metrics(self, history: Array, targets: Array, objective: Objective, learning_rate: float) -> dict[str, float]:
        policy, value, entropy, kl, clip_fraction, norm = history.mean(axis=0).tolist()
        weights = targets[:, WEIGHT] > 0
        spread = float(targets[:, RETURN].var(where=weights, dtype=float)) if weights.any() else 0.0
        metrics = {
            "learning_rate": learning_rate,
            "loss": policy + objective.vf_coef * value - objective.ent_coef * entropy,
            "policy_gradient_loss": policy,
            "value_loss": value,
            "entropy_loss": -entropy,
            "approx_kl": kl,
            "clip_fraction": clip_fraction,
            "clip_range": objective.clip_range,
            "gradient_norm": norm,
            "n_updates": self.updates,
        }
        if spread:
            metrics["explained_variance"] = 1 - float(targets[:, ADVANTAGE].var(where=weights, dtype=float)) / spread
        if self.settings.clip_range_vf is not None:
            metrics["clip_range_vf"] = objective.clip_range_vf
        if self.policy.coding.gaussians:
            metrics["std"] = float(self.network.head.log_std.detach().exp().mean())
        return metrics
