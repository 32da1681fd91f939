"""Minibatches of the latest rollout, for on-policy algorithms. They are made of sequences of steps."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from corral.core.spaces import Array
from corral.data.minibatches import DataSource, input_table, inputs_by_key
from corral.data.network_inputs import InputGatherer, kernel_encoder
from corral.data.rollout import Rollout
from corral.kernels.acting import encode_rollout
from corral.nn.policy import Policy

# Columns of the targets, which the action follows. They share one matrix, so that a row costs one cache miss.
WEIGHT, ADVANTAGE, LOG_PROB, RETURN, VALUE, ACTION = range(6)
_ROWS_AT_ONCE = 2048  # of vectors, in a pass without gradients

Indices = TypeVar("Indices", Array, Tensor)


class RolloutBatch(NamedTuple):
    """Each tensor's first axis is the rows. With a memory they go step by step, and within a step by sequence."""

    observations: dict[str, Tensor]  # preprocessed, by key, as an encoder takes them
    mask: Tensor | None  # (rows, logits): the actions that are allowed
    actions: Tensor  # (rows, action size)
    log_probs: Tensor  # of those actions, when they were taken
    values: Tensor  # the critic's at that time
    advantages: Tensor
    returns: Tensor  # values + advantages
    weights: Tensor  # 0 for padding and steps lost to a crash; else 1, or under `overlap` the importance weight
    state: Tensor | None  # (sequences, state size): the memory that entered each sequence
    keep: Tensor | None  # (steps, sequences): 0 where an episode starts

    def mean(self, values: Tensor) -> Tensor:
        """The mean of one value for each row, by the rows' weights."""
        return (values * self.weights).sum() / self.weights.sum().clamp(min=1)


def _batch(
    inputs: dict[str, Tensor], mask: Tensor | None, targets: Tensor, state: Tensor | None, keep: Tensor | None
) -> RolloutBatch:
    weights, advantages, log_probs, returns, values = targets[:, :ACTION].unbind(1)
    return RolloutBatch(inputs, mask, targets[:, ACTION:], log_probs, values, advantages, returns, weights, state, keep)


class RolloutSource(DataSource):
    """Sequence `part * envs + env` is that part of one env's steps. Without a memory, a sequence is a single step."""

    repeats_rows = True

    def __init__(self, policy: Policy, rollout: Rollout, batch_size: int) -> None:
        self.policy, self.rollout = policy, rollout
        self.rows, length = rollout.valid.size, rollout.sequence_length
        self.sequence_length, self.sequences = length, self.rows // length
        self.sequences_per_batch = min(max(batch_size // length, 1), self.sequences)
        self.batch_size = self.sequences_per_batch * length
        self.batches_per_epoch = -(-self.sequences // self.sequences_per_batch)
        # Actions that are on the device already join the other targets there.
        self._has_device_actions = isinstance(rollout.actions, Tensor)
        self._host_actions = np.zeros((*rollout.valid.shape, 0)) if self._has_device_actions else rollout.actions
        # The tables end with the padding of an epoch's last minibatch: the first sequence again, with no weight.
        self._targets = np.zeros((self.rows + length, ACTION + self._host_actions.shape[2]), np.float32)
        self.targets = self._targets[: self.rows].reshape(rollout.steps, rollout.envs, -1)
        self.order = np.zeros((0, self.sequences_per_batch), np.int64)

    def shuffle(
        self, advantages: Array, epochs: int, generator: np.random.Generator, weights: Array | float = 1.0
    ) -> int:
        """Begin an update on the rollout as it is now. Returns the number of minibatches.

        Args:
            advantages: One for each step and env.
            epochs: How often each step is used.
            generator: Draws the order.
            weights: What the valid steps count for.
        """
        rollout, targets = self.rollout, self.targets
        with np.errstate(over="ignore"):
            targets[..., WEIGHT], targets[..., ADVANTAGE] = np.where(rollout.valid, weights, 0), advantages
            targets[..., LOG_PROB], targets[..., ACTION:] = rollout.log_probs, self._host_actions
            targets[..., VALUE], targets[..., RETURN] = rollout.values[:-1], rollout.values[:-1] + advantages
        # Sequences without a valid step are left out, but for those that fill up the last minibatch.
        is_empty = ~rollout.valid.reshape(-1, self.sequence_length, rollout.envs).any(axis=1).ravel()
        self.batches_per_epoch = max(-(-int(np.count_nonzero(~is_empty)) // self.sequences_per_batch), 1)
        order = np.full((epochs, self.batches_per_epoch * self.sequences_per_batch), self.sequences)
        used = np.sort(np.argsort(is_empty, kind="stable")[: order.shape[1]])
        for epoch in order:
            epoch[: len(used)] = generator.permutation(used)
        self.order = order.reshape(-1, self.sequences_per_batch)
        return len(self.order)

    @torch.no_grad()
    def for_each_step(self, function: Callable[[RolloutBatch], Tensor]) -> Array:
        """What a function gives for each row, as (steps, envs, columns). It may read observations and actions."""
        rollout, length, size = self.rollout, self.sequence_length, self.sequences_per_batch
        if not self.policy.preprocessor.images:
            size = min(max(size, _ROWS_AT_ONCE // length), self.sequences)
        self.targets[..., ACTION:] = self._host_actions
        order = np.arange(-(-self.sequences // size) * size).reshape(-1, size)
        parts = [function(batch).view(length, size, -1) for batch in self._batches(order)]
        by_part = torch.cat(parts, dim=1)[:, : self.sequences].unflatten(1, (-1, rollout.envs))
        found: Array = by_part.transpose(0, 1).flatten(0, 1).cpu().numpy()
        return found

    def minibatches(self) -> Iterator[RolloutBatch]:
        return self._batches(self.order)

    def _batches(self, order: Array) -> Iterator[RolloutBatch]:
        rollout, device, envs = self.rollout, self.policy.device, self.rollout.envs

        def rows_of(array: Array) -> Tensor:
            return torch.as_tensor(array).flatten(0, 1).to(device)

        gather, all_targets = InputGatherer(self.policy.preprocessor, rollout), rows_of(self.targets)
        if self._has_device_actions:
            all_targets = torch.cat([all_targets, rows_of(rollout.actions)], dim=1)
        masks = rows_of(rollout.current(rollout.masks)) if rollout.masks.size else None
        states, keep = rows_of(rollout.states), rows_of((rollout.ages > 0).astype(np.float32))
        step_offsets = torch.arange(rollout.sequence_length, device=device)[:, None] * envs
        for chosen in torch.from_numpy(order).to(device):
            is_real, sequences = chosen < self.sequences, chosen % self.sequences
            grid = self._first_rows(sequences) + step_offsets
            rows, targets = grid.flatten(), all_targets[grid]
            targets[..., WEIGHT] *= is_real
            mask = None if masks is None else masks[rows]
            yield _batch(gather(rows), mask, targets.flatten(0, 1), states[sequences], keep[grid])

    def tables(self) -> dict[str, Tensor]:
        rows = len(self._targets)
        self._inputs = input_table(self.policy.preprocessor, rows)
        self._masks = torch.ones(rows, self.rollout.masks.shape[2])
        tables = {"inputs": self._inputs, "masks": self._masks, "targets": torch.from_numpy(self._targets)}
        if state_size := self.policy.network.state_size:
            # Only the rows that start a sequence are written or read, so most of its pages take no memory.
            self._states = np.zeros((rows, state_size), np.float32)
            self._keep = np.zeros(rows, np.float32)
            tables |= {"states": torch.from_numpy(self._states), "keep": torch.from_numpy(self._keep)}
        self._tables = [table.numpy() for table in tables.values()]
        return tables

    def fill_tables(self) -> Array:
        rollout, encoding = self.rollout, kernel_encoder(self.policy.preprocessor)()
        real, length, order = self.rows, self.sequence_length, self.order
        encode_rollout(self._inputs.numpy()[:real], rollout.frames[0], rollout.ages, *encoding)
        if rollout.masks.size:
            self._masks.numpy()[:real] = rollout.current(rollout.masks).reshape(real, -1)
        if rollout.states.size:
            self._states[:real].reshape(rollout.steps, rollout.envs, -1)[::length] = rollout.states
            self._keep[:real] = rollout.ages[:-1].ravel() > 0
            firsts, steps = self._first_rows(order)[..., None], np.arange(length)
            order = (firsts + steps * np.where(firsts < real, rollout.envs, 1)).reshape(len(order), -1)
        for table in self._tables:
            table[real:] = table[: length * rollout.envs : rollout.envs]
        self._targets[real:, WEIGHT] = 0
        return order

    def unpack(self, rows: dict[str, Tensor]) -> RolloutBatch:
        mask = rows["masks"] != 0 if self.rollout.masks.size else None
        state = keep = None
        if "states" in rows:
            state, keep = rows["states"][: self.sequences_per_batch], rows["keep"].view(self.sequence_length, -1)
        return _batch(inputs_by_key(self.policy.preprocessor, rows["inputs"]), mask, rows["targets"], state, keep)

    def _first_rows(self, sequences: Indices) -> Indices:
        envs = self.rollout.envs
        rows: Indices = sequences + sequences // envs * (envs * (self.sequence_length - 1))
        return rows
