import inspect
import traceback
from pathlib import Path
from typing import Annotated, Any

import typer

from corral.cli.options import ENV_FORMS, EnvArgs, OwnAlgo, Stochastic, Trust, is_deterministic, parse_pairs
from corral.core.errors import CorralError, InputError
from corral.core.text import printable


def command(
    controller: Annotated[
        str,
        typer.Argument(
            metavar="RUN_OR_FUNCTION", help="A run folder, a policy file, file.py:function, module:function or random."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for the dataset.")],
    env: Annotated[str | None, typer.Argument(metavar="ENV", help=f"{ENV_FORMS} By default the run's own.")] = None,
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many episodes to play.")] = 20,
    env_args: EnvArgs = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Fixes the episodes.")] = 2,
    stochastic: Stochastic = None,
    algo: OwnAlgo = None,
    trust: Trust = False,
) -> None:
    """Store a controller's or a policy's episodes as demonstrations."""
    env_kwargs = parse_pairs(env_args, "--env-arg")

    from corral.envs.locate import locate_object
    from corral.integrations.minari.recording import record
    from corral.runs.controllers import NEUTRAL, RANDOM
    from corral.runs.storage.loading import load

    player: Any = controller
    deterministic = not stochastic
    if controller.endswith(".py"):
        raise InputError(f"Say which function of {controller} is the controller: {controller}:my_function.")
    if Path(controller).expanduser().exists() or not (":" in controller or controller in (RANDOM, NEUTRAL)):
        player, deterministic = load(controller, trust, algo=algo), is_deterministic(controller, stochastic)
    is_code = isinstance(player, str) and ":" in player
    try:
        if is_code:
            found = locate_object(player)
            player = found() if inspect.isclass(found) else found
        result = record(player, env, out, episodes, seed, deterministic, env_kwargs=env_kwargs)
    except Exception as error:
        if isinstance(error, CorralError) or not is_code:
            raise
        own_files = str(Path(__file__).parents[2]), "<frozen"
        frames = [one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(own_files)]
        where = "".join(traceback.format_list(frames))
        raise InputError(f"{controller} raised {type(error).__name__}: {error}\n{where}".rstrip()) from None
    print(f"Wrote {out}: {printable(str(result))}")
