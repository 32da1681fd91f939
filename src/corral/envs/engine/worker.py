"""The parent's handle on one worker process."""

import pickle
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import cloudpickle

from corral.core.cores import worker_environment
from corral.core.errors import how_it_ended
from corral.core.processes.channel import Channel
from corral.core.processes.children import ChildProcess, close_processes
from corral.core.processes.descendants import SIGKILL
from corral.core.processes.forks import start_functions
from corral.core.processes.shared_memory import SharedMemory
from corral.core.processes.system import after_fork, close_descriptor, open_link
from corral.envs.engine.block import RESETTING
from corral.envs.engine.faults import FaultError, name_envs
from corral.envs.engine.messages import CURSOR_BYTES, MAY_SPIN, STEP, STEP_WITH_INFO
from corral.envs.engine.moving import PackedEnvs
from corral.envs.engine.single import SingleBlock

_MAIN = "corral.envs.engine.worker_main:main"
_SECONDS_TO_CLOSE = 3.0
CHECK_SECONDS = 0.1
_BUILDING = "its constructor"
_MIN_BUILDING_SECONDS = 300.0  # loading a game takes far longer than a step, so it has its own limit
_running: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker:
    """A process that steps some of the envs. It is never a fork of the parent, and Ctrl-C does not reach it.

    While `should_rest` is set, the process sleeps and its envs step in the parent, inside `receive`.

    Args:
        name: The env's name, for errors.
        memory: Holds the buffers that the parent and all workers share.
        cores: How many threads its libraries may use.
        timeout: Seconds after which one env's call counts as hung.
    """

    def __init__(self, name: str, memory: SharedMemory, cores: int, timeout: float | None) -> None:
        self.rows = range(0)
        self._name, self._memory, self._cores, self._timeout = name, memory, cores, timeout
        self._number = 0
        self._call = _BUILDING
        self._cause_of_death = f"{name} is closed."
        self.alive = self._listening = False
        self._seen: int | None = None  # the cursor at the latest `check_progress` of this call
        self._waited = 0.0
        self.process: ChildProcess
        self.should_rest = False
        self.take_in: Callable[[range, PackedEnvs], SingleBlock | None] | None = None  # None where the envs cannot move
        self.stand_in: SingleBlock | None = None  # has the envs while the process rests
        self._message = STEP  # the latest, for the stand-in

    def _connect(self, ours_to_close: ExitStack) -> tuple[list[Any], list[int]]:
        """Open a new channel. Returns the arguments of the process's `main`, and the descriptors that it inherits."""
        cursor = SharedMemory()  # where the worker notes which env it is calling
        ours_to_close.callback(cursor.close)
        self._cursor = memoryview(cursor.allocate(CURSOR_BYTES)).cast("q")
        self._cursor[0] = -1
        ours, theirs = open_link()
        for descriptor in theirs:
            ours_to_close.callback(close_descriptor, descriptor)
        self.channel = Channel(ours)
        return [theirs, self._memory.key, cursor.key], [*theirs, *self._memory.descriptors, *cursor.descriptors]

    @staticmethod
    def start(workers: list["Worker"], preload: str | None = None) -> None:
        """With `preload`, they may be forks of an interpreter that has imported that module."""
        options = {"grace_seconds": _SECONDS_TO_CLOSE, "variables": worker_environment(workers[0]._cores)}
        with ExitStack() as ours_to_close:
            arguments, descriptors = zip(*(worker._connect(ours_to_close) for worker in workers), strict=True)
            processes = start_functions(_MAIN, list(arguments), list(descriptors), preload, **options)
            for worker, process in zip(workers, processes, strict=True):
                worker.process = process
                worker.alive = worker._listening = True
                _running.add(worker)

    def set_spinning(self, spins: bool) -> None:
        """Whether both sides look for a message for a moment, before they sleep."""
        self.channel.spins = spins
        self._cursor[MAY_SPIN] = spins

    def send(self, body: bytes, call: str) -> None:
        if body == STEP and self.take_in and self.should_rest != (self.stand_in is not None):
            self._move_envs(self.take_in)
        if self.stand_in:
            self._message = body
        else:
            self._send(body, call)

    def _move_envs(self, take_in: Callable[[range, PackedEnvs], SingleBlock | None]) -> None:
        """The envs are copied, and `stand_in` changes last, so an interruption leaves them whole in one place."""
        try:
            if self.stand_in is None:
                packed = self.ask("pack")
                self.stand_in = packed and take_in(self.rows, packed)
            elif packed := self.stand_in.pack():
                self._send(pickle.dumps(("unpack", (packed,))), "unpack()")
                if self._receive():
                    self.stand_in = None
        except FaultError:  # the process is gone. If the envs went with it, `receive` says so.
            pass
        if self.should_rest != (self.stand_in is not None):
            self.take_in = None

    def _send(self, body: bytes, call: str) -> None:
        self._number += 1
        self._call, self._seen = call, None
        if self.alive:
            try:  # noqa: SIM105 (this is the hot path)
                self.channel.send(self._number, body)
            except ConnectionError:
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
        if self.stand_in is None:
            return self._receive()
        if self._message in (STEP, STEP_WITH_INFO):
            return self.stand_in.step(self._message == STEP_WITH_INFO)
        method, arguments = pickle.loads(self._message)
        return getattr(self.stand_in, method)(*arguments)

    def _receive(self) -> Any:
        if not self.alive:
            raise FaultError(self._cause_of_death, self.rows)
        number, body = -1, b""
        while number != self._number:
            while not self.channel.wait(CHECK_SECONDS):
                self.check_progress()
            try:
                number, body = self.channel.receive()
            except (EOFError, ConnectionError):
                raise self._died() from None
            if body and number != self._number and self._call == _BUILDING:
                _unpack(body)  # requests that build are sent without waiting, and each may fail
        self._seen = None
        return _unpack(body) if body else None

    @property
    def is_awaited(self) -> bool:
        """Whether it has been found late with an answer, and is still at work on it."""
        return self.alive and self._seen is not None and self._seen == self._cursor[0]

    def check_progress(self) -> None:
        """Call it every `CHECK_SECONDS` until the answer comes. It raises if the worker has died or hangs.

        The time limit starts again whenever the worker moves to another env or call.
        """
        limit = self._timeout
        if limit is not None and self._call == _BUILDING:
            limit = max(limit, _MIN_BUILDING_SECONDS)
        if self._seen is not None and self.process.poll() is not None:  # a process that it forked holds the pipe open
            raise self._died()
        self._waited += CHECK_SECONDS  # not by the clock, which runs on while a scheduler suspends the job
        if self._cursor[0] != self._seen:
            self._seen, self._waited = self._cursor[0], 0.0
        elif limit is not None and self._waited > limit:
            raise self._lose(f"did not return from {self._at_work()[1]} within {limit:g} s (step_timeout)")

    def _died(self) -> FaultError:
        status = self.process.wait(1)
        how = "stopped answering" if status is None else how_it_ended(status)
        hint = ", which often means that memory ran out" if status == -SIGKILL else ""
        return self._lose(f"was lost in {self._at_work()[1]}: its worker process {how}{hint}")

    def _at_work(self) -> tuple[range, str]:
        """The envs that may be running, and in which call."""
        index, call = self._cursor[0], self._call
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
        if self.alive:
            self.process.kill()
            self.disown()

    def disown(self) -> None:
        self.alive = False
        self.hang_up()


def _unpack(body: bytes) -> Any:
    succeeded, result = pickle.loads(body)
    if not succeeded:
        raise result
    return result


def close_workers(workers: list[Worker]) -> None:
    try:
        for worker in workers:
            worker.hang_up()
        close_processes([worker.process for worker in workers if worker.alive])
    finally:
        for worker in workers:
            worker.kill()


def _disown_all() -> None:
    """A fork of the parent must neither keep the workers alive nor end them."""
    for worker in _running:
        worker.disown()


after_fork(_disown_all)
