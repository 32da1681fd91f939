"""Steps that have begun, and whose results arrive in any order."""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from corral.core.errors import InputError
from corral.core.processes.channel import READABLE
from corral.core.processes.system import Poller
from corral.envs.engine.block import Block, Report
from corral.envs.engine.faults import FaultError
from corral.envs.engine.messages import STEP
from corral.envs.engine.threaded import ThreadedBlock
from corral.envs.engine.worker import CHECK_SECONDS, Worker

Part = Block | Worker  # a block in this process, or the worker that holds one

_SHORTEST_SLEEP = 1e-3  # seconds; `poll` cannot wait for less
_TURNS_OF_PATIENCE = 2  # with one, two batches that take turns would never merge


class Arrival(NamedTuple):
    part: Part
    rows: range
    report: Report | None


class StepsUnderWay(ABC):
    """A *group* is some rows that step together. It starts once all of them have been sent.

    Args:
        groups: The rows of each group, in order.
    """

    def __init__(self, groups: list[range]) -> None:
        self.groups = groups
        self._group_of = [group for group, rows in enumerate(groups) for _ in rows]
        self._is_sent = [False] * len(self._group_of)
        self._unsent = [len(rows) for rows in groups]
        self._running: dict[int, float] = {}  # when each group started, by its first row, the earliest first
        self._returned_at = time.perf_counter()
        self._turn_seconds = 0.0  # for which the caller was last busy, stepping its own envs included

    def send(self, rows: list[int]) -> None:
        for row in rows:
            if self._is_sent[row]:
                raise InputError(f"Env {row} was sent again before it was received.")
            self._is_sent[row] = True
            group = self._group_of[row]
            self._unsent[group] -= 1
            if not self._unsent[group]:
                self._unsent[group] = len(self.groups[group])
                self._running[self.groups[group].start] = time.perf_counter()
                self._start(group)

    def receive(self) -> list[Arrival]:
        """Wait for one group, and then briefly for those that are about to follow.

        That keeps envs of even pace in one batch where the caller's turn is expensive, as with a CNN. A group that is
        already late is not waited for.
        """
        if not self._running:
            raise InputError("No env is stepping. Send them first.")
        arrivals = self._step_here()
        turn, before = time.perf_counter() - self._returned_at, self._turn_seconds
        self._turn_seconds, turn = turn, min(turn, before)  # a single long one, as for an update, does not count
        if arrivals and len(self._running) > 1:
            arrivals += self._collect(0.0)
        elif turn < _SHORTEST_SLEEP:
            turn = 0.0
        while not arrivals:
            arrivals = self._collect(CHECK_SECONDS)
        started, now = max(self._running.pop(arrival.rows.start) for arrival in arrivals), time.perf_counter()
        late_before, until = started - (now - started), now + _TURNS_OF_PATIENCE * turn
        while self._running and next(reversed(self._running.values())) > late_before:
            if (seconds := until - time.perf_counter()) <= 0:
                break
            for arrival in self._collect(min(seconds, CHECK_SECONDS)):
                del self._running[arrival.rows.start]
                arrivals.append(arrival)
        for _, rows, _ in arrivals:
            self._is_sent[rows.start : rows.stop] = [False] * len(rows)
        self._returned_at = time.perf_counter()
        return sorted(arrivals, key=lambda arrival: arrival.rows.start)

    @abstractmethod
    def _start(self, group: int) -> None: ...

    def _step_here(self) -> list[Arrival]:
        """Take the steps that fall to the calling thread."""
        return []

    @abstractmethod
    def _collect(self, seconds: float) -> list[Arrival]:
        """The groups that have finished, after waiting up to that long for the first."""


class ProcessSteps(StepsUnderWay):
    """Each process is a group. This one steps its own block when it comes to receive."""

    def __init__(self, parts: list[Part]) -> None:
        super().__init__([part.rows for part in parts])
        self._parts = parts
        self._due_here: list[Block] = []
        self._awaited: dict[int, Worker] = {}  # by the descriptor on which they answer
        self._ready: list[Worker] = []
        self._poller = Poller()
        self._checked_at = time.monotonic()

    def _start(self, group: int) -> None:
        part = self._parts[group]
        if not isinstance(part, Worker):
            self._due_here.append(part)
            return
        part.send(STEP, "step()")
        if part.alive and not part.stand_in:
            self._awaited[part.channel.reader] = part
            self._poller.register(part.channel.reader, READABLE)
        else:
            self._ready.append(part)  # to step here, or to say how it was lost

    def _step_here(self) -> list[Arrival]:
        if not self._due_here:
            return []
        block = self._due_here.pop()
        return [Arrival(block, block.rows, block.step())]

    def _collect(self, seconds: float) -> list[Arrival]:
        ready, self._ready = self._ready, []
        if seconds and not ready and len(self._awaited) == 1:  # it may spin, which wakes sooner
            next(iter(self._awaited.values())).channel.wait(seconds)
            seconds = 0.0
        ready += [self._forget(reader) for reader, _ in self._poller.poll(0 if ready else seconds * 1000)]
        arrivals = []
        for worker in ready:
            try:
                report = worker.receive()
            except FaultError as fault:
                report = Report(faults=[fault])
            arrivals.append(Arrival(worker, worker.rows, report))
        if (now := time.monotonic()) - self._checked_at >= CHECK_SECONDS:
            self._checked_at = now
            for reader, worker in list(self._awaited.items()):
                try:
                    worker.check_progress()
                except FaultError as fault:
                    arrivals.append(Arrival(self._forget(reader), worker.rows, Report(faults=[fault])))
        return arrivals

    def _forget(self, reader: int) -> Worker:
        self._poller.unregister(reader)
        return self._awaited.pop(reader)


class ThreadSteps(StepsUnderWay):
    """Each env is a group, with a thread of its own."""

    def __init__(self, block: ThreadedBlock) -> None:
        super().__init__([range(row, row + 1) for row in block.rows])
        self._block = block
        self._answers: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    def _start(self, group: int) -> None:
        self._block.begin_step(group, self._answers.put)

    def _collect(self, seconds: float) -> list[Arrival]:
        arrivals: list[Arrival] = []
        with suppress(Empty):
            while not (arrivals and self._answers.empty()):
                row, answer = self._answers.get(timeout=seconds)
                if isinstance(answer, BaseException):
                    raise answer
                arrivals.append(Arrival(self._block, self.groups[row], answer))
        return arrivals
