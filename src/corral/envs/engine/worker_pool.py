"""Starts the processes that hold the simulators, and ends them."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import Any

from corral.core.cores import available_cores
from corral.core.errors import CorralError, InputError, SimulatorError, suggestion
from corral.core.memory import check_fits
from corral.core.notices import notice
from corral.core.spaces import Layout
from corral.envs.engine.block import RESETTING, Block
from corral.envs.engine.buffers import allocate_buffers
from corral.envs.engine.faults import FaultError, name_envs
from corral.envs.engine.host import Host
from corral.envs.engine.neighbours import Neighbour, open_neighbours, pickle_source, was_built_here
from corral.envs.engine.placement import Placement, choose_placement
from corral.envs.engine.probe import StepCost
from corral.envs.engine.processes import child_ids, current_core, kill_children, spread_over_cores, started_here
from corral.envs.engine.sharing import Sharing
from corral.envs.engine.single import SingleBlock
from corral.envs.engine.sources import Description, Source
from corral.envs.engine.threaded import ThreadedBlock
from corral.envs.engine.worker import SharedFile, Worker, close_workers

BACKENDS = ("auto", "inline", "process")
_MAX_SINGLE_ENVS = 2**16
_MAX_APART_ON_SUSPICION = 64
_LEAST_WORKER_BYTES = 10**7


class EnvCountError(InputError):
    """The simulator comes with a count of its own, which is `own`."""

    def __init__(self, name: str, asked: int | None, own: int) -> None:
        super().__init__(
            f"n_envs is {asked}, but {name} comes with {own}. Set n_envs to {own}, or pass "
            "a function that builds one env, or one that takes num_envs."
        )
        self.own = own
        self._arguments = name, asked, own

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


@dataclass(frozen=True)
class EngineOptions:
    backend: str = "auto"
    workers: int | None = None
    step_timeout: float | None = None
    max_restarts: int = 0

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            hint = suggestion(str(self.backend), BACKENDS)
            raise InputError(f"backend must be 'auto', 'inline' or 'process', not {self.backend!r}.{hint}")
        if self.workers is not None:
            require_count("workers", self.workers, 1)
        require_count("max_restarts", self.max_restarts, 0)
        timeout = self.step_timeout
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"step_timeout must be a positive number of seconds, not {timeout!r}.")
        if self.backend == "inline" and (timeout or self.workers):
            setting = "step_timeout" if timeout else "workers"
            raise InputError(f"{setting} needs worker processes, so it cannot go with backend='inline'.")

    @property
    def isolate(self) -> bool:
        """Whether every simulator must be kept out of the parent."""
        guarded = self.step_timeout is not None or self.max_restarts > 0
        return self.backend == "process" or (self.backend == "auto" and guarded)

    @property
    def demands_workers(self) -> bool:
        return self.isolate or self.workers is not None


def require_count(setting: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{setting} must be a whole number of at least {least}, not {value!r}.")


class WorkerPool:
    """The parent's block, the workers, and the buffers that they share."""

    def __init__(self, source: Source, count: int | None, options: EngineOptions) -> None:
        self.source = source
        self.workers: list[Worker] = []
        self._options = options
        self._host = Host(source)
        self._memory = SharedFile()
        self._cores = available_cores()
        self._pickled = b""
        self._launcher: subprocess.Popen[bytes] | None = None
        self._booting = False
        self._spreadable: list[int] | None = None
        self._parent_core: int | None = None
        self._owner = os.getpid()
        self._neighbour = Neighbour(source)
        self.sharing: Sharing | None = None  # why each env needs a process of its own
        self._was_compared = False
        try:
            self._open(count)
        except BaseException:
            self.close()
            raise

    @property
    def local(self) -> Block | None:
        return self._host.block

    def waiting_for(self) -> str:
        for worker in self.workers:
            if worker.is_awaited:
                return worker.activity()
        if isinstance(self.local, ThreadedBlock):
            return name_envs(self.source.name, self.local.busy_rows())
        if not isinstance(self.local, SingleBlock):
            return self.source.name
        index = self._host.cursor[0]
        index, call = (RESETTING - index, " in reset()") if index <= RESETTING else (index, "")
        return name_envs(self.source.name, range(index, index + 1)) + call

    def _open(self, count: int | None) -> None:
        options = self._options
        if self.source.remote and options.backend == "auto" and not (options.step_timeout or options.workers):
            options = self._options = replace(options, backend="inline")  # the simulators are apart already
        if options.demands_workers and (reason := self._why_no_workers()):
            raise InputError(f"{self.source.name} cannot run in worker processes: {reason}.")
        if self.source.reach.may_share and not (self.source.borrowed or self.source.remote):
            self._prepare_for_sharing()
        self.description = self._describe(count)
        layouts = Layout(self.description.observation_space), Layout(self.description.action_space)
        self.count = self._settle_count(count)
        self._check_count(*layouts)
        self.placement = self._place()
        self._add_workers(self.placement.workers - len(self.workers), cores=1)
        self.buffers = allocate_buffers(*layouts, self.count, self._memory.allocate if self.workers else bytearray)
        self.buffers.valid[:] = self.buffers.has_final[:] = True

        shares = self.placement.shares(self.count)
        for worker, rows in zip(self.workers, shares[self.placement.parent_steps :], strict=True):
            worker.rows = rows
            self._attach(worker)
        if self.placement.parent_steps:
            self._host.attach(self.description, shares[0], self.buffers)
        if self.sharing or (self.local and self.description.may_share and not self._was_compared):
            self._neighbour.sharing = self.sharing
            self._neighbour.register()
        self._booting = bool(self.workers)
        if self._options.demands_workers:
            self.finish_booting()

    def _describe(self, count: int | None) -> Description:
        """Build the first env."""
        if not self._options.isolate:
            self._children = started_here()
            try:
                return self._host.describe()
            except FaultError:
                if self._options.backend == "inline" or not was_built_here(self.source) or self._why_no_workers():
                    raise
            self._keep_copies_apart(Sharing("it may be built only once in a process"))
        self._add_workers(1, cores=self._cores if count in (None, 1) or self.source.batched else 1)
        return self.workers[0].ask("describe")  # type: ignore[no-any-return]

    def _prepare_for_sharing(self) -> None:
        """What must be decided before any copy is built in this process."""
        options, neighbours = self._options, open_neighbours()
        if options.isolate or (options.backend == "inline" and not neighbours):
            return
        can_send = not self._why_no_workers()  # pickles it, before a constructor can change its module's data
        if self.source.builds:
            # A spare copy might take another's port, so these are kept apart without a trial.
            if can_send and options == EngineOptions() and 1 < len(self.source.builds) <= _MAX_APART_ON_SUSPICION:
                self._keep_copies_apart(Sharing("its factories may share data", is_certain=False))
            return
        if not neighbours:
            return
        copies = [neighbour for neighbour in neighbours if neighbour.is_copy_of(self.source)]
        self.sharing = next((neighbour.sharing for neighbour in copies if neighbour.sharing), None)
        if not (self.sharing or (can_send and self._compare_in_worker())) and copies:
            # Here, a comparison disturbs the open copy no more than these envs would.
            self.sharing, self._was_compared = self._host.probe(True)[1], True
        if self.sharing is None:
            for neighbour in copies:
                neighbour.unregister()
        elif copies or (can_send and options.backend != "inline"):
            self._keep_copies_apart(self.sharing)
        else:
            self.sharing, self._was_compared = None, False

    def _compare_in_worker(self) -> bool:
        """Whether a worker could build the env."""
        self._add_workers(1, cores=1)
        try:
            if self.workers[0].ask("describe").may_share:
                self.sharing = self._probe(True)[1]
            self._was_compared = True
        except (CorralError, AttributeError):
            pass
        finally:
            self._drop_workers()
        return self._was_compared

    def _drop_workers(self) -> None:
        close_workers(self.workers)
        self.workers.clear()

    def _keep_copies_apart(self, sharing: Sharing) -> None:
        reason = (
            "backend='inline' keeps them in this one" if self._options.backend == "inline" else self._why_no_workers()
        )
        if reason is None:
            self.sharing, self._options = sharing, replace(self._options, backend="process")
        elif sharing.is_certain:
            raise SimulatorError(f"{self.source.name} needs a process for each copy: {sharing.cause}. But {reason}.")
        else:
            self.sharing = None

    def _why_no_workers(self) -> str | None:
        """Why workers are out of the question, if they are."""
        if self.source.borrowed:
            return "it is a live env; pass a function that builds it"
        if os.name != "posix":
            return "they need Linux or macOS"
        try:
            self._pickled = self._pickled or pickle_source(self.source)
        except Exception as error:
            return f"its factory or arguments cannot be sent to one ({error})"
        return None

    def _settle_count(self, asked: int | None) -> int:
        if self.source.builds and self.description.batch_size is not None:
            raise InputError(f"{self.source.name} is batched, and a list of envs takes single ones.")
        own = self.description.batch_size or len(self.source.builds) or (1 if self.source.borrowed else None)
        if own is not None and asked not in (None, own):
            raise EnvCountError(self.source.name, asked, own)
        return own or asked or 1

    def _check_count(self, observations: Layout, actions: Layout) -> None:
        subject = f"n_envs={self.count:,} of {self.source.name}"
        if self.description.batch_size is None and self.count > _MAX_SINGLE_ENVS:
            raise InputError(f"{subject} is too many: up to {_MAX_SINGLE_ENVS:,} can be built and stepped one by one.")
        leaves = (*observations.leaves, *observations.leaves, *actions.leaves)
        check_fits(subject, self.count * sum(leaf.size * leaf.dtype.itemsize for leaf in leaves), "Lower n_envs.")

    def _place(self) -> Placement:
        options, isolate = self._options, self._options.isolate
        if self.description.batch_size is not None:  # splitting it would change its results
            return Placement(int(isolate), not isolate, "one batched env")
        if self.source.remote and not options.workers:
            return Placement(min(self.count, self._cores) * isolate, not isolate, "all wait at once, in threads")
        chooses = options.backend == "auto" and not options.workers and not self._why_no_workers()
        games = started_here() - self._children if chooses and not isolate else set()
        cost = self._examine(timed=chooses and not self.source.builds)
        if games := (games | (started_here() - self._children) if chooses and not isolate else games):
            # Only a worker can end the processes that a simulator starts, should this one be killed.
            self._host.close()
            kill_children(games)
        if self.sharing:
            subject = f"A process for each of {self.count:,} copies of {self.source.name}"
            check_fits(subject, self.count * _LEAST_WORKER_BYTES, "Lower n_envs.")
            return Placement(self.count, False, f"one for each env: {self.sharing.cause}")
        if options.workers:
            return Placement(min(options.workers, self.count - (not isolate)), not isolate)
        return choose_placement(cost if chooses else None, self.count, self._cores, isolate or bool(games))

    def _examine(self, timed: bool) -> StepCost | None:
        """Play spare copies, for a step's cost, or where envs that may disturb each other would share a process."""
        options, description = self._options, self.description
        if self.count == 1 or self.sharing or self.source.borrowed or self.source.remote:
            return None
        processes = (
            (options.workers or 0) + (not options.isolate) if options.workers or not options.isolate else self._cores
        )
        # Where a spare is built anyway, the comparison does not rest on what could be read from the code.
        in_doubt = not description.is_known if timed else description.may_share and processes < self.count
        compare = in_doubt and not self._was_compared
        if not (timed or compare):
            return None
        cost, sharing = self._probe(compare)
        self._was_compared |= compare
        if sharing and (sharing.is_certain or self.count <= _MAX_APART_ON_SUSPICION):
            self._keep_copies_apart(sharing)
        if self.sharing:
            self._drop_workers()  # the spares may have left their world behind
        return cost

    def _probe(self, compare: bool) -> tuple[StepCost | None, Sharing | None]:
        if not self.workers:
            return self._host.probe(compare)
        try:
            return self.workers[0].ask("probe", compare)  # type: ignore[no-any-return]
        except CorralError as error:  # the envs that train will say so if they do the same
            if isinstance(error, InputError):
                raise
            self.workers.pop().kill()
            return None, Sharing("a trial of two in one process failed", is_certain=False) if compare else None

    def _add_workers(self, count: int, cores: int) -> None:
        new = [Worker(self.source.name, self._memory, cores, self._options.step_timeout) for _ in range(count)]
        self.workers += new
        if count > max(2, self._cores) and sys.platform == "linux":
            self._launcher = Worker.start(new, preload=type(self.source.build).__module__)
        for worker in new:
            if not worker.alive:
                Worker.start([worker])
            worker.request("load", self._pickled)

    def _attach(self, worker: Worker) -> None:
        worker.channel.spins = spins = len(self.workers) < self._cores
        worker.request("attach", self.description, worker.rows, self.count, spins)

    def finish_booting(self) -> None:
        """Wait for the workers. Those that `auto` chose boot while the caller does other things."""
        if not self._booting:
            return
        try:
            for worker in self.workers:
                worker.receive()
        except (CorralError, AttributeError) as error:
            if self._options.demands_workers:
                raise
            notice(f"Stepping inline, since a worker could not build the env: {str(error).splitlines()[0]}")
            self._drop_workers()
            self._host.close()
            self.placement = Placement(0, True, "a worker could not build the env")
            self._host.attach(self.description, range(self.count), self.buffers)
        self._booting = False

    def keep_apart(self) -> None:
        """Keep the processes that step on different cores. It costs nothing until this process moves."""
        core = current_core() if self.placement.parent_steps else None
        if core == self._parent_core and self._spreadable is not None:
            return
        if self._spreadable is None:
            ids = [worker.process.pid for worker in self.workers if len(self.workers) <= self._cores]
            # A game that a simulator starts would inherit the limit. Each worker has one child, its guard.
            self._spreadable = ids if all(len(child_ids(pid)) <= 1 for pid in ids) else []
        self._parent_core = core
        spread_over_cores(self._spreadable, core)

    def respawn(self, worker: Worker) -> None:
        self._spreadable = None
        Worker.start([worker])
        worker.request("load", self._pickled)
        self._attach(worker)
        worker.receive()

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        self._neighbour.unregister()
        try:
            close_workers(self.workers)
        finally:
            if self._launcher is not None:
                self._launcher.kill()
                self._launcher.wait()
            self._memory.close()
            self._host.close()
