"""`--seeds`, and `corral resume` of the group that it makes."""

import functools
import math
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

from corral.algorithms.registry import AUTO
from corral.cli.seed_processes import SeedJob, SeedPool
from corral.cli.single_runs import Continuation, continue_run, occupied, train_new
from corral.core.cores import available_cores
from corral.core.credentials import revealed
from corral.core.errors import InputError, TrainingError
from corral.core.files import write_atomically
from corral.core.processes.system import quote
from corral.core.text import count_text, duration_text, printable
from corral.curricula.evolver import split_settings
from corral.curricula.settings import CurriculumSettings
from corral.envs.adapters.remote_names import is_server
from corral.reporting.report.groups import read_groups
from corral.reporting.report.page import write_report
from corral.reporting.report.reading import read_runs
from corral.runs.config import Config
from corral.runs.faults.signals import deferring_signals
from corral.runs.storage import stored_config
from corral.runs.storage.folder import RunFolder, unused_folder
from corral.runs.storage.given_again import AddedArguments, flags_for, give_again
from corral.runs.storage.previous_runs import moving_old_run
from corral.runs.storage.seed_group import SeedPlan
from corral.runs.storage.stored_config import without_arguments
from corral.runs.storage.trust import check_no_text, check_trusted, made_here, remember


def _as_data(values: dict[str, Any]) -> dict[str, Any]:
    """The settings as a file holds them. It checks them first, so that a mistake starts no process."""
    config = Config.parse(values)
    if config.algo != AUTO and ("algo" in values or not config.init_from):  # which would name the algorithm
        config.check_algorithm()
        config = config.with_algorithm()
    if "id" in config.wandb_kwargs:
        raise InputError("Each seed is a W&B run of its own, so wandb_kwargs can give them a group, but no id.")
    data = stored_config.to_data(config, with_unused=True)
    return {name: data[name] for name in values if name != "seed"}


def _curriculum_data(given: dict[str, Any]) -> dict[str, Any]:
    data = CurriculumSettings.parse(given).model_dump(mode="json", include=set(given))
    return data | ({"unseen": str(Path(data["unseen"]).expanduser().absolute())} if data.get("unseen") else {})


def _unseen_file(plan: SeedPlan) -> dict[str, Any]:
    """Shaped for a digest of its own: that of the env says nothing about which files may be read."""
    unseen = (plan.curriculum or {}).get("unseen")
    return {"env_kwargs": {"unseen": unseen}} if unseen else {}


def train_group(
    values: dict[str, Any],
    seeds: int,
    out: Path | None,
    trust: bool,
    move_old: bool,
    curriculum: dict[str, Any] | None = None,
) -> None:
    data = {"settings": _as_data(values), "curriculum": None if curriculum is None else _curriculum_data(curriculum)}
    plan = SeedPlan.parse({"first_seed": Config.parse(values).seed, "seeds": seeds, **data})
    stored_config.check_saved(plan.settings)
    with nullcontext(out) if out else unused_folder(str(values["env"])) as path, ExitStack() as stack:
        folder = RunFolder(path)
        is_new, is_taken = not folder.path.exists(), folder.holds_a_run()
        if is_taken and not move_old:
            raise occupied(path)
        folder.lock()
        stack.callback(folder.unlock)
        if is_taken:
            stack.enter_context(moving_old_run(folder))
        if strays := [run.path for run in plan.runs_in(folder).values() if run.holds_a_run()]:
            raise InputError(f"{strays[0]} already holds a run. Choose another folder.")
        if unseen := _unseen_file(plan):
            remember(unseen, always=True)
        plan.write(folder)
        try:
            _run(folder, plan, Continuation({}, trust))
        except BaseException:
            if not any(run.holds_a_run() for run in plan.runs_in(folder).values()):
                _remove_unbegun(folder, plan, with_folder=is_new or not out)
            raise


def _remove_unbegun(folder: RunFolder, plan: SeedPlan, with_folder: bool) -> None:
    """So that the corrected command can use the folder again."""
    folder.seeds.unlink()
    for empty in (*plan.runs_in(folder).values(), *([folder] if with_folder else [])):
        with suppress(OSError):
            (empty.path / ".lock").unlink(missing_ok=True)
            empty.path.rmdir()


def continue_group(path: str, options: Continuation) -> None:
    folder, changes = RunFolder(path), dict(options.changes)
    if "seed" in changes:
        raise InputError(f"{path} is a group of seeds, so a resume cannot set one for all.")
    with ExitStack() as stack:
        if not options.trust:
            folder.check_no_links(folder.path / ".lock", *folder.path.glob("seed-*"))
        folder.lock()
        stack.callback(folder.unlock)
        plan = SeedPlan.read(folder)
        if plan.curriculum is not None:
            if (unseen := _unseen_file(plan)) and not (options.trust or made_here(unseen)):
                check_no_text([f"unseen={plan.curriculum['unseen']!r:.80}"], folder.path)
            own, changes = split_settings(changes, plan.settings.get("algo"))
            plan = plan.model_copy(update={"curriculum": _curriculum_data(plan.curriculum | own)})
        added = changes.pop("env_kwargs") if isinstance(changes.get("env_kwargs"), AddedArguments) else {}
        settings, arguments = give_again(plan.settings, added)
        if not options.trust:
            kept = {
                name: value
                for name, value in without_arguments(plan.settings, arguments).items()
                if name not in changes
            }
            check_trusted(plan.settings, kept, folder.path, changes)
        stored_config.check_saved(settings | changes)
        settings = revealed(settings) | changes
        settings["env_kwargs"] = Config.parse(settings).env_kwargs | arguments
        if options.total_steps:
            settings |= {"total_steps": options.total_steps, "total_time": None}
        elif seconds := _total_seconds(folder, plan, Config.parse(settings), options.seconds):
            settings |= {"total_steps": None, "total_time": seconds}
            options = options._replace(seconds=None, total_seconds=seconds)
        changed, stored = plan.with_settings(_as_data(settings)), folder.seeds.read_bytes()
        changed.write(folder)
        try:
            _run(folder, changed, options._replace(may_extend=False))
        except InputError:  # the seeds have refused the changes
            write_atomically(folder.seeds, stored)
            raise


def _total_seconds(folder: RunFolder, plan: SeedPlan, config: Config, more: float | None) -> float | None:
    """Each seed's new time budget. None where they go by steps, and `--time` is only a cap until all have had those."""
    if config.total_time and not config.total_steps:
        return config.total_time + (more or 0)
    paths = [run.path for run in plan.runs_in(folder).values()]
    if not (more and all(RunFolder(path).config.exists() for path in paths)):
        return None
    runs = [run for (run,) in read_runs(paths)]
    longest = max(run.latest("time/time_elapsed") or 0 for run in runs)
    return None if any(run.is_unfinished for run in runs) else longest + more


def _job(seed: int, run: RunFolder, plan: SeedPlan, options: Continuation) -> SeedJob:
    if run.config.exists():
        return functools.partial(continue_run, run=run.path, options=options)
    values = revealed(plan.settings) | {"seed": seed}
    return functools.partial(
        train_new, values=values, out=run.path, trust=options.trust, curriculum=plan.curriculum, cap=options.seconds
    )


def _new_pool(plan: SeedPlan, options: Continuation) -> SeedPool:
    """It says how the seeds will run."""
    config = Config.parse(revealed(plan.settings))
    takes_turns = is_server(config.env) or is_server(config.eval_env) or config.collector == "ray"
    is_timed = bool(config.total_time or config.time_limit or options.seconds)
    pool = SeedPool(1 if takes_turns else min(plan.seeds, available_cores()), may_crowd=not is_timed)
    line = f"{count_text(plan.seeds, 'seed')}, {pool.size} at a time, on {count_text(pool.cores_each, 'core')} each"
    if config.total_time and not (config.total_steps or options.total_seconds):
        whole = config.total_time * math.ceil(plan.seeds / pool.size)
        line += f". Each has {duration_text(config.total_time)}, which makes {duration_text(whole)} in all"
    print(f"{line}.", flush=True)
    return pool


def _run(folder: RunFolder, plan: SeedPlan, options: Continuation) -> None:
    """Raises an `InputError` for a mistake that all seeds share."""
    runs, pool, errors = plan.runs_in(folder), _new_pool(plan, options), dict[int, str]()

    def log_sizes() -> list[int]:
        return [run.progress.stat().st_size if run.progress.exists() else 0 for run in runs.values()]

    before = log_sizes()

    def on_error(seed: int, error: str) -> None:
        is_shared = error in errors.values() or plan.seeds == 1 or not any(before)
        errors[seed] = error
        if is_shared and log_sizes() == before:
            raise InputError(error)
        print(f"seed {seed} | failed: {error}", flush=True)

    go_on = f"corral resume {quote(str(folder.path))}{flags_for(plan.settings)}"
    with deferring_signals(pool.stop, lambda: False):
        pool.run({seed: _job(seed, run, plan, options) for seed, run in runs.items()}, on_error)
        _conclude(folder, runs)
        if pool.is_stopping:
            print(f"To go on with all seeds: {go_on}")
    if errors:
        seed, error = next(iter(errors.items()))
        raise TrainingError(
            f"{len(errors)} of {plan.seeds} seeds failed. Seed {seed}: {error.splitlines()[0]}\nTo go on: {go_on}"
        )
    print(f"To compare it with another group: corral compare {quote(str(folder.path))} OTHER")


def _conclude(folder: RunFolder, runs: dict[int, RunFolder]) -> None:
    if begun := [run.path for run in runs.values() if run.config.exists()]:
        groups = read_groups(begun)
        write_report(groups, folder.report)
        print()
        for run in (run for group in groups for run in group.runs if run.verdict):
            print(printable(f"seed {run.seed}: {run.verdict.summary if run.verdict else ''}"))
        print(f"Report: {folder.report}")
