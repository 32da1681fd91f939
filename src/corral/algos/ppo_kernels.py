"""PPO for MLP policies on the CPU: the minibatch loop as one Numba call, on one or two threads."""

from typing import Any

import numpy as np

from corral.algos.ppo import PPO, PPOSettings
from corral.collect.gather import kernel_encoding
from corral.collect.rollout import Rollout
from corral.core.precompile import compile_ahead
from corral.core.spaces import Array
from corral.kernels import ppo, turns
from corral.kernels.acting import encode_rollout
from corral.kernels.mlp import INPUTS
from corral.policy.flat import FlatParameters, KernelView
from corral.policy.policy import Policy

Arguments = tuple[Any, ...]


class KernelPPO(PPO):
    def __init__(
        self,
        policy: Policy,
        flat: FlatParameters,
        settings: PPOSettings,
        envs: int,
        generator: np.random.Generator,
    ) -> None:
        super().__init__(policy, flat, settings, envs, generator)
        self.view = KernelView(self.network, flat, policy.coding.choice_sizes)
        self.inputs = empty = np.empty((0, 0), np.float32)
        samples = ppo.Samples(empty, empty, empty.astype(bool), empty.astype(np.int64), 1)
        example = self._arguments(0.0, samples, ppo.Objective(0.0, 0.0, 0.0, 0.0, 0.0, True), np.zeros((2, 0, 0)))
        # With a cold cache, the update compiles on another core while this one compiles the env and the actor.
        self.await_compiler = compile_ahead(ppo.update, (True, turns.new_board(), *example))

    def _arguments(self, rate: float, samples: ppo.Samples, objective: ppo.Objective, statistics: Array) -> Arguments:
        view = self.view
        return view.nets, view.head, view.split, self.optimizer.for_kernels(rate), samples, objective, statistics

    def descend(
        self,
        rollout: Rollout,
        targets: Array,
        order: Array,
        per_batch: int,
        objective: ppo.Objective,
        learning_rate: float,
    ) -> Array:
        view, rows = self.view, len(targets)
        if len(self.inputs) != rows:
            self.inputs = np.empty((rows, view.nets[0].layers[0, INPUTS]), np.float32)
        encode_rollout(self.inputs, rollout.frames[0], rollout.ages, kernel_encoding(self.policy.preprocessor))
        masks = rollout.current(rollout.masks).reshape(rows, rollout.masks.shape[2])
        samples = ppo.Samples(self.inputs, targets, masks, order, per_batch)
        statistics = np.zeros((2, len(order) * -(-rows // per_batch), ppo.STATISTICS))
        arguments = self._arguments(learning_rate, samples, objective, statistics)
        self.await_compiler()
        two_threads = self.threads > 1 and order.size * len(view.parameters) > turns.WORTH_A_THREAD
        steps = turns.run(ppo.update, arguments, two_threads)
        self.optimizer.count(steps)

        actor, critic = statistics[:, : steps + 1]
        norm = np.sqrt(actor[:, ppo.SQUARED_NORM] + critic[:, ppo.SQUARED_NORM])
        losses = actor[:, ppo.LOSS], critic[:, ppo.LOSS], actor[:, ppo.ENTROPY]
        return np.stack([*losses, actor[:, ppo.KL], actor[:, ppo.CLIP_FRACTION], norm], axis=1)
