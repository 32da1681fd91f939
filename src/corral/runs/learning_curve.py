"""Returns over the steps of a run or of one learner, and whether they still rise."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from corral.core.errors import InputError

_LEAST_EPISODES = 8  # in a point
_MOST_POINTS = 201  # odd, so that those between the first and the last make pairs
_LEVELLED_BELOW = 0.15  # the share of the rise so far that the rest of the budget is expected to add

Trend = Literal["rising", "levelled", "flat"]


@dataclass
class Returns:
    """The sums that give the mean of some episodes' returns, and its standard error."""

    steps: int = 0  # when the last of them ended
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    @classmethod
    def pooled(cls, parts: Iterable["Returns"]) -> "Returns":
        steps, counts, totals, squares = zip(*((one.steps, one.count, one.total, one.squares) for one in parts))  # noqa: B905
        return cls(max(steps), sum(counts), sum(totals), sum(squares))

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def error(self) -> float:
        """With a floor, since rounding alone must not look like a rise."""
        return max(math.sqrt(max(self.squares / self.count - self.mean**2, 0) / self.count), 1e-6 * abs(self.mean))


@dataclass
class LearningCurve:
    points: list[Returns] = field(default_factory=list)
    latest: Returns = field(default_factory=Returns)  # not yet a point

    @classmethod
    def from_data(cls, data: Any) -> "LearningCurve":
        try:
            return TypeAdapter(cls).validate_python(data)
        except ValidationError as error:
            raise InputError(f"The checkpoint's learning curve is damaged: {error.errors()[0]['msg']}.") from None

    def add(self, returns: Iterable[float]) -> None:
        for value in returns:
            self.latest.count += 1
            self.latest.total += value
            self.latest.squares += value * value

    def close_point(self, steps: int, least_episodes: int = _LEAST_EPISODES) -> bool:
        """Make a point of the latest episodes, if they are enough."""
        if self.latest.count < least_episodes:
            return False
        self.latest.steps = steps
        self.points.append(self.latest)
        self.latest = Returns()
        if len(self.points) > _MOST_POINTS:  # checkpoints store them
            self.points[1:-1] = map(Returns.pooled, zip(self.points[1:-1:2], self.points[2:-1:2], strict=True))
        return True

    def around(self, share: float) -> Returns:
        """The episodes shortly before that share of the steps, or else those nearest to it."""
        steps = share * self.points[-1].steps
        near = [point for point in self.points if 0.8 * steps < point.steps <= steps]
        return Returns.pooled(near or [min(self.points, key=lambda point: abs(point.steps - steps))])

    def peak(self) -> Returns:
        """The point that is most surely high, so that a few lucky episodes do not make one."""
        return max(self.points, key=lambda point: point.mean - 2 * point.error)

    @property
    def gain(self) -> float:
        """What the latest doubling of the steps has brought."""
        return self.around(1).mean - self.around(0.5).mean if self.points else 0.0

    def trend(self, doublings: float) -> Trend:
        """In doubt it is `rising`. `doublings` is how often the steps can still double."""
        if len(self.points) < 3:
            return "rising"
        first, middle, last = self.points[0], self.around(0.5), self.around(1)
        top, noise = max(middle, last, key=lambda returns: returns.mean), math.hypot(middle.error, last.error)
        if (rise := top.mean - first.mean) <= 3 * math.hypot(first.error, top.error):
            return "rising" if self.gain > 2 * noise else "flat"
        return "levelled" if doublings * (self.gain + noise) < _LEVELLED_BELOW * rise else "rising"
