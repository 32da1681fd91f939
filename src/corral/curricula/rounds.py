"""A level with its scores, and a round, in which some envs play one level."""

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from corral.core.spaces import Array
from corral.data.rollout import Rollout
from corral.kernels.returns import generalized_advantages


@dataclass
class Entry:
    """A level, its parent and its latest scores."""

    level: str
    parent: int | None = None
    generation: int = 0  # how many ancestors it has
    id: int | None = None  # once it is kept
    returns: list[float] = field(default_factory=list)
    regret: float | None = None
    successes: float = 0.0  # counts of episodes, in which older ones weigh less
    failures: float = 0.0
    played_in: int = 0  # when it was last drawn or scored, on the curriculum's own clock
    trained_at: int | None = None  # the step at which the agent first learned from it

    @property
    def reward(self) -> float:
        return statistics.fmean(self.returns)

    def child(self, level: str) -> "Entry":
        return Entry(level, self.id, self.generation + 1)


class Outcome(NamedTuple):
    env: int
    total_reward: float
    is_success: float | None  # where the env says


@dataclass
class Round:
    entry: Entry
    learns: bool = True  # otherwise the level is only tried, and its steps are kept from the learner
    seed: int | None = None  # for envs that are built anew, with the level as their arguments
    outcomes: list[Outcome] = field(default_factory=list)
    regret_sum: float = 0.0
    steps: int = 0  # of all its envs

    def first_returns(self) -> dict[int, float]:
        """By env. A mean over all episodes would favour the short ones, of which more fit into a round."""
        return {outcome.env: outcome.total_reward for outcome in reversed(self.outcomes)}


def regrets(rollout: Rollout, rewards: Array, gamma: float, gae_lambda: float, estimate: str) -> Array:
    """For each step, with A from GAE: |A| for `value_loss`, and max(A, 0) for `positive_value_loss`.

    The first is of arXiv:2010.03934 and the second of arXiv:2110.02439. `rewards` are in the critic's units.
    """
    advantages, ends = np.empty_like(rewards), (rollout.terminated, rollout.truncated, rollout.valid)
    generalized_advantages(advantages, rewards, rollout.values, rollout.final_values, *ends, gamma, gae_lambda)
    return np.abs(advantages) if estimate == "value_loss" else advantages.clip(min=0)
