"""The evaluations within a `learn` call: when they are due, how long they may take, and which policy is the best."""

import math
from collections.abc import Callable
from contextlib import nullcontext

from corral.core import clock
from corral.data.collector import RolloutAbandonedError
from corral.envs.adapters.tensors import tensor_device
from corral.runs.agent import Agent
from corral.runs.evaluation import Evaluation
from corral.runs.opening import SHARED
from corral.runs.progress import Progress, is_due, next_due
from corral.runs.recording import Recording
from corral.runs.storage.records import Records
from corral.training import endless
from corral.training.evaluator import Evaluator
from corral.training.time_budget import TimeBudget

_GUESSED_LENGTH = 200  # the most that is assumed of episodes, until one has ended
_EPISODES_BETWEEN_BORROWINGS = 4  # for each env of a tensor simulator, since an evaluation cuts off its episodes
_TIMES_THE_TRAINING_LENGTH = 4  # before which a time budget cuts no episode


class PeriodicEvaluation:
    """
    Args:
        evaluator: Plays the episodes.
        progress: The run's counters, with its best score.
        records: Writes to the run folder, if there is one.
        has_listeners: Whether any callback other than the progress bar could use an evaluation.
    """

    def __init__(self, evaluator: Evaluator, progress: Progress, records: Records | None, has_listeners: bool) -> None:
        self.evaluator, self.progress, self.records, self.has_listeners = evaluator, progress, records, has_listeners
        self.collected, self.collecting_seconds = 0, 0.0  # by the loop, which says what an evaluation's step may cost
        self.begin(TimeBudget(is_cap=True))

    def begin(self, budget: TimeBudget) -> None:
        """A `learn` call starts."""
        self.budget, self._evaluated_at = budget, clock.now()

    @property
    def agent(self) -> Agent:
        return self.evaluator.agent

    @property
    def is_on(self) -> bool:
        """By default only if something would use the score."""
        config = self.agent.config
        if config.eval_every is not None:
            return config.eval_every > 0
        if self.progress.auto and self.progress.auto.survey:  # scores decide its trials, with a run folder or without
            return True
        return bool(self.records or self.has_listeners or config.stop_reward is not None or config.stop_plateau)

    @property
    def _interval(self) -> int:
        config = self.agent.config
        length = self.progress.length(config)
        return config.eval_every or max(length // 10, min(length, 10_000))

    def next_step(self) -> float:
        """The step count at which one is next due, unless they follow the clock."""
        progress, is_default = self.progress, self.agent.config.eval_every is None
        if not self.is_on or (is_default and not self.budget.is_cap):
            return math.inf
        # An untrained policy may run to the time limit, and a short run would then be nearly all evaluation.
        earliest = progress.evaluated_at + progress.evaluation_steps if is_default else 0
        return max(next_due(self._interval, progress.evaluated_at), earliest)

    @property
    def _seconds_per_length(self) -> float:
        """What it takes for all the episodes to be one step longer."""
        return self.evaluator.envs_that_step() * self.collecting_seconds / max(self.collected, 1)

    def expected_seconds(self) -> float:
        """What the latest one took, or more if the training episodes say so. The first also opens its envs."""
        progress = self.progress
        length = progress.recent_length or min(progress.steps / self.agent.envs.num_envs, _GUESSED_LENGTH)
        return max(progress.evaluation_seconds, length * self._seconds_per_length) + self.evaluator.seconds_to_open

    def recurring_seconds(self) -> float:
        """What each further one costs. Its envs open only once, and the last evaluation would need them in any case."""
        expected = self.expected_seconds()
        return expected - self.evaluator.seconds_to_open if expected <= self.budget.longest_evaluation else math.inf

    def is_due(self, is_last: bool) -> bool:
        """`is_last` says that the `learn` call ends with this update."""
        progress, budget = self.progress, self.budget
        if not self.is_on:
            return False
        if not budget.is_cap and is_last:
            return self.expected_seconds() < min(budget.left + budget.overrun, budget.longest_evaluation)
        if not budget.is_cap and self.agent.config.eval_every is None:
            if not progress.recent and budget.left > budget.seconds / 2:  # nothing says yet what it would take
                return False
            return budget.is_evaluation_due(clock.now() - self._evaluated_at, self.recurring_seconds())
        if not is_last:
            return progress.steps >= self.next_step()
        # Once there is a best policy, the last one must get its chance to replace it.
        has_best = progress.best is not None or (self.records is not None and self.records.has_best)
        return has_best or is_due(self._interval, progress.evaluated_at, progress.steps)

    def abandoning(self, is_interrupted: Callable[[], bool]) -> Callable[[], None]:
        """What an evaluation that starts now calls after each step. It raises after a signal, or for lack of time."""
        budget, deadline = self.budget, math.inf
        if not budget.is_cap:
            allowed = budget.longest_evaluation if self.agent.config.eval_every is None else math.inf
            deadline = clock.now() + min(allowed, budget.left + budget.overrun)

        def after_step() -> None:
            if is_interrupted() or clock.now() > deadline:
                raise RolloutAbandonedError

        return after_step

    def play(self, after_step: Callable[[], None], records_steps: bool) -> tuple[Evaluation | None, Recording | None]:
        """Neither if it was abandoned."""
        progress, started, opening_before = self.progress, clock.now(), self.evaluator.opening_seconds
        try:
            with progress.timing("evaluation"):
                with self.evaluator.recording() if records_steps else nullcontext() as recording:
                    result = self._score(after_step)
                self.agent.curriculum_hook.after_evaluation(result.returns, after_step)
        except RolloutAbandonedError:
            return None, None
        finally:
            self._evaluated_at = clock.now()
            progress.evaluation_seconds = self._evaluated_at - started - self.evaluator.opening_seconds + opening_before
        return result, recording

    def record(self, result: Evaluation, counts: bool) -> None:
        """If it `counts`, the policy may become the best."""
        progress = self.progress
        episodes = len(result.lengths)
        if tensor_device(self.agent.envs) and self.evaluator.borrows:
            episodes = _EPISODES_BETWEEN_BORROWINGS * self.evaluator.envs_that_step()
        progress.evaluated_at, progress.evaluation_steps = progress.steps, max(result.lengths) * episodes
        if counts:
            progress.add_evaluation(result)
            self.agent.note_evaluation(result)
            if self.records:
                self.records.save_if_best(result.score)

    def record_unscored(self) -> None:
        """Where the last policy could not be scored in time, it counts as the best unless training has got worse."""
        progress = self.progress
        now, then = progress.recent_return, progress.return_at_best
        is_worse = progress.best is not None and now is not None and then is not None and now <= then
        if self.is_on and progress.evaluated_at < progress.steps and not is_worse:
            progress.forget_scores()
            if self.records:
                self.records.save_if_best(None)

    def _score(self, after_step: Callable[[], None]) -> Evaluation:
        """Episodes are played whole, unless nothing has shown yet that they ever end."""
        progress, cap = self.progress, self._episode_cap(after_step)
        result = self.evaluator.run_capped(cap or self._longest_episode(), after_step)
        if cap and result.cut_short < len(result.returns):
            cap = None
            if result.cut_short:
                result = self.evaluator.run_capped(None, after_step)
        if progress.episode_cap and not cap:  # returns of cut episodes cannot be compared with those of whole ones
            progress.forget_scores()
            progress.scores.points.clear()
            if self.records:
                self.records.best_score = None
        progress.episode_cap = cap
        return result

    @property
    def _plays_training_task(self) -> bool:
        config = self.agent.config
        return config.eval_env in (None, SHARED) and not config.eval_env_kwargs and config.stop_reward is None

    def _longest_episode(self) -> int | None:
        """Without a time limit, a greedy policy may go round in circles. A time budget cannot wait for that."""
        if self.budget.is_cap or not (self.progress.recent and self._plays_training_task):
            return None
        if endless.declares_an_end(self.agent.envs):
            return None
        affordable = self.budget.usual_evaluation / max(self._seconds_per_length, 1e-9)
        return math.ceil(max(affordable, _TIMES_THE_TRAINING_LENGTH * self.progress.recent_length))

    def _episode_cap(self, after_step: Callable[[], None]) -> int | None:
        """The length at which to cut episodes, if they may never end. It stays fixed, so that scores compare."""
        progress = self.progress
        if progress.episodes or not self._plays_training_task:
            return None
        if progress.episode_cap or progress.best is not None:
            return progress.episode_cap
        if endless.declares_an_end(self.agent.envs):
            return None
        trial = endless.trial_length(self._interval)
        is_longer_than_seen = trial > progress.steps // self.agent.envs.num_envs
        if is_longer_than_seen and self.evaluator.ends_within(trial, after_step):
            return None
        return endless.affordable_cap(self._interval, self.agent.config.eval_episodes)
