"""The time that a `learn` call has, and what still fits into it."""

import math
import time

from corral.core import clock
from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.settings import parse_seconds
from corral.runs.agent import Agent
from corral.runs.config import Config
from corral.runs.progress import Progress

SECONDS_TO_FINISH = 5.0  # for a rollout that is under way at a signal or at the time limit
_OVERRUN = 0.04  # the share by which work under way may exceed a budget
_EVALUATIONS = 10  # at most, by default
_EVALUATION_SHARE = 0.1  # of the time, for all default evaluations
_LONGEST_EVALUATION = 0.15  # the share for any one of them
_LONGEST_VERDICT = 0.08  # and for one by which `algo=auto` would start a trial
_SECONDS_AROUND_A_COMMAND = 1.0
_FEW_ROLLOUTS = 10
_MARGIN = 1.2  # on the expected length of the last evaluation


class TimeBudget:
    """Seconds on `corral.core.clock`.

    Args:
        seconds: How many there are.
        started: Since when, if not from now.
        is_cap: Whether they only cut short a run that counts steps. Otherwise the run uses them all.
    """

    def __init__(self, seconds: float = math.inf, started: float | None = None, is_cap: bool = False) -> None:
        self.seconds, self.is_cap = seconds, is_cap
        self.started = clock.now() if started is None else started

    @classmethod
    def of_command(cls, seconds: float, started: float, is_cap: bool = False) -> "TimeBudget":
        """With room for what a command cannot time: Python's own start, the report, and the end of the process."""
        return cls(seconds, started - min(_SECONDS_AROUND_A_COMMAND, _OVERRUN * seconds), is_cap)

    @property
    def left(self) -> float:
        return self.started + self.seconds - clock.now()

    @property
    def overrun(self) -> float:
        """How long after the end a rollout or an evaluation is abandoned."""
        return SECONDS_TO_FINISH if self.is_cap else min(_OVERRUN * self.seconds, SECONDS_TO_FINISH)

    @property
    def end(self) -> float:
        """That moment."""
        return self.started + self.seconds + self.overrun

    @property
    def deadline(self) -> float:
        """The same on the monotonic clock, which collectors read. Compiling moves it."""
        return time.monotonic() + self.left + self.overrun

    @property
    def longest_evaluation(self) -> float:
        return _LONGEST_EVALUATION * self.seconds

    @property
    def usual_evaluation(self) -> float:
        return _EVALUATION_SHARE / _EVALUATIONS * self.seconds

    def left_for_training(self, evaluation_seconds: float, saving_seconds: float) -> float:
        """What remains beside the last save and the last evaluation, if that is affordable at all."""
        is_affordable = evaluation_seconds <= self.longest_evaluation
        return self.left - saving_seconds - (_MARGIN * evaluation_seconds if is_affordable else 0)

    def affords_trials(self, evaluation_seconds: float) -> bool:
        """Whether there is time for the further evaluations by which `algo=auto` compares learners."""
        return evaluation_seconds <= _LONGEST_VERDICT * self.seconds

    def is_evaluation_due(self, since_last: float, evaluation_seconds: float) -> bool:
        """Whether one is due in mid-run, by the seconds since the last and those that it is expected to take."""
        interval = max(self.seconds / _EVALUATIONS, evaluation_seconds / _EVALUATION_SHARE)
        return since_last >= interval and self.left > interval / 2


def budget_for(steps: int | float | None, duration: float | str | TimeBudget | None, config: Config) -> TimeBudget:
    """From the arguments of `Trainer.learn`, which it checks."""
    if isinstance(steps, str):
        raise InputError(f"learn takes a number of steps, not {steps!r}. For a time, write learn(time={steps!r}).")
    if steps is not None and not 0 <= steps < math.inf:
        raise InputError(f"learn takes a number of steps that is not negative, not {steps!r}.")
    if steps is None and duration is None and (duration := config.total_time) is None:
        raise InputError('Tell learn how long to train, as in learn(100_000) or learn(time="5m").')
    if isinstance(duration, TimeBudget):
        return duration
    seconds = math.inf if duration is None else parse_seconds(duration, "time")
    return TimeBudget(min(seconds, config.time_limit or math.inf), is_cap=steps is not None)


def say_if_too_short(agent: Agent, progress: Progress) -> None:
    """For a `learn` call that the time has ended."""
    rollout = agent.rollout.valid.size
    advice = "" if progress.auto else " With algo=auto, the settings would follow the time."
    if not agent.algorithm.gradient_steps:
        needed = agent.algorithm.idle_steps() + rollout
        notice(f"The time was too short to learn anything: an update needs up to {needed:,} more steps.{advice}")
    elif progress.updates < _FEW_ROLLOUTS:
        notice(f"The time was too short to learn much: {progress.updates} rollout(s) of {rollout:,} steps.{advice}")
