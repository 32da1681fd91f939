from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, Settings, Steps, TimeLimit, Trust
from corral.cli.starting import start_run


def command(
    env: Annotated[
        str | None,
        typer.Argument(metavar="ENV", help="A Gymnasium id, package.module:factory, file.py:Factory or envpool:Id."),
    ] = None,
    algo: Annotated[str | None, typer.Option(help="ppo (the default), a2c, dqn or sac.")] = None,
    steps: Steps = None,
    time: TimeLimit = None,
    seed: Annotated[int | None, typer.Option(help="Fixes the whole run. 0 by default.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. By default a new one under runs/.")] = None,
    config: Annotated[Path | None, typer.Option(help="Settings as YAML: Corral's own, or an RL Zoo file.")] = None,
    settings: Settings = None,
    env_args: EnvArgs = None,
    trust: Trust = False,
) -> None:
    """Train a policy."""
    flags = {"env": env, "algo": algo, "seed": seed, "time_limit": time}
    start_run(flags, steps, out, config, settings, env_args, trust)
