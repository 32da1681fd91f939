"""corral serve"""

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, EnvArgument, Settings, parse_pairs
from corral.core.errors import InputError, import_extra, suggestion

_SETTINGS = ("backend", "step_timeout", "wrappers", "source_autoreset", "vector_entry_point")


def command(
    env: EnvArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 30051,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    env_args: EnvArgs = None,
    settings: Settings = None,
    render: Annotated[bool, typer.Option("--render", help="Also offer pictures, as the observation render.")] = False,
    max_worlds: Annotated[int, typer.Option(min=1, max=4096, help="How many worlds may exist at once.")] = 64,
    max_message_mb: Annotated[float, typer.Option(min=0.001, max=2000, help="The largest request.")] = 4.0,
    tls_cert: Annotated[Path | None, typer.Option(metavar="PEM", help="The server's certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="PEM", help="Its private key.")] = None,
    tls_ca: Annotated[Path | None, typer.Option(metavar="PEM", help="Admit only clients that this has signed.")] = None,
) -> None:
    """Offer an env over dm_env_rpc, with a world for each client."""
    options = parse_pairs(settings, "--set")
    for name in options.keys() - set(_SETTINGS):
        hint = suggestion(name, _SETTINGS) or f" It has {', '.join(_SETTINGS)}."
        raise InputError(f"corral serve has no setting {name!r}.{hint}")

    import_extra("dm_env_rpc", "rpc")
    from corral.bridges.rpc_server import Server, tls_credentials
    from corral.runs.viewing.pictures import lacks_display

    if render and lacks_display():
        os.environ["SDL_VIDEODRIVER"] = "dummy"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = Server(
        env,
        host,
        port,
        max_worlds=max_worlds,
        max_message_bytes=round(max_message_mb * 1e6),
        render=render,
        credentials=tls_credentials(tls_cert, tls_key, tls_ca),
        env_kwargs=parse_pairs(env_args, "--env-arg"),
        **options,
    )
    with contextlib.suppress(KeyboardInterrupt):
        print(f"Serving {env} at rpc://{server.address}, in up to {server.max_worlds} world(s).", flush=True)
        while True:
            time.sleep(0.2)  # a signal may reach another thread, and would not end a longer wait
    if not server.close():
        os._exit(1)  # Python would wait for the hung thread
