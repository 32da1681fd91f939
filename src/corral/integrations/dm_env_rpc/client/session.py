"""One agent's session in one world: starting the game, creating and joining the world, and leaving it."""

import re
from collections.abc import Mapping
from typing import Any

from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb

from corral.core.errors import InputError, SimulatorError
from corral.envs.adapters.remote_names import TILE_GAME, address_of, is_program, program_of
from corral.integrations.dm_env_rpc.client.connection import SEED_HEADER, Connection
from corral.integrations.dm_env_rpc.client.game import HOST, GameProcess
from corral.integrations.dm_env_rpc.client.options import RemoteOptions
from corral.integrations.dm_env_rpc.client.served_spaces import (
    SPACES_EXTENSION,
    SPACES_HEADER,
    ServedSpace,
    decode_spaces,
)
from corral.integrations.dm_env_rpc.client.specs import Specs
from corral.integrations.dm_env_rpc.client.tensors import pack_settings


class Session:
    """Joins a world and reads its specs.

    Args:
        name: `rpc://host:port`, or `exec:path` for a game to start.
        options: The settings to send, and how to connect.
    """

    def __init__(self, name: str, options: RemoteOptions) -> None:
        if options.world is not None and options.create:
            raise InputError("world joins a world that exists, so the create settings would go unsent. Keep one.")
        create, join = pack_settings(options.create, "create"), pack_settings(options.join, "join")
        self._reset_settings = pack_settings(options.reset, "reset")
        self.game: GameProcess | None = None
        self.destroys_after_failure = True
        self._connection: Connection | None = None
        self._joined = self._created = False
        self.world = ""
        try:
            if is_program(name):
                self.game = GameProcess(program_of(name), options)
            else:
                options.refuse(("flags", "time_scale", "log_dir"), "is for a game that Corral starts, with exec:")
            host, port = (HOST, self.game.port) if self.game else address_of(name)
            self._connection = Connection(host, port, options, self.game)
            self.world = self._create(create) if options.world is None else options.world
            self._specs = self._join(join)
            served = (
                self._served_spaces() if self._connection.header(SPACES_HEADER) and options.profile != "none" else {}
            )
        except BaseException as error:
            self.close()
            # The tile game shows its specs, by which it is known, only to a client that has its settings.
            if isinstance(error, SimulatorError) and options.profile == "auto" and re.match(r"World_\d", self.world):
                raise SimulatorError(f"{error} If it is the Unity tile game, set profile={TILE_GAME}.") from None
            raise
        offered = self._connection.header(SEED_HEADER)
        self.is_corral, self.seed_setting = offered is not None, options.seed_setting or offered
        self.actions = Specs(self._specs.actions, "action", served.get("action"))
        self.observations = Specs(self._specs.observations, "observation", served.get("observation"))

    def call(self, request: Any) -> Any:
        if self._connection is None:
            raise SimulatorError("The connection is closed.")
        return self._connection.call(request)

    def _create(self, settings: Mapping[str, Any]) -> str:
        reply = self.call(pb.EnvironmentRequest(create_world=pb.CreateWorldRequest(settings=settings)))
        self._created = True
        return str(reply.world_name)

    def _join(self, settings: Mapping[str, Any]) -> Any:
        reply = self.call(pb.EnvironmentRequest(join_world={"world_name": self.world, "settings": settings}))
        self._joined = True
        return reply.specs

    def _served_spaces(self) -> dict[str, ServedSpace]:
        request = pb.EnvironmentRequest()
        request.extension.type_url = SPACES_EXTENSION
        return decode_spaces(self.call(request).value)

    def reset(self, seed: int | None) -> None:
        """End the episode. The next step starts a new one."""
        seeding = {} if seed is None or not self.seed_setting else pack_settings({self.seed_setting: seed}, "reset")
        reply = self.call(pb.EnvironmentRequest(reset=pb.ResetRequest(settings=self._reset_settings | seeding)))
        self._check_same(reply.specs, "Reset")

    def rebuild_world(self, create: Mapping[str, Any], join: Mapping[str, Any]) -> None:
        """Reset the world and join it again. The tile game's ResetWorld unjoins the caller by itself."""
        settings = pack_settings(create, "create")
        if self.is_corral:
            self.call(pb.EnvironmentRequest(leave_world={}))
        self.call(pb.EnvironmentRequest(reset_world={"world_name": self.world, "settings": settings}))
        self._joined = False
        self._check_same(self._join(pack_settings(join, "join")), "JoinWorld")

    def _check_same(self, specs: Any, phase: str) -> None:
        if specs.ByteSize() and specs != self._specs:
            raise SimulatorError(f"The server changed its specs in {phase}, but Corral needs fixed spaces.")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        try:
            if connection:
                connection.close([] if self.game else self._last_requests(connection.is_usable))
        finally:
            if self.game:
                self.game.close()

    def _last_requests(self, is_usable: bool) -> list[Any]:
        """Leave and destroy the world, since some servers free nothing when a client only disconnects."""
        requests = [pb.EnvironmentRequest(leave_world={})] if self._joined else []
        if self._created and (is_usable or self.destroys_after_failure):
            requests.append(pb.EnvironmentRequest(destroy_world={"world_name": self.world}))
        return requests
