"""The dm_env_rpc service: which stream made and joined which world, and the answer to each request."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.integrations.dm_env_rpc.client.connection import SEED_HEADER
from corral.integrations.dm_env_rpc.client.served_spaces import SPACES_EXTENSION, SPACES_HEADER
from corral.integrations.dm_env_rpc.server.world import World

Code = grpc.StatusCode


class _RefusalError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(eq=False)
class _Stream:
    is_active: Callable[[], bool]
    joined: "_Entry | None" = None


@dataclass(eq=False)
class _Entry:
    name: str
    world: World
    creator: _Stream | None  # None once it has disconnected
    agent: _Stream | None = None


class Service:
    """A world lasts until it is destroyed, or until its creator and its agent have both disconnected.

    Args:
        open_world: Builds a new world.
        max_worlds: How many may exist at once.
        seed_setting: The name of the setting that seeds a world, which clients are told in a header.
    """

    def __init__(self, open_world: Callable[[], World], max_worlds: int, seed_setting: str) -> None:
        self._open_world, self._max_worlds, self._seed_setting = open_world, max_worlds, seed_setting
        self._entries: dict[str, _Entry] = {}
        self._numbers = itertools.count(1)
        self._free_slots = threading.BoundedSemaphore(max_worlds)
        self._lock = threading.RLock()  # for the entries; never held while an env runs

    def Process(self, requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:  # noqa: N802
        stream = _Stream(context.is_active)
        context.send_initial_metadata(((SEED_HEADER, self._seed_setting), (SPACES_HEADER, SPACES_EXTENSION)))
        try:
            for request in requests:
                yield self._answer(stream, request)
        finally:
            self._drop(stream)

    def _answer(self, stream: _Stream, request: Any) -> Any:
        kind, response = request.WhichOneof("payload"), pb.EnvironmentResponse()
        try:
            if kind is None or (kind == "extension" and request.extension.type_url != SPACES_EXTENSION):
                raise _RefusalError(Code.UNIMPLEMENTED, "This server takes no such extension, and no empty requests.")
            reply = getattr(response, kind)
            reply.SetInParent()
            getattr(self, f"_{kind}")(stream, getattr(request, kind), reply)
            return response
        except _RefusalError as error:
            code, message = error.code, str(error)
        except InputError as error:
            code, message = Code.INVALID_ARGUMENT, str(error)
        except Exception as error:
            notice(str(error))  # the traceback is for whoever runs the server
            code, message = Code.INTERNAL, str(error).partition("\n")[0]
        return pb.EnvironmentResponse(error={"code": code.value[0], "message": message})

    def _create_world(self, stream: _Stream, request: Any, reply: Any) -> None:
        if not self._free_slots.acquire(blocking=False):
            raise _RefusalError(Code.RESOURCE_EXHAUSTED, f"The server is at its limit of {self._max_worlds} world(s).")
        with contextlib.ExitStack() as undo:
            undo.callback(self._free_slots.release)
            world = undo.enter_context(contextlib.closing(self._open_world()))
            world.configure("create_world", request.settings)
            undo.pop_all()
        with self._lock:
            reply.world_name = name = f"world-{next(self._numbers)}"
            self._entries[name] = _Entry(name, world, stream)

    def _join_world(self, stream: _Stream, request: Any, reply: Any) -> None:
        with self._lock:
            if stream.joined:
                raise _RefusalError(Code.FAILED_PRECONDITION, f"Leave {stream.joined.name} first.")
            entry = self._find_unjoined(request.world_name)
            entry.agent, stream.joined = stream, entry
        try:
            entry.world.configure("join_world", request.settings)
        except Exception:
            self._leave_world(stream)
            raise
        reply.specs.CopyFrom(entry.world.specs)

    def _extension(self, stream: _Stream, request: Any, reply: Any) -> None:
        reply.type_url, reply.value = SPACES_EXTENSION, _joined(stream).spaces()

    def _step(self, stream: _Stream, request: Any, reply: Any) -> None:
        _joined(stream).step(request, reply)

    def _reset(self, stream: _Stream, request: Any, reply: Any) -> None:
        _joined(stream).configure("reset", request.settings)
        reply.specs.CopyFrom(_joined(stream).specs)

    def _reset_world(self, stream: _Stream, request: Any, reply: Any) -> None:
        entry = self._find(request.world_name)
        entry.world.configure("reset_world", request.settings)
        if stream.joined is entry:
            entry.world.end_episode()
        entry.world.await_interruption(stream.is_active)

    def _leave_world(self, stream: _Stream, *_: Any) -> None:
        if entry := stream.joined:
            entry.world.end_episode()
            with self._lock:
                entry.agent = stream.joined = None
            self._free_unused()

    def _destroy_world(self, stream: _Stream, request: Any, reply: Any) -> None:
        with self._lock:
            entry = self._entries.pop(self._find_unjoined(request.world_name).name)
        self._free(entry)

    def _find(self, name: str) -> _Entry:
        if entry := self._entries.get(name):
            return entry
        raise _RefusalError(Code.NOT_FOUND, f"There is no world {name!r:.80}.")

    def _find_unjoined(self, name: str) -> _Entry:
        if (entry := self._find(name)).agent:
            raise _RefusalError(Code.FAILED_PRECONDITION, f"An agent is joined to {name}.")
        return entry

    def _drop(self, stream: _Stream) -> None:
        with self._lock:
            for entry in self._entries.values():
                if entry.creator is stream:
                    entry.creator = None
        self._leave_world(stream)
        self._free_unused()

    def _free_unused(self) -> None:
        with self._lock:
            unused = [entry for entry in self._entries.values() if not (entry.creator or entry.agent)]
            for entry in unused:
                del self._entries[entry.name]
        for entry in unused:
            self._free(entry)

    def _free(self, entry: _Entry) -> None:
        try:
            entry.world.close()
        except Exception as error:
            notice(f"{entry.name} raised {type(error).__name__} as it closed: {error}")
        finally:
            self._free_slots.release()


def _joined(stream: _Stream) -> World:
    if stream.joined is None:
        raise _RefusalError(Code.FAILED_PRECONDITION, "Join a world first.")
    return stream.joined.world
