"""The two ways to run a policy during a rollout. Given the same noise, they fill it alike."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from corral.collect.gather import InputGatherer, kernel_encoding
from corral.collect.rollout import Rollout
from corral.core.spaces import Array
from corral.kernels import acting
from corral.policy.flat import KernelView
from corral.policy.policy import Policy


class Actor(Protocol):
    state: Array  # (envs, state size): the recurrent state after the latest action

    def begin(self, rollout: Rollout) -> None:
        """Work on this rollout, with the normaliser's statistics as they are now."""

    def act(self, step: int, noise: Array) -> None:
        """Fill the step's actions, log-probabilities and values, and advance the state."""

    def appraise(self, step: int, envs: Array) -> None:
        """Fill the step's values for at least these envs, and leave the state alone."""


class KernelActor:
    def __init__(self, policy: Policy, view: KernelView, envs: int) -> None:
        self.policy, self.view = policy, view
        self.state = np.zeros((envs, 0), np.float32)
        self.no_noise = np.zeros((0, 0), np.float32)

    def begin(self, rollout: Rollout) -> None:
        view, encoding = self.view, kernel_encoding(self.policy.preprocessor)
        self.reads = (
            view.nets,
            view.head,
            view.parameters,
            encoding,
            rollout.frames[0],
            rollout.ages,
            rollout.masks,
        )
        self.writes = rollout.actions, rollout.log_probs, rollout.values

    def act(self, step: int, noise: Array) -> None:
        acting.act(step, True, *self.reads, noise, *self.writes)

    def appraise(self, step: int, envs: Array) -> None:
        acting.act(step, False, *self.reads, self.no_noise, *self.writes)


class TorchActor:
    def __init__(self, policy: Policy, envs: int) -> None:
        self.policy, self.device = policy, policy.device
        self.state = np.zeros((envs, policy.network.state_size), np.float32)
        self.all_envs = np.arange(envs)

    def begin(self, rollout: Rollout) -> None:
        self.rollout = rollout
        self.gather = InputGatherer(self.policy.preprocessor, rollout) if self.device.type == "cpu" else None

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _run(self, step: int, envs: Array) -> tuple[Tensor, Tensor, Tensor]:
        rollout, network = self.rollout, self.policy.network
        ages = rollout.ages[step, envs]
        if self.gather:
            inputs = self.gather(torch.from_numpy(step * rollout.envs + envs))
        else:
            stacks = [self._tensor(frames[step : step + rollout.stack, envs]) for frames in rollout.frames]
            inputs = self.policy.preprocessor.to_inputs([stack.transpose(0, 1) for stack in stacks], self._tensor(ages))
        return network.step(network.encoder(inputs), self._tensor(self.state[envs] * (ages > 0)[:, None]))

    @torch.inference_mode()
    def act(self, step: int, noise: Array) -> None:
        rollout, head = self.rollout, self.policy.network.head
        if step % rollout.sequence_length == 0:
            rollout.states[step // rollout.sequence_length] = self.state
        latent, values, state = self._run(step, self.all_envs)
        mask = self._tensor(rollout.masks[step + rollout.stack - 1]) if rollout.masks.size else None
        distribution = head(latent, mask)
        actions = head.sample(distribution, latent, self._tensor(noise))
        rollout.actions[step] = actions.cpu().numpy()
        rollout.log_probs[step] = distribution.log_prob(actions).cpu().numpy()
        rollout.values[step] = values.cpu().numpy()
        self.state = state.cpu().numpy()

    @torch.inference_mode()
    def appraise(self, step: int, envs: Array) -> None:
        self.rollout.values[step, envs] = self._run(step, envs)[1].cpu().numpy()
