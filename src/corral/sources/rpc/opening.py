"""From a name and its options to an env."""

from corral.sources.contract import Request
from corral.sources.rpc.env import RemoteEnv, SessionEnv
from corral.sources.rpc.options import RemoteOptions
from corral.sources.rpc.session import Session


def open_env(request: Request) -> SessionEnv:
    given = {key: value for key, value in request.kwargs.items() if key != "num_envs"}
    options = RemoteOptions.parse(given).with_file()
    session = Session(request.name, options)
    try:
        return RemoteEnv(session, options, request.render_mode)
    except BaseException:
        session.close()
        raise
