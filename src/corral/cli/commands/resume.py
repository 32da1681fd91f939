import math
from typing import Annotated, Any

import typer

from corral.cli.options import EnvArgs, Settings, TimeLimit, Trust, is_search, parse_count, parse_pairs
from corral.core import clock
from corral.core.errors import InputError


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")],
    steps: Annotated[str | None, typer.Option(metavar="N", help="The new total of env steps.")] = None,
    time: TimeLimit = None,
    settings: Settings = None,
    env_args: EnvArgs = None,
    trust: Trust = False,
) -> None:
    """Continue a run from its newest checkpoint."""
    started = clock.now()
    if is_search(run):
        raise InputError(f"{run} is a search. Continue it with: corral search {run}")
    total = None if steps is None else parse_count(steps, "--steps")
    changes: dict[str, Any] = parse_pairs(settings, "--set")

    from corral.core.settings import parse_seconds
    from corral.curricula import Evolver
    from corral.runs.config import Config
    from corral.runs.storage.folder import RunFolder
    from corral.runs.storage.given_again import AddedArguments
    from corral.training.time_budget import TimeBudget
    from corral.training.trainer import Trainer

    seconds = None if time is None else parse_seconds(time, "--time")
    if arguments := parse_pairs(env_args, "--env-arg"):
        if "env_kwargs" in changes:
            changes["env_kwargs"] = Config.parse({"env_kwargs": changes["env_kwargs"]}).env_kwargs | arguments
        else:
            changes["env_kwargs"] = AddedArguments(arguments)
    evolves = RunFolder(run).levels.exists()
    stored = RunFolder(run).read_config()
    if not evolves:
        Config.parse({"algo": stored.get("algo")} | changes)
    horizon = stored.get("total_steps")
    if total and not (isinstance(horizon, int) and horizon > total):
        changes.setdefault("total_steps", total)
    with (Evolver if evolves else Trainer).resume(run, trust=trust, **changes) as trainer:
        progress, config = trainer.progress, trainer.config
        goal = total or progress.goal or config.total_steps or 0
        left = progress.seconds_left if progress.goal else None if goal else config.total_time
        if not total and progress.best is not None and (reason := progress.reason_to_stop(config, progress.best)):
            print(f"The run is complete at {trainer.steps:,} steps: {reason}.")
            print("To go on, --set stop_reward=null or stop_plateau=null.")
        elif goal > trainer.steps and (total or left is None):
            print(f"Resuming at {trainer.steps:,} of {goal:,} steps.", flush=True)
            cap = TimeBudget.of_command(seconds or config.time_limit or math.inf, started, is_cap=True)
            trainer.learn(goal - trainer.steps, time=cap)
        elif not total and (seconds := seconds or left):
            print(f"Resuming at {trainer.steps:,} steps, for {seconds:,.0f} s.", flush=True)
            if trainer.learn(time=TimeBudget.of_command(seconds, started)).was_too_short:
                raise typer.Exit(1)
        else:
            print(f"The run is complete at {trainer.steps:,} steps. To go on, give --time, or --steps a larger total.")
