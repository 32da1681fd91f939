"""The parent's handle on one worker process."""

import contextlib
import json
import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from typing import Any

import cloudpickle

from corral.core.cores import worker_environment
from corral.core.errors import how_it_ended
from corral.envs.engine.block import RESETTING
from corral.envs.engine.channel import Channel
from corral.envs.engine.faults import FaultError, name_envs
from corral.envs.engine.launcher import AT_WORK, SLOTS, ForkedProcess
from corral.envs.engine.processes import kill_descendants

_BOOT = (
    "import json, sys; descriptors, sys.path[:], module = json.loads(sys.argv.pop()); __import__(module);"
    "from corral.envs.engine.worker_main import main; main(descriptors)"
)
_CHECK_SECONDS = 0.1
_BUILDING = "its constructor"
_MIN_BUILDING_SECONDS = 300.0  # loading a game takes far longer than a step, so it has its own limit
_running: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class SharedFile:
    """Memory that workers map. It has no name, so it goes with its last user, however that one ends."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("corral")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def allocate(self, size: int) -> mmap.mmap:
        os.ftruncate(self.descriptor, size)
        return mmap.mmap(self.descriptor, size)


class Worker:
    """Never a fork of the parent. It runs in a process group of its own that Ctrl-C does not reach."""

    def __init__(self, name: str, memory: SharedFile, cores: int, timeout: float | None) -> None:
        self.rows = range(0)
        self._name, self._memory, self._cores, self._timeout = name, memory, cores, timeout
        self._number = 0
        self._call = _BUILDING
        self._cause_of_death = f"{name} is closed."
        self.alive = self._listening = self.is_awaited = False
        self.process: subprocess.Popen[bytes] | ForkedProcess

    def _connect(self) -> list[int]:
        """Open new pipes, and return the process's ends of them, for the caller to close."""
        slots = SharedFile()
        self._cursor = memoryview(slots.allocate(8 * SLOTS)).cast("q")
        self._cursor[AT_WORK] = -1
        (commands, writer), (reader, replies), (lifeline, self._lifeline) = os.pipe(), os.pipe(), os.pipe()
        self.channel = Channel(reader, writer)
        return [commands, replies, lifeline, os.dup(self._memory.descriptor), os.dup(slots.descriptor)]

    @staticmethod
    def start(workers: list["Worker"], preload: str = "corral") -> subprocess.Popen[bytes]:
        """Start one worker, or several through a launcher, and return the process that is our child."""
        lists = [worker._connect() for worker in workers]
        descriptors = [descriptor for own in lists for descriptor in own]
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, json.dumps([lists, list(map(str, sys.path)), preload])],
                stdin=subprocess.DEVNULL,
                env=os.environ | worker_environment(workers[0]._cores),
                pass_fds=descriptors,
                process_group=0,
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        for worker in workers:
            worker.process = child if len(workers) == 1 else ForkedProcess(child, worker._cursor)
            worker.alive = worker._listening = True
            _running.add(worker)
        return child

    def send(self, body: bytes, call: str) -> None:
        self._number += 1
        self._call = call
        if self.alive:
            try:  # noqa: SIM105 (this is the hot path)
                self.channel.send(self._number, body)
            except BrokenPipeError:
                pass  # `receive` finds out how it died

    def request(self, method: str, *arguments: Any) -> None:
        building = method in ("load", "describe", "attach", "rebuild")
        call = _BUILDING if building else f"{arguments[1] if method == 'call' else method}()"
        self.send(cloudpickle.dumps((method, arguments)), call)

    def ask(self, method: str, *arguments: Any) -> Any:
        self.request(method, *arguments)
        return self.receive()

    def receive(self) -> Any:
        """The answer to the latest message. One to an earlier message, which Ctrl-C cut off, is dropped."""
        if not self.alive:
            raise FaultError(self._cause_of_death, self.rows)
        number, body = -1, b""
        while number != self._number:
            if not self.channel.wait(_CHECK_SECONDS):
                self.is_awaited = True
                try:
                    self._watch()
                finally:
                    self.is_awaited = False
            try:
                number, body = self.channel.receive()
            except EOFError:
                raise self._died() from None
            if body and number != self._number and self._call == _BUILDING:
                _unpack(body)  # requests that build are sent without waiting, and each may fail
        return _unpack(body) if body else None

    def _watch(self) -> None:
        """Wait for a slow answer. The time limit starts again whenever the worker moves to another env or call."""
        limit = self._timeout
        if limit is not None and self._call == _BUILDING:
            limit = max(limit, _MIN_BUILDING_SECONDS)
        at_work, waited = self._cursor[AT_WORK], 0.0
        while not self.channel.wait(_CHECK_SECONDS):
            if self.process.poll() is not None:  # a process that it forked holds the pipe open
                raise self._died()
            waited += _CHECK_SECONDS  # not by the clock, which runs on while a scheduler suspends the job
            if self._cursor[AT_WORK] != at_work:
                at_work, waited = self._cursor[AT_WORK], 0.0
            elif limit is not None and waited > limit:
                raise self._lose(f"did not return from {self._at_work()[1]} within {limit:g} s (step_timeout)")

    def _died(self) -> FaultError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.poll()
        how = "stopped answering" if status is None else how_it_ended(status)
        hint = ", which often means that memory ran out" if status == -signal.SIGKILL else ""
        return self._lose(f"was lost in {self._at_work()[1]}: its worker process {how}{hint}")

    def _at_work(self) -> tuple[range, str]:
        """The envs that may be running, and in which call."""
        index, call = self._cursor[AT_WORK], self._call
        if index <= RESETTING:
            index, call = RESETTING - index, "reset()"
        return range(index, index + 1) if index in self.rows else self.rows, call

    def activity(self) -> str:
        rows, call = self._at_work()
        return f"{name_envs(self._name, rows)} in {call}"

    def _lose(self, what: str) -> FaultError:
        self._cause_of_death = f"{name_envs(self._name, self._at_work()[0])} {what}."
        self.kill()
        return FaultError(self._cause_of_death, self.rows)

    def hang_up(self) -> None:
        """Let the worker close its envs and leave."""
        if self._listening:
            self._listening = False
            self.channel.close()

    def kill(self) -> None:
        """End the worker and every process that it started."""
        if not self.alive:
            return
        if self.process.poll() is None:
            kill_descendants(self.process.pid)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.disown()

    def disown(self) -> None:
        if self.alive:
            self.alive = False
            self.hang_up()
            os.close(self._lifeline)


def _unpack(body: bytes) -> Any:
    succeeded, result = pickle.loads(body)
    if not succeeded:
        raise result
    return result


def close_workers(workers: list[Worker], grace_seconds: float = 3.0) -> None:
    deadline = time.monotonic() + grace_seconds
    try:
        for worker in workers:
            worker.hang_up()
        for worker in workers:
            while worker.alive and worker.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)
    finally:
        for worker in workers:
            worker.kill()


def _disown_all() -> None:
    """A fork of the parent must neither keep the workers alive nor end them."""
    for worker in _running:
        worker.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
