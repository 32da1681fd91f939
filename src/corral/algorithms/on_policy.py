"""The base of algorithms that learn from each rollout for some epochs, and then drop it."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from corral.algorithms.base import Algorithm, Groups, Task
from corral.algorithms.novelty import Novelty
from corral.algorithms.schedules import Schedule, value_at
from corral.algorithms.settings import AlgorithmSettings
from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.spaces import Array
from corral.data.on_device import DeviceRollout
from corral.data.rollout import Rollout
from corral.data.rollout_batches import ADVANTAGE, RETURN, RolloutBatch, RolloutSource
from corral.kernels.returns import generalized_advantages
from corral.nn.actor_critic import ActorCritic
from corral.nn.heads import Distribution

_LARGEST_WEIGHT = 2.0  # of a step that older weights took; the limit trades a little bias for a bounded variance
# How long only the critic learns after cloning: each env takes that many horizons, within that share of the run.
_CRITIC_HORIZONS, _CRITIC_SHARE = 3, 0.1
_CRITIC_EPOCHS, _CRITIC_LEARNING_RATE = 20, 3e-3


class OnPolicySettings(AlgorithmSettings):
    n_epochs: int = Field(10, ge=1, le=10_000)
    """Passes over each rollout."""
    sequence_length: int | None = Field(None, ge=1)
    """Steps through which a memory is trained; divides `n_steps`. By default the longest that fits a minibatch."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """Trades the advantages' bias against their variance."""
    novelty: Schedule = 0.0
    """The weight of a bonus for rarely seen observations, which is added to the scaled reward. Takes a schedule."""


class OnPolicy(Algorithm):
    """Define `loss`. The base brings an actor-critic for any space, with or without memory, and GAE advantages."""

    Settings: ClassVar[type[OnPolicySettings]] = OnPolicySettings
    Network = ActorCritic
    off_policy = False
    settings: OnPolicySettings
    network: ActorCritic
    source: RolloutSource

    def setup(self) -> None:
        self.add_loss(self.loss, self.add_optimizer())

    @abstractmethod
    def loss(self, batch: RolloutBatch) -> Tensor:
        """What one gradient step minimises."""

    def evaluate(self, batch: RolloutBatch) -> tuple[Distribution, Tensor]:
        """The distribution over actions and the value of each row, by the weights as they are now."""
        found: tuple[Distribution, Tensor] = self.network(batch.observations, batch.mask, batch.state, batch.keep)
        return found

    def mean_of_term(self, batch: RolloutBatch, term: Tensor) -> Tensor:
        """A loss term as one number. Any other shape than these two would broadcast against the rows in silence."""
        if not isinstance(term, Tensor) or term.shape not in ((), batch.weights.shape):
            found = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
            wanted = f"a tensor with one value for each row, of shape {tuple(batch.weights.shape)}, or one in all"
            raise InputError(f"{type(self).__name__}: a loss term must be {wanted}, not {found}.")
        return batch.mean(term) if term.ndim else term

    def prepare_data(self) -> None:
        kind = DeviceRollout if self.run.stays_on_device else Rollout
        self.suits_overlap = self.suits_overlap and not self.run.stays_on_device
        self.rollout = kind(self.policy, self.settings.n_steps, self.run.n_envs, _sequence_length(self.settings))
        self.source = RolloutSource(self.policy, self.rollout, self.settings.batch_size)
        self.novelty = Novelty(self.policy.preprocessor) if self.settings.novelty else None
        self._importance: Array | float = 1.0
        self._critic_steps = 0  # that each env has taken while only the critic learned

    def correct_for_lag(self) -> None:
        """Turn the rollout into one of the present policy, as in decoupled PPO (Hilton et al. 2021, arXiv:2110.00641).

        Log-probabilities and values are computed again, so ratios start at 1 and the trust region lies around the
        present policy. Each step then counts for its probability now, over its probability when it was taken.
        """

        def evaluate(batch: RolloutBatch) -> Tensor:
            distribution, values = self.evaluate(batch)
            return torch.stack([distribution.log_prob(batch.actions), values], dim=1)

        rollout = self.rollout
        log_probs, values = np.moveaxis(self.source.for_each_step(evaluate), 2, 0)
        self._importance = np.exp(np.minimum(log_probs - rollout.log_probs, math.log(_LARGEST_WEIGHT)))
        # The values to bootstrap from cannot be computed again, so they move as that of the step before them has.
        change = values - rollout.values[:-1]
        rollout.final_values += change
        rollout.values[-1] += change[-1]
        rollout.log_probs[:], rollout.values[:-1] = log_probs, values

    def update(self, progress: float) -> dict[str, float]:
        rollout, source, learning_rate = self.rollout, self.source, self.follow_schedules(progress)
        importance, self._importance = self._importance, 1.0
        only_critic = self._trains_only_critic(progress)
        epochs = max(self.settings.n_epochs, _CRITIC_EPOCHS) if only_critic else self.settings.n_epochs
        count = source.shuffle(self.advantages(progress), epochs, self.generator, importance)
        with self._keeping_actor() if only_critic else nullcontext():
            result = self.train_minibatches(count, rollout.rewards, rollout.frames[0])
        self.updates += math.ceil(result.steps / source.batches_per_epoch)
        # Only now, so that the update saw exactly the inputs that the rollout did.
        self.policy.preprocessor.observe([rollout.current(frames) for frames in rollout.frames], rollout.valid)
        metrics = {name: total / steps for name, (total, steps) in result.totals.items()}
        return {"learning_rate": learning_rate, **metrics, "n_updates": self.updates, **self._diagnostics()}

    def _trains_only_critic(self, progress: float) -> bool:
        """An untrained critic's advantages are noise, and a clone that followed them would lose what it knows."""
        is_early = not self._critic_steps or progress < _CRITIC_SHARE
        return self.has_cloned and is_early and self._critic_steps * (1 - self.settings.gamma) < _CRITIC_HORIZONS

    @contextmanager
    def _keeping_actor(self) -> Iterator[None]:
        """Undoing its steps works with any loss, and lets the optimiser learn the size of its gradients meanwhile."""
        kept = {parameter: parameter.detach().clone() for parameter in self.network.actor_parameters()}
        for optimizer in self.optimizers.values():
            optimizer.set_learning_rate(_CRITIC_LEARNING_RATE)
        try:
            yield
        finally:
            for parameter, values in kept.items():
                parameter.data.copy_(values)
        self._critic_steps += self.rollout.steps

    def advantages(self, progress: float) -> Array:
        """GAE for each step of the rollout, from the scaled rewards and the novelty bonus."""
        rollout, settings = self.rollout, self.settings
        self.observe_rewards()
        scale, limit = self.reward_scale_and_limit(progress)
        with np.errstate(over="ignore"):
            rewards = np.clip(rollout.rewards * scale, -limit, limit)
        if self.novelty and (weight := value_at(settings.novelty, progress)):
            rewards += weight * self.novelty.bonus(rollout)
        advantages = np.empty_like(rewards)
        ends = rollout.terminated, rollout.truncated, rollout.valid
        discounts = settings.gamma, 1.0 if self._trains_only_critic(progress) else settings.gae_lambda
        generalized_advantages(advantages, rewards, rollout.values, rollout.final_values, *ends, *discounts)
        return advantages

    def _diagnostics(self) -> dict[str, float]:
        targets, valid, metrics = self.source.targets, self.rollout.valid, {}
        if valid.any() and (spread := float(targets[..., RETURN].var(where=valid, dtype=float))):
            metrics["explained_variance"] = 1 - float(targets[..., ADVANTAGE].var(where=valid, dtype=float)) / spread
        if self.policy.coding.gaussians:
            metrics["std"] = float(self.network.head.log_std.detach().exp().mean())
        return metrics

    def describe(self) -> list[str]:
        rows, epochs = self.rollout.valid.size, self.settings.n_epochs
        passes = "1 epoch" if epochs == 1 else f"{epochs} epochs"
        return [f"rollouts of {rows:,} steps, {passes} in minibatches of {min(self.settings.batch_size, rows):,}"]

    def state(self) -> tuple[dict[str, Any], Groups]:
        header, groups = super().state()
        header["critic_steps"] = self._critic_steps
        return header, groups | ({"novelty": {"counts": self.novelty.counts}} if self.novelty else {})

    def restore(self, header: Mapping[str, Any], groups: Groups) -> None:
        super().restore(header, groups)
        self._critic_steps = header.get("critic_steps", 0)
        if self.novelty and "novelty" in groups:  # a resume may have turned it on
            self.novelty.counts[:] = groups["novelty"]["counts"]

    @classmethod
    def default_settings(cls, task: Task) -> dict[str, Any]:
        """With fewer envs than planned, each runs for longer."""
        values = super().default_settings(task)
        return values | {"n_steps": values["n_steps"] * max(1, values["n_envs"] // (task.n_envs or values["n_envs"]))}

    defaults = {"n_envs": 16, "n_steps": 128, "log_std_init": -0.5}
    defaults_with = {
        "memory": {"net_arch": [64], "n_epochs": 8},
        "images": {"net_arch": [], "activation": "relu", "n_epochs": 3, "learning_rate": 5e-4, "ent_coef": 0.01},
    }
    search_space = {
        "learning_rate": {"low": 1e-4, "high": 5e-3, "log": True, "falls_to": 0.1},
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
        "gae_lambda": [0.8, 0.9, 0.95, 0.98, 0.99],
        "n_steps": [32, 64, 128, 256, 512],
        "batch_size": [64, 128, 256, 512],
        "n_epochs": [3, 5, 10, 15],
        "ent_coef": {"low": 1e-5, "high": 0.05, "log": True},
        "net_arch": {"layers": {"low": 1, "high": 3}, "each": [32, 64, 128]},
        "activation": ["tanh", "relu"],
    }
    search_space_with = {
        "continuous actions": {"log_std_init": {"low": -2, "high": 0.5}},
        "images": {
            "learning_rate": {"low": 5e-5, "high": 2e-3, "log": True, "falls_to": 0.1},
            "n_steps": [32, 64, 128],
            "batch_size": [128, 256, 512],
            "n_epochs": [2, 3, 4],
        },
    }


def _sequence_length(settings: OnPolicySettings) -> int:
    """How many steps a memory is trained through; 1 without one."""
    if settings.memory == "none":
        return 1
    if settings.sequence_length is None:
        longest = min(settings.n_steps, settings.batch_size)
        length = next(length for length in range(longest, 0, -1) if settings.n_steps % length == 0)
        if length < min(longest, 8):
            notice(f"The memory learns through only {length} step(s). Choose an n_steps with larger divisors.")
        return length
    if settings.n_steps % settings.sequence_length or settings.sequence_length > settings.batch_size:
        raise InputError(
            f"sequence_length={settings.sequence_length} must divide n_steps={settings.n_steps} "
            f"and fit into batch_size={settings.batch_size}."
        )
    return settings.sequence_length
