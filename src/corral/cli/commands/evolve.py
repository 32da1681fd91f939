import re
from pathlib import Path
from typing import Annotated, Any

import typer

from corral.cli.options import Algo, EnvArgs, Out, Seed, Settings, Steps, TimeLimit, Trust
from corral.cli.starting import MoveOld, Seeds, start_run
from corral.core.errors import InputError


def _parse_range(text: str) -> tuple[str, list[float]]:
    name, _, ends = text.partition("=")
    try:
        low, high = re.split(r":|,|\.\.", ends.strip("[]() "))
        return name.strip(), [int(end) if re.fullmatch(r"\s*[-+]?\d+\s*", end) else float(end) for end in (low, high)]
    except ValueError:
        raise InputError(f"--range takes ARGUMENT=LOW:HIGH, as in mass=0.5:2, not {text!r:.80}.") from None


def command(
    env: Annotated[
        str | None,
        typer.Argument(metavar="ENV", help="An env with levels, such as corral/Tiles-v0, or any with --range."),
    ] = None,
    curriculum: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="random (the default), learnability, widening, threshold, plr or accel."),
    ] = None,
    ranges: Annotated[
        list[str] | None,
        typer.Option("--range", metavar="ARGUMENT=LOW:HIGH", help="Vary a numeric argument of the env. Repeatable."),
    ] = None,
    unseen: Annotated[Path | None, typer.Option(metavar="FILE", help="Levels to score on, one on each line.")] = None,
    algo: Algo = None,
    steps: Steps = None,
    time: TimeLimit = None,
    seed: Seed = None,
    seeds: Seeds = None,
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
    flags: dict[str, Any] = {"env": env, "curriculum": curriculum, "unseen": unseen, "algo": algo, "seed": seed}
    flags["ranges"] = dict(map(_parse_range, ranges)) if ranges else None
    start_run(flags, steps, time, out, config, settings, env_args, trust, move_old, evolves=True, seeds=seeds)
