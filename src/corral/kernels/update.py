"""Every gradient step of an update in one call, on one thread or several.

A step is a list of stages, and a stage is some tasks that may run at the same time. Helper threads only offer to take
tasks: the caller runs any that nobody has begun, and waits only for those that somebody has. The result is the same
for any number of threads, and for any way in which the tasks fall to them.

Data passes between threads in two ways only, each a release that is paired with an acquire, as Arm needs:
the caller *posts* a stage after all earlier ones are complete, and a helper *counts* its tasks after it has run them.
"""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np

from corral.core import atomics
from corral.core.jit import inline, lean_kernel
from corral.core.spaces import Array
from corral.kernels.interpreter import ONCE, RUNNING, call_kernel, interpreter_address
from corral.kernels.matrices import strided, window

MOST_THREADS = 16

# The flags that the threads share. Those that different threads write lie apart, on cache lines of their own.
_LINE = 16
_POSTED, _MINIBATCH, _ROWS_LEFT = range(3)  # the latest stage's turn, and its rows of the tables
_THREADS, _IN_UPDATE, _NEXT_TURN = range(_LINE, _LINE + 3)
_COUNTED = 2 * _LINE  # tasks that helpers have ever completed
_PRESENT = 3 * _LINE  # for each helper, whether it is running
_CLAIMED = _PRESENT + MOST_THREADS  # a line for each task: the last turn in which a thread took it

_PATIENCE = 1000  # µs for which a thread waits awake. Off-policy updates follow each other more closely than that.
_NO_ROWS = np.zeros((0, 0), np.int64)


class UpdateProgram(NamedTuple):
    """The tasks of a stage's shards share their code. Before each chunk, its *moves* point that code at those rows."""

    stages: Array  # rows of (first task, number of tasks, steps between two runs)
    tasks: Array  # rows of (first block, end, first move, end, shard, how many tasks from here fit in one chunk)
    blocks: Array
    moves: Array  # rows of (a word of the instructions, its value for row 0, bytes for each row, bytes for each shard)
    instructions: Array  # a copy for each thread, with working memory of its own


@lean_kernel
def train_minibatches(
    thread: int,
    order: Array,
    done: int,
    flags: Array,
    interpreter: int,
    stages: Array,
    tasks: Array,
    blocks: Array,
    moves: Array,
    instructions: Array,
) -> tuple[int, int]:
    """Take a step for each row of `order`, after `done` earlier ones. Returns the steps begun, and a status.

    That is on thread 0. Any other helps with all updates, and returns when there has been none for a while.
    """
    steps, batch_size = order.shape
    words = window(instructions, thread * instructions.shape[1], instructions.shape[1])
    # Turns count the stages of all updates, from 1. A helper may begin with the one that is under way.
    first_turn = turn = max(atomics.load(flags, _POSTED) - 1, 0) if thread else flags[_NEXT_TURN]
    if not thread:
        flags[_NEXT_TURN] = turn + steps * len(stages)
    counted = atomics.load(flags, _COUNTED)
    while True:
        turn = _wait_for_stage(flags, thread, turn + 1) if thread else turn + 1
        step, stage = (turn - 1 - first_turn) // len(stages), (turn - 1) % len(stages)
        if not turn or (not thread and step == steps):
            return steps, RUNNING
        first, count = stages[stage, 0], stages[stage, 1]
        threads = min(atomics.load(flags, _THREADS), count)
        minibatch, rows_left = strided(order)[0] + 8 * step * batch_size, (steps - step) * batch_size
        if thread >= threads or (not thread and (done + step + 1) % stages[stage, 2]):
            continue
        if not thread and threads > 1:
            flags[_MINIBATCH], flags[_ROWS_LEFT] = minibatch, rows_left
            atomics.store(flags, _POSTED, turn)

        # Each thread begins with its own tasks, whose data is in its cache, and goes on to those of the others.
        looked_at, counted = 0, counted + count
        while looked_at < count:
            task, taken = first + (thread * count // threads + looked_at) % count, 0
            while taken < min(tasks[task, 5], count // threads) and _claim(flags, task + taken, turn):
                taken += 1
            looked_at += max(taken, 1)
            if not taken:
                continue
            if thread:  # only now, since the stage cannot end before these tasks do
                minibatch, rows_left = flags[_MINIBATCH], flags[_ROWS_LEFT]
            status = _run_tasks(interpreter, words, tasks, blocks, moves, task, taken, minibatch, rows_left)
            if status != RUNNING:
                return step + 1, status  # only a stage of one task stops the update
            if thread:
                atomics.add(flags, _COUNTED, taken)
            counted -= taken
        while not thread and threads > 1 and atomics.wait_briefly(flags, _COUNTED, counted, _PATIENCE) < counted:
            atomics.nap()  # an idle core lets the system move the helper here, if it has lost its own


@inline
def _claim(flags: Array, task: int, turn: int) -> bool:
    """A helper that comes back late to an old turn gets nothing, since all of its tasks were claimed then."""
    claimed = atomics.load(flags, _CLAIMED + task * _LINE)
    return bool(claimed < turn and atomics.swap_if(flags, _CLAIMED + task * _LINE, claimed, turn))


@inline
def _wait_for_stage(flags: Array, thread: int, turn: int) -> int:
    """The latest turn that was posted, once it is at least this one; or 0 when this helper is no longer wanted."""
    while thread < atomics.load(flags, _THREADS):
        posted: int = atomics.wait_briefly(flags, _POSTED, turn, _PATIENCE)
        if posted >= turn:
            return posted
        if not atomics.load(flags, _IN_UPDATE):
            break
        atomics.nap()
    atomics.store(flags, _PRESENT + thread, 0)
    return 0


@inline
def _run_tasks(
    interpreter: int,
    words: Array,
    tasks: Array,
    blocks: Array,
    moves: Array,
    task: int,
    count: int,
    order: int,
    left: int,
) -> int:
    """Neighbouring shards run as one chunk, which reads the weights once. Each still has sums of its own."""
    for block in range(tasks[task, 0], tasks[task, 1]):
        end_row, chunk = blocks[block + count - 1, 3], blocks[block, 4]
        end_row = 1 if end_row == ONCE else end_row
        for row in range(blocks[block, 2], end_row, chunk):
            for move in range(tasks[task, 2], tasks[task, 3]):
                words[moves[move, 0]] = moves[move, 1] + row * moves[move, 2] + tasks[task, 4] * moves[move, 3]
            code = strided(words)[0], blocks[block, 0], blocks[block, 1]
            status: int = call_kernel(interpreter, (*code, min(chunk, end_row - row), order + 8 * row, left - row))
            if status != RUNNING:
                return status
    return RUNNING


class UpdateRunner:
    """Runs a program's updates, one at a time. Its helper threads end by themselves a millisecond after the last."""

    def __init__(self, program: UpdateProgram) -> None:
        self.program = program
        self._flags = np.zeros(_CLAIMED + len(program.tasks) * _LINE, np.int64)
        # With a cold cache, this compiles the kernel while another process is still at work on the interpreter.
        train_minibatches(0, _NO_ROWS, 0, self._flags, 0, *program)

    @functools.cached_property
    def _arguments(self) -> tuple[Any, ...]:
        return self._flags, interpreter_address(), *self.program

    def run(self, order: Array, done: int, threads: int) -> tuple[int, int]:
        """`train_minibatches` on up to that many threads. The program must have a copy of its code for each."""
        flags = self._flags
        flags[_THREADS] = threads
        if threads == 1:
            return train_minibatches(0, order, done, *self._arguments)
        try:
            flags[_IN_UPDATE] = 1
            for thread in range(1, threads):
                if not flags[_PRESENT + thread]:
                    self._start_helper(thread)
            return train_minibatches(0, order, done, *self._arguments)
        finally:
            flags[_IN_UPDATE] = 0

    def _start_helper(self, thread: int) -> None:
        arguments = thread, _NO_ROWS, 0, *self._arguments
        self._flags[_PRESENT + thread] = 1
        try:
            threading.Thread(target=train_minibatches, args=arguments, name="corral-update").start()
        except RuntimeError:  # the system allows no more threads, so the caller does that work
            self._flags[_PRESENT + thread] = 0
