"""Earlier selves to play against, and Elo ratings on which random play is 0."""

import bisect
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from corral.algorithms.base import Groups
from corral.core.spaces import Array
from corral.nn.lineup import Lineup
from corral.nn.weights import from_arrays, to_arrays

_SIZE = 32
_RATED_OPPONENTS = 3


class EarlierSelf(NamedTuple):
    number: int  # how many came before it
    weights: dict[str, dict[str, Array]]  # by the name of each policy
    rating: float | None  # where it was kept at an evaluation


class OpponentPool:
    """It thins out evenly when it is full, so it spans the whole run."""

    def __init__(self, lineup: Lineup) -> None:
        self.lineup, self.members, self._added = lineup, list[EarlierSelf](), 0

    def add(self, rating: float | None = None) -> None:
        """Keep the policies as they are now."""
        policies = self.lineup.policies.items()
        weights = {name: {key: array.copy() for key, array in to_arrays(policy).items()} for name, policy in policies}
        self.members.append(EarlierSelf(self._added, weights, rating))
        self._added += 1
        if len(self.members) > _SIZE:
            numbers = np.array([member.number for member in self.members])
            is_rated = np.array([member.rating is not None for member in self.members[1:-1]])
            del self.members[1 + int(((numbers[2:] - numbers[:-2]) * (1 + is_rated)).argmin())]

    def new_stand_in(self) -> Lineup:
        """Policies on the CPU that `load` can give a member's weights."""
        lineup = copy.deepcopy(self.lineup)
        for policy in lineup.policies.values():
            policy.cpu()
        return lineup

    def load(self, member: EarlierSelf, stand_in: Lineup) -> None:
        for name, policy in stand_in.policies.items():
            from_arrays(policy, member.weights[name])

    def yardsticks(self) -> list[EarlierSelf]:
        """The latest rated member, and some from all over the run."""
        rated = [member for member in self.members if member.rating is not None]
        chosen = np.linspace(len(rated) - 1, 0, _RATED_OPPONENTS, endpoint=False).round().astype(int)
        return [rated[index] for index in sorted(set(chosen.tolist()))] if rated else []

    def state(self) -> tuple[dict[str, Any], Groups]:
        header = {"added": self._added, "members": [[member.number, member.rating] for member in self.members]}
        return header, {
            f"pool.{member.number}.{index}": arrays
            for member in self.members
            for index, arrays in enumerate(member.weights.values())
        }

    def restore(self, header: Mapping[str, Any], groups: Groups) -> None:
        names = list(enumerate(self.lineup.policies))
        self._added = header["added"]
        self.members = [
            EarlierSelf(number, {name: groups[f"pool.{number}.{index}"] for index, name in names}, rating)
            for number, rating in header["members"]
        ]


def elo_rating(results: Sequence[tuple[float, float, int]]) -> float:
    """The most likely rating, from each opponent's rating, the share of points won against it, and the games played.

    One more drawn game against each keeps it finite after nothing but wins.
    """

    def surplus(rating: float) -> float:
        expected = (1 / (1 + 10 ** np.clip((other - rating) / 400, -30, 30)) for other, _, _ in results)
        return math.fsum(
            share * games + 0.5 - (games + 1) * one for (_, share, games), one in zip(results, expected, strict=True)
        )

    others = [round(other) for other, _, _ in results]
    ratings = range(min(others) - 5000, max(others) + 5000)
    return float(ratings[bisect.bisect_left(ratings, 0.0, key=lambda rating: -surplus(rating))])
