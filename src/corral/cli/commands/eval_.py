import json
from dataclasses import asdict
from typing import Annotated

import typer

from corral.cli.commands import compare
from corral.cli.options import (
    EnvArgs,
    OtherEnv,
    OwnAlgo,
    RunArgument,
    Stochastic,
    Trust,
    is_deterministic,
    output_to_stderr,
    parse_pairs,
)
from corral.core.text import printable


def command(
    run: RunArgument,
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many episodes to play.")] = 10,
    env: OtherEnv = None,
    env_args: EnvArgs = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Fixes the episodes.")] = 1,
    stochastic: Stochastic = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show the episodes live.")] = False,
    algo: OwnAlgo = None,
    trust: Trust = False,
) -> None:
    """Score a policy, or watch it."""
    env_kwargs = parse_pairs(env_args, "--env-arg")

    from corral.runs.evaluation import evaluate
    from corral.runs.storage.loading import load
    from corral.runs.storage.seed_group import is_group

    if is_group(run) and not watch:
        compare.command([run], episodes, env, env_args, seed, stochastic, as_json, algo, trust)
        return
    with output_to_stderr():
        policy, deterministic = load(run, trust, algo=algo), is_deterministic(run, stochastic)
        if watch:
            from corral.reporting.viewing.watching import watch_episodes

            result = watch_episodes(policy, env, episodes, seed, deterministic, env_kwargs)
        else:
            result = evaluate(policy, env, episodes, seed, deterministic, env_kwargs=env_kwargs)
    print(json.dumps({"mean": result.mean, "std": result.std, **asdict(result)}) if as_json else printable(str(result)))
