"""Scores a policy by raw returns, without favouring short episodes."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from corral.core.errors import InputError, SimulatorError
from corral.core.notices import notice
from corral.core.seeding import Stream, derive_seeds
from corral.core.text import printable, score_text
from corral.envs.adapters.remote_names import default_count
from corral.envs.engine.buffers import Episode
from corral.envs.engine.envs import Envs
from corral.envs.fingerprint import fingerprint
from corral.envs.locate import forget_edited_files
from corral.envs.resolve import name_of
from corral.nn.policy import Policy
from corral.runs.controllers import check_controller
from corral.runs.faults.watchdog import Watchdog
from corral.runs.footprint import check_evaluation_fits
from corral.runs.opening import SHARED, open_envs_for, open_plain_envs
from corral.runs.players import player_for
from corral.runs.playing import BasePlayer
from corral.runs.recording import StepListener

MAX_EPISODE_STEPS = 30_000  # above Atari's own limit of 27,000
MAX_ENVS = 16
_BASELINE_LENGTHS = 50, 1000  # the range of the cap on its episodes, unless the policy's are long


@dataclass(frozen=True)
class Evaluation:
    """The raw return and the length of each episode that was played."""

    returns: list[float]
    lengths: list[int]
    metrics: dict[str, float]
    """The mean of each metric that the env reported, over the episodes that have it."""
    cut_short: int
    """How many episodes had not ended at `max_episode_steps`."""
    info: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each number in the steps' infos, an episode's `sum`, `mean` and `last` value, averaged over the episodes."""
    rating: float | None = None
    """In self-play, a run's own evaluations have an Elo rating, on which random play is 0."""

    @property
    def score(self) -> float:
        """What a run's best policy goes by."""
        return self.mean if self.rating is None else self.rating

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def worst_tenth(self) -> float:
        """The mean of the lowest tenth of the returns, or the lowest where there are ten or fewer."""
        return statistics.fmean(sorted(self.returns)[: math.ceil(len(self.returns) / 10)])

    @property
    def std(self) -> float:
        return float(np.std(np.subtract(self.returns, self.returns[0])))  # exactly 0 for equal returns

    def __str__(self) -> str:
        parts = [
            f"return {score_text(self.mean)} ± {score_text(self.std)}",
            f"length {statistics.fmean(self.lengths):,.0f}",
        ]
        parts = (
            parts if self.rating is None else [f"rating {self.rating:,.0f}; against random play, {parts[0]}", parts[1]]
        )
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


def mean_infos(episodes: Iterable[Episode]) -> dict[str, dict[str, float]]:
    """A sum counts as 0 in an episode that lacks the number, as with a bonus that is reported only when it is paid."""
    infos = [episode.info for episode in episodes]
    means = {}
    for name in {name: None for info in infos for name in info}:
        sums, averages, lasts = zip(*[info[name] for info in infos if name in info], strict=True)
        means[name] = {"sum": sum(sums) / len(infos), "mean": sum(averages) / len(sums), "last": sum(lasts) / len(sums)}
    return means


def default_env_count(env: Any, episodes: int) -> int:
    """How many envs to open, so that all rounds are equally full. Corral's simulators play all episodes at once."""
    limit = 1024 if isinstance(env, str) and env.startswith("corral/") else default_count(env, MAX_ENVS)
    return math.ceil(episodes / math.ceil(episodes / limit))


def evaluate(
    policy: Any,
    env: Any = None,
    episodes: int = 10,
    seed: int = 1,  # a run with the default seed chose its best policy on the episodes of 0
    deterministic: bool = True,
    *,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    against: Any = None,
    **make_options: Any,
) -> Evaluation:
    """Score a policy or a controller by the returns of whole episodes.

    Args:
        policy: From `corral.load` or `trainer.policy`; a function of one observation; an object with `predict`;
            `random`; or `neutral`, for all zeros. A function or an object plays one episode at a time, and its
            `reset` method, if it has one, is called before each.
        env: By default the one that the policy records. It gets the wrappers that the policy was trained with, and
            the recorded `env_kwargs` if it is the same env. Envs from `corral.make` are used as they are.
        episodes: How many to play.
        seed: Fixes the episodes, and the actions if they are sampled.
        deterministic: Take the most likely actions, and not sampled ones.
        max_episode_steps: The length at which an episode is cut short.
        against: With opposed agents, who plays the other sides, in any form that `policy` takes. By default `random`.
        make_options: Options of `corral.make`, such as `env_kwargs`. For a controller, `action_mask="env"` adds the
            env's mask to the observations.
    """
    return evaluate_and_record(
        policy, env, episodes, seed, deterministic, max_episode_steps, make_options, against=against
    )


def evaluate_and_record(
    policy: Any,
    env: Any,
    episodes: int,
    seed: int,
    deterministic: bool,
    max_episode_steps: int,
    make_options: dict[str, Any],
    recording: StepListener | None = None,
    against: Any = None,
) -> Evaluation:
    if not (against is None or isinstance(against, Policy)):
        check_controller(against)
    if not (is_trained := isinstance(policy, Policy)):
        check_controller(policy)
        if env is None:
            raise InputError("Name an env to play in. Only a trained policy records its own.")
    check_evaluation(episodes, seed)
    forget_edited_files()
    host = host_of(policy, against)
    source = host.env.get("env") if env is None else env
    with ExitStack() as stack:
        stack.enter_context(Watchdog(name_of(source), make_options.get("step_timeout")).watching())
        envs, count = env, default_env_count(source, episodes) if is_trained or isinstance(policy, str) else 1
        if not isinstance(env, Envs):
            opening = functools.partial(open_envs_for, host) if is_trained else open_plain_envs
            envs = stack.enter_context(opening(env, count, seed=seed, **make_options))
        if is_trained and (changes := changes_since_training(host, envs, env)):
            notice(changes)
        player = player_for(policy, envs, deterministic, seed, against=against)
        return noting_cuts(play_episodes(player, episodes, seed, max_episode_steps, recording=recording))


def host_of(policy: Any, against: Any) -> Any:
    """The one whose env a match is played in. A policy that trained alone, such as a racer, goes to its opponent's."""
    has_trained_alone = isinstance(policy, Policy) and not policy.lineup
    return against if has_trained_alone and isinstance(against, Policy) and against.lineup else policy


def changes_since_training(policy: Policy, envs: Envs, env: Any) -> str:
    """A sentence, or nothing if the simulator is as it was. `env` is the one that the user named for `envs`, if any."""
    wrappers, eval_env = (envs.arguments or {}).get("wrappers"), policy.env.get("eval_env")
    if env is None and eval_env not in (None, SHARED):
        now = fingerprint(None, policy.env.get("env"), wrappers, eval_env)
    else:
        now = fingerprint(envs, policy.env.get("env") if env is None else env, wrappers)
    changes = policy.simulator.changes_in(now)
    return f"The simulator has changed since training: {', '.join(changes[:5])}." if changes else ""


def baseline_length(result: Evaluation, affordable: float = math.inf) -> int:
    """Where to cut the episodes of a baseline for that result, since a baseline may never end one."""
    longest, least = max(result.lengths), int(np.clip(affordable, *_BASELINE_LENGTHS))
    return longest if result.cut_short else min(max(2 * longest, least), MAX_EPISODE_STEPS)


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
    player: BasePlayer,
    episodes: int,
    seed: int,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    after_step: Callable[[], None] | None = None,
    prepare: Callable[[int], int] | None = None,
    recording: StepListener | None = None,
) -> Evaluation:
    """Play in rounds of one episode for each env. Episode i has seed i, however many envs there are.

    Args:
        player: Acts in its envs, which this resets.
        episodes: How many to play.
        seed: Fixes the episodes.
        max_episode_steps: The length at which an episode is cut short.
        after_step: Called after each step of the envs. It may raise to end the evaluation.
        prepare: Called before each round with the count of episodes so far. Returns how many envs it has made ready.
        recording: Gets every step, in place of what it held.
    """
    envs, count = player.envs, player.envs.num_envs
    seeds = derive_seeds(seed, Stream.EVALUATION_ENVS, episodes + count)
    finished: list[Episode] = []
    cut_short = 0
    if recording:
        recording.begin(envs)
    with player.threads():
        while len(finished) < episodes:
            wanted = min(1 if player.plays_one_env else count, episodes - len(finished))
            wanted = prepare(len(finished)) if prepare else wanted
            player.reset(seeds[len(finished) : len(finished) + count])
            played, cut = _play_round(player, wanted, max_episode_steps, after_step, recording)
            finished, cut_short = finished + played, cut_short + cut
    for episode in (finished := player.scored(finished)):
        if not math.isfinite(episode.total_reward):
            raise SimulatorError(f"Evaluation env {episode.env} returned a reward that is NaN or infinite.")
    returns, lengths = [float(one.total_reward) for one in finished], [int(one.length) for one in finished]
    return Evaluation(returns, lengths, mean_metrics(finished), cut_short, mean_infos(finished))


def _play_round(
    player: BasePlayer,
    wanted: int,
    max_steps: int,
    after_step: Callable[[], None] | None,
    recording: StepListener | None,
) -> tuple[list[Episode], int]:
    """An episode for each of the first `wanted` envs, and how many of those were cut short."""
    envs, ended = player.envs, dict[int, Episode]()
    totals, is_done = np.zeros(envs.num_envs), np.arange(envs.num_envs) >= wanted
    if recording:
        recording.begin_round(wanted)
    while len(ended) < wanted and player.steps < max_steps:
        hold = is_done if ended or wanted < envs.num_envs else None
        numbers = player.step(hold, with_numbers=recording is not None and recording.wants_numbers)
        totals += envs.buffers.rewards
        if recording:
            recording.add_step(numbers)
        for episode in envs.pop_episodes():
            if not is_done[episode.env]:
                ended[episode.env], is_done[episode.env] = episode, True
                if recording:
                    recording.note_end(episode.env)
        if after_step:
            after_step()
    episodes = [ended.get(env, Episode(env, totals[env], player.steps, {})) for env in range(wanted)]
    if recording:
        recording.end_round(episodes)
    return episodes, wanted - len(ended)
