"""Opens all the blocks of one set of envs, in this process and in workers, and closes them."""

import os
from functools import partial

from corral.core.errors import CorralError
from corral.core.notices import notice
from corral.core.spaces import Layout
from corral.envs.engine.block import RESETTING, Block
from corral.envs.engine.buffers import allocate_buffers
from corral.envs.engine.faults import name_envs
from corral.envs.engine.host import Host
from corral.envs.engine.neighbours import Neighbour
from corral.envs.engine.options import EngineOptions
from corral.envs.engine.placement import Placement
from corral.envs.engine.planner import PlacementPlanner
from corral.envs.engine.single import SingleBlock
from corral.envs.engine.sources import Source
from corral.envs.engine.threaded import ThreadedBlock
from corral.envs.engine.worker_pool import WorkerPool


class Blocks:
    """This process's block, the workers that hold the others, and the buffers that they all write to.

    Args:
        source: How to build the simulators.
        count: How many envs the user asked for. None leaves it to the source.
        options: The backend and its settings.
    """

    def __init__(self, source: Source, count: int | None, options: EngineOptions) -> None:
        self.source = source
        self.pool = WorkerPool(source, options.step_timeout)
        self._host = Host(source)
        self._booting = False
        self._owner = os.getpid()
        self._neighbour = Neighbour(source)
        try:
            self._open(PlacementPlanner(self._host, self.pool, options), count)
        except BaseException:
            self.close()
            raise

    def _open(self, planner: PlacementPlanner, asked: int | None) -> None:
        self.description, self.count, self.placement = planner.plan(asked)
        self.sharing, self._demands_workers = planner.sharing, planner.options.demands_workers
        pool, layouts = self.pool, (Layout(self.description.observation_space), Layout(self.description.action_space))
        pool.add(self.placement.workers - len(pool.workers))
        self.buffers = allocate_buffers(*layouts, self.count, pool.memory.allocate if pool.workers else bytearray)
        self.buffers.valid[:] = self.buffers.has_final[:] = True

        shares = self.placement.shares(self.count)
        for worker, rows in zip(pool.workers, shares[self.placement.parent_steps :], strict=True):
            worker.rows = rows
            pool.attach(worker, self.description, self.count)
        if self.placement.parent_steps:
            self._host.attach(self.description, shares[0], self.buffers)
        if self.placement.needs_idle_cores and self.description.is_self_contained:
            for worker in pool.workers:
                worker.take_in = partial(self._host.take_in, self.description, self.buffers)
        if self.sharing or (self.local and self.description.may_share and not planner.was_compared):
            self._neighbour.register(self.sharing, self.description.build_seconds)
        self._booting = bool(pool.workers)
        if self._demands_workers:
            self.finish_booting()

    @property
    def local(self) -> Block | None:
        return self._host.block

    def waiting_for(self) -> str:
        """Which env is at work, and in which call where that is known."""
        for worker in self.pool.workers:
            if worker.is_awaited:
                return worker.activity()
        if isinstance(self.local, ThreadedBlock):
            return name_envs(self.source.name, self.local.busy_rows())
        if not isinstance(self.local, SingleBlock):
            return self.source.name
        index = self._host.cursor[0]
        index, call = (RESETTING - index, " in reset()") if index <= RESETTING else (index, "")
        return name_envs(self.source.name, range(index, index + 1)) + call

    def finish_booting(self) -> None:
        """Wait for the workers. Those that `auto` chose boot while the caller does other things."""
        if not self._booting:
            return
        try:
            for worker in self.pool.workers:
                worker.receive()
        except (CorralError, AttributeError) as error:
            if self._demands_workers:
                raise
            notice(f"Stepping inline, since a worker could not build the env: {str(error).splitlines()[0]}")
            self.pool.clear()
            self._host.close()
            self.placement = Placement(0, True, "a worker could not build the env")
            self._host.attach(self.description, range(self.count), self.buffers)
        self._booting = False

    def close(self) -> None:
        if os.getpid() != self._owner:  # a fork of the program must leave the envs to their owner
            return
        self._neighbour.unregister()
        try:
            self.pool.close()
        finally:
            self._host.close()
