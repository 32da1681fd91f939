"""The ways to run a policy during a rollout: in kernels, in PyTorch or on a GPU. The same noise fills it alike."""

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
from corral.policy.graphs import Graph
from corral.policy.policy import Policy


class Actor(Protocol):
    state: Array  # (envs, state size): the recurrent state after the latest action

    def begin(self, rollout: Rollout) -> None:
        """Work on this rollout, with the normaliser's statistics as they are now."""

    def act(self, step: int, noise: Array) -> None:
        """Fill the step's actions and, for PPO, its log-probabilities and values. Advance the state."""

    def appraise(self, step: int, envs: Array) -> None:
        """Fill the step's values for at least these envs, and leave the state alone."""


def choose_actor(policy: Policy, flat: FlatParameters, envs: int, kernels: bool, graphs: bool) -> Actor:
    if policy.device.type != "cpu":
        return GraphActor(policy, envs, graphs)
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
        self.policy = policy
        self.state = np.zeros((envs, policy.network.state_size), np.float32)
        self.all_envs = np.arange(envs)

    def begin(self, rollout: Rollout) -> None:
        self.rollout = rollout
        self.gather = InputGatherer(self.policy.preprocessor, rollout)

    def _mask(self, step: int) -> Tensor | None:
        rollout = self.rollout
        return torch.from_numpy(rollout.masks[step + rollout.stack - 1]) if rollout.masks.size else None

    def _features(self, step: int, envs: Array) -> Tensor:
        inputs = self.gather(torch.from_numpy(step * self.rollout.envs + envs))
        return cast(Tensor, self.policy.network.encoder(inputs))


class TorchReplayActor(_TorchInputs):
    @torch.inference_mode()
    def act(self, step: int, noise: Array) -> None:
        features = self._features(step, self.all_envs)
        actions = self.policy.network.act(features, features, self._mask(step), torch.from_numpy(noise))[0]
        self.rollout.actions[step] = actions.numpy()

    def appraise(self, step: int, envs: Array) -> None:
        pass


class TorchActor(_TorchInputs):
    @property
    def network(self) -> ActorCritic:
        return cast(ActorCritic, self.policy.network)

    def _run(self, step: int, envs: Array) -> tuple[Tensor, Tensor, Tensor]:
        state = self.state[envs] * (self.rollout.ages[step, envs] > 0)[:, None]
        return self.network.step(self._features(step, envs), torch.from_numpy(state))

    @torch.inference_mode()
    def act(self, step: int, noise: Array) -> None:
        rollout, head = self.rollout, self.network.head
        if step % rollout.sequence_length == 0:
            rollout.states[step // rollout.sequence_length] = self.state
        latent, values, state = self._run(step, self.all_envs)
        distribution = head(latent, self._mask(step))
        actions = head.sample(distribution, latent, torch.from_numpy(noise))
        rollout.actions[step] = actions.numpy()
        rollout.log_probs[step] = distribution.log_prob(actions).numpy()
        rollout.values[step] = values.numpy()
        self.state = state.numpy()

    @torch.inference_mode()
    def appraise(self, step: int, envs: Array) -> None:
        self.rollout.values[step, envs] = self._run(step, envs)[1].numpy()


class GraphActor:
    """For a GPU: a step's raw frames go over, one graph runs, and one matrix comes back."""

    def __init__(self, policy: Policy, envs: int, graphs: bool) -> None:
        self.policy, self.graph = policy, Graph(self._step, policy.network, graphs)
        self.state = np.zeros((envs, policy.network.state_size), np.float32)

    def begin(self, rollout: Rollout) -> None:
        self.rollout = rollout

    def act(self, step: int, noise: Array) -> None:
        rollout, width, self.noise = self.rollout, self.policy.coding.width, noise
        found = self._run(step)
        rollout.actions[step] = found[:, :width]
        if not self.policy.settings.off_policy:
            if step % rollout.sequence_length == 0:
                rollout.states[step // rollout.sequence_length] = self.state
            rollout.log_probs[step], rollout.values[step] = found[:, width], found[:, width + 1]
            self.state = found[:, width + 2 :].copy()

    def appraise(self, step: int, envs: Array) -> None:
        """Through the same graph, with the latest noise: the action is dropped."""
        if not self.policy.settings.off_policy:
            self.rollout.values[step, envs] = self._run(step)[envs, self.policy.coding.width + 1]

    @torch.inference_mode()
    def _run(self, step: int) -> Array:
        rollout, end = self.rollout, step + self.rollout.stack
        stacks = [frames[step:end] for frames in rollout.frames]
        arrays = rollout.ages[step], rollout.masks[end - 1], self.state, self.noise, *stacks
        return self.graph(*map(torch.from_numpy, arrays)).cpu().numpy()

    def _step(self, ages: Tensor, masks: Tensor, state: Tensor, noise: Tensor, *stacks: Tensor) -> Tensor:
        """The actions, and for PPO beside them the log-probability, the value and the new state."""
        network, mask = self.policy.network, masks if masks.numel() else None
        features = network.encoder(self.policy.preprocessor.to_inputs([part.transpose(0, 1) for part in stacks], ages))
        if not isinstance(network, ActorCritic):
            return network.act(features, features, mask, noise)[0]
        latent, values, state = network.step(features, state * (ages > 0)[:, None])
        distribution = network.head(latent, mask)
        actions = network.head.sample(distribution, latent, noise)
        return torch.cat([actions, distribution.log_prob(actions)[:, None], values[:, None], state], dim=1)
