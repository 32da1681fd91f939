"""The training loop: collect, update, evaluate, log and save, until the goal or a reason to stop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from corral.core import clock
from corral.core.errors import SimulatorError, TrainingError
from corral.data.collector import RolloutAbandonedError
from corral.envs.engine.buffers import Episode
from corral.runs.agent import Agent
from corral.runs.evaluation import Evaluation
from corral.runs.faults.watchdog import Watchdog
from corral.runs.progress import Progress, evaluation_metrics, is_due, next_due
from corral.runs.storage.records import Records
from corral.training.auto.trials import Trials
from corral.training.cloning import clone
from corral.training.diagnosing import Diagnosis
from corral.training.time_budget import SECONDS_TO_FINISH, TimeBudget

_SECONDS_BETWEEN_PAUSES = 0.025  # in which cheap rounds follow each other without a look at what else is due
_CLONING_SHARE = 0.25  # of the time, at most, where training follows; otherwise that is left for scoring


class Loop:
    """
    Args:
        agent: Collects the rollouts and learns from them.
        diagnosis: Has the periodic evaluations, and keeps what a verdict needs of them.
        progress: The run's counters, which the loop advances.
        records: Writes to the run folder, if there is one.
        emit: Calls the hook of that name on every callback.
    """

    def __init__(
        self,
        agent: Agent,
        diagnosis: Diagnosis,
        progress: Progress,
        records: Records | None,
        emit: Callable[..., None],
    ) -> None:
        self.agent, self.diagnosis, self.progress, self.records = agent, diagnosis, progress, records
        self.evaluations, self.emit = diagnosis.evaluations, emit
        self.pauses_after_each_update = False  # for a callback that must see them all
        self.stop_reason: str | None = None
        self._restarts = agent.envs.restarts  # those that `progress` has counted
        self.trials: Trials | None = None
        self.budget = TimeBudget(is_cap=True)
        self._ticked_at = clock.now()
        self._phase_began = 0.0

    def use_agent(self, agent: Agent) -> None:
        if agent.envs is not self.agent.envs:
            self._restarts = agent.envs.restarts
        self.agent = agent

    def set_goal(self, steps: int | None, budget: TimeBudget) -> None:
        """The next `run` takes that many steps, or with None the whole budget."""
        progress, self.budget, self.stop_reason = self.progress, budget, None
        progress.clock_seconds = progress.clock_seconds or progress.elapsed  # for a checkpoint that has no such clock
        progress.goal = progress.steps + (1 if steps is None else steps)
        progress.goal_seconds = progress.clock_seconds + budget.seconds if steps is None else None
        self._ticked_at = budget.started

    def run(self, watchdog: Watchdog) -> None:
        """Train up to the goal."""
        records, time_limit = self.records, self.budget.left
        self.progress.other_seconds += self._tick()
        self.evaluations.begin(self.budget)
        self.diagnosis.is_finished = False
        try:
            if records and not records.has_saved:  # so that a resume knows the goal, even after SIGKILL
                # A block of its own, so that the next block's exit handler runs before PyTorch frees what saves need.
                with watchdog.watching(time_limit):
                    self._save(records)
            with watchdog.watching(time_limit):
                self._train()
                if not self.budget.is_cap and self.stop_reason is None:
                    self._close_budget()
                if records:
                    self._save(records)
                if self.trials:
                    self.trials.tidy()
                self._diagnose_if_due()
        except BaseException as error:
            self.stop_reason = "failed" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            self._set_deadline(math.inf)
            self.agent.rounds.end_thread()

    def _set_deadline(self, deadline: float) -> None:
        for learner in self.agent.learners:
            learner.collector.deadline = deadline

    def _train(self) -> None:
        trials = self.trials
        while not self._is_finished:
            try:
                if self.agent.algorithm.wants_cloning:
                    self._clone()
                else:
                    self._iterate()
            except TrainingError as error:
                if not (trials and trials.is_on):
                    raise
                trials.drop_challenger(f"failed ({str(error).partition('. ')[0]})")
        if trials and trials.is_on and not self._is_paused:
            trials.drop_challenger("has not won", tries_next=False)

    @property
    def _is_paused(self) -> bool:
        """Whether the run is meant to go on: after a signal, or in the next of the calls that share a `total_steps`."""
        horizon = (self.agent.algorithm.learns_from_envs and self.agent.config.total_steps) or 0
        is_short = self.stop_reason is None and self.progress.steps < horizon
        return is_short or self.stop_reason == "interrupted"

    def _diagnose_if_due(self) -> None:
        self.diagnosis.is_finished = not self._is_paused and self.stop_reason != "time limit"
        if self._is_paused or not self.diagnosis.is_due:
            return
        must_leave = self.evaluations.abandoning(
            lambda: self.stop_reason == "interrupted" or clock.now() > self.budget.end
        )
        self.diagnosis.conclude(None if self.agent.config.eval_every == 0 else must_leave)

    def _tick(self) -> float:
        """Advance the run's clock, and return by how much."""
        before, self._ticked_at = self._ticked_at, clock.now()
        self.progress.clock_seconds += self._ticked_at - before
        return self._ticked_at - before

    def _follow_budget(self, collected: int, seconds: float) -> None:
        """Stop at a cap. In a budget, move the goal to where the pace of the latest iteration leads."""
        budget, progress = self.budget, self.progress
        if budget.is_cap:
            if budget.left < 0:
                self.stop("time limit")
            return
        saving = self.records.saving_seconds if self.records else 0.0
        left = budget.left_for_training(self.diagnosis.seconds_to_reserve, saving)
        is_first = collected == self.evaluations.collected  # and so longer than the others, by the warm-up
        is_over = left <= 0 or (seconds > left + budget.overrun and not is_first)
        pace = min(collected / max(seconds, 1e-9), 2 * progress.steps / max(progress.clock_seconds, 1e-9))
        progress.goal = progress.steps + (0 if is_over else max(round(pace * left), 1))

    def _close_budget(self) -> None:
        self._tick()
        self.progress.goal_seconds = self.progress.clock_seconds
        with self.agent.lock:
            self.evaluations.record_unscored()

    def _save(self, records: Records) -> None:
        with self.progress.timing("logging"):
            records.save()

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def interrupt(self) -> None:
        self.stop_reason = "interrupted"
        self._set_deadline(time.monotonic() + SECONDS_TO_FINISH)

    def in_simulator(self) -> bool:
        """Whether the loop is collecting or evaluating, where an interruption leaves the weights consistent."""
        return self.progress.phase in ("acting", "evaluation")

    @property
    def _is_finished(self) -> bool:
        return self.progress.steps >= self.progress.goal or self.stop_reason is not None

    def _clone(self) -> None:
        """The clone is scored, so the run's best policy is never worse than it."""
        algorithm, budget, progress = self.agent.algorithm, self.budget, self.progress
        only_clones = not algorithm.learns_from_envs
        deadline = clock.now() + (1 - _CLONING_SHARE if only_clones else _CLONING_SHARE) * budget.left
        with progress.timing("update"):
            trained = clone(self.agent, lambda: self.stop_reason is not None or clock.now() > deadline)
        if self.stop_reason:
            return
        self.diagnosis.has_cloned = True
        algorithm.has_cloned = bool(trained["converged"]) or not only_clones
        progress.other_seconds += self._tick()
        if only_clones and algorithm.has_cloned:
            progress.goal = progress.steps
        with self._saving_on(BaseException):
            is_scored = self.evaluations.is_on and (budget.is_cap or self.evaluations.recurring_seconds() < math.inf)
            self.log(progress.metrics(()) | {f"cloning/{name}": value for name, value in trained.items()})
            if result := self._evaluate() if is_scored else None:
                self.log(progress.metrics(()) | evaluation_metrics(result, self.agent.config.info_keywords))
        if not algorithm.has_cloned:
            self.stop("time limit")
        if self.records and not only_clones:
            self._save(self.records)

    def _iterate(self) -> None:
        progress = self.progress
        self._tick()
        self._set_deadline(self.budget.deadline)
        before = progress.steps
        try:
            trained = self._train_until_pause()
        except RolloutAbandonedError:
            if self.budget.left > 0:  # the time went into compiling, or a signal came
                return
            if self.budget.is_cap:
                self.stop("time limit")
            else:
                progress.goal = progress.steps
            return
        with self._saving_on(BaseException):
            self.emit("on_update")
            self._follow_budget(progress.steps - before, self._tick())
            is_decision_due = self._is_decision_due()
            is_scored = self.stop_reason != "interrupted" and self._is_evaluation_due()
            result = self._evaluate() if is_decision_due or is_scored else None
            self._log_if_due(trained, result)
        if self.trials and is_decision_due and not self.stop_reason:
            self._tick()
            self.trials.decide(result)
        if self.records:
            self.records.save_if_due()

    def _next_pause(self) -> float:
        """The step count at which something other than training is next due."""
        config, progress = self.agent.config, self.progress
        if self.pauses_after_each_update:
            return 0
        due = [progress.goal, self.evaluations.next_step(), next_due(self._log_interval, progress.logged_at)]
        due += [next_due(every, progress.steps) for every in (config.checkpoint_every, config.video_every)]
        return min(due)

    def _train_until_pause(self) -> dict[str, float]:
        """Collect and update, once or more. Returns the latest update's metrics.

        An off-policy round may take less time than all that the loop does between two pauses.
        """
        agent, progress = self.agent, self.progress
        last_step, last_moment = self._next_pause(), self._ticked_at + _SECONDS_BETWEEN_PAUSES
        position, now = progress.schedule_position(agent.config), clock.now()
        saved_on: type[BaseException] = BaseException  # the errors that leave the weights consistent, at each point
        try:
            with agent.acting():
                while True:
                    collected = self._collect(position)
                    self.evaluations.collected += collected
                    self.evaluations.collecting_seconds += clock.now() - now
                    saved_on = SimulatorError  # hindsight asks the simulator for rewards
                    with agent.lock:
                        trained = self._update(position)
                        episodes = self._count(collected)
                        position = progress.schedule_position(agent.config)
                        explored = agent.algorithm.explore(position)
                    saved_on = BaseException
                    self._switch_phase("")
                    progress.recent.extend(agent.curriculum_hook.after_update(episodes))
                    now, is_decision_due = clock.now(), self.trials and self.trials.observe(episodes)
                    if progress.steps >= last_step or now > last_moment or self.stop_reason or is_decision_due:
                        return {**trained, **explored}
        except BaseException as error:
            self._switch_phase("")
            if self.records and isinstance(error, saved_on):
                self.records.rescue()
            raise

    def _switch_phase(self, phase: str) -> None:
        """End the phase that the last call began, and begin another or none. It is far cheaper than `timing`."""
        progress, now = self.progress, time.perf_counter()
        if progress.phase:
            progress.seconds[progress.phase] += now - self._phase_began
        progress.phase, self._phase_began = phase, now

    def _collect(self, position: float) -> int:
        """Fill the rollout, and wait for any update that overlaps it."""
        agent, seconds = self.agent, self.progress.seconds
        self._switch_phase("acting")
        try:
            return agent.collect(position)
        finally:
            self._switch_phase("update")
            agent.rounds.wait_for_update()
            env_seconds = agent.pop_env_seconds()
            seconds["env"] += env_seconds
            seconds["acting"] -= env_seconds

    def _update(self, position: float) -> Mapping[str, float]:
        agent, was_undecided = self.agent, self.agent.rounds.trial
        trained = agent.update(position)
        if was_undecided and not agent.rounds.trial:
            self._record_overlap()
        return trained

    def _count(self, collected: int) -> list[Episode]:
        """Add the rollout to the run's counters, and return the episodes that ended in it."""
        agent, progress, envs = self.agent, self.progress, self.agent.envs
        progress.steps += collected
        vars(agent.policy)["steps"] = progress.steps  # a module is slow to set an attribute
        progress.restarts += (restarts := envs.restarts) - self._restarts
        self._restarts = restarts
        progress.add_rollout(agent.rounds.rollout, episodes := agent.pop_episodes())
        if episodes and self.records:
            self.records.logs.add_episodes(episodes, progress.elapsed)
        return episodes

    def _record_overlap(self) -> None:
        """What `overlap=auto` has chosen rests on a timing, so a resume or a repetition must not choose again."""
        agent = self.agent
        agent.config = agent.config.model_copy(update={"overlap": agent.rounds.overlaps})
        if self.records:
            self.records.write_config()

    @contextmanager
    def _saving_on(self, *failures: type[BaseException]) -> Iterator[None]:
        """Save a checkpoint if the block raises one of these, which leave the weights consistent."""
        try:
            yield
        except failures:
            if self.records:
                self.records.rescue()
            raise

    def _is_evaluation_due(self) -> bool:
        """In a time budget, the decisions on a challenger take the place of the default evaluations."""
        has_verdicts = self.trials and self.trials.is_on and self.agent.config.eval_every is None
        if has_verdicts and not (self.budget.is_cap or self._is_finished):
            return False
        return self.evaluations.is_due(self._is_finished)

    def _is_decision_due(self) -> bool:
        """Whether `algo=auto` needs a score. It starts no trial where scores are turned off or cost too much."""
        if not (self.trials and self.trials.wants_decision) or self.stop_reason:
            return False
        is_affordable = self.budget.is_cap or self.budget.affords_trials(self.evaluations.recurring_seconds())
        return self.trials.is_on or (is_affordable and self.agent.config.eval_every != 0)

    def _evaluate(self) -> Evaluation | None:
        result, recording = self.evaluations.play(
            self.evaluations.abandoning(self._must_leave), self.diagnosis.is_wanted
        )
        if result is None:
            return None
        with self.agent.lock:
            counts = self.trials is None or self.trials.counts(result)
            self.evaluations.record(result, counts)
        if counts and recording:
            self.diagnosis.add(result, recording, self.evaluations.abandoning(self._must_leave))
        if counts and (reason := self.progress.reason_to_stop(self.agent.config, result.score)):
            self.stop(reason)
        self.emit("on_evaluation", result)
        return result

    def _must_leave(self) -> bool:
        return self.stop_reason == "interrupted" and time.monotonic() > self.agent.collector.deadline

    @property
    def _log_interval(self) -> int:
        length = self.progress.length(self.agent.config)
        return self.agent.config.log_every or max(1, length // 1000, min(length // 50, 2048))

    def _log_if_due(self, trained: Mapping[str, float], result: Evaluation | None) -> None:
        progress = self.progress
        if not (result or self._is_finished or is_due(self._log_interval, progress.logged_at, progress.steps)):
            return
        with progress.timing("logging"):
            progress.add_log_row()
            metrics = progress.metrics(keywords := self.agent.config.info_keywords)
            for name, value in trained.items():  # a user's algorithm must not overwrite the step count or the return
                metrics[name if "/" in name and name not in metrics else f"train/{name}"] = value
            metrics |= self.agent.curriculum_hook.metrics() | (evaluation_metrics(result, keywords) if result else {})
            self.log(metrics)

    def log(self, metrics: dict[str, float]) -> None:
        """Write a row, with the values that the user has recorded since the last."""
        with self.agent.lock:
            recorded, self.progress.recorded = self.progress.recorded, {}
            metrics |= {f"recorded/{name}" if name in metrics else name: value for name, value in recorded.items()}
            if self.records:
                self.records.logs.add_row(metrics)
        self.emit("on_log", metrics)
