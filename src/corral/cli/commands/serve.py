import contextlib
import os
import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import EnvArgs, EnvArgument, Settings, check_names, parse_pairs
from corral.core.credentials import scrubbed
from corral.core.errors import import_extra

_SETTINGS = ("backend", "step_timeout", "wrappers", "source_autoreset", "vector_entry_point", "action_mask")


def command(
    env: EnvArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 30051,
    host: Annotated[str, typer.Option(metavar="NAME", help="The address to listen on.")] = "127.0.0.1",
    env_args: EnvArgs = None,
    settings: Settings = None,
    render: Annotated[bool, typer.Option("--render", help="Also offer pictures, as the observation render.")] = False,
    max_worlds: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="How many worlds may exist at once.")
    ] = 64,
    max_message_mb: Annotated[float, typer.Option(min=0.001, max=2000, metavar="N", help="The largest request.")] = 4.0,
    tls_cert: Annotated[Path | None, typer.Option(metavar="PEM", help="The server's certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="PEM", help="Its private key.")] = None,
    tls_ca: Annotated[Path | None, typer.Option(metavar="PEM", help="Admit only clients that this has signed.")] = None,
) -> None:
    """Offer an env over dm_env_rpc, with a world for each client."""
    options = parse_pairs(settings, "--set")
    check_names(options, _SETTINGS, "serve")

    import_extra("dm_env_rpc", "rpc")
    from corral.envs.rendering import lacks_display
    from corral.integrations.dm_env_rpc.server.server import Server, tls_credentials

    if render and lacks_display():
        os.environ["SDL_VIDEODRIVER"] = "offscreen"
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
        worlds = "one world" if server.max_worlds == 1 else f"up to {server.max_worlds} worlds"
        print(f"Serving {scrubbed(env)} at rpc://{server.address}, in {worlds}.", flush=True)
        while True:
            time.sleep(0.2)  # a signal may reach another thread, and would not end a longer wait
    if not server.close():
        os._exit(1)  # Python would wait for the hung thread
