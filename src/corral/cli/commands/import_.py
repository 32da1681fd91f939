from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, parse_pairs
from corral.core.errors import InputError


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.zip", help="A PPO, A2C or RecurrentPPO model.")],
    vecnormalize: Annotated[Path | None, typer.Option(help="The saved VecNormalize, if it had one.")] = None,
    env: Annotated[str | None, typer.Option(help="The env to record, for corral eval.")] = None,
    env_args: EnvArgs = None,
    frame_stack: Annotated[
        int | None, typer.Option(min=1, help="VecFrameStack's count. It also follows from --env.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The policy file. By default beside the model.")] = None,
) -> None:
    """Turn a Stable-Baselines3 model into a policy file."""
    env_kwargs = parse_pairs(env_args, "--env-arg")
    if out is None:
        out = model.expanduser().parent / f"{model.name.removesuffix('.zip')}.safetensors"
        if out.exists():
            raise InputError(f"{out} exists. To replace it, name it with --out.")

    from corral.bridges.sb3_import import import_sb3

    policy = import_sb3(model, out, vecnormalize=vecnormalize, env=env, env_kwargs=env_kwargs, frame_stack=frame_stack)
    print(f"observation   {'; '.join(policy.preprocessor.describe())}")
    print(f"network       {policy.network.describe()}")
    print(f"Wrote {out}.")
