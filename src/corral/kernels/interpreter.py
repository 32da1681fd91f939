"""Runs the programs that `corral.compiler` makes from PyTorch code. One compiled kernel serves every loss and network.

A program is a table of instructions, each a row of int64: an operation code, then addresses and sizes. Rows of a
minibatch pass through it in chunks, so the activations stay in cache at any batch size, and decoding an instruction
costs little beside the work on a whole chunk.
"""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from corral.core.jit import address_of, inline, intrinsic, is_finite, lean_kernel_with_address, subroutine, view
from corral.core.precompile import compile_ahead
from corral.core.spaces import Array
from corral.kernels import optimizers, rows
from corral.kernels.elementwise import FORMULAS, apply_formula
from corral.kernels.layer_norm import standardize, standardize_backward
from corral.kernels.matrices import multiply_and_end, strided, transpose
from corral.kernels.memory import doubles_at, floats_at, longs_at

CHUNK = 64  # rows, unless a memory needs more to hold whole sequences
INSTRUCTION_SIZE = 9

# Codes below these are the elementwise formulas: (out, a, b, c, width, a's step, b's step, c's step).
(
    ZERO,  # (out, width)
    COPY,  # (out, source, out's width, source's width, length, step)
    LOAD,  # (out, table, out's width, table's width, length)
    STORE,  # (table, source, width), for a minibatch whose rows are in the table's order
    ADD_INTO,  # as COPY
    MATMUL,  # (out, a, weight, bias or 0, a's width, out's width, weight is transposed, ending): a @ weight + bias
    # These two add each shard of a chunk to an `out` of its own. They end in (rows in a shard, out's stride).
    OUTER_SUM,  # (out, a, b, a's width, b's width, columns of a, ...): out += a[:, :columns].T @ b
    SUM_ROWS,  # (out, a, width, ...): out += a.sum(0)
    TRANSPOSE,  # (out, source, source's height, source's width)
    GROUP_SUM,  # (out, source, size, groups in a row)
    ARGMAX,  # as GROUP_SUM
    ARGSORT,  # as GROUP_SUM
    PICK,  # (out, source, indices, size, picks, groups in a row, in reverse)
    STANDARDIZE,  # (out, source, epsilon, size, groups in a row)
    STANDARDIZE_BACKWARD,  # (out, gradient, source, epsilon, size, groups in a row)
    MERGE_SHARDS,  # (out, the first shard's sums, size, shards, their stride)
    SQUARED_NORM,  # (out, gradient, size): out += gradient @ gradient
    GRADIENT_NORM,  # (out, an optimiser's scalars, squared norm)
    RECORD,  # (totals, figures, count, how many must be finite); see `_record`
    COUNT_STEP,  # (an optimiser's scalars)
    OPTIMIZER_STEP,  # (scalars, parameters, gradient, mean, mean square, decay or 0, size)
    POLYAK_UPDATE,  # (target, source, tau, size)
    CALL,  # (a kernel's address, rows of words that follow): kernel(words, rows, order), for one that is seldom needed
) = range(len(FORMULAS), len(FORMULAS) + 23)

RUNNING, STOPPED, NOT_FINITE = range(3)  # what a program returns

# A block is (first instruction, end, first row, end row, rows in a chunk). With ONCE as its end row it runs on one row.
ONCE = -1

_ONE = np.ones(1, np.float32)


@lean_kernel_with_address
def interpret(instructions: int, start: int, stop: int, count: int, order: int, order_length: int) -> int:
    """Run instructions `start` to `stop` on a chunk of `count` rows, whose rows of the tables `order` starts with."""
    while start < stop:
        words = longs_at(instructions + 8 * start * INSTRUCTION_SIZE, INSTRUCTION_SIZE)
        start += 1
        code, out, a, b, c, d, e = words[0], words[1], words[2], words[3], words[4], words[5], words[6]
        if code < ZERO:
            apply_formula(code, count * d, out, (a, b, c), (e, words[7], words[8]))
        elif code == ZERO:
            rows.fill_zeros(out, count * a)
        elif code == COPY:
            rows.copy_columns(out, b, a, c, d, e, count)
        elif code == LOAD:
            rows.load_columns(out, b, a, c, d, count, longs_at(order, order_length))
        elif code == STORE:
            rows.copy_columns(out + 4 * b * longs_at(order, 1)[0], b, a, b, b, 1, count)
        elif code == ADD_INTO:
            rows.add_columns(out, b, a, c, d, e, count)
        elif code == MATMUL:
            weight, bias = (b, 4, 4 * d) if words[7] else (b, 4 * e, 4), (c, 0, 4)
            multiply_and_end((out, 4 * e, 4), bias, (a, 4 * d, 4), weight, count, e, d, words[8])
        elif code == OUTER_SUM:
            _outer_sums(out, a, b, c, d, e, count, words[7], words[8])
        elif code == SUM_ROWS and b == 1:
            for row in range(0, count, c):
                floats_at(out + row // c * 4 * d, 1)[0] += rows.total(floats_at(a + 4 * row, min(c, count - row)))
        elif code == SUM_ROWS:
            _outer_sums(out, strided(_ONE)[0], a, 0, b, 1, count, c, d)
        elif code == TRANSPOSE:
            transpose(floats_at(out, b * c), floats_at(a, b * c), b, c)
        elif code == GROUP_SUM:
            rows.group_sums(out, a, b, count * c)
        elif code == ARGMAX:
            rows.group_argmax(out, a, b, count * c)
        elif code == ARGSORT:
            rows.group_argsort(out, a, b, count * c)
        elif code == PICK:
            rows.group_pick(out, a, b, c, d, count * e, words[7] != 0)
        elif code == STANDARDIZE:
            standardize(out, a, floats_at(b, 1)[0], c, count * d)
        elif code == STANDARDIZE_BACKWARD:
            standardize_backward(out, a, b, floats_at(c, 1)[0], d, count * e)
        elif code == MERGE_SHARDS:
            optimizers.merge_shards(out, a, b, c, d)
        elif code == SQUARED_NORM:
            floats_at(out, 1)[0] += optimizers.squared_norm(a, b)
        elif code == GRADIENT_NORM:
            floats_at(out, 1)[0] = doubles_at(a, optimizers.SCALARS)[optimizers.NORM] = math.sqrt(floats_at(b, 1)[0])
        elif code == COUNT_STEP:
            doubles_at(out, optimizers.SCALARS)[optimizers.STEPS] += 1
        elif code == OPTIMIZER_STEP:
            optimizers.optimizer_step(out, (a, b, c, d), e, words[7])
        elif code == POLYAK_UPDATE:
            optimizers.polyak_update(out, a, floats_at(b, 1)[0], c)
        elif code == CALL:
            call_kernel(out, (instructions + 8 * start * INSTRUCTION_SIZE, count, order))
            start += a
        else:
            status = _record(doubles_at(out, b + 1), floats_at(a, b), c)
            if status != RUNNING:
                return status
    return RUNNING


@view
def _outer_sums(
    out: int, a: int, b: int, a_width: int, width: int, height: int, rows: int, shard: int, step: int
) -> None:
    for row in range(0, rows, shard):
        own, left, right = (out + row // shard * 4 * step, 4 * width, 4), a + 4 * row * a_width, b + 4 * row * width
        multiply_and_end(
            own, own, (left, 4, 4 * a_width), (right, 4 * width, 4), height, width, min(shard, rows - row), 0
        )


@subroutine
def _record(totals: Array, figures: Array, checked: int) -> int:
    """Add a step's figures to the totals, whose last entry counts the steps. The first figure asks to stop."""
    finite = True
    for i in range(len(figures)):
        totals[i] += figures[i]
        finite &= i >= checked or is_finite(figures[i])
    totals[len(figures)] += 1
    return NOT_FINITE if not finite else STOPPED if figures[0] else RUNNING


# Other kernels call the interpreter through its address. Linked into each, it would be compiled again for each.

_EXAMPLE_ARGUMENTS = (0,) * 6


def start_compiling() -> None:
    """With a cold cache, compile the interpreter on another core while this one imports PyTorch and opens the envs."""
    compile_ahead(interpret, _EXAMPLE_ARGUMENTS)


@functools.cache
def interpreter_address() -> int:
    compile_ahead(interpret, _EXAMPLE_ARGUMENTS)()
    return address_of(interpret, _EXAMPLE_ARGUMENTS)


@intrinsic
def call_kernel(_: Any, address: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        long, unpacked = ir.IntType(64), cgutils.unpack_tuple(builder, values[1])
        function = builder.inttoptr(values[0], ir.FunctionType(long, [long] * len(unpacked)).as_pointer())
        return builder.call(function, unpacked)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@inline
def run_blocks(interpreter: int, instructions: Array, blocks: Array, first: int, end: int, order: Array) -> int:
    """Run blocks `first` to `end` on the minibatch whose rows of the tables `order` starts with."""
    for block in range(first, end):
        start, stop, first_row, end_row = blocks[block, 0], blocks[block, 1], blocks[block, 2], blocks[block, 3]
        for row in range(first_row, 1 if end_row == ONCE else end_row, blocks[block, 4]):
            count = 1 if end_row == ONCE else min(blocks[block, 4], end_row - row)
            chunk = strided(order)[0] + 8 * row
            status: int = call_kernel(
                interpreter, (strided(instructions)[0], start, stop, count, chunk, len(order) - row)
            )
            if status != RUNNING:
                return status
    return RUNNING
