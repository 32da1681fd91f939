"""What happens on every env step: from frames to network inputs, to a sampled action, to the env's units."""

import math
from typing import NamedTuple

import numpy as np
from numba import float32

from corral.core.jit import is_finite, lean_kernel, subroutine
from corral.core.spaces import Array
from corral.kernels import mlp
from corral.kernels.distributions import HALF_LOG_TWO_PI, Head, log_softmax
from corral.kernels.matrices import clamp, window
from corral.kernels.mlp import CHUNK, Mlp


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
def encode_rollout(inputs: Array, frames: Array, ages: Array, encoding: Encoding) -> None:
    """Fill `inputs` (steps * envs, features) from `frames` (steps + stack, envs, columns)."""
    envs, features = ages.shape[1], inputs.shape[1]
    for row in range(len(inputs)):
        step, env = divmod(row, envs)
        encode(window(inputs, row * features, features), frames, step, env, ages[step, env], encoding)


@subroutine
def _sample(output: Array, head: Head, log_std: Array, noise: Array, allowed: Array, action: Array) -> float:
    """Fill one row's action from its noise (normal, then exponential), and return its log-probability."""
    log_prob = 0.0
    for j in range(head.gaussians):
        action[j] = output[j] + noise[j] * math.exp(log_std[j])
        log_prob -= 0.5 * noise[j] * noise[j] + log_std[j] + HALF_LOG_TWO_PI
    for k in range(len(head.edges) - 1):
        first, size = head.edges[k], head.edges[k + 1] - head.edges[k]
        log_probs = window(output, first, size)
        log_softmax(log_probs, window(allowed, first - head.gaussians, size), len(allowed) > 0)
        choice, best = 0, float32(-math.inf)
        for j in range(size):  # the Gumbel-max trick
            score = log_probs[j] - math.log(max(noise[first + j], float32(1e-30)))
            if score > best:
                choice, best = j, score
        action[head.gaussians + k] = choice
        log_prob += log_probs[choice]
    return log_prob


@lean_kernel
def act(
    step: int,
    sample: bool,
    nets: tuple[Mlp, Mlp],
    head: Head,
    parameters: Array,
    encoding: Encoding,
    frames: Array,
    ages: Array,
    masks: Array,
    noise: Array,
    actions: Array,
    log_probs: Array,
    values: Array,
) -> None:
    """Fill `values` at one step of a rollout and, with `sample`, `actions` and `log_probs` too."""
    actor, critic = nets
    envs, width, logits, columns = ages.shape[1], noise.shape[1], masks.shape[2], actions.shape[2]
    log_std = window(parameters, head.log_std, head.gaussians)
    for start in range(0, envs, CHUNK):
        rows = min(CHUNK, envs - start)
        for i in range(rows):
            encode(mlp.input_row(critic, i), frames, step, start + i, ages[step, start + i], encoding)
        mlp.forward(critic, parameters, rows)
        for i in range(rows):
            values[step, start + i] = mlp.outputs(critic)[i]
        if not sample:
            continue
        for j in range(rows * len(mlp.input_row(actor, 0))):
            actor.scratch[j] = critic.scratch[j]
        mlp.forward(actor, parameters, rows)
        for i in range(rows):
            env = start + i
            allowed = window(masks, ((step + encoding.stack - 1) * envs + env) * logits, logits)
            action = window(actions, (step * envs + env) * columns, columns)
            output, draws = window(mlp.outputs(actor), i * width, width), window(noise, env * width, width)
            log_probs[step, env] = _sample(output, head, log_std, draws, allowed, action)


@lean_kernel
def to_env_units(target: Array, actions: Array, step: int, scaling: Array) -> bool:
    """Scale, shift, clip and round one step's actions, by the five rows of `scaling`. False on a NaN."""
    finite = True
    for env in range(target.shape[0]):
        for j in range(target.shape[1]):
            finite &= is_finite(actions[step, env, j])
            value = clamp(actions[step, env, j] * scaling[0, j] + scaling[1, j], scaling[2, j], scaling[3, j])
            target[env, j] = np.rint(value) if scaling[4, j] else value
    return finite
