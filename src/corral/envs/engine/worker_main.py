"""The program that a worker process runs. It never imports the user's main module."""

import contextlib
import faulthandler
import pickle
import sys
from typing import Any

import cloudpickle

from corral.core.errors import CorralError, SimulatorError
from corral.core.processes.channel import Channel
from corral.core.processes.descendants import kill_descendants_at_exit
from corral.core.processes.shared_memory import MemoryKey, keep_private, map_memory
from corral.core.processes.system import inherited, leave_signals_to_parent
from corral.core.spaces import Layout
from corral.envs.engine.buffers import allocate_buffers
from corral.envs.engine.host import Host
from corral.envs.engine.messages import CURSOR_BYTES, MAY_SPIN, STEP_WITH_INFO
from corral.envs.engine.sources import Description


class _Server:
    def __init__(self, channel: Channel, memory: MemoryKey, cursor: MemoryKey) -> None:
        self._channel = channel
        self._memory = memory
        self._cursor = memoryview(map_memory(cursor, CURSOR_BYTES)).cast("q")
        self._host: Any = None

    def serve(self) -> None:
        channel = self._channel
        while True:
            channel.spins = self._cursor[MAY_SPIN] != 0
            if channel.spins:
                channel.wait(None)
            number, body = channel.receive()
            try:
                result = self._run(body) if body else self._host.block.step()
                reply = b"" if result is None else _pickle((True, result))
            except (CorralError, AttributeError) as error:
                reply = _pickle((False, error))
            except Exception as error:
                reply = _pickle((False, SimulatorError(f"{type(error).__name__} in a worker: {error}")))
            self._cursor[0] = -1
            channel.send(number, reply)

    def _run(self, body: bytes) -> Any:
        if body == STEP_WITH_INFO:
            return self._host.block.step(True)
        method, arguments = pickle.loads(body)
        if method in ("describe", "probe"):
            return getattr(self._host, method)(*arguments)
        return getattr(self if method in ("load", "attach") else self._host.block, method)(*arguments)

    def load(self, source: bytes) -> None:
        self._host = Host(pickle.loads(source), self._cursor)

    def attach(self, description: Description, rows: range, count: int) -> None:
        layouts = Layout(description.observation_space), Layout(description.action_space)
        buffers = allocate_buffers(*layouts, count, lambda size: map_memory(self._memory, size))
        self._host.attach(description, rows, buffers)

    def close(self) -> None:
        if self._host is not None:
            self._host.close()


def _pickle(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):  # it holds a class from the user's script
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]


def main(link: list[int], memory: MemoryKey, cursor: MemoryKey) -> None:
    """`memory` holds the shared buffers, and `cursor` names the env at work."""
    leave_signals_to_parent()
    kill_descendants_at_exit()
    keep_private(memory)
    keep_private(cursor)
    if sys.stderr is not None:
        faulthandler.enable()
    server = _Server(Channel(inherited(link)), memory, cursor)
    with contextlib.closing(server), contextlib.suppress(EOFError, ConnectionError):
        server.serve()  # until the parent hangs up or dies
