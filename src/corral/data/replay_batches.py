"""Minibatches drawn from replay, for off-policy algorithms."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corral.core.memory import check_fits
from corral.core.spaces import Array
from corral.data.demonstrated_rows import DemonstratedRows
from corral.data.hindsight import Hindsight
from corral.data.minibatches import DataSource, input_table, inputs_by_key
from corral.data.network_inputs import InputGatherer, kernel_encoder
from corral.data.replay import DrawnSteps, Replay
from corral.data.rollout import frame_bytes
from corral.kernels.acting import encode_rollout
from corral.kernels.array_jobs import assignment, random_fill
from corral.kernels.replay import DrawOptions
from corral.kernels.sequences import Call, CallSequence
from corral.nn.policy import Policy

_BYTES_AT_ONCE = 2**20  # small minibatches are drawn many at a time


class ReplayBatch(NamedTuple):
    """Each tensor's first axis is the rows."""

    observations: dict[str, Tensor]  # preprocessed, by key, as an encoder takes them
    mask: Tensor | None  # (rows, logits): the actions that are allowed
    actions: Tensor  # (rows, action size): between -1 and 1, or the index of a choice
    rewards: Tensor  # the discounted sum over up to `n_steps` steps
    discounts: Tensor  # for the value after those steps; 0 where the episode terminated
    next_observations: dict[str, Tensor]
    next_mask: Tensor | None
    noise: Tensor  # (rows, the network's `noise_size`): standard normal numbers, for sampling an action
    next_noise: Tensor  # as many again, for the next observations
    demonstrated: Tensor | None = None  # with `demonstrations`: 1 in the rows that come from them, and 0 elsewhere


class ReplaySource(DataSource):
    """
    Args:
        policy: The one that learns.
        replay: The steps to draw from.
        hindsight: Relabels the goals of what is drawn, if given.
        batch_size: Rows in a minibatch.
        usual_count: How many minibatches an update usually takes.
        generator: Draws the noise.
    """

    repeats_rows = False
    demonstrated: DemonstratedRows | None = None

    def __init__(
        self,
        policy: Policy,
        replay: Replay,
        hindsight: Hindsight | None,
        batch_size: int,
        usual_count: int,
        generator: np.random.Generator,
    ) -> None:
        self.policy, self.replay, self.hindsight = policy, replay, hindsight
        self.batch_size, self.generator = batch_size, generator
        batch_bytes = 2 * batch_size * policy.preprocessor.stack * frame_bytes(policy)
        check_fits("A minibatch", batch_bytes, "Lower batch_size.")
        draws = -(-usual_count // max(1, _BYTES_AT_ONCE // batch_bytes))
        self.count = -(-usual_count // draws)  # minibatches in one draw
        self.drawn = DrawnSteps(policy, self.count * batch_size)
        self.noise = np.zeros((2, self.drawn.rows, policy.network.noise_size), np.float32)
        self._order = np.arange(self.drawn.rows).reshape(self.count, batch_size)
        each_row = random_fill(self.noise.reshape(1, -1), generator, "standard_normal")
        self._draw_noise = CallSequence([self._draw_shared_noise] if policy.settings.use_sde else each_row)

    def draw(self, options: DrawOptions, relabelled_reward_limit: float) -> bool:
        """Draw the next `count` minibatches. False if replay holds no whole step yet."""
        if not self.replay.fill(self.drawn, options):
            return False
        if self.hindsight:
            self.hindsight.relabel(self.drawn, self.batch_size, options, relabelled_reward_limit)
        if self.demonstrated:
            self.demonstrated.mix_in(options, self.replay)
        self._draw_noise()
        return True

    def _draw_shared_noise(self) -> None:
        """gSDE's noise is a matrix of weights, which a minibatch shares."""
        shared = self.generator.standard_normal((2, self.count, 1, self.noise.shape[2]), np.float32)
        self.noise.reshape(2, self.count, self.batch_size, -1)[:] = shared

    def minibatches(self) -> Iterator[ReplayBatch]:
        drawn, device = self.drawn, self.policy.device
        inputs = InputGatherer(self.policy.preprocessor, drawn)(torch.arange(drawn.envs, device=device))
        arrays = drawn.masks[-1], drawn.actions, drawn.rewards, drawn.discounts, self.noise
        masks, actions, rewards, discounts, noise = (torch.from_numpy(array).to(device) for array in arrays)
        flags = torch.from_numpy(self.demonstrated.flags[: self.batch_size]).to(device) if self.demonstrated else None
        for first in range(0, drawn.rows, self.batch_size):
            now, later = (slice(start, start + self.batch_size) for start in (first, drawn.rows + first))
            yield ReplayBatch(
                observations={key: value[now] for key, value in inputs.items()},
                mask=masks[now] if masks.numel() else None,
                actions=actions[now],
                rewards=rewards[now],
                discounts=discounts[now],
                next_observations={key: value[later] for key, value in inputs.items()},
                next_mask=masks[later] if masks.numel() else None,
                noise=noise[0, now],
                next_noise=noise[1, now],
                demonstrated=flags,
            )

    def tables(self) -> dict[str, Tensor]:
        drawn = self.drawn
        inputs, masks = input_table(self.policy.preprocessor, drawn.envs), torch.zeros(drawn.masks[-1].shape)
        self._masks, preprocessor = masks.numpy(), self.policy.preprocessor
        encode = Call(encode_rollout, (inputs.numpy(), drawn.frames[0], drawn.ages, *kernel_encoder(preprocessor)()))
        copy_masks = assignment(self._masks, drawn.masks[-1])
        self._fill_tables = CallSequence([*preprocessor.normalization_jobs(), encode, *copy_masks])
        tables = {name: torch.from_numpy(getattr(drawn, name)) for name in ("actions", "rewards", "discounts")}
        for name, both in {"observations": inputs, "mask": masks, "noise": torch.from_numpy(self.noise)}.items():
            tables[name], tables[f"next_{name}"] = both.view(2, drawn.rows, both.shape[-1])
        return tables | ({"demonstrated": torch.from_numpy(self.demonstrated.flags)} if self.demonstrated else {})

    def fill_tables(self) -> Array:
        self._fill_tables()
        return self._order

    def unpack(self, rows: dict[str, Tensor]) -> ReplayBatch:
        fields: dict[str, object] = dict(rows)
        for prefix in ("", "next_"):
            fields[f"{prefix}observations"] = inputs_by_key(self.policy.preprocessor, rows[f"{prefix}observations"])
            fields[f"{prefix}mask"] = rows[f"{prefix}mask"] != 0 if self._masks.size else None
        return ReplayBatch(**fields)  # type: ignore[arg-type]
