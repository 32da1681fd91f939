from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from corral.cli.options import EnvArgs, Settings, Steps, TimeLimit, Trust, parse_count, parse_pairs
from corral.core.errors import InputError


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
    count = None if steps is None else parse_count(steps, "--steps")
    flags: dict[str, Any] = {"env": env, "algo": algo, "seed": seed, "time_limit": time}
    given = parse_pairs(settings, "--set") | {name: value for name, value in flags.items() if value is not None}
    env_kwargs = parse_pairs(env_args, "--env-arg")
    if env is None and config is None:
        raise InputError("Name an env to train on, as in: corral train CartPole-v1")

    from corral.runs.config import Config
    from corral.runs.config_files import read_config_file
    from corral.runs.folder import unused_folder
    from corral.runs.presets import preset_for
    from corral.runs.trainer import Trainer

    values: dict[str, Any] = read_config_file(config, env, given.get("algo"), env_kwargs, trust) if config else {}
    if count:
        values["total_steps"] = count
    values |= given
    parsed = Config.parse(values)
    if parsed.env is None:
        raise InputError(f"{config} names no env. Give one, as in: corral train CartPole-v1 --config {config}")
    values |= {"env_kwargs": parsed.env_kwargs | env_kwargs}
    values["total_steps"] = parsed.total_steps or preset_for(Config.parse(values)).steps
    place = nullcontext(out) if out else unused_folder(str(parsed.env))
    with place as folder, Trainer(out=folder, trust=trust, **values) as trainer:
        trainer.learn(count or values["total_steps"])
