from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, parse_pairs


def command(
    env: Annotated[str, typer.Argument(metavar="ENV", help="corral/Tiles-v0 or corral/Racer-v0; tiles or racer.")],
    env_args: EnvArgs = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Fixes the episodes.")] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "--record", metavar="FOLDER", help="Store the episodes as demonstrations.")
    ] = None,
) -> None:
    """Drive a built-in simulator from the keyboard."""
    env_kwargs = parse_pairs(env_args, "--env-arg")

    from corral.integrations.minari.writing import DatasetWriter
    from corral.reporting.viewing.keyboard import find_game, play

    game, dataset = find_game(env), DatasetWriter(out) if out else None
    for line in play(game, env_kwargs, seed, dataset):
        print(line, flush=True)
    if dataset:
        print(f"Wrote {dataset.episodes} episode(s) to {out}." if dataset.episodes else "Nothing was played or stored.")
