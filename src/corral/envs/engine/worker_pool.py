"""Starts the worker processes of one set of envs, and ends them."""

import time

from corral.core.cores import available_cores
from corral.core.load import spare_cores
from corral.core.processes.affinity import current_core, spread_over_cores, unpin
from corral.core.processes.descendants import child_ids
from corral.core.processes.shared_memory import SharedMemory
from corral.core.processes.system import make_room_for_links
from corral.envs.engine.neighbours import pickle_source
from corral.envs.engine.sources import Description, Source
from corral.envs.engine.worker import Worker, close_workers

_SETTLING_SECONDS = 0.5  # moving envs takes milliseconds, which a brief change of load does not repay


class WorkerPool:
    """The workers, and the memory that they share with this process. It starts with no workers.

    Args:
        source: What the workers build their envs from.
        step_timeout: Seconds after which a worker's call counts as hung.
    """

    def __init__(self, source: Source, step_timeout: float | None) -> None:
        self.workers: list[Worker] = []
        self.memory = SharedMemory()
        self.cores = available_cores()
        self._source, self._step_timeout = source, step_timeout
        self._pickled = b""
        self._may_pin: bool | None = None
        self._situation: tuple[int | None, ...] = ()  # in which `share_cores` last arranged the workers
        self._settled_spare = 0
        self._unsettled_at: float | None = None  # since when the spare cores have been other than that

    def unavailable_reason(self) -> str | None:
        """Why this source cannot run in workers, if it cannot. The first call pickles the source for them."""
        if self._source.borrowed:
            return "it is a live env; pass a function that builds it"
        try:
            self._pickled = self._pickled or pickle_source(self._source)
        except Exception as error:
            return f"its factory or arguments cannot be sent to one ({error})"
        return None

    def add(self, count: int, cores: int = 1) -> None:
        """Start `count` more workers, each of which may use `cores` threads. It does not wait for them."""
        new = [Worker(self._source.name, self.memory, cores, self._step_timeout) for _ in range(count)]
        self.workers += new
        make_room_for_links(len(self.workers))
        if count > max(2, self.cores):
            Worker.start(new, preload=type(self._source.build).__module__)
        for worker in new:
            if not worker.alive:
                Worker.start([worker])
            worker.request("load", self._pickled)

    def attach(self, worker: Worker, description: Description, count: int) -> None:
        """Ask a worker to build the envs of its rows, out of `count` in all. The caller receives the answer."""
        worker.request("attach", description, worker.rows, count)

    def respawn(self, worker: Worker, description: Description, count: int) -> None:
        """Give a lost worker a new process, and wait until that has built its envs."""
        self._may_pin = None
        Worker.start([worker])
        worker.request("load", self._pickled)
        self.attach(worker, description, count)
        worker.receive()

    def share_cores(self, parent_steps: bool) -> None:
        """Call it before each step. It costs next to nothing until the load changes or this process moves.

        While there is a spare core for each process that steps, they keep to different ones and spin. Otherwise a
        spinning process would burn the time that the other needs, and a pinned one could not leave a crowded core.
        """
        spare = spare_cores(min(len(self.workers) + 1, self.cores))
        if spare == self._settled_spare:
            self._unsettled_at = None
        else:
            self._rest_workers(spare)
        situation = spare, self._settled_spare, current_core() if parent_steps and spare > 1 else None
        if situation == self._situation and self._may_pin is not None:
            return
        self._situation = situation
        if self._may_pin is None:  # a game that a simulator starts would inherit the limit
            ids = [worker.process.pid for worker in self.workers]
            self._may_pin = len(ids) <= self.cores and not any(map(child_ids, ids))
        active = [worker for worker in self.workers if not (worker.should_rest and worker.take_in)]
        for worker in self.workers:
            worker.set_spinning(len(active) < spare and worker in active)
        if self._may_pin and len(active) + parent_steps <= spare:
            spread_over_cores([worker.process.pid for worker in active], situation[2])
        elif self._may_pin:
            unpin([worker.process.pid for worker in active])

    def _rest_workers(self, spare: int) -> None:
        """Once a change of load has lasted, the workers without a core of their own give their envs to this process."""
        now = time.monotonic()
        self._unsettled_at = self._unsettled_at or now
        if now - self._unsettled_at >= _SETTLING_SECONDS:
            self._settled_spare, self._unsettled_at = spare, None
            for position, worker in enumerate(self.workers, start=1):
                worker.should_rest = position >= spare

    def clear(self) -> None:
        """End the workers. New ones may be added afterwards."""
        close_workers(self.workers)
        self.workers.clear()

    def close(self) -> None:
        try:
            close_workers(self.workers)
        finally:
            self.memory.close()
        for worker in self.workers:
            if worker.stand_in:
                worker.stand_in.close()
