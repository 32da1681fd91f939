"""Decides which process steps which envs, by building the first env and trying out spare copies."""

from dataclasses import replace

from corral.core.errors import CorralError, InputError, SimulatorError
from corral.core.memory import check_fits
from corral.core.processes.children import started_here
from corral.core.processes.descendants import kill_children
from corral.core.spaces import Layout
from corral.envs.engine.faults import FaultError
from corral.envs.engine.host import Host
from corral.envs.engine.neighbours import open_neighbours, was_built_here
from corral.envs.engine.options import DefaultCount, EngineOptions, EnvCountError
from corral.envs.engine.placement import Placement, choose_placement, waiting_workers
from corral.envs.engine.probe import StepCost
from corral.envs.engine.sharing import Sharing
from corral.envs.engine.sources import Description
from corral.envs.engine.worker_pool import WorkerPool

_MAX_SINGLE_ENVS = 2**16
_MAX_APART_ON_SUSPICION = 64
_LEAST_WORKER_BYTES = 10**7


class PlacementPlanner:
    """Call `plan` once. It may leave the first env built, in the host or in the pool's first worker.

    Args:
        host: Builds and tries envs in this process.
        pool: Does the same in a worker.
        options: What the user asked for. The attribute `options` has any backend that the env has forced.
    """

    def __init__(self, host: Host, pool: WorkerPool, options: EngineOptions) -> None:
        self.options = options
        self.sharing: Sharing | None = None  # why each env needs a process of its own
        self.was_compared = False  # whether two copies have been tried in one process
        self._usual_seconds: float | None = None  # that an open copy took to build; it may block a new one
        self._source, self._host, self._pool = host.source, host, pool

    def plan(self, asked: int | None) -> tuple[Description, int, Placement]:
        """The envs' description, their count and their placement, where the user asked for `asked` envs."""
        source, options = self._source, self.options
        if source.remote and options.backend == "auto" and not (options.step_timeout or options.workers):
            options = self.options = replace(options, backend="inline")  # the simulators are separate programs
        if options.demands_workers and (reason := self._pool.unavailable_reason()):
            raise InputError(f"{source.name} cannot run in worker processes: {reason}.")
        if source.reach.may_share and not (source.borrowed or source.remote):
            self._prepare_for_sharing()
        self._description = self._describe(asked)
        self._count = self._settle_count(asked)
        self._check_count(Layout(self._description.observation_space), Layout(self._description.action_space))
        return self._description, self._count, self._place()

    def _describe(self, count: int | None) -> Description:
        """Build the first env."""
        if not self.options.isolate:
            self._earlier_children = started_here()
            try:
                return self._host.describe()
            except FaultError:
                if (
                    self.options.backend == "inline"
                    or not was_built_here(self._source)
                    or self._pool.unavailable_reason()
                ):
                    raise
            self._keep_copies_apart(Sharing("it may be built only once in a process"))
        self._pool.add(1, cores=self._pool.cores if count in (None, 1) or self._source.batched else 1)
        return self._pool.workers[0].ask("describe", self._usual_seconds)  # type: ignore[no-any-return]

    def _prepare_for_sharing(self) -> None:
        """What must be decided before any copy is built in this process."""
        options, neighbours = self.options, open_neighbours()
        if options.isolate or (options.backend == "inline" and not neighbours):
            return
        can_send = not self._pool.unavailable_reason()  # pickles it, before a constructor can change its module's data
        if self._source.builds:
            # A spare copy might take another's port, so these are kept apart without a trial.
            if can_send and options == EngineOptions() and 1 < len(self._source.builds) <= _MAX_APART_ON_SUSPICION:
                self._keep_copies_apart(Sharing("its factories may share data", is_certain=False))
            return
        if not neighbours:
            return
        copies = [neighbour for neighbour in neighbours if neighbour.is_copy_of(self._source)]
        self.sharing = next((neighbour.sharing for neighbour in copies if neighbour.sharing), None)
        self._usual_seconds = max((neighbour.build_seconds for neighbour in copies), default=None)
        if not (self.sharing or (can_send and self._compare_in_worker())) and copies:
            # Here, a comparison disturbs the open copy no more than these envs would.
            self._host.describe(self._usual_seconds)
            self.sharing, self.was_compared = self._host.probe(True)[1], True
        if self.sharing is None:
            for neighbour in copies:
                neighbour.unregister()
        elif copies or (can_send and options.backend != "inline"):
            self._keep_copies_apart(self.sharing)
        else:
            self.sharing, self.was_compared = None, False

    def _compare_in_worker(self) -> bool:
        """Try two copies in a worker, out of reach of the open envs. Returns whether it could build the env."""
        self._pool.add(1)
        try:
            if self._pool.workers[0].ask("describe", self._usual_seconds).may_share:
                self.sharing = self._probe(True)[1]
            self.was_compared = True
        except (CorralError, AttributeError):
            pass
        finally:
            self._pool.clear()
        return self.was_compared

    def _keep_copies_apart(self, sharing: Sharing) -> None:
        reason = (
            "backend='inline' keeps them in this one"
            if self.options.backend == "inline"
            else self._pool.unavailable_reason()
        )
        if reason is None:
            self.sharing, self.options = sharing, replace(self.options, backend="process")
        elif sharing.is_certain:
            raise SimulatorError(f"{self._source.name} needs a process for each copy: {sharing.cause}. But {reason}.")
        else:
            self.sharing = None

    def _settle_count(self, asked: int | None) -> int:
        if self._source.builds and self._description.batch_size is not None:
            raise InputError(f"{self._source.name} is batched, and a list of envs takes single ones.")
        own = self._description.batch_size or len(self._source.builds) or (1 if self._source.borrowed else None)
        if own is not None and asked not in (None, own) and not isinstance(asked, DefaultCount):
            raise EnvCountError(self._source.name, asked, own)
        return own or int(asked or 1)

    def _check_count(self, observations: Layout, actions: Layout) -> None:
        subject = f"n_envs={self._count:,} of {self._source.name}"
        if self._description.batch_size is None and self._count > _MAX_SINGLE_ENVS:
            raise InputError(f"{subject} is too many: up to {_MAX_SINGLE_ENVS:,} can be built and stepped one by one.")
        leaves = (*observations.leaves, *observations.leaves, *actions.leaves)
        check_fits(subject, self._count * sum(leaf.size * leaf.dtype.itemsize for leaf in leaves), "Lower n_envs.")

    def _place(self) -> Placement:
        options, isolate = self.options, self.options.isolate
        if self._description.batch_size is not None:  # splitting it would change its results
            return Placement(int(isolate), not isolate, "one batched env")
        if self._source.remote and not options.workers:
            workers = waiting_workers(self._count, self._pool.cores, self._count) if isolate else 0
            return Placement(workers, not isolate, "all wait at once" if isolate else "all wait at once, in threads")
        chooses = options.backend == "auto" and not options.workers and not self._pool.unavailable_reason()
        counts_children = chooses and not isolate
        children = started_here() - self._earlier_children if counts_children else set()
        cost = self._examine(timed=chooses and not self._source.builds)
        if counts_children:
            children |= started_here() - self._earlier_children
        if children:
            # Only a worker can end the processes that a simulator starts, should this one be killed.
            self._host.close()
            kill_children(children)
        if self.sharing:
            subject = f"A process for each of {self._count:,} copies of {self._source.name}"
            check_fits(subject, self._count * _LEAST_WORKER_BYTES, "Lower n_envs.")
            return Placement(self._count, False, f"one for each env: {self.sharing.cause}")
        if options.workers:
            return Placement(min(options.workers, self._count - (not isolate)), not isolate)
        isolate, is_brief = isolate or bool(children), self._source.is_brief
        return choose_placement(cost if chooses else None, self._count, self._pool.cores, isolate, is_brief)

    def _examine(self, timed: bool) -> StepCost | None:
        """Play spare copies: to time a step, and to compare them if envs that may interfere would share a process."""
        options, description = self.options, self._description
        if self._count == 1 or self.sharing or self._source.borrowed or self._source.remote:
            return None
        processes = (
            (options.workers or 0) + (not options.isolate)
            if options.workers or not options.isolate
            else self._pool.cores
        )
        # Where a spare is built anyway, the comparison does not rest on what could be read from the code.
        in_doubt = not description.is_known if timed else description.may_share and processes < self._count
        compare = in_doubt and not self.was_compared
        if not (timed or compare):
            return None
        cost, sharing = self._probe(compare)
        self.was_compared |= compare
        if sharing and (sharing.is_certain or self._count <= _MAX_APART_ON_SUSPICION):
            self._keep_copies_apart(sharing)
        if self.sharing:
            self._pool.clear()  # the spares may have left their world behind
        return cost

    def _probe(self, compare: bool) -> tuple[StepCost | None, Sharing | None]:
        if not self._pool.workers:
            return self._host.probe(compare)
        try:
            return self._pool.workers[0].ask("probe", compare)  # type: ignore[no-any-return]
        except CorralError as error:  # the envs that train will say so if they do the same
            if isinstance(error, InputError):
                raise
            self._pool.workers.pop().kill()
            return None, Sharing("a trial of two in one process failed", is_certain=False) if compare else None
