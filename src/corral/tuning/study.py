"""The search's Optuna study. One process owns it, through a journal in the search's folder."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.samplers import BaseSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState

from corral.core.errors import InputError
from corral.core.files import writing
from corral.core.seeding import Stream, derive_seeds
from corral.reporting.comparison.statistics import Difference
from corral.tuning.plan import Plan, SearchFolder
from corral.tuning.space import Genes
from corral.tuning.trials import Result, Trial, key_of

NAME = "corral"
MAX_JOURNAL_BYTES = 200_000_000
_POPULATION = 12


class _NoLock:
    """The folder's lock keeps other writers out. Optuna's own would outlive a kill, and delay the resume."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


@contextmanager
def _quietly() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(level)


def _sampler(name: str, seed: int) -> BaseSampler:
    if name == "tpe":
        return TPESampler(seed=seed, multivariate=True, constant_liar=True)
    return NSGAIISampler(seed=seed, population_size=_POPULATION) if name == "nsga2" else RandomSampler(seed)


class Study:
    def __init__(self, folder: SearchFolder, plan: Plan, writable: bool) -> None:
        self.plan, self._journal = plan, folder.journal
        self._distributions = plan.tree.distributions()
        self._open: dict[int, optuna.Trial] = {}
        if self._journal.exists() and self._journal.stat().st_size > MAX_JOURNAL_BYTES:
            raise InputError(f"{self._journal} is larger than the limit of {MAX_JOURNAL_BYTES:,} bytes.")
        try:
            with _quietly(), writing(self._journal):
                self._load(writable)
        except (ValueError, LookupError, TypeError, AttributeError, AssertionError, RuntimeError) as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InputError(f"{self._journal} is damaged, or does not belong to its search.yaml ({cause}).") from None

    def _load(self, writable: bool) -> None:
        lock: Any = _NoLock()
        storage = None
        if writable or self._journal.exists():
            if writable and self._journal.exists():  # a kill may have left half a line, which the next would join
                os.truncate(self._journal, self._journal.read_bytes().rfind(b"\n") + 1)
            storage = JournalStorage(JournalFileBackend(str(self._journal), lock))
        if storage and storage.get_all_studies():
            self._study = optuna.load_study(study_name=NAME, storage=storage)
        else:
            directions = [StudyDirection.MAXIMIZE]
            if self.plan.objective == "pareto":
                directions.append(StudyDirection.MINIMIZE)
            storage = storage if writable else None
            self._study = optuna.create_study(study_name=NAME, storage=storage, directions=directions)
        stored = self._study.get_trials(deepcopy=False)
        # With the same seed, a resumed sampler would propose its first trials again.
        seed, spare = derive_seeds(self.plan.config.seed, Stream.EXPLORATION, 2, len(stored))
        self._study.sampler = _sampler(self.plan.sampler, seed)
        self._random_study = optuna.create_study(sampler=RandomSampler(spare))
        self.trials = [
            # From the genes, so that a journal can name no setting that the plan does not allow.
            Trial(trial.number, self.plan.candidate(trial.params), Result.parse(trial.user_attrs["result"]))
            for trial in stored
            if trial.state.is_finished() and "result" in trial.user_attrs
        ]
        notes = self._study.user_attrs
        self.seconds = float(notes.get("seconds", 0))
        self._rescored = {key: Result.parse(result) for key, result in notes.items() if key.startswith("{")}
        if writable:
            for trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                self._study.enqueue_trial(trial.params)
                self._study.tell(trial.number, state=TrialState.FAIL)

    def ask(self, genes: Genes | None = None) -> tuple[int, dict[str, Any]]:
        """Open a trial, and return its number and settings. Those that a stop cut short come first."""
        with _quietly(), writing(self._journal):
            if genes:
                self._study.enqueue_trial(dict(genes))
            trial = self._study.ask(self._distributions)
            _ = trial.relative_params  # NSGA-II gives a generation only to the trials that it is asked about
            settings = self.plan.candidate(trial.params)
            trial.set_user_attr("settings", settings)
        self._open[trial.number] = trial
        return trial.number, settings

    def random_genes(self) -> Genes:
        """A draw that the study does not record."""
        return self._random_study.ask(self._distributions).params

    def tell(self, number: int, result: Result) -> Trial:
        trial, values = self._open.pop(number), None
        with _quietly(), writing(self._journal):
            trial.set_user_attr("result", result.model_dump(exclude_defaults=True))
            if result.outcome == "pruned" and self.plan.objective == "score":
                trial.report(result.checks[-1].score, len(result.checks))  # TPE ranks pruned trials by this
            if result.outcome == "complete" and result.last:
                values = [result.last.score, result.last.seconds][: len(self._study.directions)]
            # TPE ignores a trial in the state FAIL, and would go on proposing its like. A pruned one it avoids.
            self._study.tell(trial, values, TrialState.COMPLETE if values else TrialState.PRUNED)
        self.trials.append(Trial(number, self.plan.candidate(trial.params), result))
        return self.trials[-1]

    def note_seconds(self, seconds: float) -> None:
        self.seconds = seconds
        with writing(self._journal):
            self._study.set_user_attr("seconds", seconds)

    def on_fresh_seeds(self, candidate: Mapping[str, Any]) -> dict[int, Result | None]:
        """By seed. No trial trains or is evaluated on these."""
        seeds = (self.plan.config.seed + 1 + index for index in range(self.plan.fresh_seeds))
        return {seed: self._rescored.get(key_of({**candidate, "seed": seed})) for seed in seeds}

    def fresh_scores(self, candidate: Mapping[str, Any]) -> list[float]:
        results = filter(None, self.on_fresh_seeds(candidate).values())
        return [result.score for result in results if result.score is not None]

    def fresh_difference(self, candidate: Mapping[str, Any]) -> Difference | None:
        """By how much it is ahead of the shared settings alone."""
        own, unsearched = self.fresh_scores(candidate), self.fresh_scores({})
        return Difference.between(own, unsearched) if own and unsearched else None

    def fresh_failures(self, candidate: Mapping[str, Any]) -> int:
        return sum(bool(result and result.error) for result in self.on_fresh_seeds(candidate).values())

    def holds_up(self, candidate: Mapping[str, Any]) -> bool:
        """On fresh seeds, against the shared settings alone: fewer failures decide, and then the mean."""
        if more_failures := self.fresh_failures(candidate) - self.fresh_failures({}):
            return more_failures < 0
        return not ((difference := self.fresh_difference(candidate)) and difference.mean < 0)

    def note_fresh(self, candidate: Mapping[str, Any], seed: int, result: Result) -> None:
        key = key_of({**candidate, "seed": seed})
        self._rescored[key] = result
        with writing(self._journal):
            self._study.set_user_attr(key, result.model_dump(exclude_defaults=True))
