"""The base of algorithms whose rollouts go into replay, and whose gradient steps draw from it."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from corral.algorithms.base import Algorithm, Groups, Metrics, Module, Task
from corral.algorithms.rewards import RewardScaler
from corral.algorithms.schedules import Schedule
from corral.algorithms.settings import AlgorithmSettings
from corral.backends.steps import TargetNetwork, UpdateResult
from corral.core.errors import InputError
from corral.core.lazy import LazyMapping
from corral.core.settings import Count
from corral.core.spaces import Array
from corral.data.demonstrated_rows import DemonstratedRows
from corral.data.hindsight import Hindsight
from corral.data.replay import Replay
from corral.data.replay_batches import ReplayBatch, ReplaySource
from corral.data.rollout import Rollout
from corral.data.step_infos import RolloutWithInfos
from corral.data.update_schedule import EpisodicUpdates, TrainFreq, describe_updates
from corral.kernels.replay import NONE, DrawOptions
from corral.kernels.sequences import CallSequence, Job
from corral.nn.action_tables import ActionKind
from corral.nn.off_policy_network import OffPolicyNetwork

_REMEMBERED_UPDATES = 32  # for the logs, since a delayed loss is not part of every update
_STEPS_AFTER_EPISODES = 32  # minibatches to draw at once, where their number is not known ahead


class OffPolicySettings(AlgorithmSettings):
    buffer_size: Count = Field(1_000_000, ge=1)
    """Frames that replay holds: one for each step, and one for the end of a truncated episode."""
    learning_starts: Count = Field(100, ge=0)
    """Env steps before the first gradient step. They are random, unless the policy is trained or cloned."""
    train_freq: TrainFreq = 1
    """Steps that each env takes between updates. With `[N, episode]`, episodes that end, over all envs."""
    gradient_steps: int = Field(1, ge=-1)
    """In each update; -1 for as many as all the envs took steps."""
    tau: float = Field(0.005, gt=0, le=1)
    """How far the target network moves towards the trained one."""
    target_update_interval: Count = Field(1, ge=1)
    """How often it moves. As in SB3, that counts env steps with discrete actions, and otherwise gradient steps."""
    hindsight: Literal["none", "future", "final", "episode"] = "none"
    """Replay steps as if their goal had been one that the episode reached: later, last, or at any step."""
    n_sampled_goal: int = Field(4, ge=1)
    """Relabelled rows for each real one."""
    copy_info_dict: bool = False
    """Keep each step's info, for a `compute_reward` that reads it."""
    demonstration_share: float = Field(0.25, gt=0, lt=1)
    """The part of each minibatch that comes from `demonstrations`."""
    imitation_weight: Schedule = [0.2, 0.0, 0.0, 0.0]
    """The weight of the loss that holds the policy to those rows' actions. Takes a schedule."""
    save_replay: bool = True
    """Put the replay into checkpoints."""

    @property
    def steps_per_rollout(self) -> int:
        return self.train_freq if isinstance(self.train_freq, int) else 1


class ActorCriticSettings(OffPolicySettings):
    n_critics: int = Field(2, ge=1, le=32)
    """How many critics there are."""
    policy_delay: int = Field(1, ge=1)
    """The actor is updated once in this many gradient steps of the critics. TD3's default is 2, for its targets too."""


class OffPolicy(Algorithm):
    """Give it a `Network` and define `setup`. The base brings replay, n-step returns, hindsight and a warm-up."""

    Settings: ClassVar[type[OffPolicySettings]] = OffPolicySettings
    off_policy = True
    settings: OffPolicySettings
    network: OffPolicyNetwork
    source: ReplaySource
    actions: ClassVar[ActionKind] = "continuous"
    unused_settings: ClassVar[tuple[str, ...]] = ("memory", "noise_correlation", "use_sde", "ent_coef")

    def add_target(self, module: Module, every: int | None = 1, name: str = "target") -> Module:
        """A copy of a module that follows it by Polyak averaging with `tau`. Checkpoints hold it under `name`.

        Args:
            module: The network, or a part of it.
            every: It moves after the losses of every this many gradient steps; with None, only in `update_target`.
            name: Tells it from other targets.
        """
        self.targets[name] = TargetNetwork(module, self.settings.tau, every)
        copy: Module = self.add_module(name, self.targets[name].module)
        return copy

    def update_target(self, tau: float, name: str = "target") -> None:
        """Outside a loss: move a target network this far towards its source."""
        self.targets[name].polyak_update(tau)

    def with_imitation(self, loss: Tensor, batch: ReplayBatch, errors: Callable[[], Tensor]) -> Tensor:
        """In a loss: with `demonstrations`, add the mean of their rows' errors, times `imitation_weight`."""
        if batch.demonstrated is None:
            return loss
        imitation_loss = (batch.demonstrated * errors()).mean() / self.settings.demonstration_share
        self.log(imitation_loss=imitation_loss)
        return loss + self.scheduled("imitation_weight") * imitation_loss

    def after_rollout(self, steps: int) -> None:
        """Called when that many env steps have gone into replay, before any gradient step. `self.steps` counts them."""

    def exploration_rate(self, progress: float) -> float | None:
        """The share of uniformly random actions after the warm-up, `progress` of the way through the run."""
        return None

    def prepare_data(self) -> None:
        settings, policy, envs = self.settings, self.policy, self.run.n_envs
        if isinstance(settings.net_arch, dict) and not settings.net_arch.keys() & {"qf", "vf"}:
            name = type(self).__name__
            raise InputError(f"Setting net_arch={settings.net_arch}: {name} needs qf, the widths of its Q network.")
        has_hindsight, seed = settings.hindsight != "none", int(self.generator.integers(2**62))
        if has_hindsight and settings.n_steps > 1:
            raise InputError("hindsight relabels single steps, so it needs n_steps=1.")
        keeps_infos = has_hindsight and settings.copy_info_dict
        self.rollout = (RolloutWithInfos if keeps_infos else Rollout)(policy, settings.steps_per_rollout, envs)
        self.replay = Replay(policy, settings.buffer_size, envs, seed, has_hindsight, keeps_infos)
        goals = self.run.compute_reward, self.replay, settings.hindsight, settings.n_sampled_goal
        self.hindsight = Hindsight(policy.preprocessor, *goals) if has_hindsight else None
        self.calls_envs = has_hindsight
        # An update that is meant for the pause between two episodes would hold up the first step of the second.
        self.suits_overlap = isinstance(settings.train_freq, int)
        usual = settings.gradient_steps
        if usual < 0:
            usual = self.rollout.valid.size if isinstance(settings.train_freq, int) else _STEPS_AFTER_EPISODES
        self.source = ReplaySource(policy, self.replay, self.hindsight, settings.batch_size, usual or 1, self.generator)
        if demonstrations := self.run.demonstrations:
            rows = self.source.drawn, settings.batch_size, settings.demonstration_share
            self.source.demonstrated = DemonstratedRows(policy, demonstrations, *rows)
        self._draw_options = DrawOptions(settings.n_steps, settings.gamma, 1.0, math.inf)
        self.episodic = EpisodicUpdates()
        self.steps = 0
        self.replay_steps = 0  # fewer after a resume without the replay
        self._exploration_rate: float | None = None
        self._results: deque[list[UpdateResult]] = deque(maxlen=_REMEMBERED_UPDATES)

    def select_backend(self) -> None:
        self._observe = CallSequence(self._observing())  # it holds the addresses of the policy's statistics
        super().select_backend()

    def update(self, progress: float) -> Metrics:
        settings, source, steps = self.settings, self.source, self._store_rollout()
        self.after_rollout(steps)
        if not isinstance(settings.train_freq, int):
            steps = self.episodic.add(self.rollout, settings.train_freq[0])
            if not steps:
                return {}
        if self.replay_steps <= settings.learning_starts:
            return {}
        if source.demonstrated and source.demonstrated.replay is None:
            self._load_demonstrations(source.demonstrated)
        left = steps if settings.gradient_steps < 0 else settings.gradient_steps
        learning_rate, options = self.follow_schedules(progress), self.draw_options(progress)
        results = []
        # A reached goal may pay far more than any real step has so far, by which raw rewards are limited.
        relabelled_limit = options.reward_limit if self.clips_rewards else math.inf
        while left and source.draw(options, relabelled_limit):
            count = min(left, source.count)
            result = self.train_minibatches(count, source.drawn.rewards, source.drawn.frames[0])
            results.append(result)
            left = left - count if result.steps == count else 0
        self.updates = self.gradient_steps
        if not results:
            return {}
        self._results.append(results)
        return LazyMapping(self._latest_figures, learning_rate)

    def _load_demonstrations(self, rows: DemonstratedRows) -> None:
        """Only now, when a resume has restored the preprocessor. They may hold rewards that are new to the scaler."""
        rollout, scaler = rows.load(), RewardScaler(1, self.settings.gamma)
        if not self.gradient_steps:
            scaler.moments = self.reward_scaler.moments
            scaler.observe(rollout)

    def _latest_figures(self, learning_rate: float) -> dict[str, float]:
        """Each figure's mean over the latest update that has it."""
        latest: dict[str, float] = {}
        for results in list(self._results)[-max(objective.every for objective in self.objectives) :]:
            for name in dict.fromkeys(name for result in results for name in result.totals):
                totals, steps = zip(*(result.totals[name] for result in results if name in result.totals), strict=True)
                latest[name] = sum(totals) / sum(steps)
        return latest | {"learning_rate": learning_rate, "n_updates": self.updates}

    def _store_rollout(self) -> int:
        """Put the rollout into replay and into the statistics, and return how many of its steps count."""
        rollout = self.rollout
        if self.hindsight:
            self.hindsight.check(rollout)
        self.replay.add(rollout)
        self._observe()
        added = rollout.count_valid()
        self.steps, self.replay_steps = self.steps + added, self.replay_steps + added
        return added

    def _observing(self) -> Iterator[Job]:
        rollout, preprocessor, hindsight = self.rollout, self.policy.preprocessor, self.hindsight
        frames = [rollout.current(frames) for frames in rollout.frames]
        yield from preprocessor.observing_jobs(frames, rollout.valid)
        if hindsight:
            # By the real goals' statistics alone, relabelled ones could all be clipped.
            yield lambda: preprocessor.observe([hindsight.as_if_reached(frames[0]), *frames[1:]], rollout.valid)
        yield self.observe_rewards if self.scales_rewards else self.reward_scaler.observing_sizes(rollout.rewards)

    def draw_options(self, progress: float) -> DrawOptions:
        values = self.settings.n_steps, self.settings.gamma, *self.reward_scale_and_limit(progress)
        if values != self._draw_options:
            self._draw_options = DrawOptions(*values)
        return self._draw_options

    @property
    def warms_up_at_random(self) -> bool:
        return not (self.run.starts_trained or self.has_cloned or self.wants_cloning)

    @property
    def acts_at_random(self) -> bool:
        return self.steps < self.settings.learning_starts and self.warms_up_at_random

    def explore(self, progress: float) -> dict[str, float]:
        rate = self.exploration_rate(progress)
        if (in_force := 1.0 if self.acts_at_random else rate or 0.0) != self._exploration_rate:
            self._exploration_rate = in_force
            self.keep_exploration()
        return {} if rate is None else {"rollout/exploration_rate": rate}

    def keep_exploration(self) -> None:
        if self._exploration_rate is not None:
            self.network.exploration_rate.fill_(self._exploration_rate)

    def hold_noise(self, generator: np.random.Generator) -> None:
        if self.settings.use_sde and not (isinstance(self.settings.train_freq, int) or self.acts_at_random):
            self.episodic.hold_noise(generator, self.settings.sde_sample_freq)

    def idle_steps(self) -> int:
        return max(self.settings.learning_starts - self.replay_steps, 0)

    def describe(self) -> list[str]:
        settings, megabytes = self.settings, math.ceil(self.replay.capacity * self.replay.slot_bytes / 1e6)
        first = f"the first {settings.learning_starts:,} {'random' if self.warms_up_at_random else 'before any update'}"
        lines = [
            describe_updates(
                settings.train_freq, self.rollout.valid.size, settings.gradient_steps, settings.batch_size
            ),
            f"replay of {settings.buffer_size:,} steps ({megabytes:,} MB), {first}",
        ]
        if settings.n_steps > 1:
            lines.append(f"{settings.n_steps}-step returns")
        if self.source.demonstrated:
            lines.append(f"{settings.demonstration_share:.0%} of each minibatch from the demonstrations")
        if self.hindsight:
            lines.append(f"hindsight, with {settings.hindsight} goals")
        return lines

    def break_episodes(self) -> None:
        self.replay.latest[:] = NONE

    def state(self) -> tuple[dict[str, Any], Groups]:
        header, groups = super().state()
        if self.settings.save_replay:
            groups["replay"] = self.replay.state()
        counts = {"steps": self.steps, "replay_steps": self.replay_steps, "episodic": asdict(self.episodic)}
        return header | counts, groups

    def restore(self, header: Mapping[str, Any], groups: Groups) -> None:
        super().restore(header, groups)
        self.steps, self.episodic = header["steps"], EpisodicUpdates(**header.get("episodic", {}))
        self._exploration_rate = None
        if "replay" in groups:
            self.replay.restore(groups["replay"])
            # Where a replay file was lost, learning waits until `learning_starts` steps are there again.
            self.replay_steps = header["replay_steps"] if self.replay.is_full else len(self.replay)
            if "largest_rewards" not in groups["rewards"]:  # format 1
                self.reward_scaler.observe_sizes(self.replay.ring.rewards)

    def episode_state(self) -> dict[str, Array]:
        return super().episode_state() | {"latest": self.replay.latest}

    def restore_episodes(self, state: Mapping[str, Array]) -> None:
        super().restore_episodes(state)
        if not self.replay_steps:
            self.break_episodes()

    @classmethod
    def default_settings(cls, task: Task) -> dict[str, Any]:
        has_hindsight = task.given.get("hindsight", "none") != "none"
        return super().default_settings(task) | ({"n_steps": 1} if has_hindsight else {})

    defaults = {
        "n_envs": 1,
        "n_steps": 1,
        "net_arch": [256, 256],
        "activation": "relu",
        "ortho_init": False,
        "normalize": "obs",
        "optimizer_eps": 1e-8,
        "max_grad_norm": None,
    }
    defaults_with = {"images": {"buffer_size": 100_000, "batch_size": 64}}
    search_space = {
        "learning_rate": {"low": 1e-4, "high": 3e-3, "log": True},
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
        "batch_size": [64, 128, 256, 512],
        "learning_starts": [100, 500, 1000],
        "train_freq": [1, 2, 4],
        "gradient_steps": [1, 2, 4, 8],
        "tau": {"low": 0.002, "high": 0.05, "log": True},
        "n_steps": [1, 2, 3],
        "net_arch": {"layers": {"low": 2, "high": 3}, "each": [64, 128, 256]},
    }
    search_space_with = {"images": {"batch_size": [32, 64, 128]}}


def action_errors(actions: Tensor, demonstrated: Tensor, values: Tensor) -> Tensor:
    """Each row's squared error, in the units of its Q value, as in TD3+BC (Fujimoto and Gu 2021, arXiv:2106.06860)."""
    return (actions - demonstrated).square().mean(1) * (values.detach().abs() + 1)
