"""Adam, RMSprop and Polyak averaging over a part of a flat parameter vector. Vectors are given by their addresses."""

import math

from numba import float32

from corral.core.jit import inline, lean_kernel, subroutine
from corral.kernels.memory import doubles_at, floats_at

ADAM, RMSPROP, RMSPROP_TF = range(3)
ADAM_DECAYS = (0.9, 0.999)
RMSPROP_DECAY = 0.99

# An optimiser's float64 scalars. STEPS includes the step being taken, and NORM is that of its whole gradient.
KIND, STEPS, LEARNING_RATE, EPSILON, MAX_NORM, NORM, SCALARS = range(7)


@inline
def _flush(value: float) -> float:
    """The averages of a dead unit decay into denormals, on which some CPUs are a hundred times slower."""
    return float32(0) if abs(value) < float32(1e-30) else value


@subroutine
def squared_norm(address: int, size: int) -> float:
    values, total = floats_at(address, size), float32(0)
    for i in range(size):
        total += values[i] * values[i]
    return total


@subroutine
def optimizer_step(scalars_address: int, vectors: tuple[int, int, int, int], decay_address: int, size: int) -> None:
    """Clip the gradient, step, and leave the gradient at zero.

    Args:
        scalars_address: The optimiser's scalars.
        vectors: The parameters, their gradient, and the running means of the gradient and of its square.
        decay_address: Each parameter's decoupled weight decay (Loshchilov and Hutter 2019), or 0 for none.
        size: How many parameters to step.
    """
    scalars = doubles_at(scalars_address, SCALARS)
    parameters, gradients = floats_at(vectors[0], size), floats_at(vectors[1], size)
    mean, mean_square = floats_at(vectors[2], size), floats_at(vectors[3], size)
    clip = float32(min(1.0, scalars[MAX_NORM] / (scalars[NORM] + 1e-6)))
    if decay_address:
        decay, plain_rate = floats_at(decay_address, size), float32(scalars[LEARNING_RATE])
        for i in range(size):
            parameters[i] -= plain_rate * decay[i] * parameters[i]
    # RMSprop is Adam with no momentum and no bias correction.
    first, second, rate, outside, inside = 0.0, RMSPROP_DECAY, scalars[LEARNING_RATE], scalars[EPSILON], 0.0
    if scalars[KIND] == ADAM:
        first, second = ADAM_DECAYS
        correction = math.sqrt(1 - second ** scalars[STEPS])
        rate, outside = rate * correction / (1 - first ** scalars[STEPS]), outside * correction
    elif scalars[KIND] == RMSPROP_TF:
        outside, inside = 0.0, scalars[EPSILON]
    for i in range(size):
        gradient, gradients[i] = gradients[i] * clip, 0
        average = _flush(float32(first) * mean[i] + float32(1 - first) * gradient)
        square = _flush(float32(second) * mean_square[i] + float32(1 - second) * gradient * gradient)
        mean[i], mean_square[i] = average, square
        parameters[i] -= float32(rate) * average / (math.sqrt(square + float32(inside)) + float32(outside))


@lean_kernel
def step_from_python(scalars_address: int, vectors: tuple[int, int, int, int], decay_address: int, size: int) -> None:
    optimizer_step(scalars_address, vectors, decay_address, size)


@subroutine
def merge_gradients(address: int, other_address: int, size: int) -> None:
    """Add another shard's gradient, and leave that at zero."""
    gradients, other = floats_at(address, size), floats_at(other_address, size)
    for i in range(size):
        gradients[i] += other[i]
        other[i] = 0


@subroutine
def polyak_update(target_address: int, source_address: int, tau: float, size: int) -> None:
    target, source = floats_at(target_address, size), floats_at(source_address, size)
    for i in range(size):
        target[i] += tau * (source[i] - target[i])
