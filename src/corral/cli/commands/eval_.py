import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, OtherEnv, OwnAlgo, RunArgument, Stochastic, Trust, is_deterministic, parse_pairs
from corral.core.text import printable


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Also that of workers and native code, which write to the descriptor."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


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

    with _output_to_stderr():  # a talkative simulator must not spoil the JSON
        policy, deterministic = load(run, trust, algo=algo), is_deterministic(run, stochastic)
        if watch:
            from corral.reporting.viewing.watching import watch_episodes

            result = watch_episodes(policy, env, episodes, seed, deterministic, env_kwargs)
        else:
            result = evaluate(policy, env, episodes, seed, deterministic, env_kwargs=env_kwargs)
    print(json.dumps({"mean": result.mean, "std": result.std, **asdict(result)}) if as_json else printable(str(result)))
