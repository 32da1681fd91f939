"""What is known of a run when it is judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from corral.core.spaces import Array
from corral.reporting.diagnosis.reward_terms import reward_weights
from corral.runs.controllers import RANDOM_PLAY
from corral.runs.evaluation import Evaluation
from corral.runs.progress import Progress
from corral.runs.recording import Recording, Trace

_FEWEST_PAIRS = 5
_LEAST_LEAD = 0.02  # over a baseline, as a share of the lead over random play


class Play(NamedTuple):
    """An evaluation of the policy or of a baseline, at a step of the run."""

    result: Evaluation
    recording: Recording
    steps: int

    @property
    def traces(self) -> list[Trace]:
        return self.recording.traces

    @property
    def actions(self) -> Array:
        """Of all its steps."""
        return np.concatenate([trace.actions for trace in self.traces])

    @property
    def rewards(self) -> Array:
        return np.concatenate([trace.rewards for trace in self.traces])

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.result.lengths))


def standard_error(returns: Sequence[float] | Array) -> float:
    return float(np.std(returns, ddof=1)) / math.sqrt(len(returns)) if len(returns) > 1 else 0.0


def error_of_gap(one: Evaluation, other: Evaluation) -> float:
    """Of the difference of their means. Episodes of the same seed share their luck, which then cancels."""
    apart = math.hypot(standard_error(one.returns), standard_error(other.returns))
    if len(one.returns) == len(other.returns) >= _FEWEST_PAIRS:
        return min(apart, standard_error(np.subtract(one.returns, other.returns)))
    return apart


def beats(result: Evaluation, baseline: Evaluation, random: Evaluation, errors: float = 2) -> bool:
    """By more than that many standard errors, and by enough to matter."""
    least = max(_LEAST_LEAD * (result.mean - random.mean), 1e-6 * abs(baseline.mean))
    return result.mean - baseline.mean > max(errors * error_of_gap(result, baseline), least)


def is_ahead(result: Evaluation, baseline: Evaluation, random: Evaluation) -> bool:
    """The final call. Where a baseline had time for only a few episodes, it is enough to be ahead of its best one."""
    if len(baseline.returns) < min(_FEWEST_PAIRS, len(result.returns)):
        luckiest = replace(baseline, returns=[max(baseline.returns)])
        return beats(result, baseline, random) or beats(result, luckiest, random)
    return beats(result, baseline, random)


@dataclass
class Evidence:
    progress: Progress
    play: Play | None  # of the policy that the user gets: the best in a run folder, and otherwise the last
    baselines: dict[str, Play]  # random play, if there are any, and others
    has_best_file: bool
    parallel_steps: int  # how many training envs step at once
    ignored: set[str] = field(default_factory=set)  # the observation's leaves that the actor does not read
    sampled: Play | None = None  # of the last policy with its noise, where training suggests that this does better

    @cached_property
    def unbeaten(self) -> str | None:
        """The name of the best baseline that the policy does not beat."""
        results = {name: play.result for name, play in self.baselines.items()}
        own = self.play.result if self.play else None
        names = [name for name in results if own and not is_ahead(own, results[name], results[RANDOM_PLAY])]
        return max(names, key=lambda name: results[name].mean, default=None)

    @property
    def beats_random_play(self) -> bool:
        random = self.baselines[RANDOM_PLAY].result
        return self.play is not None and is_ahead(self.play.result, random, random)

    @property
    def has_learned(self) -> bool | None:
        return self.unbeaten is None if self.play and self.baselines else None

    @property
    def plays(self) -> list[Play]:
        return [*filter(None, [self.play]), *self.baselines.values()]

    @cached_property
    def weights(self) -> dict[str, float]:
        return reward_weights([trace for play in self.plays for trace in play.traces])

    @property
    def floor(self) -> float:
        """About what an untrained policy scores."""
        if self.baselines:
            return self.baselines[RANDOM_PLAY].result.mean
        points = self.progress.curve.points
        return points[0].mean if points else self.progress.recent_return or 0.0
