"""Forward and backward passes of a multilayer perceptron whose weights lie in one flat vector."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import float32

from corral.core.jit import subroutine, view
from corral.core.spaces import Array
from corral.kernels.matrices import ZEROS, by_rows, multiply, strided, tanh, transpose, transposed, window

# Rows pass through in chunks, so that the activations stay in cache at any batch size.
CHUNK = 64
_LINE = 16  # floats in a cache line

# Columns of `Mlp.layers`. The last five are offsets: two into the parameters, three into the scratch.
INPUTS, OUTPUTS, WEIGHT, BIAS, ACTIVATION, DELTA, TRANSPOSE = range(7)


class Mlp(NamedTuple):
    """One network and its working memory. A weight is stored as (inputs, outputs)."""

    layers: Array
    scratch: Array  # starts with the chunk's inputs
    relu: bool


def padded(size: int) -> int:
    return -(-size // _LINE) * _LINE


def aligned_zeros(size: int) -> Array:
    """Float32 zeros that start on a cache line; a vector load that straddles two costs double."""
    spare = np.zeros(size + _LINE, np.float32)
    start = -spare.ctypes.data // 4 % _LINE
    return spare[start : start + size]


def lay_out(layers: Sequence[tuple[int, int, int, int]], relu: bool) -> Mlp:
    """An `Mlp` from each layer's inputs, outputs, weight offset and bias offset."""
    table = []
    used = CHUNK * layers[0][INPUTS]
    for layer in layers:
        chunk = CHUNK * layer[OUTPUTS]
        table.append((*layer, used, used + chunk, used + 2 * chunk))
        used += 2 * chunk + padded(layer[INPUTS] * layer[OUTPUTS])
    return Mlp(np.array(table, np.int64), aligned_zeros(used), relu)


@view
def input_row(mlp: Mlp, row: int) -> Array:
    width = mlp.layers[0, INPUTS]
    return window(mlp.scratch, row * width, width)


@view
def outputs(mlp: Mlp) -> Array:
    """The chunk's outputs, row after row."""
    last = len(mlp.layers) - 1
    return window(mlp.scratch, mlp.layers[last, ACTIVATION], CHUNK * mlp.layers[last, OUTPUTS])


@view
def output_gradients(mlp: Mlp) -> Array:
    """Where `backward` expects the gradient of the loss with respect to `outputs`."""
    last = len(mlp.layers) - 1
    return window(mlp.scratch, mlp.layers[last, DELTA], CHUNK * mlp.layers[last, OUTPUTS])


@subroutine
def forward(mlp: Mlp, parameters: Array, rows: int) -> None:
    """Run the first `rows` inputs of the chunk."""
    layers, scratch = mlp.layers, mlp.scratch
    source = 0
    for layer in range(len(layers)):
        depth, width, target = layers[layer, INPUTS], layers[layer, OUTPUTS], layers[layer, ACTIVATION]
        weight = by_rows(parameters, layers[layer, WEIGHT], width)
        bias = strided(window(parameters, layers[layer, BIAS], width))
        multiply(by_rows(scratch, target, width), bias, by_rows(scratch, source, depth), weight, rows, width, depth)
        source = target
        if layer == len(layers) - 1:
            break
        values = window(scratch, target, rows * width)
        if mlp.relu:
            for i in range(len(values)):
                values[i] = float32(0) if values[i] < 0 else values[i]
        else:
            for i in range(len(values)):
                values[i] = tanh(values[i])


@subroutine
def backward(mlp: Mlp, parameters: Array, gradients: Array, rows: int, first_chunk: bool) -> None:
    """Add the chunk's parameter gradients to `gradients`; the first chunk of a minibatch overwrites them."""
    layers, scratch = mlp.layers, mlp.scratch
    for layer in range(len(layers) - 1, -1, -1):
        inputs, width = layers[layer, INPUTS], layers[layer, OUTPUTS]
        source = layers[layer - 1, ACTIVATION] if layer else 0
        delta = by_rows(scratch, layers[layer, DELTA], width)

        weight_gradient = by_rows(gradients, layers[layer, WEIGHT], width)
        start = ZEROS if first_chunk else weight_gradient
        multiply(weight_gradient, start, transposed(by_rows(scratch, source, inputs)), delta, inputs, width, rows)
        bias_gradient = by_rows(gradients, layers[layer, BIAS], width)
        start = ZEROS if first_chunk else bias_gradient
        multiply(bias_gradient, start, (strided(_ONE)[0], 0, 0), delta, 1, width, rows)
        if layer:
            _pass_down(mlp, parameters, layer, rows, first_chunk)


@subroutine
def backward_to_inputs(mlp: Mlp, parameters: Array, totals: Array, columns: int, rows: int, first_chunk: bool) -> None:
    """Add the gradient with respect to each row's last `columns` inputs to `totals`. Parameters get none."""
    layers = mlp.layers
    for layer in range(len(layers) - 1, 0, -1):
        _pass_down(mlp, parameters, layer, rows, first_chunk)
    width, first = layers[0, OUTPUTS], layers[0, INPUTS] - columns
    for row in range(rows):
        delta = window(mlp.scratch, layers[0, DELTA] + row * width, width)
        for column in range(columns):
            weights, total = window(parameters, layers[0, WEIGHT] + (first + column) * width, width), float32(0)
            for i in range(width):
                total += delta[i] * weights[i]
            totals[row * columns + column] += total


@subroutine
def _pass_down(mlp: Mlp, parameters: Array, layer: int, rows: int, first_chunk: bool) -> None:
    """From a layer's deltas to those of the layer below."""
    layers, scratch = mlp.layers, mlp.scratch
    inputs, width = layers[layer, INPUTS], layers[layer, OUTPUTS]
    flipped = window(scratch, layers[layer, TRANSPOSE], inputs * width)
    if first_chunk:
        transpose(flipped, window(parameters, layers[layer, WEIGHT], inputs * width), inputs, width)
    delta = by_rows(scratch, layers[layer, DELTA], width)
    below = window(scratch, layers[layer - 1, DELTA], rows * inputs)
    multiply(by_rows(below, 0, inputs), ZEROS, delta, by_rows(flipped, 0, inputs), rows, inputs, width)
    values = window(scratch, layers[layer - 1, ACTIVATION], rows * inputs)
    if mlp.relu:
        for i in range(len(below)):
            below[i] = below[i] if values[i] > 0 else float32(0)
    else:
        for i in range(len(below)):
            below[i] *= float32(1) - values[i] * values[i]


_ONE = np.ones(1, np.float32)
