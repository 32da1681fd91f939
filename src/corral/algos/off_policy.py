"""What DQN and SAC share: rollouts go into replay, and gradient steps draw from it."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from corral.algos.learner import Groups, Learner, LearnerSettings, not_finite
from corral.algos.schedules import value_at
from corral.collect.gather import InputGatherer
from corral.collect.hindsight import Hindsight, RewardFunction
from corral.collect.replay import Batch, Replay
from corral.collect.rollout import Rollout, frame_bytes
from corral.collect.update_schedule import EpisodicUpdates, TrainFreq, describe_updates
from corral.core.errors import InputError
from corral.core.memory import check_fits
from corral.core.settings import Count
from corral.core.spaces import Array
from corral.kernels.off_policy.replay import FINAL, FUTURE, NO_GOALS, NONE, Recipe
from corral.policy.file import from_arrays, to_arrays
from corral.policy.flat import FlatParameters
from corral.policy.policy import Policy

Module = TypeVar("Module", bound=nn.Module)
_BYTES_AT_ONCE = 2**20  # small minibatches are drawn many at a time


class OffPolicySettings(LearnerSettings):
    buffer_size: Count = Field(1_000_000, ge=1)
    """Frames that replay holds: one for each step, and one for the end of a truncated episode."""
    learning_starts: Count = Field(100, ge=0)
    """Env steps before the first gradient step. Their actions are random, except with `init_from`."""
    train_freq: TrainFreq = 1
    """Steps that each env takes between updates. With `[N, episode]`, episodes that end, over all envs."""
    gradient_steps: int = Field(1, ge=-1)
    """In each update; -1 for as many as all the envs took steps."""
    tau: float = Field(0.005, gt=0, le=1)
    """How far the target network moves towards the trained one."""
    target_update_interval: Count = Field(1, ge=1)
    """How often it moves. As in SB3, DQN counts env steps and SAC gradient steps."""
    hindsight: Literal["none", "future", "final"] = "none"
    """For a goal env, replay steps as if their goal had been one reached later in the episode, or its last."""
    n_sampled_goal: int = Field(4, ge=1)
    """Relabelled rows for each real one."""
    copy_info_dict: bool = False
    """Keep each step's info, for a `compute_reward` that reads it."""
    save_replay: bool = True
    """Put the replay into checkpoints."""

    @property
    def steps_per_rollout(self) -> int:
        return self.train_freq if isinstance(self.train_freq, int) else 1


class Minibatch(NamedTuple):
    inputs: dict[str, Tensor]
    next_inputs: dict[str, Tensor]
    next_mask: Tensor | None
    actions: Tensor
    rewards: Tensor  # of up to `n_steps` steps
    discounts: Tensor  # for the value after them; 0 where the episode terminated


class Target(Generic[Module]):
    """A copy of a network that lags behind it."""

    def __init__(self, source: Module, flat: FlatParameters) -> None:
        self.module = copy.deepcopy(source).eval()
        self.values, self.source_values = FlatParameters(self.module).values, flat.values
        self.module.requires_grad_(False)
        self.statistics = [  # those of a user's batch normalisation
            pair for pair in zip(self.module.buffers(), source.buffers(), strict=True) if pair[0].numel()
        ]

    def follow(self, tau: float) -> None:
        self.values.lerp_(self.source_values, tau)
        for own, source in self.statistics:
            own.copy_(source)


class OffPolicyLearner(Learner):
    target: Target[Any]
    logged: tuple[str, ...]  # the columns that `descend` returns

    def __init__(
        self,
        policy: Policy,
        settings: OffPolicySettings,
        envs: int,
        generator: np.random.Generator,
        compute_reward: RewardFunction,
    ) -> None:
        super().__init__(policy, settings, envs, generator)
        self.shared = settings
        self.hindsight = None if settings.hindsight == "none" else Hindsight(policy.preprocessor, compute_reward)
        if self.hindsight and settings.n_steps > 1:
            raise InputError("hindsight relabels single steps, so it needs n_steps=1.")
        batch_bytes = 2 * settings.batch_size * policy.preprocessor.stack * frame_bytes(policy)
        check_fits("A minibatch", batch_bytes, "Lower batch_size.")
        self.at_once = max(1, _BYTES_AT_ONCE // batch_bytes)
        seed, keeps_infos = int(generator.integers(2**62)), bool(self.hindsight) and settings.copy_info_dict
        self.replay = Replay(policy, settings.buffer_size, envs, seed, bool(self.hindsight), keeps_infos)
        self.clips_rewards |= settings.clip_reward != LearnerSettings.model_fields["clip_reward"].default
        self.episodic = EpisodicUpdates()
        self.batches: dict[int, Batch] = {}
        self.steps = 0
        self.replay_steps = 0  # fewer after a resume without the replay

    @property
    def warms_up_at_random(self) -> bool:
        return not self.starts_trained

    @property
    def acts_at_random(self) -> bool:
        return self.steps < self.shared.learning_starts and self.warms_up_at_random

    def hold_noise(self, generator: np.random.Generator) -> None:
        if self.policy.settings.use_sde and not (isinstance(self.shared.train_freq, int) or self.acts_at_random):
            self.episodic.hold_noise(generator, self.policy.settings.sde_sample_freq)

    def idle_steps(self) -> int:
        return max(self.shared.learning_starts - self.replay_steps, 0)

    @abstractmethod
    def descend(self, batch: Batch, learning_rate: float, progress: float) -> Array:
        """Step through the batch's minibatches, up to one that is not finite. Returns a row of figures for each."""

    def update(self, rollout: Rollout, progress: float) -> dict[str, float]:
        settings, added = self.shared, self.remember(rollout)
        if not isinstance(settings.train_freq, int) and not (
            added := self.episodic.add(rollout, settings.train_freq[0])
        ):
            return {}
        left = added if settings.gradient_steps < 0 else settings.gradient_steps
        if self.replay_steps <= settings.learning_starts:
            return {}
        learning_rate, recipe, histories = value_at(settings.learning_rate, progress), self.recipe(progress), []
        while left and (batch := self.draw(min(left, self.at_once), recipe)):
            history = self.descend(batch, learning_rate, progress)
            if not np.isfinite(history).all():
                figures = zip(self.logged, history[np.isfinite(history).all(1).argmin()], strict=True)
                raise not_finite(
                    {name.replace("_", " "): value for name, value in figures}, batch.rewards, batch.frames[0]
                )
            histories.append(history)
            self.updates += len(history)
            left -= len(history)
        if not histories:
            return {}
        table = np.concatenate(histories)
        means = dict(zip(self.logged, (table.sum(0) / len(table)).tolist(), strict=True))
        return means | {"learning_rate": learning_rate, "n_updates": self.updates}

    def remember(self, rollout: Rollout) -> int:
        """Store the rollout, add it to the statistics, and return how many of its steps count."""
        preprocessor, added = self.policy.preprocessor, int(np.count_nonzero(rollout.valid))
        frames = [rollout.current(frames) for frames in rollout.frames]
        if self.hindsight:
            self.hindsight.check(rollout)
        self.replay.add(rollout)
        preprocessor.observe(frames, rollout.valid)
        if self.hindsight:
            # By the real goals' statistics alone, relabelled ones could all be clipped.
            preprocessor.observe([self.hindsight.as_if_reached(frames[0]), *frames[1:]], rollout.valid)
        if self.policy.settings.normalizes_rewards:
            self.reward_scaler.observe(rollout)
        else:
            self.reward_scaler.observe_sizes(rollout.rewards)
        self.steps, self.replay_steps = self.steps + added, self.replay_steps + added
        return added

    def recipe(self, progress: float) -> Recipe:
        settings, scale, limit = self.shared, 1.0, self.reward_scaler.raw_limit()
        if self.policy.settings.normalizes_rewards:
            scale = self.reward_scaler.scale()
        if self.clips_rewards:
            limit = value_at(settings.clip_reward, progress)
        goals, size = {"none": NO_GOALS, "future": FUTURE, "final": FINAL}[settings.hindsight], settings.batch_size
        relabelled = size * settings.n_sampled_goal // (settings.n_sampled_goal + 1) if self.hindsight else 0
        return Recipe(settings.n_steps, settings.gamma, scale, limit, goals, size, relabelled)

    def draw(self, minibatches: int, recipe: Recipe) -> Batch | None:
        """A batch that stays valid until the next call."""
        if minibatches not in self.batches:
            self.batches = {count: batch for count, batch in self.batches.items() if count == self.at_once}
            self.batches[minibatches] = Batch(self.policy, minibatches * recipe.batch_size)
        batch = self.batches[minibatches]
        if not self.replay.fill(batch, recipe):
            return None
        if self.hindsight:
            # A reached goal may pay far more than any real step has so far, which `raw_limit` goes by.
            self.hindsight.relabel(batch, self.replay, recipe, recipe.reward_limit if self.clips_rewards else math.inf)
        return batch

    def minibatches(self, batch: Batch) -> Iterator[Minibatch]:
        """The batch on the policy's device, normalised by today's statistics."""
        device, size = self.policy.device, self.shared.batch_size
        inputs = InputGatherer(self.policy.preprocessor, batch)(torch.arange(batch.envs, device=device))
        masks, *outcome = (
            torch.from_numpy(array).to(device)
            for array in (batch.masks[-1], batch.actions, batch.rewards, batch.discounts)
        )
        for first in range(0, batch.rows, size):
            now, later = slice(first, first + size), slice(batch.rows + first, batch.rows + first + size)
            yield Minibatch(
                {key: value[now] for key, value in inputs.items()},
                {key: value[later] for key, value in inputs.items()},
                masks[later] if batch.masks.size else None,
                *(array[now] for array in outcome),
            )

    def describe(self, rollout: Rollout) -> list[str]:
        settings, rows = self.shared, rollout.valid.size
        megabytes = math.ceil(self.replay.capacity * self.replay.slot_bytes / 1e6)
        first = f"the first {settings.learning_starts:,} {'random' if self.warms_up_at_random else 'before any update'}"
        lines = [
            describe_updates(settings.train_freq, rows, settings.gradient_steps, settings.batch_size),
            f"replay of {settings.buffer_size:,} steps ({megabytes:,} MB), {first}",
        ]
        lines += [f"{settings.n_steps}-step returns"] * (settings.n_steps > 1)
        return lines + [f"hindsight, with {settings.hindsight} goals"] * bool(self.hindsight)

    def break_episodes(self) -> None:
        self.replay.latest[:] = NONE

    def state(self) -> tuple[dict[str, Any], Groups]:
        header, groups = super().state()
        groups["target"] = to_arrays(self.target.module)
        if self.shared.save_replay:
            groups["replay"] = self.replay.state()
        counts = {"steps": self.steps, "replay_steps": self.replay_steps, "episodic": asdict(self.episodic)}
        return header | counts, groups

    def restore(self, header: Mapping[str, Any], groups: Groups) -> None:
        super().restore(header, groups)
        from_arrays(self.target.module, groups["target"])
        self.steps, self.episodic = header["steps"], EpisodicUpdates(**header.get("episodic", {}))
        if "replay" in groups:
            self.replay.restore(groups["replay"])
            self.replay_steps = header["replay_steps"]
            if "largest_rewards" not in groups["rewards"]:
                self.reward_scaler.observe_sizes(self.replay.ring.rewards)

    def episode_state(self) -> dict[str, Array]:
        return super().episode_state() | {"latest": self.replay.latest}

    def restore_episodes(self, state: Mapping[str, Array]) -> None:
        super().restore_episodes(state)
        if not self.replay_steps:
            self.break_episodes()
