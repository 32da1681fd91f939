"""The ways to run a policy during a rollout: in kernels, or in PyTorch. Given the same noise, they fill it alike."""

from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor

from corral.collect.gather import InputGatherer, kernel_encoding
from corral.collect.rollout import Rollout
from corral.core.spaces import Array
from corral.kernels import acting
from corral.kernels.off_policy import dqn, sac
from corral.policy.actor_critic import ActorCritic
from corral.policy.flat import FlatParameters, KernelView, kernel_mlp, why_no_kernels
from corral.policy.policy import Policy


class Actor(Protocol):
    state: Array  # (envs, state size): the recurrent state after the latest action

    def begin(self, rollout: Rollout) -> None:
        """Work on this rollout, with the normaliser's statistics as they are now."""

    def act(self, step: int, noise: Array) -> None:
        """Fill the step's actions and, for PPO, its log-probabilities and values. Advance the state."""

    def appraise(self, step: int, envs: Array) -> None:
        """Fill the step's values for at least these envs, and leave the state alone."""


def choose_actor(policy: Policy, flat: FlatParameters, envs: int, kernels: bool) -> Actor:
    if kernels and not why_no_kernels(policy.network):
        return (KernelReplayActor if policy.settings.off_policy else KernelActor)(policy, flat, envs)
    return (TorchReplayActor if policy.settings.off_policy else TorchActor)(policy, envs)


class KernelActor:
    def __init__(self, policy: Policy, flat: FlatParameters, envs: int) -> None:
        self.policy, self.view = policy, KernelView(cast(ActorCritic, policy.network), flat, policy.coding.choice_sizes)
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


class KernelReplayActor:
    """For DQN and SAC, which need nothing from acting but the actions."""

    def __init__(self, policy: Policy, flat: FlatParameters, envs: int) -> None:
        self.preprocessor, self.state = policy.preprocessor, np.zeros((envs, 0), np.float32)
        self.kernel = dqn.act if policy.settings.algo == "dqn" else sac.act
        self.net = kernel_mlp(policy.network.acting_layers(), flat), flat.values.numpy()
        self.width = policy.coding.logits + policy.coding.gaussians
        self.exploration_rate = policy.network.get_buffer("exploration_rate").numpy()

    def begin(self, rollout: Rollout) -> None:
        seen = kernel_encoding(self.preprocessor), rollout.frames[0], rollout.ages, rollout.masks
        self.arguments = *self.net, *seen, rollout.actions, self.width, float(self.exploration_rate)

    def act(self, step: int, noise: Array) -> None:
        self.kernel(step, noise, *self.arguments)

    def appraise(self, step: int, envs: Array) -> None:
        pass


class _TorchInputs:
    def __init__(self, policy: Policy, envs: int) -> None:
        self.policy, self.device = policy, policy.device
        self.state = np.zeros((envs, policy.network.state_size), np.float32)
        self.all_envs = np.arange(envs)

    def begin(self, rollout: Rollout) -> None:
        self.rollout = rollout
        self.gather = InputGatherer(self.policy.preprocessor, rollout) if self.device.type == "cpu" else None

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _mask(self, step: int) -> Tensor | None:
        rollout = self.rollout
        return self._tensor(rollout.masks[step + rollout.stack - 1]) if rollout.masks.size else None

    def _features(self, step: int, envs: Array) -> Tensor:
        rollout, ages = self.rollout, self.rollout.ages[step, envs]
        if self.gather:
            inputs = self.gather(torch.from_numpy(step * rollout.envs + envs))
        else:
            stacks = [self._tensor(frames[step : step + rollout.stack, envs]) for frames in rollout.frames]
            inputs = self.policy.preprocessor.to_inputs([stack.transpose(0, 1) for stack in stacks], self._tensor(ages))
        return cast(Tensor, self.policy.network.encoder(inputs))


class TorchReplayActor(_TorchInputs):
    @torch.inference_mode()
    def act(self, step: int, noise: Array) -> None:
        features = self._features(step, self.all_envs)
        actions = self.policy.network.act(features, features, self._mask(step), self._tensor(noise))[0]
        self.rollout.actions[step] = actions.cpu().numpy()

    def appraise(self, step: int, envs: Array) -> None:
        pass


class TorchActor(_TorchInputs):
    @property
    def network(self) -> ActorCritic:
        return cast(ActorCritic, self.policy.network)

    def _run(self, step: int, envs: Array) -> tuple[Tensor, Tensor, Tensor]:
        state = self.state[envs] * (self.rollout.ages[step, envs] > 0)[:, None]
        return self.network.step(self._features(step, envs), self._tensor(state))

    @torch.inference_mode()
    def act(self, step: int, noise: Array) -> None:
        rollout, head = self.rollout, self.network.head
        if step % rollout.sequence_length == 0:
            rollout.states[step // rollout.sequence_length] = self.state
        latent, values, state = self._run(step, self.all_envs)
        distribution = head(latent, self._mask(step))
        actions = head.sample(distribution, latent, self._tensor(noise))
        rollout.actions[step] = actions.cpu().numpy()
        rollout.log_probs[step] = distribution.log_prob(actions).cpu().numpy()
        rollout.values[step] = values.cpu().numpy()
        self.state = state.cpu().numpy()

    @torch.inference_mode()
    def appraise(self, step: int, envs: Array) -> None:
        self.rollout.values[step, envs] = self._run(step, envs)[1].cpu().numpy()
