"""LSTM and GRU through time, forward and backward, with resets in mid-sequence.

The caller multiplies the inputs by their weights for all steps at once; only the recurrence is left here.
Arrays are (steps, sequences, ...), gates are in PyTorch's order, and `keep` is 0 where an episode starts.
"""

from numba import float32

from corral.core.jit import inline, lean_kernel, view
from corral.core.spaces import Array
from corral.kernels.matrices import ZEROS, Strided, by_rows, multiply, sigmoid, strided, tanh, window

_ONE = float32(1)


@view
def _row(array: Array, step: int, sequence: int, part: int, size: int) -> Array:
    """array[step, sequence, part * size : (part + 1) * size]"""
    return window(array, (step * array.shape[1] + sequence) * array.shape[2] + part * size, size)


@inline
def _at(array: Array, step: int) -> Strided:
    return by_rows(array, step * array.shape[1] * array.shape[2], array.shape[2])


@inline
def _carry(before: Array, states: Array, keep: Array, step: int) -> None:
    """The state that enters a step: the one that left the step before, or zeros."""
    size = states.shape[2]
    for sequence in range(states.shape[1]):
        source, target = _row(states, step, sequence, 0, size), _row(before, step, sequence, 0, size)
        kept = keep[step, sequence]
        for j in range(size):
            target[j] = source[j] * kept


@lean_kernel
def lstm_forward(gates: Array, weight: Array, keep: Array, hidden: Array, cell: Array, before: Array) -> None:
    """Activate `gates` in place. `hidden` and `cell` have one more step, the first of which is given.

    `weight` is (size, 4 * size). `before` receives the hidden state that entered each step.
    """
    steps, sequences, size = before.shape
    for step in range(steps):
        _carry(before, hidden, keep, step)
        multiply(_at(gates, step), _at(gates, step), _at(before, step), strided(weight), sequences, 4 * size, size)
        for s in range(sequences):
            write, forget = _row(gates, step, s, 0, size), _row(gates, step, s, 1, size)
            candidate, read = _row(gates, step, s, 2, size), _row(gates, step, s, 3, size)
            old, new, out = (
                _row(cell, step, s, 0, size),
                _row(cell, step + 1, s, 0, size),
                _row(hidden, step + 1, s, 0, size),
            )
            kept = keep[step, s]
            for j in range(size):
                write[j], forget[j] = sigmoid(write[j]), sigmoid(forget[j])
                candidate[j], read[j] = tanh(candidate[j]), sigmoid(read[j])
            for j in range(size):
                new[j] = forget[j] * old[j] * kept + write[j] * candidate[j]
                out[j] = read[j] * tanh(new[j])


@lean_kernel
def lstm_backward(gates: Array, weight: Array, keep: Array, cell: Array, upstream: Array, carried: Array) -> None:
    """Replace the activated `gates` with the gradient of their inputs.

    `weight` is (4 * size, size), `upstream` is the outputs' gradient, `carried` is (2, sequences, size) zeros.
    """
    steps, sequences, size = upstream.shape
    for step in range(steps - 1, -1, -1):
        for s in range(sequences):
            write, forget = _row(gates, step, s, 0, size), _row(gates, step, s, 1, size)
            candidate, read = _row(gates, step, s, 2, size), _row(gates, step, s, 3, size)
            old, new = _row(cell, step, s, 0, size), _row(cell, step + 1, s, 0, size)
            d_hidden, d_cell = _row(carried, 0, s, 0, size), _row(carried, 1, s, 0, size)
            d_output = _row(upstream, step, s, 0, size)
            kept, kept_after = keep[step, s], keep[min(step + 1, steps - 1), s]
            for j in range(size):
                squashed, d_out = tanh(new[j]), d_output[j] + d_hidden[j] * kept_after
                d_cell[j] += d_out * read[j] * (_ONE - squashed * squashed)
                read[j] = d_out * squashed * read[j] * (_ONE - read[j])
            for j in range(size):
                d_new, i, f, g = d_cell[j], write[j], forget[j], candidate[j]
                write[j] = d_new * g * i * (_ONE - i)
                forget[j] = d_new * old[j] * kept * f * (_ONE - f)
                candidate[j] = d_new * i * (_ONE - g * g)
                d_cell[j] = d_new * f * kept
        multiply(_at(carried, 0), ZEROS, _at(gates, step), strided(weight), sequences, size, 4 * size)


@lean_kernel
def gru_forward(
    gates: Array, weight: Array, bias: Array, keep: Array, hidden: Array, recalled: Array, before: Array
) -> None:
    """Like `lstm_forward`. `recalled` receives the hidden state's part of the three gates."""
    steps, sequences, size = before.shape
    for step in range(steps):
        _carry(before, hidden, keep, step)
        multiply(_at(recalled, step), strided(bias), _at(before, step), strided(weight), sequences, 3 * size, size)
        for s in range(sequences):
            both, both_recalled = _row(gates, step, s, 0, 2 * size), _row(recalled, step, s, 0, 2 * size)
            for j in range(2 * size):
                both[j] = sigmoid(both[j] + both_recalled[j])
            reset, hold = _row(gates, step, s, 0, size), _row(gates, step, s, 1, size)
            candidate, memory = _row(gates, step, s, 2, size), _row(recalled, step, s, 2, size)
            old, new = _row(before, step, s, 0, size), _row(hidden, step + 1, s, 0, size)
            for j in range(size):
                candidate[j] = tanh(candidate[j] + reset[j] * memory[j])
                new[j] = candidate[j] + hold[j] * (old[j] - candidate[j])


@lean_kernel
def gru_backward(
    gates: Array, weight: Array, keep: Array, recalled: Array, before: Array, upstream: Array, carried: Array
) -> None:
    """Replace `gates` and `recalled` with their gradients. `carried` is (1, sequences, size) zeros."""
    steps, sequences, size = upstream.shape
    for step in range(steps - 1, -1, -1):
        for s in range(sequences):
            reset, hold = _row(gates, step, s, 0, size), _row(gates, step, s, 1, size)
            candidate, memory = _row(gates, step, s, 2, size), _row(recalled, step, s, 2, size)
            old, d_hidden = _row(before, step, s, 0, size), _row(carried, 0, s, 0, size)
            d_output, kept_after = _row(upstream, step, s, 0, size), keep[min(step + 1, steps - 1), s]
            for j in range(size):
                d_out, z, n = d_output[j] + d_hidden[j] * kept_after, hold[j], candidate[j]
                candidate[j] = d_out * (_ONE - z) * (_ONE - n * n)
                hold[j] = d_out * (old[j] - n) * z * (_ONE - z)
                d_hidden[j] = d_out * z
            for j in range(size):
                r = reset[j]
                reset[j] = candidate[j] * memory[j] * r * (_ONE - r)
                memory[j] = candidate[j] * r
            both, both_recalled = _row(gates, step, s, 0, 2 * size), _row(recalled, step, s, 0, 2 * size)
            for j in range(2 * size):
                both_recalled[j] = both[j]
        multiply(_at(carried, 0), _at(carried, 0), _at(recalled, step), strided(weight), sequences, size, 3 * size)
