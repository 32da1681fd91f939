"""Sampling for learnability (Rutherford et al. 2024, arXiv:2408.15099): replay the levels that it sometimes solves."""

import math
from collections.abc import Sequence

import numpy as np

from corral.core.spaces import Array
from corral.curricula.replay import PrioritizedReplay
from corral.curricula.rounds import Entry, Outcome, Round

_KEPT_WEIGHT = 0.8  # of a level's earlier episodes, at each new one
_RECENT = 512  # episodes on new levels
_WORST_SHARE = 0.25  # of those count as failures, where nothing else says what a success is


def succeeded(outcome: Outcome, threshold: float | None) -> bool | None:
    """By the threshold if there is one, and otherwise by the env's word."""
    if threshold is not None:
        return outcome.total_reward > threshold
    return None if outcome.is_success is None else outcome.is_success > 0


def expected_learnability(successes: Array, failures: Array, prior: float) -> Array:
    """The mean of p (1 - p), where the chance of success p ~ Beta(prior + successes, 1 - prior + failures).

    So one episode ranks a level: where most are solved, a failure says much and a success little.
    """
    won, lost = prior + successes, 1 - prior + failures
    learnability: Array = won * lost / ((won + lost) * (won + lost + 1))
    return learnability


class Learnability(PrioritizedReplay):
    """The paper scores its levels in separate episodes. Here the training episodes do, so no step is spent on it."""

    needs_regret = False
    state = (*PrioritizedReplay.state, "recent", "success_rate")
    recent: Sequence[float] = ()  # returns on new levels
    success_rate = 0.5  # on new levels

    def priorities(self, entries: list[Entry]) -> Array:
        successes, failures = np.array([(entry.successes, entry.failures) for entry in entries]).T
        return expected_learnability(successes, failures, min(max(self.success_rate, 0.01), 0.99))

    def review(self, played: list[Round]) -> None:
        firsts = [one.outcomes[0] for one in played if one.entry.id is None]
        self.recent = [*self.recent, *(outcome.total_reward for outcome in firsts)][-_RECENT:]
        bar = float(np.quantile(self.recent, _WORST_SHARE))
        if min(self.recent) < bar == max(self.recent):  # most reach the highest return there is, which is no failure
            bar = math.nextafter(bar, -math.inf)

        def is_won(outcome: Outcome) -> bool:
            verdict = succeeded(outcome, self.settings.threshold)
            return outcome.total_reward > bar if verdict is None else verdict

        for outcome in firsts:
            self.success_rate += (is_won(outcome) - self.success_rate) / len(self.recent)
        for one in played:
            for has_won in map(is_won, one.outcomes):
                one.entry.successes = _KEPT_WEIGHT * one.entry.successes + has_won
                one.entry.failures = _KEPT_WEIGHT * one.entry.failures + (not has_won)
        super().review(played)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"success_on_new_levels": self.success_rate}
