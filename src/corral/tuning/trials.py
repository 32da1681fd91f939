"""What is known of each trial, and the judgements made from it: pruning, the winner and the Pareto front."""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from corral.core.credentials import scrubbed
from corral.core.settings import Settings
from corral.core.text import printable

CHECKS = (1 / 3, 2 / 3)  # the fractions of a trial at which it is compared with others
_FEWEST_RIVALS = 4

Outcome = Literal["complete", "pruned", "failed", "unfit"]
Measure = Annotated[float, Field(gt=-1e100, lt=1e100)]


class Point(Settings):
    """One evaluation, and the training that went before it."""

    score: Measure
    seconds: Measure
    steps: int


class Result(Settings):
    outcome: Outcome
    checks: list[Point] = []
    last: Point | None = None
    error: str = ""
    repeat_of: int | None = None
    """The trial that had the same settings, and whose result this is."""

    @field_validator("error")
    @classmethod
    def _without_credentials(cls, text: str) -> str:
        return scrubbed(text)

    @property
    def score(self) -> float | None:
        """Only a complete training has one."""
        return self.last.score if self.last and self.outcome == "complete" else None

    @property
    def cause(self) -> str:
        return printable(self.error.partition("\n")[0])


@dataclass(frozen=True)
class Trial:
    number: int
    settings: dict[str, Any]
    result: Result

    @property
    def was_trained(self) -> bool:
        return self.result.repeat_of is None and self.result.outcome in ("complete", "pruned", "failed")

    @property
    def last(self) -> Point:
        assert self.result.last
        return self.result.last


def key_of(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def is_weak(checks: Sequence[Point], others: Iterable[Sequence[Point]], weigh_time: bool) -> bool:
    """Whether the latest check is below the median of the other trials at the same check.

    Where time counts, only those that got there no later are rivals, so a quick trial may have a modest score.
    """
    index, own = len(checks) - 1, checks[-1]
    rivals = [other[index] for other in others if len(other) > index]
    scores = [rival.score for rival in rivals if not weigh_time or rival.seconds <= own.seconds]
    return len(scores) >= _FEWEST_RIVALS and own.score < statistics.median(scores)


def complete(trials: Iterable[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.was_trained and trial.result.score is not None]


def pareto_front(trials: Iterable[Trial]) -> list[Trial]:
    """The trials that no other beats in both score and time, the quickest first."""
    front: list[Trial] = []
    for trial in sorted(complete(trials), key=lambda trial: (trial.last.seconds, -trial.last.score)):
        if not front or trial.last.score > front[-1].last.score:
            front.append(trial)
    return front


def winner(trials: Iterable[Trial], weigh_time: bool) -> Trial | None:
    """The highest score. Of equals the quickest where time counts, and otherwise the one that learned soonest."""

    def merit(trial: Trial) -> tuple[float, float]:
        early = sum(check.score for check in trial.result.checks)
        return trial.last.score, -trial.last.seconds if weigh_time else early

    return max(complete(trials), key=merit, default=None)
