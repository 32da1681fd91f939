"""DQN's acting and its gradient steps, for an MLP. A duelling network's last output is the state's value."""

import math

from numba import float32

from corral.core.jit import inline, is_finite, lean_kernel, subroutine
from corral.core.spaces import Array
from corral.kernels import mlp
from corral.kernels.acting import Encoding
from corral.kernels.matrices import clamp, window
from corral.kernels.mlp import CHUNK, OUTPUTS, Mlp
from corral.kernels.off_policy.samples import Samples, load, run_on_envs
from corral.kernels.optimizers import OptimizerState, descend, squared_norm

LOSS, VALUE, NORM = range(3)  # columns of the history


@inline
def _best(net: Mlp, row: int, choices: int, masks: Array, mask_row: int) -> int:
    values = window(mlp.outputs(net), row * net.layers[len(net.layers) - 1, OUTPUTS], choices)
    allowed, best, highest = window(masks, mask_row * choices, choices), 0, float32(-math.inf)
    for j in range(choices):
        if values[j] > highest and (masks.size == 0 or allowed[j]):
            best, highest = j, values[j]
    return best


@inline
def _value(net: Mlp, row: int, choices: int, action: int) -> float:
    width = net.layers[len(net.layers) - 1, OUTPUTS]
    outputs = window(mlp.outputs(net), row * width, width)
    if width == choices:
        return float32(outputs[action])
    total = float32(0)
    for j in range(choices):
        total += outputs[j]
    return float32(outputs[choices] + outputs[action] - total / float32(choices))


@inline
def _any_allowed(uniform: float, choices: int, masks: Array, mask_row: int) -> int:
    if masks.size == 0:
        return min(int(uniform * float32(choices)), choices - 1)
    allowed, count = window(masks, mask_row * choices, choices), 0
    for j in range(choices):
        count += allowed[j]
    left = min(int(uniform * float32(count)), count - 1)
    for j in range(choices):
        left -= allowed[j]
        if left < 0:
            return j
    return 0


@lean_kernel
def act(
    step: int,
    noise: Array,
    net: Mlp,
    parameters: Array,
    encoding: Encoding,
    frames: Array,
    ages: Array,
    masks: Array,
    actions: Array,
    choices: int,
    exploration_rate: float,
) -> None:
    envs = ages.shape[1]
    for first in range(0, envs, CHUNK):
        rows = min(CHUNK, envs - first)
        run_on_envs(net, parameters, encoding, frames, ages, step, first, rows)
        for i in range(rows):
            env = first + i
            mask_row = (step + encoding.stack - 1) * envs + env
            if noise[env, 0] < exploration_rate:
                actions[step, env, 0] = _any_allowed(noise[env, 1], choices, masks, mask_row)
            else:
                actions[step, env, 0] = _best(net, i, choices, masks, mask_row)


@subroutine
def _find_targets(
    net: Mlp, choices: int, online: Array, target: Array, double: bool, samples: Samples, first: int, targets: Array
) -> None:
    rows, later = len(targets), len(samples.rewards) + first
    load(net, samples.inputs, later, rows)
    mlp.forward(net, online if double else target, rows)
    for i in range(rows):
        targets[i] = _best(net, i, choices, samples.masks, later + i)
    if double:
        mlp.forward(net, target, rows)
    for i in range(rows):
        targets[i] = samples.rewards[first + i] + samples.discounts[first + i] * _value(
            net, i, choices, int(targets[i])
        )


@lean_kernel
def update(
    net: Mlp,
    choices: int,
    state: OptimizerState,
    target: Array,
    double: bool,
    samples: Samples,
    targets: Array,
    history: Array,
) -> int:
    """Take a step for each row of `history`, and return how many. It stops before one that is not finite.

    `targets` is working memory for a chunk.
    """
    size, width = samples.batch_size, net.layers[len(net.layers) - 1, OUTPUTS]
    for index in range(len(history)):
        for start in range(0, size, CHUNK):
            first, rows = index * size + start, min(CHUNK, size - start)
            _find_targets(net, choices, state.parameters, target, double, samples, first, window(targets, 0, rows))
            load(net, samples.inputs, first, rows)
            mlp.forward(net, state.parameters, rows)
            for i in range(rows):
                action = int(samples.actions[first + i, 0])
                value = _value(net, i, choices, action)
                error = value - targets[i]
                slope = clamp(error, float32(-1), float32(1))
                history[index, LOSS] += slope * (error - 0.5 * slope) / size
                history[index, VALUE] += value / size

                gradient, slope = window(mlp.output_gradients(net), i * width, width), slope / float32(size)
                for j in range(width):
                    gradient[j] = 0 if width == choices else slope if j == choices else -slope / choices
                gradient[action] += slope
            mlp.backward(net, state.parameters, state.gradients, rows, start == 0)
        history[index, NORM] = math.sqrt(squared_norm(state.gradients))
        if not is_finite(history[index, NORM] + history[index, LOSS]):
            return index
        descend(state, 0, len(state.parameters), index + 1, history[index, NORM])
    return len(history)
