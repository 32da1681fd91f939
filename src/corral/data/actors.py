"""The ways to run a network's `explore` during a rollout: on the kernels, in PyTorch or on a GPU.

The same noise fills a rollout alike on all three.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from corral.compiler.graph import UnsupportedError
from corral.compiler.guards import TraceGuard
from corral.compiler.rowwise import RowwiseProgram
from corral.core.spaces import Array
from corral.data.minibatches import input_table, inputs_by_key
from corral.data.network_inputs import InputGatherer, kernel_encoder
from corral.data.rollout import Rollout
from corral.kernels import acting
from corral.kernels.interpreter import interpreter_address
from corral.nn.cuda_graphs import CudaGraph
from corral.nn.network import Exploration
from corral.nn.policy import Policy


class Actor(ABC):
    rollout: Rollout

    def __init__(self, policy: Policy, envs: int) -> None:
        self.policy = policy
        self.state = np.zeros((envs, policy.network.state_size), np.float32)  # after the latest action
        self.no_noise = np.zeros((envs, sum(policy.network.noise_columns)), np.float32)

    def begin(self, rollout: Rollout) -> None:
        """Work on this rollout, with the normaliser's statistics as they are now."""
        self.rollout = rollout

    @abstractmethod
    def act(self, step: int, noise: Array) -> None:
        """Fill the step's actions and, on-policy, its log-probabilities and values. Advance the state."""

    @abstractmethod
    def compute_values(self, step: int, envs: Array) -> None:
        """Fill the step's values for at least these envs. The state stays as it is."""

    def _keep_state(self, step: int) -> None:
        if step % self.rollout.sequence_length == 0:
            self.rollout.states[step // self.rollout.sequence_length] = self.state

    def _store(self, step: int, outputs: Array) -> None:
        """Take a step's outputs, as `side_by_side` gives them."""
        rollout, width = self.rollout, self.policy.coding.width
        self._keep_state(step)
        rollout.actions[step], self.state = outputs[:, :width], outputs[:, width + 2 :].copy()
        rollout.log_probs[step], rollout.values[step] = outputs[:, width], outputs[:, width + 1]


def side_by_side(step: Exploration) -> Tensor:
    """The actions, the log-probability, the value and the state, as one matrix."""
    zeros = torch.zeros_like(step.actions[:, 0])
    log_probs, values = (zeros if column is None else column for column in (step.log_probs, step.values))
    return torch.cat([step.actions, log_probs[:, None], values[:, None], step.state], dim=1)


def choose_actor(policy: Policy, envs: int, kernels: bool, graphs: bool) -> Actor:
    if policy.device.type != "cpu":
        return GraphActor(policy, envs, graphs)
    try:
        return KernelActor(policy, envs) if kernels else TorchActor(policy, envs)
    except UnsupportedError:
        return TorchActor(policy, envs)


class TorchActor(Actor):
    def begin(self, rollout: Rollout) -> None:
        super().begin(rollout)
        self.gather, self.all_envs = InputGatherer(self.policy.preprocessor, rollout), np.arange(rollout.envs)

    @torch.inference_mode()
    def _explore(self, step: int, envs: Array, noise: Array) -> Array:
        rollout = self.rollout
        inputs = self.gather(torch.from_numpy(step * rollout.envs + envs))
        state = torch.from_numpy(self.state[envs] * (rollout.ages[step, envs] > 0)[:, None])
        mask = torch.from_numpy(rollout.masks[step + rollout.stack - 1, envs]) if rollout.masks.size else None
        return side_by_side(self.policy.network.explore(inputs, state, mask, torch.from_numpy(noise))).numpy()

    def act(self, step: int, noise: Array) -> None:
        self._store(step, self._explore(step, self.all_envs, noise))

    def compute_values(self, step: int, envs: Array) -> None:
        outputs = self._explore(step, envs, self.no_noise[envs])
        self.rollout.values[step, envs] = outputs[:, self.policy.coding.width + 1]


class KernelActor(TorchActor):
    """Runs `explore` as a compiled program, for as long as that is what the network's code would compute."""

    def __init__(self, policy: Policy, envs: int) -> None:
        super().__init__(policy, envs)
        features = input_table(policy.preprocessor, 0).shape[1]
        logits = policy.coding.logits if policy.preprocessor.mask_leaf else 0
        self.columns = [features, logits, self.no_noise.shape[1], self.state.shape[1]]
        self.encoding = kernel_encoder(policy.preprocessor)
        self.guard = TraceGuard(policy.network)
        with self.guard.tracing():
            self.program: RowwiseProgram | None = RowwiseProgram(self._explore_rows, envs, sum(self.columns))

    def _explore_rows(self, rows: Tensor) -> Tensor:
        features, mask, noise, state = rows.split(self.columns, dim=1)
        inputs = inputs_by_key(self.policy.preprocessor, features)
        return side_by_side(self.policy.network.explore(inputs, state, mask != 0 if mask.numel() else None, noise))

    def begin(self, rollout: Rollout) -> None:
        if self.program and self.guard.is_trace_due(rollout.steps):
            try:
                with self.guard.tracing():
                    self.program.check_unchanged()
            except UnsupportedError:
                self.program = None
        if not self.program:
            return super().begin(rollout)
        self.rollout = rollout
        seen = *self.encoding(), rollout.frames[0], rollout.ages, rollout.masks
        written = rollout.actions, rollout.log_probs, rollout.values
        self.arguments = interpreter_address(), *self.program.arrays, *seen, *written
        return None

    def act(self, step: int, noise: Array) -> None:
        if not self.program:
            return super().act(step, noise)
        if self.state.size:
            self._keep_state(step)
        return acting.act(step, True, noise, self.state, *self.arguments)

    def compute_values(self, step: int, envs: Array) -> None:
        if not self.program:
            super().compute_values(step, envs)
        else:
            acting.act(step, False, self.no_noise, self.state, *self.arguments)


class GraphActor(Actor):
    """For a GPU: a step's raw frames go over, one graph runs, and one matrix comes back."""

    def __init__(self, policy: Policy, envs: int, graphs: bool) -> None:
        super().__init__(policy, envs)
        self.graph = CudaGraph(self._step, policy.network, graphs)

    def act(self, step: int, noise: Array) -> None:
        self._store(step, self._run(step, noise))

    def compute_values(self, step: int, envs: Array) -> None:
        self.rollout.values[step, envs] = self._run(step, self.no_noise)[envs, self.policy.coding.width + 1]

    @torch.inference_mode()
    def _run(self, step: int, noise: Array) -> Array:
        rollout, end = self.rollout, step + self.rollout.stack
        stacks = [frames[step:end] for frames in rollout.frames]
        arrays = rollout.ages[step], rollout.masks[end - 1], self.state, noise, *stacks
        return self.graph(*map(torch.from_numpy, arrays)).cpu().numpy()

    def _step(self, ages: Tensor, masks: Tensor, state: Tensor, noise: Tensor, *stacks: Tensor) -> Tensor:
        inputs = self.policy.preprocessor.to_inputs([part.transpose(0, 1) for part in stacks], ages)
        mask = masks if masks.numel() else None
        return side_by_side(self.policy.network.explore(inputs, state * (ages > 0)[:, None], mask, noise))
