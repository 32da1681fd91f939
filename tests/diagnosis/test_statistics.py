import numpy as np
import pytest
from rliable import metrics
from scipy import stats

from corral.reporting.comparison.statistics import (
    Difference,
    interquartile_interval,
    interquartile_mean,
    mean_interval,
    probability_of_improvement,
)

TRIES = 2000


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_a_mean_interval_covers_the_truth_95_times_in_100(seeds):
    generator = np.random.default_rng(seeds)
    assert 0.935 < coverage(map(mean_interval, generator.normal(7, 3, (TRIES, seeds))), 7) < 0.965
    assert coverage(map(mean_interval, generator.gumbel(size=(TRIES, seeds))), np.euler_gamma) > 0.92  # skewed


@pytest.mark.parametrize(("seeds", "spread"), [((3, 3), 1), ((3, 3), 5), ((3, 8), 3), ((5, 5), 1)])
def test_equal_groups_are_rarely_told_apart(seeds, spread):
    generator = np.random.default_rng(0)
    found = [
        Difference.between(generator.normal(0, spread, seeds[0]), generator.normal(0, 1, seeds[1]))
        for _ in range(TRIES)
    ]
    assert np.mean([one.is_clear for one in found]) < 0.075


def test_a_difference_is_welchs_and_says_when_seeds_are_too_few():
    one, other = [3.0, 4.5, 9.0], [1.0, 1.5, 2.0, 0.5]
    assert Difference.between(one, other).interval == pytest.approx(
        stats.ttest_ind(one, other, equal_var=False).confidence_interval()
    )
    assert Difference.between(one, other).in_words("A", "B").startswith("Too few seeds")
    assert (
        Difference.between([1, 2, 3], [11, 12, 13]).in_words("A", "B").startswith("B is better than A, by 10.0 (95% ")
    )
    assert Difference.between([9, 9], [1, 1]).in_words("A", "B").startswith("Too few seeds")
    assert Difference.between([9], [1]).interval is None
    assert "the same on every seed" in Difference.between([0.1 + 0.2] * 3, [0.3] * 3).in_words("A", "B")


@pytest.mark.parametrize("shape", [(1, 2), (3, 2), (3, 5), (5, 4), (7, 3)])
def test_the_aggregates_equal_rliables(shape):
    one, other = np.random.default_rng(0).integers(6, size=(2, *shape)) / 5  # with ties
    assert interquartile_mean(one) == pytest.approx(metrics.aggregate_iqm(one))
    ours = np.mean(list(map(probability_of_improvement, one.T, other.T)))
    assert ours == pytest.approx(metrics.probability_of_improvement(one, other))


@pytest.mark.parametrize("seeds", [3, 5])
def test_the_interquartile_interval_covers_the_truth(seeds):
    generator, means, spreads = np.random.default_rng(0), [0.2, 0.5, 0.6, 0.9], [0.05, 0.3, 0.1, 0.1]
    truth = interquartile_mean(generator.normal(means, spreads, (100_000, 4)))
    assert coverage(map(interquartile_interval, generator.normal(means, spreads, (200, seeds, 4))), truth) >= 0.94
