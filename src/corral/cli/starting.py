"""From flags and a config file to a new run: what `corral train` and `corral evolve` share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from corral.cli.options import parse_count, parse_pairs
from corral.cli.single_runs import train_new
from corral.core import clock
from corral.core.errors import InputError

MoveOld = Annotated[bool, typer.Option("--move-old", help="If the folder holds a run, move that into a subfolder.")]
Seeds = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Train N runs side by side, as one group. Each gets the budget.")
]


def start_run(
    flags: dict[str, Any],
    steps: str | None,
    time: str | None,
    out: Path | None,
    config: Path | None,
    settings: list[str] | None,
    env_args: list[str] | None,
    trust: bool,
    move_old: bool,
    evolves: bool = False,
    seeds: int | None = None,
) -> None:
    """Train a new run. Flags win over `--set`, and that wins over the config file.

    Args:
        flags: The settings that have flags of their own, with None for those not given.
        steps: The text of `--steps`.
        time: That of `--time`.
        out: The run folder. By default a new one under runs/.
        config: The file of `--config`.
        settings: The KEY=VALUE pairs of `--set`.
        env_args: Those of `--env-arg`.
        trust: Accept what someone else's run names, where it is the config or `init_from`.
        move_old: Move a run that is in `out` into a subfolder.
        evolves: Train with a curriculum, as `corral evolve` does.
        seeds: Train that many runs, as a group.
    """
    started = clock.now()
    count, env = None if steps is None else parse_count(steps, "--steps"), flags["env"]
    given = parse_pairs(settings, "--set") | {name: value for name, value in flags.items() if value is not None}
    env_kwargs = parse_pairs(env_args, "--env-arg")
    example = "corral evolve corral/Racer-v0" if evolves else "corral train CartPole-v1"
    if env is None and config is None:
        raise InputError(f"Name an env to train on, as in: {example}")

    from corral.core.settings import parse_seconds
    from corral.kernels.interpreter import start_compiling

    seconds = None if time is None else parse_seconds(time, "--time")
    if given.get("kernels") is not False:
        start_compiling()  # now, since importing PyTorch takes seconds

    from corral.algorithms.registry import AUTO
    from corral.runs.config import Config
    from corral.training.auto.candidates import belongs_to_an_algorithm
    from corral.training.config_files import read_with_arguments

    values: dict[str, Any] = {}
    if config:
        values, env_kwargs = read_with_arguments(config, env, given.pop("algo", None), env_kwargs, trust)
    if count:
        values |= {"total_steps": count, "total_time": None}
    values |= given
    if seconds and (count or given.get("total_steps")):
        values["time_limit"] = seconds
    elif seconds:
        values |= {"total_time": seconds, "total_steps": None, "time_limit": None}
    elif given.get("total_time") and not (count or given.get("total_steps")):
        values["total_steps"] = None
    curriculum = None
    if evolves:
        from corral.curricula.evolver import split_settings

        curriculum, values = split_settings(values)
    elif not (values.get("algo") or values.get("init_from") or any(map(belongs_to_an_algorithm, values))):
        values["algo"] = AUTO
    parsed = Config.parse(values)
    if parsed.env is None:
        raise InputError(f"{config} names no env. Give one, as in: {example} --config {config}")
    values |= {"env_kwargs": parsed.env_kwargs | env_kwargs}
    if seeds:
        from corral.cli.seed_groups import train_group

        train_group(values | ({"total_steps": count} if count else {}), seeds, out, trust, move_old, curriculum)
    elif status := train_new(started, values, out, trust, move_old, count, curriculum):
        raise typer.Exit(status)
