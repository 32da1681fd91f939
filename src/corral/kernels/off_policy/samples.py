"""What the DQN and SAC kernels share."""

from typing import NamedTuple

from numba import float32

from corral.core.jit import inline, subroutine
from corral.core.spaces import Array
from corral.kernels import mlp
from corral.kernels.acting import Encoding, encode
from corral.kernels.matrices import window
from corral.kernels.mlp import Mlp


class Samples(NamedTuple):
    """Minibatches, one after another."""

    inputs: Array  # (2 * rows, features): each row's observation, then each row's next one
    masks: Array  # (2 * rows, actions), or empty
    actions: Array
    rewards: Array
    discounts: Array
    batch_size: int


@subroutine
def load(net: Mlp, inputs: Array, first: int, rows: int) -> None:
    """Copy rows to the start of each input row of the chunk."""
    features = inputs.shape[1]
    for i in range(rows):
        source, target = window(inputs, (first + i) * features, features), mlp.input_row(net, i)
        for j in range(features):
            target[j] = source[j]


@inline
def run_on_envs(
    net: Mlp, parameters: Array, encoding: Encoding, frames: Array, ages: Array, step: int, first: int, rows: int
) -> None:
    for i in range(rows):
        encode(mlp.input_row(net, i), frames, step, first + i, ages[step, first + i], encoding)
    mlp.forward(net, parameters, rows)


@subroutine
def follow(target: Array, source: Array, tau: float) -> None:
    for i in range(len(target)):
        target[i] += float32(tau) * (source[i] - target[i])
