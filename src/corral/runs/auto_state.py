"""What `algo=auto` has found out and chosen so far. It is part of `Progress`, so checkpoints store its fields."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from corral.algorithms.proposals import Survey
from corral.algorithms.registry import AUTO, LEARNER_SETTINGS
from corral.core.errors import InputError
from corral.nn.settings import WHEN_NOT_STORED
from corral.runs.learning_curve import LearningCurve


@dataclass
class Candidate:
    """One way to learn the task."""

    name: str
    chosen: dict[str, Any]  # `algo`, and the settings that replace its defaults
    reasons: list[str]  # lines for the plan
    patience: int = 0  # as in `Proposal`
    settings: dict[str, Any] = field(default_factory=dict)  # with the defaults, which a later version may change
    curve: LearningCurve = field(default_factory=LearningCurve)
    steps: int = 0  # its own, when it was set aside
    seconds: float = 0.0


@dataclass
class AutoState:
    given: list[str]  # the names of the user's own settings
    learner: Candidate | None = None  # the one in training; None until the budget is known
    survey: Survey | None = None  # None where there is nothing else to try
    leader: Candidate | None = None  # set aside while the learner is on trial
    leader_step: int = 0  # the run's step at that moment, which names its file
    tried: list[str] = field(default_factory=list)  # the candidates' names
    budget: float = 0.0  # in seconds or steps
    next_point: float = 0.0  # the learner's share of that from which its curve takes the next point
    next_verdict: float = 0.0  # and from which it may be judged again
    events: list[str] = field(default_factory=list)  # a line for each change of learner

    @staticmethod
    def from_data(data: Any) -> "AutoState | None":
        try:
            return None if data is None else TypeAdapter(AutoState).validate_python(data)
        except ValidationError as error:
            raise InputError(f"The checkpoint's record of algo=auto is damaged: {error.errors()[0]['msg']}.") from None

    def describe(self) -> list[tuple[str, str]]:
        """Its rows of the plan."""
        first, *more = self.learner.reasons if self.learner else ["will choose at the first learn call"]
        if self.leader:
            more.append(f"on trial against {self.leader.name}, which is set aside")
        return [(AUTO, first), *(("", line) for line in more)]

    def without_stand_in(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings for `config.yaml` until a learner is chosen."""
        undecided = {"n_envs", "preset", *LEARNER_SETTINGS} - {*self.given, *WHEN_NOT_STORED}
        return {name: value for name, value in settings.items() if name not in undecided} | {"algo": AUTO}
