"""Plays the policies of groups of runs, and the baselines, on the same fresh episodes."""

import itertools
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corral.core.errors import InputError, SimulatorError
from corral.core.notices import notice
from corral.envs.engine.envs import Envs
from corral.envs.resolve import name_of
from corral.nn.policy import Policy
from corral.reporting.report.groups import Group, grouped, named
from corral.reporting.report.reading import Run, read_runs
from corral.runs.evaluation import (
    Evaluation,
    baseline_length,
    changes_since_training,
    check_evaluation,
    default_env_count,
    noting_cuts,
    play_episodes,
)
from corral.runs.faults.watchdog import Watchdog
from corral.runs.opening import SHARED, open_envs_for
from corral.runs.players import baseline_players, player_for
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.loading import load
from corral.runs.storage.seed_group import SeedPlan, is_group
from corral.runs.storage.stored_config import without_arguments


@dataclass
class ScoredGroup:
    group: Group
    argument: int  # which of the given paths holds it
    env: str = ""
    simulator: str = ""  # equal for groups that were scored with the same env, arguments and wrappers
    levels: str = ""  # which it played, if not the env's own
    scores: dict[Any, float] = field(default_factory=dict)  # by seed
    baselines: dict[str, float] = field(default_factory=dict)

    @property
    def values(self) -> list[float]:
        return list(self.scores.values())


def _with_policies(path: str | Path, runs: list[Run]) -> list[Run]:
    """It says if some have not had their whole budget, which would make the group look worse than it is."""
    planned = max(SeedPlan.read(RunFolder(path)).seeds if is_group(path) else 0, len(runs))
    usable = [run for run in runs if run.folder.policy.exists() or run.folder.best.exists()]
    if not usable:
        raise InputError(f"{path} holds no policy yet.")
    if unfinished := planned - sum(not run.is_unfinished for run in usable):
        notice(f"In {path}, {unfinished} of {planned} runs are unfinished. Those with a policy count as they are.")
    return usable


@dataclass
class Scoring:
    """The options of `corral compare`. `deterministic` is None to follow each run's own evaluations."""

    episodes: int
    seed: int
    env: str | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    deterministic: bool | None = None
    trust: bool = False
    algo: str | None = None
    worst_tenth: bool = False

    def score(self, paths: Sequence[str | Path]) -> list[ScoredGroup]:
        """A path that holds several experiments gives a group for each."""
        check_evaluation(self.episodes, self.seed)
        found = [_with_policies(path, runs) for path, runs in zip(paths, read_runs(paths), strict=True)]
        for run in itertools.chain(*found):
            if not run.settings:
                raise InputError(run.problems[0])
        scored = [ScoredGroup(group, index) for index, runs in enumerate(found) for group in grouped(runs)]
        named([one.group for one in scored])
        # A run chose its best policy on the episodes of its own seed.
        used = [run.seed for run in itertools.chain(*found)]
        self.seed = next(seed for seed in itertools.count(self.seed) if seed not in used)
        for one in scored:
            self._score_group(one, scored)
        return scored

    def _score_group(self, scored: ScoredGroup, others: list[ScoredGroup]) -> None:
        runs, by_seed, longest = scored.group.runs, dict[Any, list[float]](), 0
        first = load(runs[0].folder.path, self.trust, algo=self.algo)
        env = self.env or first.env.get("env")
        own = self.env or first.env.get("eval_env")
        scored.env = name_of(env if own in (None, SHARED) else own)
        scored.simulator = json.dumps(without_arguments(first.env | {"env": env}, self.env_kwargs), sort_keys=True)
        count, arguments = default_env_count(env, self.episodes), dict(self.env_kwargs)
        with (
            Watchdog(name_of(env)).watching(),
            open_envs_for(first, self.env, count, seed=self.seed, env_kwargs=arguments) as envs,
        ):
            if changes := changes_since_training(first, envs, self.env):
                notice(f"{scored.group.label}: {changes} It is scored on the simulator as it is now.")
            prepare = self.choose_levels(scored, others, first, envs)
            for run in runs:
                policy = first if run is runs[0] else load(run.folder.path, self.trust, algo=self.algo)
                is_greedy = run.settings.get("eval_deterministic") is not False
                player = player_for(
                    policy, envs, is_greedy if self.deterministic is None else self.deterministic, self.seed
                )
                result = noting_cuts(play_episodes(player, self.episodes, self.seed, prepare=prepare))
                by_seed.setdefault(str(run.seed), []).append(self._score_of(result))
                longest = max(longest, baseline_length(result))
            twin = next((one for one in others if one.simulator == scored.simulator and one.scores), None)
            scored.baselines = twin.baselines if twin else self._baselines(first, envs, longest, prepare)
        if len(by_seed) < len(runs):
            notice(f"{scored.group.label}: runs of the same seed are not independent, so their mean counts as one.")
        scored.scores = {seed: statistics.fmean(scores) for seed, scores in by_seed.items()}

    def choose_levels(
        self, scored: ScoredGroup, groups: list[ScoredGroup], policy: Policy, envs: Envs
    ) -> Callable[[int], int] | None:
        """A subclass may return the `prepare` of `play_episodes`."""
        return None

    def _score_of(self, result: Evaluation) -> float:
        return result.worst_tenth if self.worst_tenth else result.mean

    def _baselines(
        self, policy: Policy, envs: Envs, length: int, prepare: Callable[[int], int] | None
    ) -> dict[str, float]:
        scores = {}
        with suppress(SimulatorError):  # it may refuse actions that no policy takes
            for name, new_player in baseline_players(policy, self.seed).items():
                result = play_episodes(new_player(envs), self.episodes, self.seed, length, prepare=prepare)
                scores[name] = self._score_of(result)
        return scores
