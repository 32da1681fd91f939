from typing import Annotated, Any

import typer

from corral.cli.options import EnvArgs, Settings, TimeLimit, Trust, is_search, parse_count, parse_pairs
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
    if is_search(run):
        raise InputError(f"{run} is a search. Continue it with: corral search {run}")
    total = None if steps is None else parse_count(steps, "--steps")
    changes: dict[str, Any] = parse_pairs(settings, "--set") | ({"time_limit": time} if time else {})

    from corral.curricula import Evolver
    from corral.runs.config import Config
    from corral.runs.storage.folder import RunFolder
    from corral.runs.storage.given_again import AddedArguments
    from corral.training.trainer import Trainer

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
        goal = total or trainer.progress.goal or trainer.config.total_steps or 0
        best = trainer.progress.best
        if not total and best is not None and (reason := trainer.progress.reason_to_stop(trainer.config, best)):
            print(f"The run is complete at {trainer.steps:,} steps: {reason}.")
            print("To go on, --set stop_reward=null or stop_plateau=null.")
        elif goal > trainer.steps:
            print(f"Resuming at {trainer.steps:,} of {goal:,} steps.", flush=True)
            trainer.learn(goal - trainer.steps)
        else:
            print(f"The run is complete at {trainer.steps:,} steps. Give --steps a larger total to go on.")
