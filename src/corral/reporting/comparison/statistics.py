"""Intervals and probabilities from the scores of a few seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from corral.core.spaces import Array
from corral.core.text import count_text, score_text

LEVEL = 0.95
FEWEST_SEEDS = 3  # with two, equal scores by luck would look like certainty
_RESAMPLES = 4000
Interval = tuple[float, float]


def _around(middle: float, error: float, degrees: float, level: float = LEVEL) -> Interval:
    half = float(stdtrit(degrees, (1 + level) / 2)) * error
    return middle - half, middle + half


def _squared_error(scores: Sequence[float]) -> float:
    return float(np.var(scores, ddof=1)) / len(scores)


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Student's. A bootstrap of three seeds would miss the true mean in a quarter of cases."""
    return (
        _around(float(np.mean(scores)), math.sqrt(_squared_error(scores)), len(scores) - 1) if len(scores) > 1 else None
    )


def probability_of_improvement(one: Sequence[float], other: Sequence[float]) -> float:
    """That a run of `one` scores above a run of `other`, with ties as half (Agarwal et al. 2021, arXiv:2108.13264)."""
    return float((np.sign(np.subtract.outer(one, other)).mean() + 1) / 2)


class Difference(NamedTuple):
    """By how much the mean of one group's scores is above another's."""

    mean: float
    interval: Interval | None
    probability: float
    seeds: int  # of the smaller group
    level: float

    @classmethod
    def between(cls, one: Sequence[float], other: Sequence[float], comparisons: int = 1) -> "Difference":
        """By Welch's interval, widened so that all of that many `comparisons` hold together."""
        mean, seeds, interval = float(np.mean(one) - np.mean(other)), min(len(one), len(other)), None
        level = 1 - (1 - LEVEL) / comparisons
        if np.allclose([*one, *other], one[0], rtol=1e-9, atol=0):  # equal but for rounding
            return cls(0.0, (0.0, 0.0) if seeds > 1 else None, 0.5, seeds, level)
        if seeds > 1:
            first, second = _squared_error(one), _squared_error(other)
            share = first / (first + second) if first else 0.0
            degrees = 1 / (share**2 / (len(one) - 1) + (1 - share) ** 2 / (len(other) - 1))
            interval = _around(mean, math.sqrt(first + second), degrees, level)
        return cls(mean, interval, probability_of_improvement(one, other), seeds, level)

    @property
    def is_clear(self) -> bool:
        return (
            self.seeds >= FEWEST_SEEDS and self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]
        )

    def in_words(self, one: str, other: str) -> str:
        """For the names of the two groups."""
        if self.mean < 0:
            interval = self.interval and (-self.interval[1], -self.interval[0])
            return self._replace(mean=-self.mean, interval=interval, probability=1 - self.probability).in_words(
                other, one
            )
        if self.interval == (0, 0) and self.seeds >= FEWEST_SEEDS:
            return f"{one} and {other} score the same on every seed."
        gap = score_text(self.mean)
        if self.interval:
            gap += f" ({self.level:.3%} interval {interval_text(self.interval)})".replace(".000%", "%")
        chance = f"The probability that a run of it beats one of {other} is {self.probability:.2f}."
        if self.is_clear:
            return f"{one} is better than {other}, by {gap}. {chance}"
        too_few = f"Too few seeds to tell {one} from {other}."
        return f"{too_few} With {count_text(self.seeds, 'seed')}, {one} is ahead by {gap}. {chance}"


def interval_text(interval: Interval | None) -> str:
    return "needs two seeds" if interval is None else f"{score_text(interval[0])} to {score_text(interval[1])}"


def interquartile_mean(scores: Array) -> Array:
    """The mean of the middle half of (..., seeds, envs) scores (Agarwal et al. 2021)."""
    ordered = np.sort(scores.reshape(*scores.shape[:-2], -1), axis=-1)
    cut = ordered.shape[-1] // 4
    return np.asarray(ordered[..., cut : ordered.shape[-1] - cut].mean(-1))


def interquartile_interval(scores: Array) -> Interval | None:
    """From a bootstrap of each env's seeds, widened as Student's is, since one noisy env may decide the spread."""
    seeds, envs = scores.shape
    if seeds < 2:
        return None
    drawn = np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, seeds, envs))
    error = float(interquartile_mean(scores[drawn, np.arange(envs)]).std()) * math.sqrt(seeds / (seeds - 1))
    return _around(float(interquartile_mean(scores)), error, seeds - 1)
