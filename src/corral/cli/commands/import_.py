from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, parse_pairs, unless_taken


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.zip", help="A model that SB3 or sb3-contrib saved.")],
    vecnormalize: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The saved VecNormalize, or none. By default it is looked for beside the model."
        ),
    ] = None,
    env: Annotated[str | None, typer.Option(metavar="ENV", help="The env to record, for corral eval.")] = None,
    env_args: EnvArgs = None,
    frame_stack: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="VecFrameStack's count. It also follows from --env.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The policy file. By default beside the model.")
    ] = None,
) -> None:
    """Turn a Stable-Baselines3 model into a policy file."""
    env_kwargs = parse_pairs(env_args, "--env-arg")
    out = out or unless_taken(model.expanduser().parent / f"{model.name.removesuffix('.zip')}.safetensors")

    from corral.integrations.sb3.importing import import_sb3

    policy = import_sb3(model, out, vecnormalize=vecnormalize, env=env, env_kwargs=env_kwargs, frame_stack=frame_stack)
    print(f"observation   {'; '.join(policy.preprocessor.describe())}")
    print(f"network       {policy.network.describe()}")
    print(f"Wrote {out}.")
