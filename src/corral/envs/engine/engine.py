"""Runs each command on all blocks at once, and replaces the simulators that fail."""

import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from corral.core.errors import CorralError, InputError, SimulatorError
from corral.core.notices import notice
from corral.core.seeding import Stream, derive_seeds
from corral.core.spaces import Array
from corral.envs.engine.arrivals import Arrival, Part, ProcessSteps, StepsUnderWay, ThreadSteps
from corral.envs.engine.base_engine import BaseEngine
from corral.envs.engine.batched import BatchedBlock
from corral.envs.engine.block import NUMBERS, Info, InfoWanted, Report, Seeds, State
from corral.envs.engine.blocks import Blocks
from corral.envs.engine.episodes import EpisodeTracker
from corral.envs.engine.faults import FaultError
from corral.envs.engine.infos import join_infos
from corral.envs.engine.messages import STEP, STEP_WITH_INFO
from corral.envs.engine.options import EngineOptions
from corral.envs.engine.sources import Source
from corral.envs.engine.threaded import ThreadedBlock
from corral.envs.engine.worker import Worker


class Engine(BaseEngine):
    """Steps simulators on this machine.

    Args:
        source: How to build the simulators.
        count: How many envs the user asked for. None leaves it to the source.
        options: The backend, the timeout and the number of restarts.
        seed: Seeds each env's first reset, unless that reset brings a seed of its own.
        stream: Which of that seed's streams to use, so that training and evaluation differ.
    """

    def __init__(
        self, source: Source, count: int | None, options: EngineOptions, seed: int | None, stream: Stream
    ) -> None:
        self._max_restarts = 0 if source.borrowed else options.max_restarts
        super().__init__(may_restart=self._max_restarts > 0)
        self.blocks = Blocks(source, count, options)
        self.pool = self.blocks.pool
        self._finalizer = weakref.finalize(self, self.blocks.close)
        self.name, self.borrowed, self.description = source.name, source.borrowed, self.blocks.description
        self.count, self.buffers = self.blocks.count, self.blocks.buffers
        self.episodes = EpisodeTracker(self.buffers, self.description.whole_games)
        self.finished = self.episodes.finished
        self._first_fault: FaultError | None = None
        self._first_seeds = [None] * self.count if seed is None else derive_seeds(seed, stream, self.count)
        self._restart_seed = seed
        self._was_reset = np.zeros(self.count, bool)
        self._can_step = False
        self._replaced: set[int] = set()  # rows, between two steps; the next step must end their episodes
        self._fresh_starts = [0] * self.count  # of each env after a fault
        self._under_way: StepsUnderWay | None = None

    @property
    def plan(self) -> list[str]:
        return [str(self.blocks.placement), *self.description.plan]

    @property
    def batched_env(self) -> Any | None:
        return block.env if isinstance(block := self.blocks.local, BatchedBlock) else None

    @property
    def has_stepped(self) -> bool:
        return self.episodes.steps > 0

    @property
    def groups(self) -> int:
        if self._threads:
            return self.count
        return len(self.pool.workers) + (self.blocks.local is not None)

    @property
    def steps_in_background(self) -> bool:
        return self.blocks.local is None or self._threads is not None

    @property
    def step_wait(self) -> float:
        return self.blocks.placement.step_wait

    @property
    def _threads(self) -> ThreadedBlock | None:
        """The block, if it gives every env a thread of this process."""
        local = self.blocks.local
        return local if isinstance(local, ThreadedBlock) and not self.pool.workers else None

    def waiting_for(self) -> str:
        return self.blocks.waiting_for()

    def _parts(self) -> list[Part]:
        if not self._finalizer.alive:
            raise InputError(f"{self.name} is closed.")
        self.blocks.finish_booting()
        if self.before_next_call:
            self.before_next_call()
        return [*filter(None, [self.blocks.local]), *self.pool.workers]

    def _refuse_to_step(self) -> NoReturn:
        self._parts()
        raise InputError("Reset the envs before stepping them.")

    def step(self, with_info: InfoWanted = False, hold: Array | None = None) -> Info | None:
        if self.before_next_call:
            self.before_next_call()
        if not self._can_step:
            self._refuse_to_step()
        local, workers = self.blocks.local, self.pool.workers
        if workers:
            self.pool.share_cores(local is not None)
        for worker in workers:
            if hold is None and with_info != NUMBERS:
                worker.send(STEP_WITH_INFO if with_info else STEP, "step()")
            else:
                worker.request("step", with_info, hold)
        reports = [] if local is None else [local.step(with_info, hold)]
        for worker in workers:
            reports.append(self._receive(worker))
        if not (with_info or any(reports) or self._replaced):
            self.episodes.record(None)
            return None
        parts = self._parts()
        arrivals = [Arrival(part, part.rows, report) for part, report in zip(parts, reports, strict=True)]
        self.episodes.record(self._conclude_step(arrivals))
        return _join_infos(parts, [report or Report() for report in reports]) if with_info else None

    def send(self, rows: list[int]) -> None:
        if not self._can_step:
            self._refuse_to_step()
        if self._under_way is None:
            self._under_way = ThreadSteps(self._threads) if self._threads else ProcessSteps(self._parts())
        if self.pool.workers:
            self.pool.share_cores(self.blocks.local is not None)
        self._under_way.send(rows)

    def receive(self) -> Array:
        if not self._can_step:
            self._refuse_to_step()
        if self._under_way is None:
            raise InputError("No env is stepping. Send them first.")
        arrivals = self._under_way.receive()
        rows = [row for arrival in arrivals for row in arrival.rows]
        self.episodes.record_rows(rows, self._conclude_step(arrivals))
        return np.array(rows)

    def _receive(self, worker: Worker) -> Any:
        try:
            return worker.receive()
        except FaultError as fault:
            if self._restarts >= self._max_restarts:  # do not wait for the others, which may hang too
                raise self._restart_limit_error(fault) from fault.__cause__
            return Report(faults=[fault])

    def _conclude_step(self, arrivals: list[Arrival]) -> dict[int, dict[str, Any]]:
        """Replace the envs that failed, mark their steps as lost, and return the metrics of the episodes that ended."""
        metrics: dict[int, dict[str, Any]] = {}
        for part, rows, report in arrivals:
            if report:
                metrics |= report.metrics
                for fault in report.faults:
                    self._mark_lost(self._replace(part, fault))
            if self._replaced and not self._replaced.isdisjoint(rows):
                self._replaced.difference_update(rows)
                for fault in self._reset_rows(part, rows, None, None):
                    self._replace(part, fault)
                self._mark_lost(rows)
        return metrics

    def reset(self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool = False) -> Info:
        parts, self._under_way = self._parts(), None
        seeds = [
            first if seed is None and not was_reset else seed
            for seed, first, was_reset in zip(seeds, self._first_seeds, self._was_reset, strict=True)
        ]
        if seeds[0] is not None:
            self._restart_seed = seeds[0]
        arguments = seeds, options, mask, with_info
        for worker in self.pool.workers:
            worker.request("reset", *arguments)
        reports = [self._receive(part) if isinstance(part, Worker) else part.reset(*arguments) for part in parts]
        for part, report in zip(parts, reports, strict=True):
            for fault in report.faults:
                if not mask[rows := self._replace(part, fault, seeds, options)].all():
                    self._replaced.update(rows)
        if mask.all():
            self._replaced.clear()
        self.episodes.forget(mask)
        self._was_reset |= mask
        self._can_step = bool(self._was_reset.all())
        return _join_infos(parts, reports)

    def _replace(self, part: Part, fault: FaultError, seeds: Seeds | None = None, options: Info | None = None) -> range:
        """Build and reset new simulators for those that a fault took, and return their rows."""
        rows = fault.rows or part.rows
        while True:
            if self._restarts >= self._max_restarts:
                raise self._restart_limit_error(fault) from fault.__cause__
            self._restarts += 1
            self._first_fault = self._first_fault or fault
            notice(f"Restart {self._restarts} of {self._max_restarts}: {str(fault).splitlines()[0]}")
            try:
                if isinstance(part, Worker) and not part.alive:
                    rows = part.rows
                    self.pool.respawn(part, self.description, self.count)
                else:
                    _run(part, "rebuild", rows)
                for name, values in self._attributes_of(rows):
                    _run(part, "set_attr", list(values), name, values)
                for indices, (method, *level) in self._levels_of(rows):
                    _run(part, method, indices, *level)
                if not (faults := self._reset_rows(part, rows, seeds, options)):
                    return rows
                fault = faults[0]
            except CorralError as error:
                fault = error if isinstance(error, FaultError) else FaultError(str(error), rows)
                if isinstance(part, Worker):
                    part.kill()  # it may be half built

    def _reset_rows(self, part: Part, rows: range, seeds: Seeds | None, options: Info | None) -> list[FaultError]:
        if seeds is None and self._restart_seed is not None:
            # Counted for each env, because the order in which several fail is a matter of timing.
            number = 1 + max(self._fresh_starts[rows.start : rows.stop])
            self._fresh_starts[rows.start : rows.stop] = [number] * len(rows)
            seeds = derive_seeds(self._restart_seed, Stream.RESTARTS, self.count, number)
        mask = np.zeros(self.count, bool)
        mask[rows] = True
        try:
            report: Report = _run(part, "reset", seeds or [None] * self.count, options, mask)
        except FaultError as fault:
            return [fault]
        return report.faults

    def _restart_limit_error(self, fault: FaultError) -> SimulatorError:
        self._can_step = False
        if self._first_fault is None:
            return SimulatorError(str(fault))
        restarts = f"{self._restarts} restart{'' if self._restarts == 1 else 's'}"
        return SimulatorError(f"Gave up after {restarts}. The first cause: {self._first_fault}")

    def on_envs(self, indices: list[int], method: str, *arguments: Any) -> tuple[Any, ...]:
        chosen = {part: [i for i in dict.fromkeys(indices) if i in part.rows] for part in self._parts()}
        answers = self._on_parts(method, {part: (own, *arguments) for part, own in chosen.items() if own})
        results = {i: x for part, xs in answers.items() for i, x in zip(chosen[part], xs, strict=True)}
        return tuple(results[index] for index in indices)

    def _on_parts(self, method: str, arguments: Mapping[Part, tuple[Any, ...]]) -> dict[Part, Any]:
        for part, own in arguments.items():
            if isinstance(part, Worker):
                part.request(method, *own)
        answers = {}
        for part, own in arguments.items():
            try:
                answers[part] = part.receive() if isinstance(part, Worker) else _run(part, method, *own)
            except FaultError as fault:
                if not isinstance(part, Worker) or part.alive:
                    raise SimulatorError(str(fault)) from fault.__cause__
                self._replaced.update(self._replace(part, fault))
                answers[part] = part.ask(method, *own)
        return answers

    def _set_attr(self, name: str, values: dict[int, Any]) -> None:
        self.on_envs(list(values), "set_attr", name, values)

    def get_state(self) -> State | None:
        could_step = self._can_step
        try:
            saved = self._on_parts("get_state", dict.fromkeys(self._parts(), ())).values()
        except SimulatorError as error:
            if all(worker.alive for worker in self.pool.workers):
                raise
            # A lost worker must not cost the caller its checkpoint. The next step raises.
            notice(f"The envs' state was not saved: {str(error).splitlines()[0]}")
            self._can_step = could_step
            return None
        if self._replaced or any(part is None for part in saved):
            return None
        state = {f"observations/{i}": leaf.copy() for i, leaf in enumerate(self.buffers.observations)}
        return state | self.episodes.get_state() | {key: x for part in saved for key, x in part.items()}

    def set_state(self, state: State) -> None:
        leaves = {f"observations/{i}": leaf for i, leaf in enumerate(self.buffers.observations)}
        if any(key not in state or state[key].shape != leaf.shape for key, leaf in leaves.items()):
            raise InputError(f"The saved state is not that of {self.count} envs of {self.name}.")
        # Many simulators finish setting themselves up in their first reset.
        self.reset([None] * self.count, None, np.ones(self.count, bool))
        self._on_parts("set_state", dict.fromkeys(self._parts(), (state,)))
        for key, leaf in leaves.items():
            leaf[...] = state[key]
        self.episodes.set_state(state)

    def close(self) -> None:
        self._can_step, self.before_next_call = False, None
        self.attributes.clear()
        self._finalizer()


def _run(part: Part, method: str, *arguments: Any) -> Any:
    return part.ask(method, *arguments) if isinstance(part, Worker) else getattr(part, method)(*arguments)


def _join_infos(parts: list[Part], reports: list[Report]) -> Info:
    return join_infos([report.info for report in reports], [len(part.rows) for part in parts])
