"""The ways to run a network's `explore` during a rollout: on the kernels, in PyTorch or on a GPU.

The same noise fills a rollout alike on all three. What an env gets never depends, in any bit, on which others act
with it, because that is a matter of timing.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.compiler.graph import UnsupportedError
from corral.compiler.guards import TraceGuard
from corral.compiler.rowwise import RowwiseProgram
from corral.core.cores import available_cores
from corral.core.spaces import Array
from corral.data.minibatches import input_table, inputs_by_key
from corral.data.network_inputs import InputGatherer, kernel_encoder
from corral.data.rollout import Rollout
from corral.kernels import acting
from corral.kernels.convolution.threads import share
from corral.kernels.interpreter import interpreter_address
from corral.nn.cuda_graphs import CudaGraph
from corral.nn.network import Exploration
from corral.nn.policy import Policy

_ROWS_FOR_A_THREAD, _MOST_THREADS = 1024, 8  # fewer rows take less time than it does to start a thread


class Actor(ABC):
    rollout: Rollout

    def __init__(self, policy: Policy, envs: int) -> None:
        self.policy = policy
        self.state = np.zeros((envs, policy.network.state_size), np.float32)  # after the latest action
        self.no_noise = np.zeros((envs, sum(policy.network.noise_columns)), np.float32)
        self.all_envs = np.arange(envs)

    def begin(self, rollout: Rollout) -> None:
        """Work on this rollout, with the normaliser's statistics as they are now."""
        self.rollout = rollout

    @abstractmethod
    def act(self, envs: Array, noise: Array) -> None:
        """At these envs' cursors, fill the actions and, on-policy, log-probabilities and values. Advance their states.

        Args:
            envs: Their indices, in rising order.
            noise: A row for each of them.
        """

    @abstractmethod
    def compute_values(self, envs: Array) -> None:
        """Fill the values at these envs' cursors. The states stay as they are."""


class WholeBatchActor(Actor):
    """Runs the network on all envs, each in its own row, and keeps the results of those that were asked for.

    PyTorch chooses its routines by a batch's size, so a smaller batch would round differently.
    """

    @abstractmethod
    def _explore(self, noise: Array) -> Array:
        """The outputs of all envs at their cursors, as `side_by_side` gives them."""

    def act(self, envs: Array, noise: Array) -> None:
        rollout, width, padded = self.rollout, self.policy.coding.width, self.no_noise.copy()
        padded[envs] = noise
        outputs, at = self._explore(padded)[envs], (rollout.cursors[envs], envs)
        rollout.actions[at] = outputs[:, :width]
        rollout.log_probs[at], rollout.values[at] = outputs[:, width], outputs[:, width + 1]
        if self.state.size:
            entering = envs[at[0] % rollout.sequence_length == 0]
            rollout.states[rollout.cursors[entering] // rollout.sequence_length, entering] = self.state[entering]
            self.state[envs] = outputs[:, width + 2 :]

    def compute_values(self, envs: Array) -> None:
        values = self._explore(self.no_noise)[envs, self.policy.coding.width + 1]
        self.rollout.values[self.rollout.cursors[envs], envs] = values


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


class TorchActor(WholeBatchActor):
    def begin(self, rollout: Rollout) -> None:
        super().begin(rollout)
        self.gather = InputGatherer(self.policy.preprocessor, rollout)

    @torch.inference_mode()
    def _explore(self, noise: Array) -> Array:
        rollout, steps, envs = self.rollout, self.rollout.cursors, self.all_envs
        inputs = self.gather(torch.from_numpy(steps * rollout.envs + envs))
        state = torch.from_numpy(self.state * (rollout.ages[steps, envs] > 0)[:, None])
        mask = torch.from_numpy(rollout.masks[steps + rollout.stack - 1, envs]) if rollout.masks.size else None
        return side_by_side(self.policy.network.explore(inputs, state, mask, torch.from_numpy(noise))).numpy()


class KernelActor(TorchActor):
    """Runs `explore` as a compiled program, for as long as that is what the network's code would compute.

    The kernels treat a row alike in any batch, so only the envs that act are computed.
    """

    def __init__(self, policy: Policy, envs: int) -> None:
        super().__init__(policy, envs)
        features = input_table(policy.preprocessor, 0).shape[1]
        logits = policy.coding.logits if policy.preprocessor.mask_leaf else 0
        self.columns = [features, logits, self.no_noise.shape[1], self.state.shape[1]]
        self.encoding = kernel_encoder(policy.preprocessor)
        self.guard = TraceGuard(policy.network)
        with self.guard.tracing():
            self.program: RowwiseProgram | None = RowwiseProgram(self._explore_rows, envs, sum(self.columns))
            # A program has working memory of its own, so each further thread needs one.
            threads = min(available_cores(), envs // _ROWS_FOR_A_THREAD, _MOST_THREADS)
            rows = -(-envs // max(threads, 1))
            self._helpers = [RowwiseProgram(self._explore_rows, rows, sum(self.columns)) for _ in range(threads - 1)]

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
        seen = *self.encoding(), rollout.cursors, rollout.frames[0], rollout.ages, rollout.masks
        written = rollout.actions, rollout.log_probs, rollout.values, rollout.states, rollout.sequence_length
        self.arguments = interpreter_address(), *self.program.arrays, *seen, *written
        helpers = ((interpreter_address(), *helper.arrays, *seen, *written) for helper in self._helpers)
        self._shards = [self.arguments, *helpers]
        return None

    def _run(self, envs: Array, takes_action: bool, noise: Array) -> None:
        if not self._helpers or len(envs) < 2 * _ROWS_FOR_A_THREAD:
            return acting.act(envs, takes_action, noise, self.state, *self.arguments)
        size = -(-len(envs) // len(self._shards))

        def run_shard(index: int) -> None:
            rows = slice(index * size, (index + 1) * size)
            acting.act(envs[rows], takes_action, noise[rows], self.state, *self._shards[index])

        share(run_shard, range(len(self._shards)), len(self._shards))
        return None

    def act(self, envs: Array, noise: Array) -> None:
        if not self.program:
            super().act(envs, noise)
        else:
            self._run(envs, True, noise)

    def compute_values(self, envs: Array) -> None:
        if not self.program:
            super().compute_values(envs)
        else:
            self._run(envs, False, self.no_noise)


class GraphActor(WholeBatchActor):
    """For a GPU: a step's raw frames go over, one graph runs, and one matrix comes back."""

    def __init__(self, policy: Policy, envs: int, graphs: bool) -> None:
        super().__init__(policy, envs)
        self.graph = CudaGraph(self._step, policy.network, graphs)

    @torch.inference_mode()
    def _explore(self, noise: Array) -> Array:
        rollout, steps, envs = self.rollout, self.rollout.cursors, self.all_envs
        if (steps == steps[0]).all():  # a slice saves a copy of the images
            slots: Any = slice(steps[0], steps[0] + rollout.stack)
        else:
            slots = steps + np.arange(rollout.stack)[:, None], envs
        stacks = [frames[slots] for frames in rollout.frames]
        arrays = rollout.ages[steps, envs], rollout.masks[slots][-1], self.state, noise, *stacks
        return self.graph(*map(torch.from_numpy, arrays)).cpu().numpy()

    def _step(self, ages: Tensor, masks: Tensor, state: Tensor, noise: Tensor, *stacks: Tensor) -> Tensor:
        inputs = self.policy.preprocessor.to_inputs([part.transpose(0, 1) for part in stacks], ages)
        mask = masks if masks.numel() else None
        return side_by_side(self.policy.network.explore(inputs, state * (ages > 0)[:, None], mask, noise))
