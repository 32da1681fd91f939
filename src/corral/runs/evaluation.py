"""Scores a policy by raw returns, without favouring short episodes."""

import math
import statistics
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.core.errors import InputError, SimulatorError
from corral.core.notices import notice
from corral.core.seeding import Stream, derive_seeds
from corral.core.text import printable
from corral.envs.adapters.remote_names import default_count
from corral.envs.engine.buffers import Episode
from corral.envs.engine.envs import Envs
from corral.envs.resolve import name_of
from corral.nn.convolutions import CnnThreads
from corral.nn.policy import Policy
from corral.runs.faults.watchdog import Watchdog
from corral.runs.footprint import check_evaluation_fits
from corral.runs.opening import open_envs_for
from corral.runs.playing import Player

MAX_EPISODE_STEPS = 30_000  # above Atari's own limit of 27,000
MAX_ENVS = 16


@dataclass(frozen=True)
class Evaluation:
    """The raw return and the length of each episode that was played."""

    returns: list[float]
    lengths: list[int]
    metrics: dict[str, float]
    """The mean of each metric that the env reported, over the episodes that have it."""
    cut_short: int
    """How many episodes had not ended at `max_episode_steps`."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return float(np.std(self.returns))

    def __str__(self) -> str:
        parts = [
            f"return {self.mean:,.1f} ± {self.std:,.1f}",
            f"length {statistics.fmean(self.lengths):,.0f}",
        ]
        parts += [f"{printable(name)} {value:.4g}" for name, value in self.metrics.items()]
        if self.cut_short:
            parts.append(f"{self.cut_short} cut short")
        return f"{', '.join(parts)} over {len(self.returns)} episode{'s' if len(self.returns) > 1 else ''}"


def mean_metrics(episodes: Iterable[Episode]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for episode in episodes:
        for name, value in episode.metrics.items():
            if math.isfinite(value):
                values.setdefault("success_rate" if name == "is_success" else name, []).append(value)
    return {name: statistics.fmean(found) for name, found in values.items()}


def default_env_count(env: Any, episodes: int) -> int:
    """How many envs to open, so that all rounds are equally full. Corral's simulators play all episodes at once."""
    limit = 1024 if isinstance(env, str) and env.startswith("corral/") else default_count(env, MAX_ENVS)
    return math.ceil(episodes / math.ceil(episodes / limit))


def evaluate(
    policy: Policy,
    env: Any = None,
    episodes: int = 10,
    seed: int = 1,  # a run with the default seed chose its best policy on the episodes of 0
    deterministic: bool = True,
    *,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    **make_options: Any,
) -> Evaluation:
    """Score a policy by the returns of whole episodes.

    Args:
        policy: From `corral.load` or `trainer.policy`.
        env: By default the one that the policy records. It gets the wrappers that the policy was trained with, and
            the recorded `env_kwargs` if it is the same env. Envs from `corral.make` are used as they are.
        episodes: How many to play.
        seed: Fixes the episodes, and the actions if they are sampled.
        deterministic: Take the most likely actions, and not sampled ones.
        max_episode_steps: The length at which an episode is cut short.
        make_options: Options of `corral.make`, such as `env_kwargs`.
    """
    if not isinstance(policy, Policy):
        raise InputError(f"evaluate takes a policy from corral.load or trainer.policy, not {type(policy).__name__}.")
    check_evaluation(episodes, seed)
    source = policy.env.get("env") if env is None else env
    with ExitStack() as stack:
        stack.enter_context(Watchdog(name_of(source), make_options.get("step_timeout")).watching())
        if not isinstance(env, Envs):
            count = default_env_count(source, episodes)
            env = stack.enter_context(open_envs_for(policy, env, count, seed=seed, **make_options))
        return noting_cuts(play_episodes(policy, env, episodes, seed, deterministic, max_episode_steps))


def noting_cuts(result: Evaluation) -> Evaluation:
    if result.cut_short:
        cap = max(result.lengths)
        notice(f"{result.cut_short} of {len(result.returns)} episodes were cut short at the cap of {cap:,} steps.")
    return result


def check_evaluation(episodes: int, seed: int) -> None:
    if episodes < 1 or seed < 0:
        raise InputError(f"episodes must be at least 1 and seed at least 0, not {episodes} and {seed}.")
    check_evaluation_fits(episodes)


def play_episodes(
    policy: Policy,
    envs: Envs,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    after_step: Callable[[], None] | None = None,
    prepare: Callable[[int], int] | None = None,
    kernels: bool = True,
) -> Evaluation:
    """Play in rounds of one episode for each env. Episode i has seed i, however many envs there are.

    Args:
        policy: The policy that acts.
        envs: Open envs, which this resets.
        episodes: How many to play.
        seed: Fixes the episodes, and the actions if they are sampled.
        deterministic: Take the most likely actions, and not sampled ones.
        max_episode_steps: The length at which an episode is cut short.
        after_step: Called after each step of the envs. It may raise to end the evaluation.
        prepare: Called before each round with the count of episodes so far. Returns how many envs it has made ready.
        kernels: Act on the kernels where they can run the policy.
    """
    player, count = Player(policy, envs, deterministic, seed, kernels), envs.num_envs
    seeds = derive_seeds(seed, Stream.EVALUATION_ENVS, episodes + count)
    finished: list[Episode] = []
    cut_short = 0
    with CnnThreads(policy.network, kernels).using(1):
        while len(finished) < episodes:
            wanted = prepare(len(finished)) if prepare else min(count, episodes - len(finished))
            player.reset(seeds[len(finished) : len(finished) + count])
            ended: dict[int, Episode] = {}
            totals = np.zeros(count)
            is_done = np.arange(count) >= wanted
            while len(ended) < wanted and player.steps < max_episode_steps:
                player.step(hold=is_done if ended or wanted < count else None)
                totals += envs.buffers.rewards
                for episode in envs.pop_episodes():
                    if not is_done[episode.env]:
                        ended[episode.env], is_done[episode.env] = episode, True
                if after_step:
                    after_step()
            cut_short += wanted - len(ended)
            finished += [ended.get(env, Episode(env, totals[env], player.steps, {})) for env in range(wanted)]
    for episode in finished:
        if not math.isfinite(episode.total_reward):
            raise SimulatorError(f"Evaluation env {episode.env} returned a reward that is NaN or infinite.")
    returns, lengths = [float(one.total_reward) for one in finished], [int(one.length) for one in finished]
    return Evaluation(returns, lengths, mean_metrics(finished), cut_short)
