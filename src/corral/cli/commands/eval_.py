import json
from dataclasses import asdict
from typing import Annotated

import typer

from corral.cli.commands import compare
from corral.cli.options import (
    Against,
    EnvArgs,
    OtherEnv,
    OwnAlgo,
    RunArgument,
    Stochastic,
    Trust,
    is_deterministic,
    load_opponent,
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
    against: Against = None,
    algo: OwnAlgo = None,
    trust: Trust = False,
) -> None:
    """Score a policy, play a match, or watch either."""
    env_kwargs = parse_pairs(env_args, "--env-arg")

    from corral.runs.evaluation import evaluate
    from corral.runs.multi_agent.matches import DRAW, LOSS, WIN
    from corral.runs.storage.loading import load
    from corral.runs.storage.seed_group import is_group

    if is_group(run) and not (watch or against):
        compare.command(
            [run],
            episodes,
            env=env,
            env_args=env_args,
            seed=seed,
            stochastic=stochastic,
            as_json=as_json,
            algo=algo,
            trust=trust,
        )
        return
    with output_to_stderr():
        policy, deterministic = load(run, trust, algo=algo), is_deterministic(run, stochastic)
        opponent = load_opponent(against, trust)
        if watch:
            from corral.reporting.viewing.watching import watch_episodes

            result = watch_episodes(policy, env, episodes, seed, deterministic, env_kwargs, opponent)
        else:
            result = evaluate(policy, env, episodes, seed, deterministic, against=opponent, env_kwargs=env_kwargs)
    rates = {name: result.metrics[name] for name in (WIN, DRAW, LOSS) if name in result.metrics}
    print(
        json.dumps({"mean": result.mean, "std": result.std, **rates, **asdict(result)})
        if as_json
        else printable(str(result))
    )
