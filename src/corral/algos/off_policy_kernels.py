"""DQN and SAC for MLP policies on the CPU: all the gradient steps on a batch as one Numba call."""

from functools import cached_property

import numpy as np

from corral.algos.dqn import DQN
from corral.algos.sac import SAC
from corral.collect.gather import kernel_encoding
from corral.collect.replay import Batch
from corral.core.spaces import Array
from corral.kernels import turns
from corral.kernels.acting import encode_rollout
from corral.kernels.mlp import CHUNK, Mlp, aligned_zeros
from corral.kernels.off_policy import dqn, sac
from corral.kernels.off_policy.samples import Samples
from corral.policy.flat import kernel_mlp
from corral.policy.policy import Policy


def _samples(policy: Policy, batch: Batch, batch_size: int) -> Samples:
    inputs = np.empty((batch.envs, batch.stack * batch.frames[0].shape[2]), np.float32)
    encode_rollout(inputs, batch.frames[0], batch.ages, kernel_encoding(policy.preprocessor))
    return Samples(inputs, batch.masks[-1], batch.actions, batch.rewards, batch.discounts, batch_size)


class KernelDQN(DQN):
    @cached_property
    def _memory(self) -> tuple[Mlp, Array, Array]:
        net = kernel_mlp(self.network.acting_layers(), self.optimizer.flat)
        return net, self.target.values.numpy(), aligned_zeros(CHUNK)

    def descend(self, batch: Batch, learning_rate: float, progress: float) -> Array:
        (net, target, targets), settings = self._memory, self.settings
        samples, state = _samples(self.policy, batch, settings.batch_size), self.optimizer.for_kernels(learning_rate)
        history = np.zeros((batch.rows // settings.batch_size, len(self.logged)))
        steps = dqn.update(net, self.policy.coding.logits, state, target, settings.double_q, samples, targets, history)
        self.optimizer.count(steps)
        return history[: steps + 1]


class KernelSAC(SAC):
    @cached_property
    def _sides(self) -> tuple[sac.Side, ...]:
        network, of_actor, of_critic = self.network, self.actor_optimizer.flat, self.critic_optimizer.flat
        return tuple(
            sac.Side(
                kernel_mlp(network.acting_layers(), of_actor),
                (kernel_mlp(network.critic.first, of_critic), kernel_mlp(network.critic.second, of_critic)),
                (of_actor.zeros() if side else of_actor.gradients).numpy(),
                (of_critic.zeros() if side else of_critic.gradients).numpy(),
                aligned_zeros(CHUNK),
                aligned_zeros(CHUNK * network.width),
            )
            for side in range(2)
        )

    def descend(self, batch: Batch, learning_rate: float, progress: float) -> Array:
        settings = self.settings
        job = sac.Job(
            samples=_samples(self.policy, batch, settings.batch_size),
            noise=self.prepare(batch, progress).reshape(batch.envs, -1),
            actor=self.actor_optimizer.for_kernels(learning_rate),
            critic=self.critic_optimizer.for_kernels(learning_rate),
            temperature=self.temperature_optimizer.for_kernels(learning_rate),
            target=self.target.values.numpy(),
            tunes_temperature=self.tunes_temperature,
            target_entropy=self.target_entropy,
            tau=settings.tau,
            target_interval=settings.target_update_interval,
        )
        statistics = np.zeros((2, batch.rows // settings.batch_size, sac.STATISTICS))
        two_threads = self.threads > 1 and 2 * batch.rows * len(job.target) > turns.WORTH_A_THREAD
        steps = turns.run(sac.update, (self._sides, job, statistics), two_threads)
        self.actor_optimizer.count(steps)
        self.critic_optimizer.count(steps)
        self.temperature_optimizer.count(steps * self.tunes_temperature)

        history: Array = statistics.sum(0)[: steps + 1, : len(self.logged)]
        history[:, sac.LOG_PROB] *= -1
        history[:, sac.CRITIC_SQUARES :] **= 0.5
        return history
