"""The program that a worker process runs. It never imports the user's main module."""

import atexit
import contextlib
import faulthandler
import mmap
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from typing import Any

import cloudpickle

from corral.core.errors import CorralError, SimulatorError
from corral.core.spaces import Layout
from corral.envs.engine.buffers import allocate_buffers
from corral.envs.engine.channel import STEP_WITH_INFO, Channel
from corral.envs.engine.host import Host
from corral.envs.engine.launcher import AT_WORK, fork_workers
from corral.envs.engine.processes import kill_descendants
from corral.envs.engine.sources import Description

# When the parent dies, a healthy worker closes its envs and leaves. One that is stuck in native code
# cannot, nor could a thread of it, so a shell waits for the parent's end and then kills the whole group.
_GUARD = "trap '' HUP INT TERM; read line; sleep 2; kill -s KILL 0"


class _Server:
    def __init__(self, channel: Channel, memory: int, cursor: int) -> None:
        self._channel = channel
        self._memory = memory
        self._cursor = memoryview(mmap.mmap(cursor, 0)).cast("q")
        self._host: Any = None

    def serve(self) -> None:
        channel = self._channel
        while True:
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
            self._cursor[AT_WORK] = -1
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

    def attach(self, description: Description, rows: range, count: int, spins: bool) -> None:
        layouts = Layout(description.observation_space), Layout(description.action_space)
        buffers = allocate_buffers(*layouts, count, lambda size: mmap.mmap(self._memory, size))
        self._host.attach(description, rows, buffers)
        self._channel.spins = spins

    def close(self) -> None:
        if self._host is not None:
            self._host.close()


def _pickle(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):  # it holds a class from the user's script
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]


def main(descriptor_lists: list[list[int]]) -> None:
    # Slurm and systemd signal every process of a job. The parent saves, and then ends its workers itself.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:  # under nohup
            continue
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, simulators' programs do not inherit this
        signal.siginterrupt(number, False)  # native code may not expect a read to be cut short
    descriptors = descriptor_lists[0] if len(descriptor_lists) == 1 else fork_workers(descriptor_lists)
    if descriptors is None:
        return
    reader, writer, lifeline, memory, cursor = descriptors
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    _let_forks_be_terminated()
    if sys.stderr is not None:
        faulthandler.enable()
    quiet = subprocess.DEVNULL
    guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=lifeline, stdout=quiet, stderr=quiet)
    atexit.register(_leave_nothing, guard, os.getppid())  # first in, so it runs after the simulators' own
    server = _Server(Channel(reader, writer), memory, cursor)
    with contextlib.closing(server), contextlib.suppress(EOFError, BrokenPipeError):
        server.serve()  # until the parent hangs up or dies


def _let_forks_be_terminated() -> None:
    """A simulator ends its own forks with SIGTERM, perhaps at once, so it is held back until they obey it."""
    hold = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    release = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    ours = signal.getsignal(signal.SIGTERM)

    def obey() -> None:
        if signal.getsignal(signal.SIGTERM) is ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=obey)


def _leave_nothing(guard: subprocess.Popen[bytes], parent: int) -> None:
    """Kill what the simulators left running, in any process group."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    kill_descendants(os.getpid())
    guard.wait()
    if os.getppid() != parent:  # otherwise the parent does this, once it has read our exit status
        os.killpg(0, signal.SIGKILL)
