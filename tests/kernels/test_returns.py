import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.kernels.returns import generalized_advantages


def advantages(rewards, values, final_values=0, terminated=0, truncated=0, valid=1, gamma=1.0, gae_lambda=1.0):
    def column(entries, dtype, length=None):
        return np.broadcast_to(entries, length or len(rewards)).astype(dtype).reshape(-1, 1)

    out = np.empty((len(rewards), 1))
    estimates = column(values, "f", len(rewards) + 1), column(final_values, "f")
    flags = (column(flag, bool) for flag in (terminated, truncated, valid))
    generalized_advantages(out, column(rewards, float), *estimates, *flags, gamma, gae_lambda)
    return out.ravel().tolist()


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(0, 1, 10), (1, 0, 1), (1, 1, 1), (0, 0, -3.5)])
def test_only_a_truncation_bootstraps_from_the_final_value(terminated, truncated, target):
    assert advantages([1], [0, -5], 10, terminated, truncated, gamma=0.9) == pytest.approx([target])


def test_rewards_add_up_to_the_horizon():
    assert advantages([1, 1, 1, 1], 0) == [4, 3, 2, 1]


def test_a_lost_step_passes_back_only_the_value_that_it_started_from():
    assert advantages([1, 0, 100], [0, 5, 0, 0], truncated=[0, 1, 0], valid=[1, 0, 1]) == [6, 0, 100]


@given(st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1))
def test_it_equals_the_sum_in_the_paper(seed, gamma, gae_lambda):
    generator = np.random.default_rng(seed)
    rewards, values, finals = generator.integers(-5, 5, (3, 13))
    terminated, truncated = generator.random((2, 12)) < 0.2
    following = np.where(terminated, 0, np.where(truncated, finals[:12], values[1:]))
    deltas = rewards[:12] + gamma * following - values[:12]
    ends = [*np.flatnonzero(terminated | truncated), 11]
    expected = [
        sum((gamma * gae_lambda) ** (k - t) * deltas[k] for k in range(t, min(e for e in ends if e >= t) + 1))
        for t in range(12)
    ]
    found = advantages(rewards[:12], values, finals[:12], terminated, truncated, 1, gamma, gae_lambda)
    assert found == pytest.approx(expected)
