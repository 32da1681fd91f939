from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from corral.cli.options import EnvArgs, Settings, Trust, is_search, parse_count, parse_pairs
from corral.core.errors import InputError, import_extra

_say = partial(print, flush=True)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def command(
    env: Annotated[str, typer.Argument(metavar="ENV", help="An env, as for train; or a search's folder, to go on.")],
    algo: Annotated[str | None, typer.Option(metavar="NAME", help="As for train.")] = None,
    space: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Ranges as YAML, or else the default ones.")
    ] = None,
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help="Trials in all; 50 without --time.")] = None,
    time: Annotated[str | None, typer.Option(metavar="TIME", help="For all trials, such as 20m or 2h.")] = None,
    steps: Annotated[str | None, typer.Option(metavar="N", help="Env steps for each trial.")] = None,
    trial_time: Annotated[str | None, typer.Option(metavar="TIME", help="Training time for each trial.")] = None,
    objective: Annotated[
        str | None, typer.Option(metavar="NAME", help="score (the default), or pareto: score against time.")
    ] = None,
    sampler: Annotated[str | None, typer.Option(metavar="NAME", help="tpe (the default), nsga2 or random.")] = None,
    no_prune: Annotated[bool, typer.Option("--no-prune", help="Let weak trials finish.")] = False,
    jobs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Trials at once; one for each core.")] = None,
    fresh_seeds: Annotated[int | None, typer.Option(metavar="N", help="Seeds to check the winner on; 3.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="For the sampler and the trials. 0 by default.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The search's folder. By default a new one under runs/.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings that the trials share, as for train.")
    ] = None,
    settings: Settings = None,
    env_args: EnvArgs = None,
    trust: Trust = False,
) -> None:
    """Search settings and network shapes."""
    count = None if steps is None else parse_count(steps, "--steps")
    env_kwargs = parse_pairs(env_args, "--env-arg")
    given = parse_pairs(settings, "--set") | _given(algo=algo, seed=seed, total_steps=count, time_limit=trial_time)
    budget = _given(trials=trials, time=time, fresh_seeds=fresh_seeds)
    method = _given(objective=objective, sampler=sampler, prune=False if no_prune else None)
    if is_search(env) and (given or method or space or config or out):
        raise InputError(f"{env} is a search that has begun. It takes only --trials, --time, --jobs and --fresh-seeds.")
    import_extra("optuna", "search")

    from corral.runs.config import Config
    from corral.runs.storage.folder import unused_folder
    from corral.training.config_files import read_with_arguments
    from corral.tuning.running import new_search, resume_search

    if is_search(env):
        resume_search(env, budget, jobs, trust, _say, env_kwargs)
        return
    base: dict[str, Any] = {}
    if config:
        base, env_kwargs = read_with_arguments(config, env, given.pop("algo", None), env_kwargs, trust)
    given |= {"env": env} | ({"env_kwargs": Config.parse(given).env_kwargs | env_kwargs} if env_kwargs else {})
    with nullcontext(out) if out else unused_folder(f"{env}-search") as folder:
        new_search(folder, budget | method, given, base, space, jobs, trust, _say)
