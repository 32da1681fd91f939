"""The search's loop: keep the pool busy with new candidates, then train the winner again on fresh seeds."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from corral.core.credentials import revealed
from corral.tuning.fitting import EnvFacts, why_unfit
from corral.tuning.pool import Job, TrialPool
from corral.tuning.space import Genes
from corral.tuning.study import Study
from corral.tuning.trials import Point, Result, Trial, complete, is_weak, key_of

_SAMPLER_TRIES = 3  # for a new candidate that fits, before random draws take over
_RANDOM_TRIES = 1000
_MAX_FAILURES = 10  # before the first success


class Search:
    def __init__(self, study: Study, pool: TrialPool, env: EnvFacts | None, on_trial: Callable[[Trial], None]) -> None:
        self.study, self.plan, self.pool, self.env, self.on_trial = study, study.plan, pool, env, on_trial
        self.interrupted = False
        # Earlier failures get another chance, since their cause may have been mended.
        sound = (trial for trial in study.trials if trial.was_trained and trial.result.outcome != "failed")
        self._known = {key_of(trial.settings): trial for trial in sound}
        self._waiting: dict[str, list[int]] = {}  # for each running candidate, the trials that repeat it
        self._failures = 0
        self._began = time.monotonic() - study.seconds

    def interrupt(self) -> None:
        self.interrupted = True

    def explore(self) -> str:
        """Run trials, and return why they ended. Those that are cut short stay open, for a resume to repeat."""
        reason = ""
        while not self.interrupted and self._seconds < (self.plan.time or math.inf):
            if self._failures >= _MAX_FAILURES and not complete(self.study.trials):
                reason = f"the first {self._failures} trials all failed"
                break
            trained = sum(trial.was_trained for trial in self.study.trials) + len(self.pool.jobs)
            if self.pool.has_room and not reason and trained < (self.plan.trials or math.inf):
                reason = "" if self._start_trial() else "the space has no new candidate that fits"
            elif self.pool.jobs:
                self.pool.serve()
            else:
                break
        else:
            reason = "interrupted" if self.interrupted else "time is up"
        self.study.note_seconds(self._seconds)
        self.pool.abandon_jobs()
        return reason

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _start_trial(self) -> bool:
        if any(self._try() for _ in range(_SAMPLER_TRIES)):
            return True
        # A sampler that has converged, or that keeps to shapes that do not fit, would otherwise spin for ever.
        for _ in range(_RANDOM_TRIES):
            candidate = self.plan.candidate(genes := self.study.random_genes())
            is_new = key_of(candidate) not in self._known and key_of(candidate) not in self._waiting
            if is_new and not why_unfit(self.plan.settings_with(candidate), self.env) and self._try(genes):
                return True
        return False

    def _try(self, genes: Genes | None = None) -> bool:
        """Open a trial, and return whether it needs training."""
        number, candidate = self.study.ask(genes)
        key, settings = key_of(candidate), revealed(self.plan.settings_with(candidate))
        if key in self._known:
            self._repeat(number, self._known[key])
        elif key in self._waiting:
            self._waiting[key].append(number)
        elif reason := why_unfit(settings, self.env):
            self._known[key] = self.study.tell(number, Result(outcome="unfit", error=reason))
        else:
            self._waiting[key] = []
            self.pool.start(Job(settings, partial(self._finish, number), self._may_go_on if self.plan.prune else None))
            return True
        return False

    def _repeat(self, number: int, original: Trial) -> None:
        self.study.tell(number, original.result.model_copy(update={"repeat_of": original.number}))

    def _may_go_on(self, checks: list[Point]) -> bool:
        others = [trial.result.checks for trial in self.study.trials if trial.was_trained]
        others += [job.checks for job in self.pool.jobs if job.checks is not checks]
        return not is_weak(checks, others, self.plan.objective == "pareto")

    def _finish(self, number: int, result: Result) -> None:
        if self.interrupted and result.outcome == "failed":  # a scheduler signals the trials too
            return
        trial = self.study.tell(number, result)
        self.study.note_seconds(self._seconds)
        self._known[key_of(trial.settings)] = trial
        self._failures += result.outcome in ("failed", "unfit")
        for twin in self._waiting.pop(key_of(trial.settings)):
            self._repeat(twin, trial)
        self.on_trial(trial)

    def rescore(self, *candidates: Mapping[str, Any]) -> None:
        """Train each on the fresh seeds that it has not yet finished."""
        jobs = [
            Job(
                revealed(self.plan.settings_with(candidate)) | {"seed": seed},
                partial(self.study.note_fresh, candidate, seed),
            )
            for candidate in candidates
            for seed, result in self.study.on_fresh_seeds(candidate).items()
            if result is None or result.score is None
        ]
        while (jobs or self.pool.jobs) and not self.interrupted:
            if jobs and self.pool.has_room:
                self.pool.start(jobs.pop(0))
            else:
                self.pool.serve()
