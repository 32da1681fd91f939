"""Adam, RMSprop and Polyak averaging over a part of a flat parameter vector. Vectors are given by their addresses."""

import math

from numba import float32, float64

from corral.core.jit import lean_kernel, subroutine
from corral.kernels.elementwise import Vector, in_place
from corral.kernels.memory import doubles_at, floats_at

ADAM, RMSPROP, RMSPROP_TF = range(3)
ADAM_DECAYS = (0.9, 0.999)
RMSPROP_DECAY = 0.99

# An optimiser's float64 scalars. STEPS includes the step being taken, and NORM is that of its whole gradient.
KIND, STEPS, LEARNING_RATE, EPSILON, MAX_NORM, NORM, SCALARS = range(7)


def _adam(
    values: Vector, gradient: Vector, mean: Vector, square: Vector, *numbers: Vector
) -> tuple[Vector | float, ...]:
    clip, first, first_rest, second, second_rest, rate, inside, outside = numbers
    gradient = gradient * clip
    mean, square = mean * first + gradient * first_rest, square * second + gradient * gradient * second_rest
    # The averages of a dead unit decay into denormals, on which some CPUs are a hundred times slower.
    mean, square = mean.call("fabs").where("<", 1e-30, 0, mean), square.where("<", 1e-30, 0, square)
    return values - rate * mean / ((square + inside).root() + outside), 0, mean, square


_step = in_place(_adam, arrays=4, numbers=8)
_decay = in_place(lambda values, decay, rate: (values - rate * decay * values,), arrays=2, numbers=1)
_merge = in_place(lambda gradient, other: (gradient + other, 0), arrays=2, numbers=0)
_move_towards = in_place(lambda target, source, tau: (target + tau * (source - target),), arrays=2, numbers=1)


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
    clip = min(1.0, scalars[MAX_NORM] / (scalars[NORM] + 1e-6))
    if decay_address:
        _decay(size, (vectors[0], decay_address), (scalars[LEARNING_RATE],))
    # RMSprop is Adam with no momentum and no bias correction.
    first, second, rate, outside, inside = 0.0, RMSPROP_DECAY, scalars[LEARNING_RATE], scalars[EPSILON], 0.0
    if scalars[KIND] == ADAM:
        first, second = ADAM_DECAYS
        correction = math.sqrt(1 - second ** scalars[STEPS])
        rate, outside = rate * correction / (1 - first ** scalars[STEPS]), outside * correction
    elif scalars[KIND] == RMSPROP_TF:
        outside, inside = 0.0, scalars[EPSILON]
    _step(size, vectors, (clip, first, 1 - first, second, 1 - second, rate, inside, outside))


@lean_kernel
def step_from_python(scalars_address: int, vectors: tuple[int, int, int, int], decay_address: int, size: int) -> None:
    optimizer_step(scalars_address, vectors, decay_address, size)


@subroutine
def merge_shards(address: int, first: int, size: int, shards: int, stride: int) -> None:
    """Add each shard's sums in turn, and leave those at zero. They lie `stride` floats apart."""
    for shard in range(shards):
        _merge(size, (address, first + 4 * shard * stride), ())


@subroutine
def polyak_update(target_address: int, source_address: int, tau: float, size: int) -> None:
    _move_towards(size, (target_address, source_address), (float64(tau),))
