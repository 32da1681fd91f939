"""`Policy.predict` in one call: from raw observations, through a compiled network, to actions in the env's units."""

import inspect
from typing import Any

import numpy as np
from numba import int64, typeof

from corral.core.jit import is_finite, lean_kernel, subroutine
from corral.core.precompile import compile_ahead
from corral.core.spaces import Array
from corral.kernels.acting import Encoding, encode
from corral.kernels.interpreter import ONCE, interpret, run_blocks
from corral.kernels.interpreter import start_compiling as start_compiling_interpreter
from corral.kernels.matrices import clamp, window

# Each number of a raw observation has a row in `rules`: its kind, its column in a frame or in the mask, the lowest
# value of a one-hot number, and how many values that has.
REAL, WIDE, WHOLE, ONE_HOT, MASK = range(5)
_LARGEST_EXACT = 2.0**53  # float64 may have rounded a larger integer


@subroutine
def _read(frame: Array, mask: Array, values: Array, rules: Array, origins: Array) -> bool:
    """The preprocessor's first stage, for one observation. False if a value needs PyTorch's closer look."""
    for column in range(len(frame)):
        frame[column] = 0
    for index in range(len(values)):
        value, kind, column = values[index], rules[index, 0], rules[index, 1]
        if not abs(value) < _LARGEST_EXACT or (kind >= WHOLE and value != np.floor(value)):
            return False
        if kind == ONE_HOT:
            rank = int(value) - rules[index, 2]
            if not 0 <= rank < rules[index, 3]:
                return False
            frame[column + rank] = 1
        elif kind == MASK:
            mask[column] = value != 0
        else:
            frame[column] = value - origins[column] if kind == WIDE else value
    return True


@subroutine
def _leaves_a_choice(mask: Array, choice_ends: Array) -> bool:
    first = 0
    for choice in range(len(choice_ends)):
        allowed = False
        for column in range(first, choice_ends[choice]):
            allowed |= mask[column] != 0
        if not allowed:
            return False
        first = choice_ends[choice]
    return True


@subroutine
def _write(target: Array, action: Array, units: Array, is_table: bool) -> None:
    """As `ActionCoding.forward`."""
    for j in range(len(target)):
        if is_table:
            target[j] = units[min(max(int(action[0]), 0), len(units) - 1), j]
        else:
            value = clamp(action[j] * units[0, j] + units[1, j], units[2, j], units[3, j])
            target[j] = np.rint(value) if units[4, j] else value


@lean_kernel
def predict_rows(
    interpreter: int,
    blocks: Array,
    instructions: Array,
    order: Array,
    inputs: Array,
    outputs: Array,
    rules: Array,
    choice_ends: Array,
    origins: Array,
    mean: Array,
    variance: Array,
    epsilon: Array,
    normalization: Array,
    edges: Array,
    units: Array,
    is_table: bool,
    raw: Array,
    noise: Array,
    frames: Array,
    ages: Array,
    memory: Array,
    actions: Array,
) -> bool:
    """Fill `actions` for the observations in `raw`, and advance the state in `frames`, `ages` and `memory`.

    False means that something was not as it should be, such as a NaN, and that the results are void.

    A row of `inputs` is the features, the mask, the noise and the memory; one of `outputs` is the action and the new
    memory. `frames` is (stack, rows, columns), and the newest is written here. `normalization` has rows for the mean,
    the scale and the limit of each column, and one that marks the columns that follow the statistics.
    """
    stack, rows, columns = frames.shape
    logits, draws, size = choice_ends[len(choice_ends) - 1] if len(choice_ends) else 0, noise.shape[1], memory.shape[1]
    features, width = stack * columns, outputs.shape[1] - size
    for j in range(columns):
        if normalization[3, j]:
            normalization[0, j], normalization[1, j] = mean[j], 1 / np.sqrt(variance[j] + epsilon[j])
    shift, scale = window(normalization, 0, columns), window(normalization, columns, columns)
    encoding = Encoding(shift, scale, window(normalization, 2 * columns, columns), edges, stack)

    for first in range(0, rows, len(inputs)):
        count = min(len(inputs), rows - first)
        for index in range(count):
            row, target = first + index, window(inputs, index * inputs.shape[1], inputs.shape[1])
            newest = window(frames, ((stack - 1) * rows + row) * columns, columns)
            mask, values = window(target, features, logits), window(raw, row * raw.shape[1], raw.shape[1])
            if not (_read(newest, mask, values, rules, origins) and _leaves_a_choice(mask, choice_ends)):
                return False
            encode(target, frames, 0, row, ages[row], encoding)
            ages[row] += 1
            for j in range(draws):
                target[features + logits + j] = noise[row, j]
            for j in range(size):
                target[features + logits + draws + j] = memory[row, j]
        for block in range(len(blocks)):
            if blocks[block, 3] != ONCE:
                blocks[block, 3] = count
        run_blocks(interpreter, instructions, blocks, 0, len(blocks), order)
        for index in range(count):
            row, output = first + index, window(outputs, index * outputs.shape[1], outputs.shape[1])
            for j in range(len(output)):
                if not is_finite(output[j]):
                    return False
            _write(window(actions, row * actions.shape[1], actions.shape[1]), output, units, is_table)
            for j in range(size):
                memory[row, j] = output[width + j]
    return True


def _example_arguments() -> tuple[Any, ...]:
    """Of the types that `predict_rows` takes."""
    longs, floats, doubles = (
        [np.zeros([1] * axes, dtype) for axes in range(4)] for dtype in (np.int64, np.float32, np.float64)
    )
    program = 0, longs[2], longs[2], longs[1], floats[2], floats[2]
    constants = longs[2], longs[1], *[doubles[1]] * 4, floats[2], longs[1], doubles[2], False
    return *program, *constants, doubles[2], floats[2], floats[3], longs[1], floats[2], doubles[2]


def _is_at_hand(kernel: Any, signature: tuple[Any, ...]) -> bool:
    """Whether it is in this process or in the cache, and so needs no compilation."""
    return signature in kernel.signatures or kernel._cache.has(signature, kernel.targetctx)


def is_interpreter_at_hand() -> bool:
    return _is_at_hand(interpret, (int64,) * len(inspect.signature(interpret).parameters))


def are_kernels_at_hand() -> bool:
    return is_interpreter_at_hand() and _is_at_hand(predict_rows, tuple(map(typeof, _example_arguments())))


def start_compiling() -> None:
    """Fill the cache in other processes, with all that `predict` needs."""
    start_compiling_interpreter()
    compile_ahead(predict_rows, _example_arguments())
