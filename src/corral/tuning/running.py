"""From the command's arguments to a finished search: plans it, opens its folder, runs it and writes what it found."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from corral.algorithms.registry import AUTO
from corral.core.cores import available_cores
from corral.core.credentials import markers_in, revealed
from corral.core.errors import InputError, TrainingError
from corral.core.files import write_atomically, writing
from corral.core.notices import notice
from corral.core.processes.system import quote
from corral.core.text import count_text
from corral.envs.adapters.remote_names import is_server
from corral.nn.settings import PolicySettings
from corral.runs.config import Config
from corral.runs.faults.signals import deferring_signals
from corral.runs.presets import default_steps
from corral.runs.storage import stored_config, trust
from corral.runs.storage.given_again import flags_for, give_again
from corral.tuning import summaries
from corral.tuning.fitting import SHAPING_THE_ENV, EnvFacts
from corral.tuning.page import write_report
from corral.tuning.plan import OF_MEMORY, Budget, Method, Plan, SearchFolder
from corral.tuning.pool import TrialPool
from corral.tuning.search import Search
from corral.tuning.space_files import default_space, parse_space, read_space, with_own_types
from corral.tuning.study import Study
from corral.tuning.trials import Trial, pareto_front, winner

DEFAULT_TRIALS = 50
_SECONDS_BETWEEN_REPORTS = 10
Say = Callable[[str], None]


def new_search(
    out: Path,
    options: Mapping[str, Any],
    given: Mapping[str, Any],
    base: Mapping[str, Any] | None = None,
    space_file: Path | None = None,
    jobs: int | None = None,
    trusted: bool = False,
    say: Say = print,
) -> Study:
    """Plan a search and run it, or go on with the same search if `out` already holds it.

    Args:
        out: The search's folder.
        options: The fields of `Budget` and `Method`.
        given: The settings from flags, which all trials share.
        base: The settings from a config file, which a space file may replace.
        space_file: What to search. By default the algorithm's own space.
        jobs: How many trials run at once. By default one for each core.
        trusted: As `trust` is for `Trainer`.
        say: Gets each line of progress.
    """
    Plan.parse({**options, "settings": {}, "space": {}})
    base = base or {}
    values = {**base, **given}
    if "env_kwargs" in given:
        values["env_kwargs"] = Config.parse(base).env_kwargs | given["env_kwargs"]
    config, env = Config.parse(values), None
    if config.algo == AUTO:
        raise InputError("A search tunes one algorithm, so name that in place of auto.")
    config.check_algorithm()
    config = config.with_algorithm()
    if space_file:
        space = with_own_types(read_space(space_file), config, str(space_file))
        parse_space(space, config.algo, str(space_file), may_import=True)
        _check_no_overlap(space, given, space_file)
        for place, marker in markers_in(stored_config.without_credentials(space)):
            if isinstance(revealed(marker), list):
                raise InputError(
                    f"{space_file}: {place[-1]} holds credentials, so it cannot be searched. Give one value."
                )
        for name in OF_MEMORY:
            if name in space and "memory" not in space and config.memory == "none":
                raise InputError(f"{space_file}: {name} does nothing without memory. Add `memory: [gru, lstm]`.")
    else:
        env = EnvFacts.of(config)
        space = default_space(config.algorithm, env.has_images(config), env.continuous)
        fixed = {
            *values,
            *((*PolicySettings.model_fields, *config.algorithm.network_settings) if config.init_from else ()),
        }
        if not (space := {name: value for name, value in space.items() if name not in fixed}):
            raise InputError("Every setting of the default space is already given. Say what to search with --space.")
    settings = {name: value for name, value in stored_config.to_data(config).items() if name in values}
    settings["total_steps"] = config.total_steps or default_steps(config) // 4
    limit = {} if "trials" in options or "time" in options else {"trials": DEFAULT_TRIALS}
    plan, folder = Plan.parse({**limit, **options, "settings": settings, "space": space}), SearchFolder(out)
    plan = plan.without_credentials()
    plan.remember()
    trust.remember(plan.settings)
    if folder.plan.exists():  # the same command again, as a scheduler gives it
        stored = folder.read_plan().without_credentials()
        for name in (*Method.model_fields, "settings", "space"):
            if getattr(stored, name) != getattr(plan, name):
                raise InputError(
                    f"{folder.path} holds a search that differs in its {name}. "
                    f"Continue it with corral search {out}, or choose another folder."
                )
    else:
        folder.check_vacant()
    return _run(folder, plan, env, jobs, trusted, say)


def _check_no_overlap(space: Mapping[str, Any], given: Mapping[str, Any], file: Path) -> None:
    for name in space.keys() & given.keys():
        are_arguments = name.endswith("_kwargs") and isinstance(space[name], dict)
        for repeated in given[name].keys() & space[name].keys() if are_arguments else [name]:
            raise InputError(f"{repeated} is in {file} and also on the command line. Drop one.")


def resume_search(
    path: str | Path,
    budget: Mapping[str, Any],
    jobs: int | None = None,
    trusted: bool = False,
    say: Say = print,
    credentials: Mapping[str, Any] | None = None,
) -> Study:
    """A new count of trials or a new time replaces both of the stored limits. `credentials` are as from `--env-arg`."""
    folder = SearchFolder(path)
    Budget.parse(budget)
    limits = {"trials": None, "time": None} if "trials" in budget or "time" in budget else {}
    plan = folder.read_plan().changed(**{**limits, **budget})
    if not trusted:
        plan.check_trusted(folder.path)
    plan = plan.without_credentials()
    filled, others = give_again(plan.settings | {"space": plan.space}, credentials or {})
    for name in others:
        raise InputError(f"{path} is a search that has begun. --env-arg only gives a credential again, and not {name}.")
    stored_config.check_saved(filled)
    plan = plan.changed(space=filled.pop("space"), settings=filled)
    plan.remember()
    return _run(folder, plan, None, jobs, trusted, say)


def report_search(path: str | Path, out: Path | None = None) -> Path:
    """Runs nothing that the folder names, and works while the search goes on."""
    folder = SearchFolder(path)
    write_report(
        Study(folder, folder.read_plan().without_credentials(), writable=False), folder.path.name, out or folder.report
    )
    return out or folder.report


def _pool_size(plan: Plan, asked: int | None) -> int:
    is_one_server = is_server(plan.config.env) or is_server(plan.config.eval_env)
    cores = available_cores()
    if asked and asked > cores:
        notice(f"The budget is {count_text(cores, 'core')}, so that many trials run at once, and not {asked}.")
    return min(asked or (1 if is_one_server else cores), cores)


def _run(folder: SearchFolder, plan: Plan, env: EnvFacts | None, jobs: int | None, trusted: bool, say: Say) -> Study:
    if env is None and not SHAPING_THE_ENV & plan.space.keys():
        env = EnvFacts.of(plan.config)
    size, reported_at = _pool_size(plan, jobs), time.monotonic()
    with ExitStack() as stack:
        folder.as_run.lock()
        stack.callback(folder.as_run.unlock)
        folder.write_plan(plan)
        study = Study(folder, plan, writable=True)
        pool = stack.enter_context(closing(TrialPool(size, folder.log, trusted)))

        def on_trial(trial: Trial) -> None:
            nonlocal reported_at
            say(summaries.trial_line(trial, study))
            if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
                _write_findings(folder, study)
                reported_at = time.monotonic()

        say(summaries.plan_text(study, size, pool.cores_each, folder.path))
        search = Search(study, pool, env, on_trial)
        with deferring_signals(search.interrupt, lambda: False):
            say(summaries.ending_line(study, search.explore()))
            best = _write_findings(folder, study)
            if best and plan.fresh_seeds and not search.interrupted:
                seeds = count_text(plan.fresh_seeds, "fresh seed")
                say(f"Training trial {best.number} and the unsearched settings on {seeds}.")
                search.rescore(best.settings, {})
                _write_findings(folder, study)
            if search.interrupted:
                flags = flags_for(plan.settings | {"space": plan.space})
                say(f"Continue with: corral search {quote(str(folder.path))}{flags}")
    if best is None:
        causes = (trial.result.cause for trial in study.trials if trial.result.error)
        raise TrainingError(f"No trial was completed. {next(causes, 'Give more --time, or fewer --steps.')}")
    say(summaries.findings_text(study, best, folder))
    return study


def _write_findings(folder: SearchFolder, study: Study) -> Trial | None:
    """The report and the configs. Returns the winner."""
    weigh_time = study.plan.objective == "pareto"
    best = winner(study.trials, weigh_time)
    front = pareto_front(study.trials) if weigh_time else []
    configs = {folder.front / f"trial-{trial.number}.yaml": trial for trial in front}
    for trial in study.trials if weigh_time else ():
        if (path := folder.front / f"trial-{trial.number}.yaml") not in configs:
            with writing(path):
                path.unlink(missing_ok=True)
    for path, trial in (configs | ({folder.winner: best} if best else {})).items():
        _write_config(path, study, trial)
    if best:
        _write_config(folder.best, study, best if study.holds_up(best.settings) else None)
    write_report(study, folder.path.name, folder.report)
    return best


def _write_config(path: Path, study: Study, trial: Trial | None) -> None:
    """Without a trial, the shared settings alone."""
    heading = "# The unsearched settings, since the search's winner did worse on fresh seeds.\n"
    if trial:
        heading = f"# Trial {trial.number} of a search: {summaries.point_text(trial.last)}.\n"
    settings = study.plan.settings_with(trial.settings if trial else {})
    trust.remember(settings | {"wandb": None, "wandb_kwargs": {}})  # its code has run, but trials upload nothing
    write_atomically(path, (heading + stored_config.to_yaml(settings)).encode())
