import json
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, OtherEnv, OwnAlgo, Stochastic, Trust, output_to_stderr, parse_pairs


def command(
    groups: Annotated[list[str], typer.Argument(metavar="GROUP", help="A folder of seeds, or a single run.")],
    episodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many each run plays: 30, or 300 for the worst tenth.")
    ] = None,
    worst_tenth: Annotated[bool, typer.Option("--worst-tenth", help="Go by the worst tenth of the episodes.")] = False,
    env: OtherEnv = None,
    env_args: EnvArgs = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Fixes the episodes.")] = 1000,
    stochastic: Stochastic = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    algo: OwnAlgo = None,
    trust: Trust = False,
) -> None:
    """Say which group of runs is better, and how sure that is."""
    env_kwargs = parse_pairs(env_args, "--env-arg")

    from corral.curricula.comparison import LevelScoring
    from corral.reporting.comparison.results import comparison_data, comparison_text

    episodes, deterministic = episodes or (300 if worst_tenth else 30), None if stochastic is None else not stochastic
    scoring = LevelScoring(episodes, seed, env, env_kwargs, deterministic, trust, algo, worst_tenth)
    with output_to_stderr():
        data = comparison_data(scoring.score(groups), episodes, scoring.seed, worst_tenth)
    print(json.dumps(data) if as_json else comparison_text(data))
