"""`corral serve`: any env over dm_env_rpc, with a world for each client."""

import contextlib
import ipaddress
import re
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from dm_env_rpc.v1 import dm_env_rpc_pb2_grpc

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.envs.adapters.env_pool import on_training_levels
from corral.envs.engine.envs import Envs
from corral.envs.make import make
from corral.envs.masks import ExposeActionMask
from corral.envs.resolve import as_list, name_of
from corral.integrations.dm_env_rpc.client.connection import join_address, read_key_pair, read_pem
from corral.integrations.dm_env_rpc.server.service import Service
from corral.integrations.dm_env_rpc.server.world import World
from corral.reporting.viewing.pictures import RENDER_MODE, drawing

_SPARE_STREAMS = 16  # for clients that have no world, and to tell those over the limit why
_CLOSING_SECONDS = 5
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # otherwise a second server would silently share the port
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_channelz", 0),
    # Pings detect a client whose machine has gone without closing its stream.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Tls(NamedTuple):
    credentials: grpc.ServerCredentials
    checks_clients: bool  # without this, TLS hides the traffic but admits anyone


class Server:
    """Listens until it is closed. Clients can change none of its arguments.

    Args:
        env: Anything that `make` takes. A live env is served as a single world.
        host: The address to listen on.
        port: The port, or 0 for a free one. `address` holds the result.
        max_worlds: How many worlds may exist at once.
        max_message_bytes: The size of the largest request.
        env_kwargs: Arguments for the env's constructor.
        render: Whether to offer pictures as the observation `render`.
        credentials: The result of `tls_credentials`, or None for an unencrypted port.
        action_mask: `env` serves the env's mask as the observation `action_mask`.
        options: Other arguments of `make`.
    """

    def __init__(
        self,
        env: Any,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        max_worlds: int = 64,
        max_message_bytes: int = 4_000_000,
        env_kwargs: Mapping[str, Any] | None = None,
        render: bool = False,
        credentials: Tls | None = None,
        action_mask: str | None = None,
        **options: Any,
    ) -> None:
        self._env, self._env_kwargs, self._draws = env, on_training_levels(env, env_kwargs or {}), render
        if action_mask not in (None, "env"):
            raise InputError(f"A server's action_mask can only be env, not {action_mask!r}. The client picks a key.")
        if action_mask:
            options["wrappers"] = [*as_list(options.get("wrappers")), ExposeActionMask]
        self._kind = World if options.get("wrappers") else _kind_of_world(env)
        self._options = {"render_mode": RENDER_MODE if render else None, **options}
        self._building = threading.Lock()  # imports and many constructors cannot run twice at once
        is_private = _check_address(host, port)
        with drawing(), contextlib.closing(self._open_world()) as trial:  # a mistake should show now
            trial.envs.reset_in_place()  # and kernels should compile before any client's deadline runs
            self.max_worlds = 1 if trial.envs.engine.borrowed else max_worlds
            service = Service(self._open_world, self.max_worlds, trial.seed_setting)

        streams = self.max_worlds + _SPARE_STREAMS
        self._threads = ThreadPoolExecutor(streams)
        limit = "grpc.max_receive_message_length", max_message_bytes
        self._server = grpc.server(self._threads, options=[*_OPTIONS, limit], maximum_concurrent_rpcs=streams)
        dm_env_rpc_pb2_grpc.add_EnvironmentServicer_to_server(service, self._server)
        wanted = join_address(host, port)
        try:
            if credentials:
                port = self._server.add_secure_port(wanted, credentials.credentials)
            else:
                port = self._server.add_insecure_port(wanted)
        except RuntimeError:
            raise InputError(f"Cannot listen on {wanted}.") from None
        self.address = join_address(host, port)
        self._server.start()
        if not (is_private or (credentials and credentials.checks_clients)):
            needed = "--tls-ca" if credentials else "--tls-cert, --tls-key and --tls-ca"
            notice(f"Anyone who can reach {self.address} can use this server. Admit only known clients with {needed}.")

    def _open_world(self) -> World:
        with self._building, contextlib.ExitStack() as undo:

            def open_envs(env_kwargs: dict[str, Any]) -> Envs:
                # Whole games and raw rewards, since a client cannot know of any others.
                return undo.enter_context(make(self._env, 1, env_kwargs=env_kwargs, evaluation=True, **self._options))

            world = self._kind(open_envs, self._env_kwargs, self._draws)
            undo.pop_all()
            return world

    def close(self) -> bool:
        """End every stream, and with it every world. False if an env hangs."""
        self._server.stop(None)
        closer = threading.Thread(target=self._threads.shutdown, daemon=True)
        closer.start()
        closer.join(_CLOSING_SECONDS)
        return not closer.is_alive()


def _kind_of_world(env: Any) -> type[World]:
    if not re.fullmatch(r"corral/Tiles(-v\d+)?", name_of(env)):
        return World
    from corral.integrations.dm_env_rpc.server.tiles import TileWorld  # it brings in Numba

    return TileWorld


def _check_address(host: str, port: int) -> bool:
    """Whether only this machine can reach the address. gRPC would not say why it cannot listen there."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = found[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {join_address(host, port)}: {reason}.") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)  # gRPC listens on them all


def tls_credentials(cert: Path | None, key: Path | None, clients: Path | None) -> Tls | None:
    """A server's TLS credentials, or None if no file is given.

    Args:
        cert: The server's certificate, in a PEM file.
        key: Its private key.
        clients: A certificate authority. Only clients whose certificates it has signed may connect.
    """
    if not (cert or key or clients):
        return None
    if not (cert and key):
        raise InputError("TLS needs both --tls-cert and --tls-key.")
    authority = read_pem(clients) if clients else None
    pairs = [read_key_pair(key, cert)]
    return Tls(grpc.ssl_server_credentials(pairs, authority, require_client_auth=bool(clients)), bool(clients))
