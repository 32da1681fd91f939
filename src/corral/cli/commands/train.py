from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import ENV_FORMS, Algo, EnvArgs, Out, Seed, Settings, Steps, TimeLimit, Trust
from corral.cli.starting import MoveOld, Seeds, start_run


def command(
    env: Annotated[str | None, typer.Argument(metavar="ENV", help=ENV_FORMS)] = None,
    algo: Algo = None,
    steps: Steps = None,
    time: TimeLimit = None,
    seed: Seed = None,
    seeds: Seeds = None,
    out: Out = None,
    move_old: MoveOld = False,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings as YAML: Corral's own, or an RL Zoo file.")
    ] = None,
    settings: Settings = None,
    env_args: EnvArgs = None,
    trust: Trust = False,
) -> None:
    """Train a policy."""
    flags = {"env": env, "algo": algo, "seed": seed}
    start_run(flags, steps, time, out, config, settings, env_args, trust, move_old, seeds=seeds)
