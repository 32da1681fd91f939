"""Trains one run to the end of its budget, new or resumed. Each function returns the command's exit status.

A seed's process calls them too, so they import PyTorch only once their clock has started.
"""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from corral.core.errors import InputError
from corral.core.processes.system import quote


def occupied(folder: Path) -> InputError:
    return InputError(
        f"{folder} already holds a run. Add --move-old to move it into a subfolder and start anew, "
        f"or continue it with: corral resume {quote(str(folder))}"
    )


def train_new(
    started: float,
    values: dict[str, Any],
    out: Path | None,
    trust: bool,
    move_old: bool = False,
    steps: int | None = None,
    curriculum: dict[str, Any] | None = None,
    cap: float | None = None,
) -> int:
    """
    Args:
        started: When the command began, on `corral.core.clock`.
        values: The settings.
        out: The run folder. By default a new one under runs/.
        trust: Accept what someone else's run names, where it is `init_from`.
        move_old: Move a run that is in `out` into a subfolder.
        steps: Those of `--steps`, which win over `total_steps`.
        curriculum: Its settings, for `corral evolve`.
        cap: Seconds after which this call stops, which the run does not store.
    """
    from corral.runs.config import Config
    from corral.runs.presets import default_steps
    from corral.runs.storage.folder import OccupiedError, unused_folder
    from corral.training.time_budget import TimeBudget
    from corral.training.trainer import Trainer

    kind, parsed = Trainer, Config.parse(values)
    if curriculum is not None:
        from corral.curricula.evolver import Evolver

        kind = Evolver
    steps = steps or parsed.total_steps or (None if parsed.total_time else default_steps(parsed))
    limits = cap, parsed.time_limit, None if steps else parsed.total_time
    budget = TimeBudget.of_command(min(filter(None, limits), default=math.inf), started, is_cap=steps is not None)
    has_chosen_horizon = parsed.total_steps not in (None, steps)  # otherwise a later call may stretch it
    values = values | {"total_steps": parsed.total_steps or steps} | (curriculum or {})
    with nullcontext(out) if out else unused_folder(str(parsed.env)) as folder:
        try:
            trainer = kind(out=folder, trust=trust, move_old=move_old, **values)
        except OccupiedError:
            raise occupied(folder) from None
        with trainer:
            trainer.progress.has_chosen_horizon = has_chosen_horizon
            return int(trainer.learn(steps, time=budget).was_too_short)


class Continuation(NamedTuple):
    """The options of `corral resume`."""

    changes: dict[str, Any]
    trust: bool
    total_steps: int | None = None
    seconds: float | None = None  # from now
    total_seconds: float | None = None  # over all its resumes, so that the seeds of a group get equal times
    may_extend: bool = True  # whether `seconds` go to a run that has had all its steps


def continue_run(started: float, run: str | Path, options: Continuation) -> int:
    from corral.curricula import Evolver
    from corral.runs.config import Config
    from corral.runs.storage.folder import RunFolder
    from corral.training.time_budget import TimeBudget
    from corral.training.trainer import Trainer

    changes, total, seconds = dict(options.changes), options.total_steps, options.seconds
    evolves = RunFolder(run).levels.exists()
    stored = RunFolder(run).read_config()
    if not evolves:
        Config.parse({"algo": stored.get("algo")} | changes)
    horizon = stored.get("total_steps")
    if total and not (isinstance(horizon, int) and horizon > total):
        changes.setdefault("total_steps", total)
    with (Evolver if evolves else Trainer).resume(run, trust=options.trust, **changes) as trainer:
        progress, config = trainer.progress, trainer.config
        goal = total or progress.goal or config.total_steps or 0
        left = progress.seconds_left if progress.goal else None if goal else config.total_time
        if options.total_seconds and options.total_seconds > 1.05 * (progress.goal_seconds or 0):
            left = options.total_seconds - progress.clock_seconds
        if not total and progress.best is not None and (reason := progress.reason_to_stop(config, progress.best)):
            print(f"The run is complete at {trainer.steps:,} steps: {reason}.")
            print("To go on, --set stop_reward=null or stop_plateau=null.")
        elif not config.algorithm.learns_from_envs:
            if progress.seconds["update"] and not progress.goal:  # a finished clone takes its goal back to 0
                print("The clone is complete. To improve on it, train another algorithm with the same demonstrations.")
            else:
                trainer.learn(time=seconds)
        elif goal > trainer.steps and (total or left is None):
            print(f"Resuming at {trainer.steps:,} of {goal:,} steps.", flush=True)
            cap = TimeBudget.of_command(seconds or config.time_limit or math.inf, started, is_cap=True)
            trainer.learn(goal - trainer.steps, time=cap)
        elif not total and (seconds := (options.may_extend and seconds) or left):
            print(f"Resuming at {trainer.steps:,} steps, for {seconds:,.0f} s.", flush=True)
            return int(trainer.learn(time=TimeBudget.of_command(seconds, started)).was_too_short)
        else:
            print(f"The run is complete at {trainer.steps:,} steps. To go on, give --time, or --steps a larger total.")
    return 0
