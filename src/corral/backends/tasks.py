"""Builds the tables of stages and tasks that `kernels.update` runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from corral.compiler.assembly import Code
from corral.core.spaces import Array
from corral.kernels.interpreter import INSTRUCTION_SIZE
from corral.kernels.memory import padded
from corral.kernels.update import UpdateProgram


class TaskCode(Code):
    """Code for up to `threads` threads. How many there are changes where the working memory lies, and no result."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.threads = threads
        self._stages: list[list[int]] = []
        self._tasks: list[list[int]] = []
        self._moves: list[list[int]] = []
        self._strides: dict[
            range, tuple[int, int]
        ] = {}  # by the addresses of a buffer's first part: for a row, a shard
        self._scratch: list[range] | None = None  # while shards are emitted, the addresses of thread 0's buffers
        self._thread_strides: dict[int, int] = {}  # by word of the instructions

    @property
    def most_tasks(self) -> int:
        return max(count for _, count, _ in self._stages)

    def program(self) -> UpdateProgram:
        blocks, instructions = self.tables()
        strides = np.zeros(instructions.size, np.int64)
        strides[list(self._thread_strides)] = list(self._thread_strides.values())
        copies = instructions.ravel() + np.arange(self.threads)[:, None] * strides
        moves = np.array(self._moves, np.int64).reshape(-1, 4)
        return UpdateProgram(np.array(self._stages, np.int64), np.array(self._tasks, np.int64), blocks, moves, copies)

    def begin_stage(self, every: int) -> None:
        """The tasks that follow may run at the same time, in every `every`-th step."""
        self._stages.append([len(self._tasks), 0, every])

    @contextmanager
    def task(self) -> Iterator[None]:
        first = len(self.blocks)
        self.begin_block()
        yield
        self._add_task(first, len(self.blocks), 0, 0, 0, 1)

    @contextmanager
    def shard_tasks(self, shards: Sequence[range]) -> Iterator[None]:
        """Make a task for each of these ranges of rows from the one pass that is emitted meanwhile."""
        self._scratch, first_move = [], len(self._moves)
        yield
        start, stop, _, _, chunk = self.blocks.pop()
        words = np.array(self.instructions[start:stop], np.int64).ravel()
        for addresses in self._scratch:
            self._thread_strides |= {start * INSTRUCTION_SIZE + at: len(addresses) for at in _find(words, addresses)}
        for addresses, strides in self._strides.items():
            self._moves += ([start * INSTRUCTION_SIZE + at, words[at], *strides] for at in _find(words, addresses))
        self._scratch, together = None, max(chunk // len(shards[0]), 1)
        for shard, rows in enumerate(shards):
            self.blocks.append([start, stop, rows.start, rows.stop, chunk])
            block, moves = len(self.blocks) - 1, (first_move, len(self._moves))
            self._add_task(block, block + 1, *moves, shard, min(together, len(shards) - shard))

    def _add_task(self, *row: int) -> None:
        self._tasks.append(list(row))
        self._stages[-1][1] += 1

    def allocate(self, size: int) -> int:
        if self._scratch is None:
            return super().allocate(size)
        address = super().allocate(self.threads * padded(size))
        self._scratch.append(range(address, address + 4 * padded(size)))
        return address

    def allocate_for_shards(self, size: int, shards: int) -> int:
        """That many floats for each shard, `padded(size)` apart. Shard tasks take the address to mean their own."""
        address = self.allocate(shards * padded(size))
        self._strides[range(address, address + 4 * size)] = 0, 4 * padded(size)
        return address

    def allocate_for_rows(self, width: int, rows: int) -> int:
        """A matrix for the whole minibatch. Shard tasks take the address to mean the first row of their chunk."""
        address = self.allocate(rows * width)
        self._strides[range(address, address + 4 * width)] = 4 * width, 0
        return address


def _find(words: Array, addresses: range) -> list[int]:
    found: list[int] = np.flatnonzero((words >= addresses.start) & (words < addresses.stop)).tolist()
    return found
