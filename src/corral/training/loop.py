"""The training loop: collect, update, evaluate, log and save, until the goal or a reason to stop."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from corral.core import clock
from corral.core.errors import SimulatorError, TrainingError
from corral.core.notices import notice
from corral.data.collector import RolloutAbandonedError
from corral.envs.engine.buffers import Episode
from corral.runs.agent import Agent
from corral.runs.evaluation import Evaluation
from corral.runs.faults.watchdog import Watchdog
from corral.runs.opening import SHARED
from corral.runs.progress import Progress, evaluation_metrics, is_due
from corral.runs.storage.records import Records
from corral.training import endless
from corral.training.auto.trials import Trials
from corral.training.evaluator import Evaluator
from corral.training.time_budget import SECONDS_TO_FINISH, TimeBudget

_SECONDS_BETWEEN_PAUSES = 0.025  # in which cheap rounds follow each other without a look at what else is due


def _next_due(every: int | None, last: int) -> float:
    """The first step count for which `is_due` holds."""
    return (last // every + 1) * every if every else math.inf


class Loop:
    """
    Args:
        agent: Collects the rollouts and learns from them.
        evaluator: Plays the periodic evaluations.
        progress: The run's counters, which the loop advances.
        records: Writes to the run folder, if there is one.
        emit: Calls the hook of that name on every callback.
        has_listeners: Whether any callback other than the progress bar could use an evaluation.
    """

    def __init__(
        self,
        agent: Agent,
        evaluator: Evaluator,
        progress: Progress,
        records: Records | None,
        emit: Callable[..., None],
        has_listeners: bool,
    ) -> None:
        self.agent, self.evaluator, self.progress, self.records = agent, evaluator, progress, records
        self.emit, self.has_listeners = emit, has_listeners
        self.pauses_after_each_update = False  # for a callback that must see them all
        self.stop_reason: str | None = None
        self._restarts = agent.envs.restarts  # those that `progress` has counted
        self.trials: Trials | None = None
        self.budget = TimeBudget(is_cap=True)
        self._ticked_at = self._evaluated_at = clock.now()
        self._evaluation_deadline = math.inf
        self._collected, self._collecting_seconds = 0, 0.0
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
        self._evaluated_at = clock.now()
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
        except BaseException as error:
            self.stop_reason = "failed" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            self.agent.collector.deadline = math.inf
            self.agent.rounds.end_thread()

    def _train(self) -> None:
        trials = self.trials
        while not self._is_finished:
            try:
                self._iterate()
            except TrainingError as error:
                if not (trials and trials.is_on):
                    raise
                trials.drop_challenger(f"failed ({str(error).partition('. ')[0]})")
        # A trial goes on after a signal, and in the next of several calls that share a `total_steps`.
        is_paused = self.stop_reason is None and self.progress.steps < (self.agent.config.total_steps or 0)
        if trials and trials.is_on and not is_paused and self.stop_reason != "interrupted":
            trials.drop_challenger("has not won", tries_next=False)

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
        evaluating = self._expected_evaluation_seconds() if self._evaluates else 0.0
        left = budget.left_for_training(evaluating, self.records.saving_seconds if self.records else 0.0)
        is_first = collected == self._collected  # and so longer than the others, by the warm-up
        is_over = left <= 0 or (seconds > left + budget.overrun and not is_first)
        pace = min(collected / max(seconds, 1e-9), 2 * progress.steps / max(progress.clock_seconds, 1e-9))
        progress.goal = progress.steps + (0 if is_over else max(round(pace * left), 1))

    def _close_budget(self) -> None:
        """Where the last policy could not be scored, it counts as the best unless training has got worse."""
        progress = self.progress
        self._tick()
        progress.goal_seconds = progress.clock_seconds
        now, then = progress.recent_return, progress.return_at_best
        is_worse = progress.best is not None and now is not None and then is not None and now < then
        if self._evaluates and progress.evaluated_at < progress.steps and not is_worse:
            with self.agent.lock:
                progress.forget_scores()
                if self.records:
                    self.records.save_if_best(None)

    def _save(self, records: Records) -> None:
        with self.progress.timing("logging"):
            records.save()

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def interrupt(self) -> None:
        self.stop_reason = "interrupted"
        self.agent.collector.deadline = time.monotonic() + SECONDS_TO_FINISH

    def in_simulator(self) -> bool:
        """Whether the loop is collecting or evaluating, where an interruption leaves the weights consistent."""
        return self.progress.phase in ("acting", "evaluation")

    @property
    def _is_finished(self) -> bool:
        return self.progress.steps >= self.progress.goal or self.stop_reason is not None

    @property
    def _length(self) -> int:
        """The steps that default intervals divide. Further `learn` calls may go far past the horizon."""
        return max(self.agent.config.total_steps or 0, self.progress.goal)

    def _iterate(self) -> None:
        agent, progress = self.agent, self.progress
        self._tick()
        agent.collector.deadline = self.budget.deadline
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
            is_verdict_due = self._is_verdict_due()
            result = self._evaluate() if is_verdict_due or self._is_evaluation_due() else None
            self._log_if_due(trained, result)
        if self.trials and is_verdict_due and not self.stop_reason:
            self._tick()
            self.trials.decide(result)
        if self.records:
            self.records.save_if_due()

    def _next_pause(self) -> float:
        """The step count at which something other than training is next due."""
        config, progress = self.agent.config, self.progress
        if self.pauses_after_each_update:
            return 0
        due = [progress.goal, _next_due(self._log_interval, progress.logged_at)]
        due += [_next_due(every, progress.steps) for every in (config.checkpoint_every, config.video_every)]
        if config.eval_every:
            due.append(_next_due(config.eval_every, progress.evaluated_at))
        elif self._evaluates and self.budget.is_cap:
            earliest = progress.evaluated_at + progress.evaluation_steps
            due.append(max(_next_due(self._default_interval, progress.evaluated_at), earliest))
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
                    self._collected += collected
                    self._collecting_seconds += clock.now() - now
                    saved_on = SimulatorError  # hindsight asks the simulator for rewards
                    with agent.lock:
                        trained = self._update(position)
                        episodes = self._count(collected)
                        position = progress.schedule_position(agent.config)
                        explored = agent.algorithm.explore(position)
                    saved_on = BaseException
                    self._switch_phase("")
                    progress.recent.extend(agent.curriculum_hook.after_update(episodes))
                    now, is_verdict_due = clock.now(), self.trials and self.trials.observe(episodes)
                    if progress.steps >= last_step or now > last_moment or self.stop_reason or is_verdict_due:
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
            env_seconds = agent.collector.pop_env_seconds()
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
        progress.updates += 1
        progress.unlogged_reward += agent.rounds.rollout.total_reward()
        progress.restarts += (restarts := envs.restarts) - self._restarts
        self._restarts = restarts
        if episodes := envs.pop_episodes():
            progress.episodes += len(episodes)
            if self.records:
                self.records.logs.add_episodes(episodes, progress.elapsed)
        return episodes

    def _record_overlap(self) -> None:
        """What `overlap=auto` has chosen rests on a timing, so a resume or a repetition must not choose again."""
        agent = self.agent
        agent.config = agent.config.model_copy(update={"overlap": agent.rounds.overlaps})
        if self.records:
            self.records.write_config()
        if agent.rounds.overlaps:
            notice(f"Overlap is now {agent.rounds.describe()}.")

    @contextmanager
    def _saving_on(self, *failures: type[BaseException]) -> Iterator[None]:
        """Save a checkpoint if the block raises one of these, which leave the weights consistent."""
        try:
            yield
        except failures:
            if self.records:
                self.records.rescue()
            raise

    @property
    def _log_interval(self) -> int:
        return self.agent.config.log_every or max(1, self._length // 1000, min(self._length // 50, 2048))

    @property
    def _default_interval(self) -> int:
        return max(self._length // 10, min(self._length, 10_000))

    @property
    def _evaluates(self) -> bool:
        """By default only if something would use the score."""
        config = self.agent.config
        if config.eval_every is not None:
            return config.eval_every > 0
        return bool(self.records or self.has_listeners or config.stop_reward is not None or config.stop_plateau)

    def _expected_evaluation_seconds(self) -> float:
        """What the latest one took, or more if the training episodes say so."""
        progress = self.progress
        steps = self.agent.config.eval_episodes * progress.recent_length
        return max(progress.evaluation_seconds, steps * self._collecting_seconds / max(self._collected, 1))

    def _is_verdict_due(self) -> bool:
        """Whether `algo=auto` needs a score. It starts no trial where scores are turned off or cost too much."""
        if not (self.trials and self.trials.wants_verdict) or self.stop_reason:
            return False
        is_affordable = self.budget.is_cap or self.budget.affords_trials(self._expected_evaluation_seconds())
        return self.trials.is_on or (is_affordable and self.agent.config.eval_every != 0)

    def _is_evaluation_due(self) -> bool:
        progress, budget, every = self.progress, self.budget, self.agent.config.eval_every
        if not self._evaluates or self.stop_reason == "interrupted":
            return False
        if not budget.is_cap and (every is None or self._is_finished):
            expected = self._expected_evaluation_seconds()
            if self._is_finished:
                return expected < min(budget.left + budget.overrun, budget.longest_evaluation)
            if not progress.recent and budget.left > budget.seconds / 2:  # nothing says yet what it would take
                return False
            return budget.is_evaluation_due(clock.now() - self._evaluated_at, expected)
        if every is None:
            every = self._default_interval
            # An untrained policy may run to the time limit, and a short run would then be nearly all evaluation.
            if progress.steps - progress.evaluated_at < progress.evaluation_steps and not self._is_finished:
                return False
        # Once there is a best policy, the last one must get its chance to replace it.
        has_best = progress.best is not None or (self.records is not None and self.records.has_best)
        return is_due(every, progress.evaluated_at, progress.steps) or (self._is_finished and has_best)

    def _evaluate(self) -> Evaluation | None:
        config, progress, budget, started = self.agent.config, self.progress, self.budget, clock.now()
        if budget.is_cap:
            self._evaluation_deadline = math.inf
        else:
            allowed = budget.longest_evaluation if config.eval_every is None else math.inf
            self._evaluation_deadline = started + min(allowed, budget.left + budget.overrun)
        try:
            with progress.timing("evaluation"):
                result = self._score()
                self.agent.curriculum_hook.after_evaluation(result.returns, self._leave_if_out_of_time)
        except RolloutAbandonedError:
            return None
        finally:
            self._evaluated_at = clock.now()
            progress.evaluation_seconds = self._evaluated_at - started
        with self.agent.lock:
            progress.evaluated_at, progress.evaluation_steps = progress.steps, max(result.lengths) * len(result.lengths)
            if counts := self.trials is None or self.trials.counts(result):
                progress.add_evaluation(result.mean)
                if self.records:
                    self.records.save_if_best(result.mean)
        if counts and (reason := progress.reason_to_stop(config, result.mean)):
            self.stop(reason)
        self.emit("on_evaluation", result)
        return result

    def _score(self) -> Evaluation:
        """Episodes are played whole, unless nothing has shown yet that they ever end."""
        progress, cap = self.progress, self._episode_cap()
        result = self.evaluator.run_capped(cap, self._leave_if_out_of_time)
        if cap and result.cut_short < len(result.returns):
            cap = None
            if result.cut_short:
                result = self.evaluator.run_capped(None, self._leave_if_out_of_time)
        if progress.episode_cap and not cap:  # returns of cut episodes cannot be compared with those of whole ones
            progress.forget_scores()
            if self.records:
                self.records.best_score = None
        progress.episode_cap = cap
        return result

    def _episode_cap(self) -> int | None:
        """The length at which to cut episodes, if they may never end. It stays fixed, so that scores compare."""
        config, progress = self.agent.config, self.progress
        is_training_env = config.eval_env in (None, SHARED) and not config.eval_env_kwargs
        if progress.episodes or config.stop_reward is not None or not is_training_env:
            return None
        if progress.episode_cap or progress.best is not None:
            return progress.episode_cap
        if endless.declares_an_end(self.agent.envs):
            return None
        interval = config.eval_every or self._default_interval
        trial = endless.trial_length(interval)
        is_longer_than_seen = trial > progress.steps // self.agent.envs.num_envs
        if is_longer_than_seen and self.evaluator.ends_within(trial, self._leave_if_out_of_time):
            return None
        return endless.affordable_cap(interval, config.eval_episodes)

    def _leave_if_out_of_time(self) -> None:
        if self.stop_reason == "interrupted" and time.monotonic() > self.agent.collector.deadline:
            raise RolloutAbandonedError
        if clock.now() > self._evaluation_deadline:
            raise RolloutAbandonedError

    def _log_if_due(self, trained: Mapping[str, float], result: Evaluation | None) -> None:
        progress = self.progress
        if not (result or self._is_finished or is_due(self._log_interval, progress.logged_at, progress.steps)):
            return
        with progress.timing("logging"):
            progress.add_log_row()
            metrics = progress.metrics()
            for name, value in trained.items():  # a user's algorithm must not overwrite the step count or the return
                metrics[name if "/" in name and name not in metrics else f"train/{name}"] = value
            metrics |= self.agent.curriculum_hook.metrics() | (evaluation_metrics(result) if result else {})
            if self.records:
                with self.agent.lock:
                    self.records.logs.add_row(metrics)
            self.emit("on_log", metrics)
