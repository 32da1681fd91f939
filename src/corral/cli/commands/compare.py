import json
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, OtherEnv, OwnAlgo, Stochastic, Trust, output_to_stderr, parse_pairs


def command(
    groups: Annotated[list[str], typer.Argument(metavar="GROUP", help="A folder of seeds, or a single run.")],
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many episodes each run plays.")] = 30,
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

    from corral.reporting.comparison.results import comparison_data, comparison_text
    from corral.reporting.comparison.scoring import Scoring

    scoring = Scoring(episodes, seed, env, env_kwargs, None if stochastic is None else not stochastic, trust, algo)
    with output_to_stderr():
        data = comparison_data(scoring.score(groups), episodes, scoring.seed)
    print(json.dumps(data) if as_json else comparison_text(data))
