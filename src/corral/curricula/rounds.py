"""A round, in which each of some levels is played by its share of the envs, and the agent's scores in it."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from corral.core.spaces import Array
from corral.curricula.space import shares
from corral.data.rollout import Rollout
from corral.envs.engine.buffers import Episode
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
    played_in: int = 0  # a round's number
    trained_at: int | None = None  # the step at which the agent first learned from it

    @property
    def reward(self) -> float:
        return statistics.fmean(self.returns)

    def child(self, level: str) -> "Entry":
        return Entry(level, self.id, self.generation + 1)


@dataclass(frozen=True)
class Round:
    entries: list[Entry]
    learns: bool  # otherwise the levels are only tried, with no update


def positive_value_loss(rollout: Rollout, rewards: Array, gamma: float, gae_lambda: float) -> Array:
    """For each env, the sum over steps of max(A, 0), with A from GAE: how much better it did than it expected.

    Its mean estimates regret (Jiang et al. 2021, arXiv:2110.02439). `rewards` are in the critic's units.
    """
    advantages, ends = np.empty_like(rewards), (rollout.terminated, rollout.truncated, rollout.valid)
    generalized_advantages(advantages, rewards, rollout.values, rollout.final_values, *ends, gamma, gae_lambda)
    return np.asarray(advantages.clip(min=0).sum(axis=0))


@dataclass
class RoundStatistics:
    """One value for each env. Only an env's first episode counts: the round's end would cut off the long ones."""

    episodes: list[Episode | None]
    rewards: Array  # their sum stands in for an episode that has not ended
    value_loss: Array
    valid_steps: Array
    steps: int = 0

    @classmethod
    def blank(cls, envs: int) -> Self:
        return cls([None] * envs, np.zeros(envs), np.zeros(envs), np.zeros(envs, int))

    def add(self, rollout: Rollout, episodes: Iterable[Episode], value_loss: Array | None) -> None:
        for episode in episodes:
            self.episodes[episode.env] = self.episodes[episode.env] or episode
        self.rewards += rollout.rewards.sum(axis=0, where=rollout.valid)
        self.value_loss += 0 if value_loss is None else value_loss
        self.valid_steps += rollout.valid.sum(axis=0)
        self.steps += rollout.steps

    def score(self, entries: list[Entry], with_regret: bool) -> None:
        pairs = zip(self.episodes, self.rewards.tolist(), strict=True)
        returns = [episode.total_reward if episode else so_far for episode, so_far in pairs]
        losses, steps = self.value_loss.tolist(), self.valid_steps.tolist()
        for entry, rows in zip(entries, shares(len(returns), len(entries)), strict=True):
            own = slice(rows.start, rows.stop)
            entry.returns = returns[own]
            entry.regret = sum(losses[own]) / max(sum(steps[own]), 1) if with_regret else None

    def to_data(self) -> dict[str, Any]:
        return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in vars(self).items()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        episodes = [Episode.from_json(fields) if fields else None for fields in data["episodes"]]
        rewards, value_loss, valid_steps = (np.array(data[name]) for name in ("rewards", "value_loss", "valid_steps"))
        return cls(episodes, rewards, value_loss, valid_steps, data["steps"])
