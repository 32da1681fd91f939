"""Every gradient step of an update in one call, on one thread or several.

A step is a list of stages, and a stage is some tasks that may run at the same time. Helper threads only offer to take
tasks: the first thread runs any that nobody has begun. A busy machine therefore costs no more than the helpers, and
the result is the same for any number of threads.
"""

import threading
from typing import NamedTuple

import numpy as np

from corral.core import atomics
from corral.core.jit import lean_kernel
from corral.core.spaces import Array
from corral.kernels.interpreter import RUNNING, interpreter_address, run_blocks
from corral.kernels.matrices import window

# The flags that the threads share lie a cache line apart: the latest stage that was posted, then two for each task.
_LINE = 16
_POSTED, _CLAIMED, _DONE = 0, _LINE, _LINE + 1
_CLOSED = 2**62
_SPINS = 50_000  # about 20 µs


class UpdateProgram(NamedTuple):
    stages: Array  # rows of (first task, number of tasks, steps between two runs)
    tasks: Array  # rows of (first block, end)
    blocks: Array
    instructions: Array


@lean_kernel
def train_minibatches(
    thread: int,
    flags: Array,
    interpreter: int,
    stages: Array,
    tasks: Array,
    blocks: Array,
    instructions: Array,
    order: Array,
    done: int,
) -> tuple[int, int]:
    """Take a step for each row of `order`, after `done` earlier ones. Returns the steps begun, and a status."""
    steps, batch_size = order.shape
    turn = 0
    while True:
        if thread:
            turn = atomics.wait_for(flags, _POSTED, turn + 1, _SPINS) - 1
        step, stage = divmod(turn, len(stages))
        if step >= steps:
            return steps, RUNNING
        first, count = stages[stage, 0], stages[stage, 1]
        turn += 1
        if (done + step + 1) % stages[stage, 2]:
            continue
        if not thread and count > 1:
            atomics.store(flags, _POSTED, turn)
        rows = window(order, step * batch_size, (steps - step) * batch_size)
        for offset in range(count):
            task = (thread + offset) % count  # each thread begins with its own task, whose data is in its cache
            if task:
                claimed = atomics.load(flags, _CLAIMED + task * _LINE)
                if claimed >= turn or not atomics.swap_if(flags, _CLAIMED + task * _LINE, claimed, turn):
                    continue
            elif thread:
                continue
            status = run_blocks(interpreter, instructions, blocks, tasks[first + task, 0], tasks[first + task, 1], rows)
            if status != RUNNING:
                return step + 1, status  # only a stage of one task stops the update
            if task:
                atomics.store(flags, _DONE + task * _LINE, turn)
        for task in range(1, 0 if thread else count):
            atomics.wait_for(flags, _DONE + task * _LINE, turn, 10 * _SPINS)


def run_update(program: UpdateProgram, order: Array, done: int, threads: int) -> tuple[int, int]:
    """`train_minibatches` on that many threads."""
    arguments = np.zeros((len(program.tasks) + 1) * _LINE, np.int64), interpreter_address(), *program, order, done
    if threads == 1:
        return train_minibatches(0, *arguments)
    helpers = [
        threading.Thread(target=train_minibatches, args=(thread, *arguments), daemon=True)
        for thread in range(1, threads)
    ]
    try:
        for helper in helpers:
            helper.start()
        result = train_minibatches(0, *arguments)
    finally:
        arguments[0][_POSTED] = _CLOSED
    for helper in helpers:
        helper.join()
    return result
