"""Behavioural cloning (Pomerleau 1989): supervised learning of the demonstrations' actions.

Every other algorithm that is given demonstrations starts with it too, on its own network.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.algorithms.base import Algorithm, Metrics
from corral.algorithms.schedules import value_at
from corral.algorithms.settings import AlgorithmSettings
from corral.core.errors import InputError
from corral.data.demonstrations import fill_rollout, rollout_for
from corral.data.network_inputs import InputGatherer
from corral.data.rollout import Rollout
from corral.data.rollout_batches import RolloutBatch, RolloutSource
from corral.nn.actor_critic import ActorCritic

_STEPS_IN_AN_UPDATE, _STEPS_WITH_IMAGES = 200, 25  # gradient steps, between two looks at the held-out loss
_MOST_UPDATES = 200
_PATIENCE = 8  # updates without a gain; the learning rate halves after every second one
_LEAST_GAIN = 0.02  # as a share of the loss
_NEGLIGIBLE_LOSS = 1e-5
_SEQUENCE_LENGTH = 32  # for a memory


class BC(Algorithm):
    Settings = AlgorithmSettings
    Network = ActorCritic
    off_policy = False
    learns_from_envs = False
    unused_settings = ("n_steps", "gamma", "clip_reward", "critic_obs_keys", "use_sde", "noise_correlation")
    source: RolloutSource
    suits_overlap = False

    def setup(self) -> None:
        self.add_loss(self.loss, self.add_optimizer())

    def loss(self, batch: RolloutBatch) -> Tensor:
        """Half the squared error of continuous actions, and the cross-entropy of choices, less an entropy bonus."""
        return batch.mean(self._errors(batch, self.scheduled("ent_coef")))

    def _errors(self, batch: RolloutBatch, ent_coef: Tensor | float = 0.0) -> Tensor:
        return self.network.imitation_loss(
            batch.observations, batch.mask, batch.actions, (batch.state, batch.keep), ent_coef
        )

    def prepare_data(self) -> None:
        if not (demonstrations := self.run.demonstrations):
            raise InputError("algo=bc needs demonstrations=PATH. `corral record` makes them from a controller.")
        policy, batch_size = self.policy, self.settings.batch_size
        length = min(_SEQUENCE_LENGTH, batch_size) if self.network.actor_state_size else 1
        self._parts = [part for part in demonstrations.split(self.settings.held_out, self.generator) if part]
        self._sources = [RolloutSource(policy, rollout_for(policy, part, length), batch_size) for part in self._parts]
        self.source, self.rollout = self._sources[0], Rollout(policy, 1, self.run.n_envs)
        self.best_loss, self._best_weights = math.inf, dict[str, Any]()
        self._loss_to_beat, self._updates_without_gain, self._halvings = math.inf, 0, 0

    @property
    def wants_cloning(self) -> bool:
        return not self.has_cloned

    @property
    def has_converged(self) -> bool:
        is_stuck = self._updates_without_gain >= _PATIENCE or self.best_loss < _NEGLIGIBLE_LOSS
        return is_stuck or self.updates >= _MOST_UPDATES

    def update(self, progress: float) -> Metrics:
        """Some gradient steps. With nothing held out, the training loss stands in for the held-out one."""
        source = self.source
        if not self._best_weights:
            self._begin()
        for optimizer in self.optimizers.values():
            optimizer.set_learning_rate(
                value_at(self.settings.learning_rate, self.updates / _MOST_UPDATES) / 2**self._halvings
            )
        steps = _STEPS_WITH_IMAGES if self.policy.preprocessor.images else _STEPS_IN_AN_UPDATE
        available = source.shuffle(
            np.zeros(source.rollout.valid.shape), math.ceil(steps / source.batches_per_epoch), self.generator
        )
        total, count = self.train_minibatches(
            min(steps, available), source.rollout.rewards, source.rollout.frames[0]
        ).totals["loss"]
        self.updates += 1
        self._note(self._held_out_loss())
        return {"loss": total / count, "held_out_loss": self.best_loss, "gradient_steps": self.gradient_steps}

    def _begin(self) -> None:
        assert self.run.demonstrations
        if self.policy.preprocessor.lacks_statistics:
            self.run.demonstrations.give_statistics(self.policy)
        for source, episodes in zip(self._sources, self._parts, strict=True):
            fill_rollout(source.rollout, self.policy, episodes)
        self._note(self._held_out_loss())

    def _held_out_loss(self) -> float:
        if self.network.actor_state_size:
            for source in self._sources:
                self._refresh_memory(source.rollout)
        errors = self._sources[-1].for_each_step(self._errors)[..., 0]
        return float(errors.mean(where=self._sources[-1].rollout.valid))

    def _note(self, loss: float) -> None:
        if loss < self.best_loss or not self._best_weights:
            self.best_loss, self._best_weights = (
                loss,
                {key: one.clone() for key, one in self.network.state_dict().items()},
            )
        if loss < (1 - _LEAST_GAIN) * self._loss_to_beat:
            self._loss_to_beat, self._updates_without_gain = loss, 0
        else:
            self._updates_without_gain += 1
            self._halvings += self._updates_without_gain % 2 == 0

    @torch.no_grad()
    def _refresh_memory(self, rollout: Rollout) -> None:
        """Each sequence starts from where the one before it ends, so each call carries the past a sequence on."""
        network, device, length = self.network, self.policy.device, rollout.sequence_length
        gather, keep = InputGatherer(self.policy.preprocessor, rollout), torch.from_numpy(rollout.ages > 0).to(device)
        states = rollout.states[:, 0, : network.actor_state_size]
        for chosen in torch.arange(len(states) - 1).split(self.settings.batch_size) if len(states) > 1 else ():
            memory = torch.from_numpy(states[chosen.numpy()]).to(device)
            for rows in (chosen * length + torch.arange(length)[:, None]).to(device):
                memory = network.predict(network.encoder(gather(rows)), memory * keep[rows], None, None)[1]
            states[chosen.numpy() + 1] = memory.cpu().numpy()

    def keep_best(self) -> None:
        """Go back to the weights with the lowest held-out loss."""
        self.network.load_state_dict(self._best_weights)

    def describe(self) -> list[str]:
        goal = f"the loss on a held-out {self.settings.held_out:.0%}" if len(self._parts) > 1 else "the loss"
        return [f"minibatches of {self.source.batch_size:,}, until {goal} stops falling; it takes no env steps"]

    defaults = {"n_envs": 1, "learning_rate": 1e-3, "net_arch": [128, 128], "activation": "relu", "normalize": "obs"}
    defaults_with = {"images": {"net_arch": [], "batch_size": 64}}
    search_space = {"learning_rate": {"low": 1e-4, "high": 5e-3, "log": True}, "weight_decay": [0.0, 0.01, 0.1]}
