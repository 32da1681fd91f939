from typing import Annotated

import typer

from corral.cli.options import EnvArgs, parse_pairs


def command(
    env: Annotated[str, typer.Argument(metavar="ENV", help="corral/Tiles-v0 or corral/Racer-v0; tiles or racer.")],
    env_args: EnvArgs = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Fixes the episodes.")] = None,
) -> None:
    """Drive a built-in simulator from the keyboard."""
    env_kwargs = parse_pairs(env_args, "--env-arg")

    from corral.reporting.viewing.keyboard import find_game, play

    for line in play(find_game(env), env_kwargs, seed):
        print(line, flush=True)
