from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import Algo, EnvArgs, Out, Seed, Settings, Steps, TimeLimit, Trust
from corral.cli.starting import MoveOld, start_run


def command(
    env: Annotated[
        str | None,
        typer.Argument(metavar="ENV", help="corral/Tiles-v0, corral/Racer-v0, the tile game, or your own with levels."),
    ] = None,
    curriculum: Annotated[
        str | None, typer.Option(metavar="NAME", help="random (the default), threshold, plr or accel.")
    ] = None,
    unseen: Annotated[Path | None, typer.Option(metavar="FILE", help="Levels to score on, one on each line.")] = None,
    algo: Algo = None,
    steps: Steps = None,
    time: TimeLimit = None,
    seed: Seed = None,
    out: Out = None,
    move_old: MoveOld = False,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings of training and of the curriculum, as YAML.")
    ] = None,
    settings: Settings = None,
    env_args: EnvArgs = None,
    trust: Trust = False,
) -> None:
    """Train a policy while its levels evolve."""
    flags = {"env": env, "curriculum": curriculum, "unseen": unseen, "algo": algo, "seed": seed}
    start_run(flags, steps, time, out, config, settings, env_args, trust, move_old, evolves=True)
