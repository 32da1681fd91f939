from typing import Annotated, Any

import typer

from corral.cli.options import EnvArgs, Settings, TimeLimit, Trust, is_search, parse_count, parse_pairs
from corral.cli.single_runs import Continuation, continue_run
from corral.core import clock
from corral.core.errors import InputError


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or a group of seeds.")],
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
    from corral.runs.config import Config
    from corral.runs.storage.given_again import AddedArguments
    from corral.runs.storage.seed_group import is_group

    seconds = None if time is None else parse_seconds(time, "--time")
    if arguments := parse_pairs(env_args, "--env-arg"):
        if "env_kwargs" in changes:
            changes["env_kwargs"] = Config.parse({"env_kwargs": changes["env_kwargs"]}).env_kwargs | arguments
        else:
            changes["env_kwargs"] = AddedArguments(arguments)
    options = Continuation(changes, trust, total, seconds)
    if is_group(run):
        from corral.cli.seed_groups import continue_group

        continue_group(run, options)
    elif status := continue_run(started, run, options):
        raise typer.Exit(status)
