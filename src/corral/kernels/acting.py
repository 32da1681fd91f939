"""What happens on every env step: from frames to network inputs, to a sampled action, to the env's units."""

from typing import NamedTuple

import numpy as np
from numba import float32

from corral.core.jit import is_finite, lean_kernel, subroutine
from corral.core.spaces import Array
from corral.kernels.interpreter import ONCE, run_blocks
from corral.kernels.matrices import clamp, window


class Encoding(NamedTuple):
    """How stored vector frames become inputs: normalised, clipped, and stacked key by key."""

    mean: Array
    scale: Array
    limit: Array
    edges: Array  # key k has the columns from edges[k] to edges[k + 1]
    stack: int


@subroutine
def encode(target: Array, frames: Array, step: int, env: int, age: int, encoding: Encoding) -> None:
    _, envs, columns = frames.shape
    filled = 0
    for key in range(len(encoding.edges) - 1):
        first, size = encoding.edges[key], encoding.edges[key + 1] - encoding.edges[key]
        mean, scale = window(encoding.mean, first, size), window(encoding.scale, first, size)
        limit = window(encoding.limit, first, size)
        for slot in range(encoding.stack):
            frame = window(frames, ((step + slot) * envs + env) * columns + first, size)
            part = window(target, filled, size)
            in_episode = encoding.stack - 1 - slot <= age
            for j in range(size):
                value = clamp((frame[j] - mean[j]) * scale[j], -limit[j], limit[j])
                part[j] = value if in_episode else float32(0)
            filled += size


@lean_kernel
def encode_rollout(
    inputs: Array, frames: Array, ages: Array, mean: Array, scale: Array, limit: Array, edges: Array, stack: int
) -> None:
    """Fill `inputs` (steps * envs, features) from `frames` (steps + stack, envs, columns), by an `Encoding`."""
    encoding = Encoding(mean, scale, limit, edges, stack)
    envs, features = ages.shape[1], inputs.shape[1]
    if stack == 1:  # rows are then frames, and finding a short one's parts would take longer than encoding it
        values = window(frames, 0, inputs.size)
        for row in range(len(inputs)):
            for j in range(features):
                inputs[row, j] = clamp((values[row * features + j] - mean[j]) * scale[j], -limit[j], limit[j])
        return
    for row in range(len(inputs)):
        step, env = divmod(row, envs)
        encode(window(inputs, row * features, features), frames, step, env, ages[step, env], encoding)


@subroutine
def _copy(target: Array, source: Array, is_kept: bool) -> None:
    """Zeros, unless it is kept. Loops over whole windows vectorise, while those with offsets do not."""
    for j in range(len(target)):
        target[j] = source[j] if is_kept else float32(0)


@lean_kernel
def act(
    envs: Array,
    takes_action: bool,
    noise: Array,
    state: Array,
    interpreter: int,
    blocks: Array,
    instructions: Array,
    order: Array,
    inputs: Array,
    outputs: Array,
    mean: Array,
    scale: Array,
    limit: Array,
    edges: Array,
    stack: int,
    cursors: Array,
    frames: Array,
    ages: Array,
    masks: Array,
    actions: Array,
    log_probs: Array,
    values: Array,
    states: Array,
    sequence_length: int,
) -> None:
    """Run a compiled `explore` for some envs at their cursors. Fill `values` and, if it takes the action, all the rest.

    A row of `inputs` is the features, the mask, the noise and the state. One of `outputs` is the action, its
    log-probability, the value and the new state. The arguments are flat, since Numba is slow to unpack a named tuple.
    """
    logits, draws, size = masks.shape[2], noise.shape[1], state.shape[1]
    features, width = inputs.shape[1] - logits - draws - size, actions.shape[2]
    for index in range(len(envs)):
        env = envs[index]
        step, row = cursors[env], window(inputs, index * inputs.shape[1], inputs.shape[1])
        encode(row, frames, step, env, ages[step, env], Encoding(mean, scale, limit, edges, stack))
        for j in range(logits):
            row[features + j] = masks[step + stack - 1, env, j]
        for j in range(draws):
            row[features + logits + j] = noise[index, j]
        _copy(window(row, features + logits + draws, size), window(state, env * size, size), ages[step, env] > 0)
    for block in range(len(blocks)):
        if blocks[block, 3] != ONCE:
            blocks[block, 3] = len(envs)
    run_blocks(interpreter, instructions, blocks, 0, len(blocks), order)
    for index in range(len(envs)):
        env = envs[index]
        step = cursors[env]
        values[step, env] = outputs[index, width + 1]
        if takes_action:
            log_probs[step, env] = outputs[index, width]
            for j in range(width):
                actions[step, env, j] = outputs[index, j]
            own = window(state, env * size, size)
            if size and step % sequence_length == 0:
                _copy(window(states, (step // sequence_length * len(state) + env) * size, size), own, True)
            _copy(own, window(outputs, index * outputs.shape[1] + width + 2, size), True)


@lean_kernel
def to_env_units(target: Array, actions: Array, cursors: Array, envs: Array, scaling: Array) -> bool:
    """Scale, shift, clip and round the actions at these envs' cursors, by `scaling`'s five rows. False on a NaN."""
    finite = True
    for index in range(len(envs)):
        env = envs[index]
        for j in range(target.shape[1]):
            action = actions[cursors[env], env, j]
            finite &= is_finite(action)
            value = clamp(action * scaling[0, j] + scaling[1, j], scaling[2, j], scaling[3, j])
            target[env, j] = np.rint(value) if scaling[4, j] else value
    return finite
