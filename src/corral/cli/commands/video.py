from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import (
    Against,
    EnvArgs,
    OtherEnv,
    OwnAlgo,
    RunArgument,
    Stochastic,
    Trust,
    is_deterministic,
    load_opponent,
    parse_pairs,
)


def command(
    run: RunArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An .mp4 or .gif file. By default a new one in the run's videos/."),
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, metavar="N", help="How many episodes each env plays. By default one."),
    ] = None,
    length: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="Stop after this many frames.")
    ] = None,
    envs: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="How many envs to show, as a grid.")] = 1,
    env: OtherEnv = None,
    env_args: EnvArgs = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Fixes the episodes, as in corral eval.")] = 1,
    stochastic: Stochastic = None,
    against: Against = None,
    algo: OwnAlgo = None,
    trust: Trust = False,
) -> None:
    """Film a policy."""
    env_kwargs = parse_pairs(env_args, "--env-arg")

    from corral.reporting.viewing.video import record_video
    from corral.runs.storage.folder import RunFolder
    from corral.runs.storage.loading import load

    policy, source = load(run, trust, algo=algo), Path(run).expanduser()
    if source.is_dir():
        folder = RunFolder(source)
        if out is None and not trust:
            folder.check_no_links(folder.videos)
        path = folder.videos / f"policy-{policy.steps:010}.mp4"
    else:
        path = source.with_suffix(".mp4")
    names_file = False
    if out is not None:
        out = out.expanduser()
        names_file = not out.is_dir()
        path = out if names_file else out / path.name
    written = record_video(
        policy,
        path,
        env,
        episodes=episodes,
        length=length,
        tiles=envs,
        seed=seed,
        deterministic=is_deterministic(run, stochastic),
        env_kwargs=env_kwargs,
        overwrite=names_file,
        against=load_opponent(against, trust),
    )
    print(f"Wrote {written}")
