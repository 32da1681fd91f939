"""Opens the env that an `rpc://` or `exec:` name stands for."""

from corral.core.errors import InputError
from corral.envs.adapters.contract import Request
from corral.envs.adapters.remote_names import TILE_GAME, asks_for_tile_game
from corral.integrations.dm_env_rpc.client import tile_game
from corral.integrations.dm_env_rpc.client.env import REWARD, RemoteEnv, SessionEnv
from corral.integrations.dm_env_rpc.client.options import RemoteOptions
from corral.integrations.dm_env_rpc.client.session import Session


def open_env(request: Request) -> SessionEnv:
    """Connect, join a world, and return it as a Gymnasium env. `request.kwargs` are the `RemoteOptions`."""
    given = {key: value for key, value in request.kwargs.items() if key != "num_envs"}
    options, settings = RemoteOptions.parse(given).with_file(), None
    if asks_for_tile_game(dict(options)):
        options, settings = tile_game.prepare(options.model_copy(update={"profile": TILE_GAME}))
    session = Session(request.name, options)
    try:
        if options.profile == TILE_GAME or (options.profile == "auto" and tile_game.is_tile_game(session)):
            return tile_game.TileGameEnv(session, options, settings)
        options.refuse(("level", "tile_table", "jump"), f"is for the tile game, with profile={TILE_GAME}")
        offered = session.observations.usable
        if not (REWARD in offered or "reward" in options.model_fields_set or request.evaluation):
            raise InputError(
                f"{request.name} has no observation named reward, so nothing would be learned. Name one of "
                f"{', '.join(offered):.300} with reward=NAME, or set reward=null if a wrapper gives the rewards."
            )
        return RemoteEnv(session, options, request.render_mode)
    except BaseException:
        session.close()
        raise
