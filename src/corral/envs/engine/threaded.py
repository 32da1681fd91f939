"""A block of single envs that wait for other programs, each in a thread so that they all wait at once."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from corral.core.spaces import Array
from corral.envs.engine.block import Block, Info, InfoWanted, NextLevel, Report, Seeds, State
from corral.envs.engine.buffers import StepBuffers, select_rows
from corral.envs.engine.infos import join_infos
from corral.envs.engine.single import SingleBlock
from corral.envs.engine.sources import Description, Source

BlockCall = Callable[[SingleBlock], Any]
Reply = Callable[[tuple[int, Any]], None]  # takes a row, and its call's result or error


class _Answers:
    """Collects the threads' results. Only the last wakes the caller, which would otherwise compete for the GIL."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._by_row: dict[int, Any] = {}
        self._complete: SimpleQueue[None] = SimpleQueue()

    def put(self, reply: tuple[int, Any]) -> None:
        self._by_row[reply[0]] = reply[1]
        if len(self._by_row) == self._count:
            self._complete.put(None)

    def wait(self) -> dict[int, Any]:
        while len(self._by_row) < self._count:
            with contextlib.suppress(Empty):  # a wait with no end can sleep through Ctrl-C
                self._complete.get(timeout=0.2)
        return self._by_row


class _Member(threading.Thread):
    """One env. Its jobs run in order, so one that Ctrl-C left behind is over before the next begins."""

    def __init__(self, block: SingleBlock) -> None:
        super().__init__(daemon=True)
        self.block = block
        self.is_busy = False
        self.jobs: SimpleQueue[tuple[BlockCall, Reply] | None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        for job, reply in iter(self.jobs.get, None):
            self.is_busy = True
            try:
                answer = job(self.block)
            except BaseException as error:
                answer = error
            self.is_busy = False
            reply((self.block.rows.start, answer))


def _on(members: Sequence[_Member], job: BlockCall) -> list[Any]:
    """Run the job on all at once. If any raised, raise the first one's error when all are done."""
    answers = _Answers(len(members))
    for member in members:
        member.jobs.put((job, answers.put))
    by_row = answers.wait()
    results = [by_row[member.block.rows.start] for member in members]
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


class ThreadedBlock(Block):
    """Holds a `SingleBlock` of one env for each row. Call `populate` to build them."""

    def __init__(self, source: Source, description: Description, rows: range, buffers: StepBuffers) -> None:
        super().__init__(source, description, rows)
        self._is_closed = False
        self._members = [
            _Member(
                SingleBlock(source, description, rows[row : row + 1], select_rows(buffers, range(row, row + 1)), [0])
            )
            for row in range(len(rows))
        ]

    def busy_rows(self) -> range:
        """The first env that has not answered yet."""
        return next((member.block.rows for member in self._members if member.is_busy), range(0))

    def _at(self, indices: Sequence[int], method: str, *arguments: Any) -> list[Any]:
        members = [self._members[index - self.rows.start] for index in indices]
        return _on(members, lambda block: getattr(block, method)(list(block.rows), *arguments)[0])

    def _build_on(self, members: Sequence[_Member], job: BlockCall) -> None:
        def build(block: SingleBlock) -> None:
            job(block)
            if self._is_closed:  # after Ctrl-C, while this game was still starting
                block.close()

        _on(members, build)

    def populate(self, first: Any | None) -> None:
        start = self.rows.start
        self._build_on(self._members, lambda block: block.populate(first if block.rows.start == start else None))

    def reset(self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool = False) -> Report:
        return _joined(_on(self._members, lambda block: block.reset(seeds, options, mask, with_info)))

    def step(self, with_info: InfoWanted = False, hold: Array | None = None) -> Report | None:
        reports = _on(self._members, lambda block: block.step(with_info, hold))
        return _joined([report or Report() for report in reports]) if any(reports) else None

    def begin_step(self, index: int, reply: Reply) -> None:
        """Step one env, and do not wait for it."""
        self._members[index - self.rows.start].jobs.put((SingleBlock.step, reply))

    def rebuild(self, rows: range) -> None:
        members = [self._members[index - self.rows.start] for index in rows]
        self._build_on(members, lambda block: block.rebuild(block.rows))

    def get_attr(self, indices: list[int], name: str) -> list[Any]:
        return self._at(indices, "get_attr", name)

    def set_attr(self, indices: list[int], name: str, values: Mapping[int, Any]) -> list[None]:
        return self._at(indices, "set_attr", name, values)

    def call(self, indices: list[int], name: str, args: Sequence[Any], kwargs: Info) -> list[Any]:
        return self._at(indices, "call", name, args, kwargs)

    def queue_level(self, indices: list[int], following: NextLevel) -> list[Any]:
        return self._at(indices, "queue_level", following)

    def render(self, indices: list[int]) -> list[Any]:
        return self._at(indices, "render")

    def is_wrapped(self, indices: list[int], wrapper: type) -> list[bool]:
        return self._at(indices, "is_wrapped", wrapper)

    def get_state(self) -> State | None:
        saved = _on(self._members, SingleBlock.get_state)
        return None if None in saved else {key: value for part in saved for key, value in part.items()}

    def set_state(self, state: State) -> None:
        _on(self._members, lambda block: block.set_state(state))

    def close(self) -> None:
        """The envs are closed from this thread, because their own may be stuck in a step."""
        self._is_closed = True
        with contextlib.ExitStack() as closing:  # closes them all, even if one raises
            for member in self._members:
                member.jobs.put(None)
                closing.callback(member.block.close)


def _joined(reports: list[Report]) -> Report:
    return Report(
        {row: metrics for report in reports for row, metrics in report.metrics.items()},
        [fault for report in reports for fault in report.faults],
        join_infos([report.info for report in reports], [1] * len(reports)),
    )
