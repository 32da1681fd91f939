"""The training loop: collect, update, evaluate, log and save, until the goal or a reason to stop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from corral.collect.collector import RolloutAbandonedError
from corral.core.errors import SimulatorError
from corral.runs.agent import Agent
from corral.runs.evaluation import Evaluation
from corral.runs.evaluator import Evaluator
from corral.runs.progress import Progress, evaluation_metrics, is_due
from corral.runs.storage.records import Records

_SECONDS_TO_FINISH_A_ROLLOUT = 5  # after a signal or the time limit


class Loop:
    def __init__(
        self,
        agent: Agent,
        evaluator: Evaluator,
        progress: Progress,
        records: Records | None,
        emit: Callable[..., None],
        has_listeners: bool,
    ) -> None:
        """`emit` calls a hook of every callback. `has_listeners` says whether any does more than display."""
        self.agent, self.evaluator, self.progress, self.records = agent, evaluator, progress, records
        self.emit, self.has_listeners = emit, has_listeners
        self.stop_reason: str | None = None
        self._restarts = agent.envs.restarts  # those that `progress` has counted

    def run(self) -> None:
        """Train up to `progress.goal`."""
        records, collector = self.records, self.agent.collector
        deadline = time.monotonic() + (self.agent.config.time_limit or math.inf)
        collector.deadline = deadline + _SECONDS_TO_FINISH_A_ROLLOUT
        try:
            if records and not records.has_saved:  # so that the goal outlasts a kill
                records.save()
            while not self._is_finished:
                self._iterate(deadline)
            if records:
                records.save()
        except BaseException as error:
            self.stop_reason = "failed" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            collector.deadline = math.inf

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def interrupt(self) -> None:
        self.stop_reason = "interrupted"
        self.agent.collector.deadline = time.monotonic() + _SECONDS_TO_FINISH_A_ROLLOUT

    def in_simulator(self) -> bool:
        """Whether the loop is collecting or evaluating, where it can be broken off with the weights sound."""
        return self.progress.phase in ("acting", "evaluation")

    @property
    def _is_finished(self) -> bool:
        return self.progress.steps >= self.progress.goal or self.stop_reason is not None

    @property
    def _length(self) -> int:
        """The steps that default intervals divide. Further `learn` calls may go far past the horizon."""
        return max(self.agent.config.total_steps or 0, self.progress.goal)

    def _iterate(self, deadline: float) -> None:
        agent, progress, envs = self.agent, self.progress, self.agent.envs
        try:
            with self._saving_on(SimulatorError, KeyboardInterrupt, SystemExit), progress.timing("acting"):
                collected = agent.collect()
                progress.seconds["env"] += agent.collector.pop_env_seconds()
        except RolloutAbandonedError:
            self.stop("time limit")
            return
        with progress.timing("update"):
            trained = agent.update(progress.steps / (agent.config.total_steps or 1))
        progress.steps = agent.policy.steps = progress.steps + collected
        trained |= agent.learner.explore(progress.steps / (agent.config.total_steps or 1))
        progress.updates += 1
        progress.restarts += envs.restarts - self._restarts
        self._restarts = envs.restarts
        episodes = envs.pop_episodes()
        progress.episodes += len(episodes)
        if self.records:
            self.records.logs.add_episodes(episodes, progress.elapsed)

        with self._saving_on(BaseException):
            progress.recent.extend(agent.teacher.review(episodes))
            self.emit("on_update")
            if time.monotonic() > deadline:
                self.stop("time limit")
            result = self._evaluate() if self._is_evaluation_due() else None
            self._log_if_due(trained, result)
        if self.records:
            self.records.save_if_due()

    @contextmanager
    def _saving_on(self, *failures: type[BaseException]) -> Iterator[None]:
        """Keep what was learned before a failure that leaves the weights sound."""
        try:
            yield
        except failures:
            if self.records:
                self.records.rescue()
            raise

    def _is_evaluation_due(self) -> bool:
        config, progress, every = self.agent.config, self.progress, self.agent.config.eval_every
        if every is None:
            is_used = self.records or self.has_listeners or config.stop_reward is not None or config.stop_plateau
            every = max(self._length // 10, min(self._length, 10_000)) if is_used else 0
            # An untrained policy may dawdle to the time limit, and a short run would then be nearly all evaluation.
            if progress.steps - progress.evaluated_at < progress.evaluation_steps and not self._is_finished:
                return False
        if not every or self.stop_reason == "interrupted":
            return False
        # Once there is a best policy, the last one must get its chance to replace it.
        has_best = progress.best is not None or (self.records is not None and self.records.has_best)
        return is_due(every, progress.evaluated_at, progress.steps) or (self._is_finished and has_best)

    def _evaluate(self) -> Evaluation | None:
        config, progress = self.agent.config, self.progress
        try:
            with progress.timing("evaluation"):
                result = self.evaluator.run(config.eval_episodes, config.eval_deterministic, self._leave_if_interrupted)
                self.agent.teacher.examine(result.returns, self._leave_if_interrupted)
        except RolloutAbandonedError:
            return None
        progress.add_evaluation(result.mean)
        progress.evaluation_steps = max(result.lengths) * len(result.lengths)
        if self.records:
            self.records.save_if_best(result.mean)
        if reason := progress.reason_to_stop(config, result.mean):
            self.stop(reason)
        self.emit("on_evaluation", result)
        return result

    def _leave_if_interrupted(self) -> None:
        if self.stop_reason == "interrupted" and time.monotonic() > self.agent.collector.deadline:
            raise RolloutAbandonedError

    def _log_if_due(self, trained: Mapping[str, float], result: Evaluation | None) -> None:
        progress = self.progress
        every = self.agent.config.log_every or max(1, self._length // 1000, min(self._length // 50, 2048))
        if not (result or self._is_finished or is_due(every, progress.logged_at, progress.steps)):
            return
        with progress.timing("logging"):
            progress.logged_at = progress.steps
            metrics = progress.metrics() | {
                name if "/" in name else f"train/{name}": value for name, value in trained.items()
            }
            metrics |= self.agent.teacher.metrics() | (evaluation_metrics(result) if result else {})
            if self.records:
                self.records.logs.add_row(metrics)
            self.emit("on_log", metrics)
