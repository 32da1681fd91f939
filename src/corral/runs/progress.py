"""How far a run has come. A checkpoint stores it whole."""

import math
import statistics
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from corral.data.rollout import Rollout
from corral.envs.engine.buffers import Episode
from corral.envs.engine.info_totals import MAX_NAMES
from corral.runs.auto_state import AutoState, Candidate
from corral.runs.config import Config
from corral.runs.evaluation import Evaluation, mean_infos, mean_metrics
from corral.runs.learning_curve import LearningCurve

PHASES = ("env", "acting", "update", "evaluation", "video", "logging")
_RECENT = 100
_GROWTH_BETWEEN_POINTS = 1.04
_OUR_NAMES = {
    "rollout": ("ep_rew_mean", "ep_len_mean", "reward_per_step", "restarts", "exploration_rate"),
    "eval": ("mean_reward", "std_reward", "mean_ep_length", "rating"),
}


@dataclass
class Progress:
    steps: int = 0
    goal: int = 0  # where the latest `learn` call was to end; an estimate if it follows the clock
    updates: int = 0
    episodes: int = 0
    restarts: int = 0
    best: float | None = None
    best_returns: list[float] = field(default_factory=list)  # of that evaluation's episodes
    evaluations_since_best: int = 0
    evaluated_at: int = 0
    evaluation_steps: int = 0  # about what the latest one took, over all its envs
    logged_at: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    recent: deque[Episode] = field(default_factory=lambda: deque(maxlen=_RECENT))
    unlogged_reward: float = 0.0
    reward_per_step: float | None = None  # between the last two log rows; all that an endless env has to show
    episode_cap: int | None = None  # where evaluations cut an endless env's episodes, and so what `best` is a sum over
    has_chosen_horizon: bool = False  # whether the user gave `total_steps`
    clock_seconds: float = 0.0  # of its time budgets: with start-up and callbacks, and without compiling
    goal_seconds: float | None = None  # where on that clock the latest `learn` call was to end, if it follows it
    other_seconds: float = 0.0  # the part of that clock that the schedules leave out: start-up, and other learners
    other_steps: int = 0  # likewise
    evaluation_seconds: float = 0.0  # what the latest one took
    return_at_best: float | None = None  # that of the training episodes, when `best` was set
    auto: AutoState | None = None
    curve: LearningCurve = field(default_factory=LearningCurve)  # of the training episodes, without challengers'
    scores: LearningCurve = field(default_factory=LearningCurve)  # of the evaluations that counted
    reward_range: list[float] | None = None  # the lowest and the highest so far, until they differ and one is positive
    info_names: list[str] = field(default_factory=list)  # that the logs have columns for
    recorded: dict[str, float] = field(default_factory=dict)  # by the user, for the next log row
    phase = ""  # the one being timed; no field, so not stored

    @property
    def elapsed(self) -> float:
        """Seconds spent on the run, over all its resumes."""
        return sum(self.seconds.values())

    @property
    def recent_return(self) -> float | None:
        return statistics.fmean(episode.total_reward for episode in self.recent) if self.recent else None

    @property
    def recent_length(self) -> float:
        return sum(episode.length for episode in self.recent) / max(len(self.recent), 1)

    @property
    def seconds_left(self) -> float | None:
        """Of the time budget, if the run has one."""
        return None if self.goal_seconds is None else max(self.goal_seconds - self.clock_seconds, 0.0)

    def length(self, config: Config) -> int:
        """The steps that default intervals divide. Further `learn` calls may go far past the horizon."""
        return max(config.total_steps or 0, self.goal)

    def schedule_position(self, config: Config) -> float:
        """How far the schedules have run, from 0 to 1: by the clock, or by steps."""
        if self.goal_seconds is None:
            return (self.steps - self.other_steps) / max((config.total_steps or 1) - self.other_steps, 1)
        return (self.clock_seconds - self.other_seconds) / max(self.goal_seconds - self.other_seconds, 1e-9)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the block's time to a phase, less whatever other phases gain meanwhile."""
        start, counted, outer, self.phase = time.perf_counter(), self.elapsed, self.phase, phase
        try:
            yield
        finally:
            self.phase = outer
            self.seconds[phase] += time.perf_counter() - start - (self.elapsed - counted)

    def add_rollout(self, rollout: Rollout, episodes: list[Episode]) -> None:
        self.updates += 1
        self.unlogged_reward += rollout.total_reward()
        seen = self.reward_range
        if not (seen and seen[0] < seen[1] > 0) and (rewards := rollout.extreme_rewards()):
            self.reward_range = [min(rewards + (seen or [])), max(rewards + (seen or []))]
        if episodes:
            self.episodes += len(episodes)
            if not (self.auto and self.auto.leader):
                self.curve.add(float(episode.total_reward) for episode in episodes)

    def add_evaluation(self, result: Evaluation) -> None:
        self.scores.add(result.returns)
        self.scores.close_point(self.steps, least_episodes=1)
        if self.best is None or result.score > self.best:
            self.best, self.best_returns, self.evaluations_since_best = result.score, result.returns, 0
            self.return_at_best = self.recent_return
        else:
            self.evaluations_since_best += 1

    def add_log_row(self) -> None:
        if self.steps > self.logged_at:
            self.reward_per_step = self.unlogged_reward / (self.steps - self.logged_at)
        self.logged_at, self.unlogged_reward = self.steps, 0.0
        if not self.curve.points or self.steps >= _GROWTH_BETWEEN_POINTS * self.curve.points[-1].steps:
            self.curve.close_point(self.steps)

    def switch_learner(self, learner: Candidate) -> None:
        """Its schedules leave out what the others have had, and so end with the budget."""
        assert self.auto
        self.auto.learner, self.auto.next_point, self.auto.next_verdict = learner, 0.0, 0.0
        self.other_steps, self.other_seconds = self.steps - learner.steps, self.clock_seconds - learner.seconds
        self.recent.clear()

    def forget_scores(self) -> None:
        self.best, self.evaluations_since_best = None, 0

    def forget_env(self) -> None:
        """What was seen of the former env says nothing about this one."""
        self.recent.clear()
        self.curve, self.scores, self.reward_range = LearningCurve(), LearningCurve(), None
        if self.auto:
            self.auto.survey = self.auto.leader = None

    def reason_to_stop(self, config: Config, score: float) -> str | None:
        """Which of `stop_reward` and `stop_plateau` is met, after an evaluation with that mean."""
        if config.stop_reward is not None and score >= config.stop_reward:
            measure = "rating" if len(config.sides or ()) > 1 else "return"
            return f"reached a {measure} of {config.stop_reward:g}"
        if config.stop_plateau and self.evaluations_since_best >= config.stop_plateau:
            return f"no better in {config.stop_plateau} evaluations"
        return None

    def metrics(self, keywords: Collection[str] = ()) -> dict[str, float]:
        """Under SB3's names, where it has them. `keywords` are the setting `info_keywords`."""
        metrics: dict[str, float] = {
            "time/total_timesteps": self.steps,
            "time/iterations": self.updates,
            "time/episodes": self.episodes,
            "time/time_elapsed": round(self.elapsed, 3),
            "time/fps": round(self.steps / max(self.elapsed, 1e-9)),
            **{f"time/{phase}_seconds": round(seconds, 3) for phase, seconds in self.seconds.items()},
        }
        if (mean := self.recent_return) is not None:
            infos = mean_infos(self.recent)
            metrics |= _of_env("rollout", mean_metrics(self.recent) | _last_values(infos, keywords))
            self.info_names = list(dict.fromkeys([*self.info_names, *infos]))[:MAX_NAMES]
            for kind in ("sum", "mean"):
                metrics |= {f"info_{kind}/{name}": infos[name][kind] for name in self.info_names if name in infos}
            metrics["rollout/ep_rew_mean"] = mean
            metrics["rollout/ep_len_mean"] = self.recent_length
        if self.reward_per_step is not None:
            metrics["rollout/reward_per_step"] = self.reward_per_step
        if self.auto and self.auto.survey and self.auto.learner:
            metrics["auto/learner"] = self.auto.tried.index(self.auto.learner.name)
        return metrics | ({"rollout/restarts": self.restarts} if self.restarts else {})

    def to_data(self) -> dict[str, Any]:
        """Its entry in a checkpoint's header."""
        recent = [[int(env), float(total), int(length), *more] for env, total, length, *more in self.recent]
        return {"progress": {**asdict(replace(self, recent=deque())), "recent": recent}}

    @classmethod
    def from_data(cls, header: dict[str, Any]) -> "Progress":
        data = header["progress"]
        recent = deque(map(Episode.from_json, data["recent"]), maxlen=_RECENT)
        curves = {name: LearningCurve.from_data(data.get(name, {})) for name in ("curve", "scores")}
        return cls(**{**data, **curves, "recent": recent, "auto": AutoState.from_data(data.get("auto"))})


def evaluation_metrics(result: Evaluation, keywords: Collection[str] = ()) -> dict[str, float]:
    spread = {
        "mean_reward": result.mean,
        "std_reward": result.std,
        "mean_ep_length": statistics.fmean(result.lengths),
    }
    spread |= {} if result.rating is None else {"rating": result.rating}
    of_env = _of_env("eval", result.metrics | _last_values(result.info, keywords))
    return of_env | {f"eval/{name}": value for name, value in spread.items()}


def _last_values(infos: dict[str, dict[str, float]], keywords: Collection[str]) -> dict[str, float]:
    return {name: infos[name]["last"] for name in keywords if name in infos}


def _of_env(group: str, metrics: dict[str, float]) -> dict[str, float]:
    """An env's own metrics under that group. One that has the name of a column of Corral's gets the prefix `env_`."""
    return {f"{group}/{'env_' if name in _OUR_NAMES[group] else ''}{name}": value for name, value in metrics.items()}


def next_due(every: int | None, last: int) -> float:
    """The first step count for which `is_due` holds."""
    return (last // every + 1) * every if every else math.inf


def is_due(every: int, last: int, now: int) -> bool:
    """Whether a multiple of `every` lies after `last` and up to `now`. An interval of 0 is never due."""
    return every > 0 and now // every > last // every
