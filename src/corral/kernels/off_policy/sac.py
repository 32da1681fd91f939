"""SAC's acting and its gradient steps, for MLPs. The actor's outputs are the means, then the log deviations.

A gradient step is six turns. In each, the two sides take half of the rows or half of the parameters.
"""

import math
from typing import NamedTuple

from numba import float32

from corral.core.jit import inline, is_finite, lean_kernel, subroutine
from corral.core.spaces import Array
from corral.kernels import mlp, turns
from corral.kernels.acting import Encoding
from corral.kernels.distributions import HALF_LOG_TWO_PI
from corral.kernels.matrices import clamp, window
from corral.kernels.mlp import CHUNK, Mlp
from corral.kernels.off_policy.samples import Samples, follow, load, run_on_envs
from corral.kernels.optimizers import OptimizerState, descend, squared_norm

LOG_STD_LIMITS = (-20.0, 2.0)
SQUASH_EPSILON = 1e-6
# Columns of the statistics, whose shape is (2, steps, STATISTICS). The sides' rows add up.
CRITIC_LOSS, ACTOR_LOSS, LOG_PROB, TEMPERATURE, CRITIC_SQUARES, ACTOR_SQUARES = range(6)
STATISTICS = 8
_CRITIC_GRADIENT, _CRITIC_SUM, _CRITIC_STEP, _ACTOR_GRADIENT, _ACTOR_SUM, _ACTOR_STEP, _TURNS = range(7)


class Side(NamedTuple):
    """One side's working memory. Side 0 has the optimisers' own gradient vectors."""

    actor: Mlp
    critics: tuple[Mlp, Mlp]
    actor_gradients: Array
    critic_gradients: Array
    per_row: Array  # (CHUNK,)
    per_action: Array  # (CHUNK * actions,)


class Job(NamedTuple):
    samples: Samples
    noise: Array  # (2 * rows, actions), in the order of the inputs
    actor: OptimizerState
    critic: OptimizerState
    temperature: OptimizerState  # of its logarithm
    target: Array
    tunes_temperature: bool
    target_entropy: float
    tau: float
    target_interval: int


@inline
def _log_std(output: float) -> float:
    return clamp(output, float32(LOG_STD_LIMITS[0]), float32(LOG_STD_LIMITS[1]))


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
    width: int,
    exploration_rate: float,
) -> None:
    envs = ages.shape[1]
    for first in range(0, envs, CHUNK):
        rows = min(CHUNK, envs - first)
        run_on_envs(net, parameters, encoding, frames, ages, step, first, rows)
        for i in range(rows):
            env, output = first + i, window(mlp.outputs(net), 2 * i * width, 2 * width)
            for j in range(width):
                sampled = math.tanh(output[j] + noise[env, j] * math.exp(_log_std(output[width + j])))
                actions[step, env, j] = 2 * math.exp(-noise[env, width + j]) - 1 if exploration_rate else sampled


@subroutine
def _judge_own_actions(side: Side, job: Job, critic_parameters: Array, first: int, rows: int) -> None:
    """Sample actions, with their log-probabilities in `per_row`, and run both critics on them."""
    inputs, width = job.samples.inputs, job.noise.shape[1]
    load(side.actor, inputs, first, rows)
    mlp.forward(side.actor, job.actor.parameters, rows)
    for i in range(rows):
        output, log_prob = window(mlp.outputs(side.actor), 2 * i * width, 2 * width), 0.0
        for j in range(width):
            log_std, normal = _log_std(output[width + j]), job.noise[first + i, j]
            action = float32(math.tanh(output[j] + normal * math.exp(log_std)))
            slope = float32(1) - action * action
            log_prob -= 0.5 * normal * normal + log_std + HALF_LOG_TWO_PI + math.log(slope + SQUASH_EPSILON)
            for k in range(2):
                mlp.input_row(side.critics[k], i)[inputs.shape[1] + j] = action
        side.per_row[i] = log_prob
    for k in range(2):
        load(side.critics[k], inputs, first, rows)
        mlp.forward(side.critics[k], critic_parameters, rows)


@subroutine
def _critic_gradient(side: Side, job: Job, first: int, rows: int, first_chunk: bool, totals: Array) -> None:
    samples, targets = job.samples, side.per_row
    temperature, share = math.exp(job.temperature.parameters[0]), 1 / samples.batch_size
    _judge_own_actions(side, job, job.target, len(samples.rewards) + first, rows)
    for i in range(rows):
        soft = min(mlp.outputs(side.critics[0])[i], mlp.outputs(side.critics[1])[i]) - temperature * side.per_row[i]
        targets[i] = samples.rewards[first + i] + samples.discounts[first + i] * soft
    for k in range(2):
        critic = side.critics[k]
        load(critic, samples.inputs, first, rows)
        for i in range(rows):
            for j in range(samples.actions.shape[1]):
                mlp.input_row(critic, i)[samples.inputs.shape[1] + j] = samples.actions[first + i, j]
        mlp.forward(critic, job.critic.parameters, rows)
        for i in range(rows):
            error = mlp.outputs(critic)[i] - targets[i]
            mlp.output_gradients(critic)[i] = error * share
            totals[CRITIC_LOSS] += 0.5 * error * error * share
        mlp.backward(critic, job.critic.parameters, side.critic_gradients, rows, first_chunk)


@subroutine
def _actor_gradient(side: Side, job: Job, first: int, rows: int, first_chunk: bool, totals: Array) -> None:
    width, features, slopes = job.noise.shape[1], job.samples.inputs.shape[1], side.per_action
    temperature, share = math.exp(job.temperature.parameters[0]), 1 / job.samples.batch_size
    _judge_own_actions(side, job, job.critic.parameters, first, rows)
    for i in range(rows):
        one, other = mlp.outputs(side.critics[0])[i], mlp.outputs(side.critics[1])[i]
        mlp.output_gradients(side.critics[0])[i] = one <= other
        mlp.output_gradients(side.critics[1])[i] = one > other
        totals[ACTOR_LOSS] += (temperature * side.per_row[i] - min(one, other)) * share
        totals[LOG_PROB] += side.per_row[i] * share
    for j in range(rows * width):
        slopes[j] = 0  # of the lower value in the action
    for k in range(2):
        mlp.backward_to_inputs(side.critics[k], job.critic.parameters, slopes, width, rows, first_chunk)

    for i in range(rows):
        output = window(mlp.outputs(side.actor), 2 * i * width, 2 * width)
        gradient = window(mlp.output_gradients(side.actor), 2 * i * width, 2 * width)
        for j in range(width):
            action, log_std = mlp.input_row(side.critics[0], i)[features + j], _log_std(output[width + j])
            squash = float32(1) - action * action
            inner = (temperature * 2 * action / (squash + SQUASH_EPSILON) - slopes[i * width + j]) * squash
            spread = inner * math.exp(log_std) * job.noise[first + i, j] - temperature
            gradient[j], gradient[width + j] = inner * share, spread * share if log_std == output[width + j] else 0.0
    mlp.backward(side.actor, job.actor.parameters, side.actor_gradients, rows, first_chunk)


@inline
def _half(size: int, side: int, multiple: int) -> tuple[int, int]:
    """The start and the length of a side's half."""
    middle = min(-(-size // (2 * multiple)) * multiple, size)
    return (middle, size - middle) if side else (0, middle)


@subroutine
def _work(side: int, turn: int, sides: tuple[Side, Side], job: Job, statistics: Array) -> None:
    index, phase = divmod(turn, _TURNS)
    totals = window(statistics, (side * statistics.shape[1] + index) * STATISTICS, STATISTICS)
    of_critic = phase < _ACTOR_GRADIENT
    if phase in (_CRITIC_GRADIENT, _ACTOR_GRADIENT):
        start, count = _half(job.samples.batch_size, side, 1)
        for done in range(0, count, CHUNK):
            first, rows = index * job.samples.batch_size + start + done, min(CHUNK, count - done)
            if of_critic:
                _critic_gradient(sides[side], job, first, rows, done == 0, totals)
            else:
                _actor_gradient(sides[side], job, first, rows, done == 0, totals)
        return

    state, squares = (job.critic, CRITIC_SQUARES) if of_critic else (job.actor, ACTOR_SQUARES)
    start, size = _half(len(state.parameters), side, 16)
    if phase in (_CRITIC_SUM, _ACTOR_SUM):
        own = window(state.gradients, start, size)
        other = window(sides[1].critic_gradients if of_critic else sides[1].actor_gradients, start, size)
        for i in range(size):
            own[i] += other[i]
        totals[squares] = squared_norm(own)
        return

    descend(state, start, size, index + 1, math.sqrt(statistics[0, index, squares] + statistics[1, index, squares]))
    if of_critic and (state.steps + index) % job.target_interval == 0:
        follow(window(job.target, start, size), window(state.parameters, start, size), job.tau)
    if phase == _ACTOR_STEP and side == 0:
        totals[TEMPERATURE] = math.exp(job.temperature.parameters[0])
        if job.tunes_temperature:
            log_prob = statistics[0, index, LOG_PROB] + statistics[1, index, LOG_PROB]
            job.temperature.gradients[0] = -(log_prob + job.target_entropy)
            descend(job.temperature, 0, 1, index + 1, 0.0)


@lean_kernel
def update(leading: bool, board: Array, sides: tuple[Side, Side], job: Job, statistics: Array) -> int:
    """Take a step for each minibatch, and return how many. It stops before a gradient that is not finite."""
    turn, end = 0, _TURNS * statistics.shape[1]
    while turn < end:
        turn = turns.begin(board, leading, turn)
        if turn >= end:
            break
        for side in range(2):
            if turns.takes(board, leading, turn, side):
                _work(side, turn, sides, job, statistics)
                turns.finish(board, turn, side)
        if leading:
            turns.await_both_sides(board, turn)
            squares = 0.0
            for side in range(2):
                squares += statistics[side, turn // _TURNS, CRITIC_SQUARES]
                squares += statistics[side, turn // _TURNS, ACTOR_SQUARES]
            if not is_finite(squares):
                break
        turn += 1
    return turn // _TURNS
