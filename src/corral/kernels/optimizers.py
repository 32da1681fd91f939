"""Adam and RMSprop over a stretch of the flat parameter vector."""

import math
from typing import NamedTuple

from numba import float32

from corral.core.jit import inline, lean_kernel, subroutine
from corral.core.spaces import Array
from corral.kernels.matrices import window

ADAM, RMSPROP, RMSPROP_TF = range(3)
ADAM_DECAYS = (0.9, 0.999)
RMSPROP_DECAY = 0.99


class OptimizerState(NamedTuple):
    """Views of the PyTorch side's flat vectors, and the settings of one update."""

    parameters: Array
    gradients: Array
    mean: Array
    mean_square: Array
    kind: int
    steps: int  # taken before this update
    learning_rate: float
    epsilon: float
    max_grad_norm: float


@inline
def _flush(value: float) -> float:
    """The averages of a dead unit decay into denormals, on which some CPUs are a hundred times slower."""
    return float32(0) if abs(value) < float32(1e-30) else value


@subroutine
def squared_norm(values: Array) -> float:
    total = float32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    return total


@subroutine
def descend(state: OptimizerState, offset: int, size: int, step: int, norm: float) -> None:
    """Take the update's `step`-th step on one stretch. `norm` is the whole gradient's, for clipping."""
    parameters, gradients = window(state.parameters, offset, size), window(state.gradients, offset, size)
    mean, mean_square = window(state.mean, offset, size), window(state.mean_square, offset, size)
    clip = float32(min(1.0, state.max_grad_norm / (norm + 1e-6)))

    # RMSprop is Adam with no momentum and no bias correction.
    first, second, rate, outside, inside = 0.0, RMSPROP_DECAY, state.learning_rate, state.epsilon, 0.0
    if state.kind == ADAM:
        first, second = ADAM_DECAYS
        count = float(state.steps + step)
        correction = math.sqrt(1 - second**count)
        rate, outside = rate * correction / (1 - first**count), outside * correction
    elif state.kind == RMSPROP_TF:
        outside, inside = 0.0, state.epsilon
    for i in range(size):
        gradient = gradients[i] * clip
        average = _flush(float32(first) * mean[i] + float32(1 - first) * gradient)
        square = _flush(float32(second) * mean_square[i] + float32(1 - second) * gradient * gradient)
        mean[i], mean_square[i] = average, square
        parameters[i] -= float32(rate) * average / (math.sqrt(square + float32(inside)) + float32(outside))


@lean_kernel
def step_all(state: OptimizerState, norm: float) -> None:
    descend(state, 0, len(state.parameters), 1, norm)
