"""A whole PPO update of an MLP policy in one call. `corral.algos.ppo` defines the same maths in PyTorch.

The actor and the critic meet only in the gradient norm, so they are the two sides of each turn.
"""

import math
from typing import NamedTuple

from numba import float32

from corral.core.jit import inline, is_finite, lean_kernel, subroutine
from corral.core.spaces import Array
from corral.kernels import mlp, turns
from corral.kernels.distributions import HALF_LOG_TWO_PI, Head, log_softmax
from corral.kernels.matrices import clamp, prefetch, window
from corral.kernels.mlp import CHUNK, Mlp
from corral.kernels.optimizers import OptimizerState, descend, squared_norm

ACTOR, CRITIC = range(2)
# Columns of the statistics, whose shape is (2, minibatches, STATISTICS). A row fills a cache line.
LOSS, ENTROPY, KL, CLIP_FRACTION, SQUARED_NORM = range(5)
STATISTICS = 8
# Columns of `Samples.targets`; the action follows them.
WEIGHT, ADVANTAGE, LOG_PROB, RETURN, VALUE, ACTION = range(6)


class Samples(NamedTuple):
    inputs: Array  # (rows, features)
    targets: Array  # (rows, ACTION + action columns); one array, so that a row costs one cache miss
    masks: Array  # (rows, logits), or empty
    order: Array  # (epochs, rows)
    batch_size: int


class Objective(NamedTuple):
    clip_range: float
    clip_range_vf: float  # infinite for none
    ent_coef: float
    vf_coef: float
    kl_limit: float
    normalize_advantage: bool


@inline
def _value_loss(net: Mlp, targets: Array, rows: Array, objective: Objective, share: float, totals: Array) -> None:
    values, gradients = mlp.outputs(net), mlp.output_gradients(net)
    limit, loss = objective.clip_range_vf, 0.0
    for i in range(len(rows)):
        row = rows[i]
        change = float(values[i]) - targets[row, VALUE]
        error = targets[row, VALUE] + clamp(change, -limit, limit) - targets[row, RETURN]
        weight = targets[row, WEIGHT] * share
        loss += weight * error * error
        gradients[i] = 0.0 if abs(change) > limit else 2 * objective.vf_coef * weight * error
    totals[LOSS] += loss


@subroutine
def _policy_loss(
    net: Mlp,
    head: Head,
    state: OptimizerState,
    samples: Samples,
    rows: Array,
    objective: Objective,
    moments: tuple[float, float, float],
    totals: Array,
) -> None:
    """The clipped surrogate and the entropy bonus of one chunk, with their gradients."""
    share, advantage_mean, advantage_scale = moments
    gaussians, edges, targets = head.gaussians, head.edges, samples.targets
    width, masked = edges[len(edges) - 1], samples.masks.size > 0
    log_std = window(state.parameters, head.log_std, gaussians)
    log_std_gradient = window(state.gradients, head.log_std, gaussians)
    outputs, gradients = mlp.outputs(net), mlp.output_gradients(net)

    # The means give way to standard scores, and their gradients start as 1 / std.
    log_std_sum = 0.0
    for j in range(gaussians):
        log_std_sum += log_std[j] + HALF_LOG_TWO_PI
        precision = math.exp(-log_std[j])
        for i in range(len(rows)):
            outputs[i * width + j] = (targets[rows[i], ACTION + j] - outputs[i * width + j]) * precision
            gradients[i * width + j] = precision

    for i in range(len(rows)):
        row = rows[i]
        output, gradient = window(outputs, i * width, width), window(gradients, i * width, width)
        log_prob, entropy = -log_std_sum, log_std_sum + 0.5 * gaussians
        for j in range(gaussians):
            log_prob -= 0.5 * output[j] * output[j]
        for k in range(len(edges) - 1):
            size = edges[k + 1] - edges[k]
            allowed = window(samples.masks, row * (width - gaussians) + edges[k] - gaussians, size)
            log_softmax(window(output, edges[k], size), allowed, masked)
            log_prob += output[edges[k] + int(targets[row, ACTION + gaussians + k])]

        weight = targets[row, WEIGHT] * share
        log_ratio = log_prob - targets[row, LOG_PROB] if weight else 0.0
        ratio = float(math.exp(float32(log_ratio)))
        advantage = (targets[row, ADVANTAGE] - advantage_mean) * advantage_scale
        plain = advantage * ratio
        clipped = advantage * clamp(ratio, 1 - objective.clip_range, 1 + objective.clip_range)
        slope = float32(0.0 if clipped < plain else -weight * plain)  # of the loss in log_prob
        bonus = float32(weight * objective.ent_coef)

        for j in range(gaussians):
            gradient[j] *= slope * output[j]
            log_std_gradient[j] += slope * (output[j] * output[j] - float32(1)) - bonus
        for k in range(len(edges) - 1):
            choice_entropy = float32(0)
            for j in range(edges[k], edges[k + 1]):
                gradient[j] = math.exp(output[j])
                choice_entropy -= gradient[j] * output[j]
            for j in range(edges[k], edges[k + 1]):
                gradient[j] *= bonus * (output[j] + choice_entropy) - slope
            gradient[edges[k] + int(targets[row, ACTION + gaussians + k])] += slope
            entropy += choice_entropy

        totals[LOSS] -= weight * (clipped if clipped < plain else plain)
        totals[ENTROPY] += weight * entropy
        totals[KL] += weight * (ratio - 1 - log_ratio)
        totals[CLIP_FRACTION] += weight * (abs(ratio - 1) > objective.clip_range)


@inline
def _moments(targets: Array, rows: Array, normalize: bool) -> tuple[float, float, float]:
    """Each valid row's share of the mean, and the shift and scale that normalise the advantages."""
    count, total, squares = 0.0, 0.0, 0.0
    for i in range(len(rows)):
        weight, advantage = float(targets[rows[i], WEIGHT]), float(targets[rows[i], ADVANTAGE])
        count += weight
        total += weight * advantage
        squares += weight * advantage * advantage
    if count < 2 or not normalize:
        return 1 / max(count, 1.0), 0.0, 1.0
    variance = max(squares - total * total / count, 0.0) / (count - 1)
    return 1 / count, total / count, 1 / (math.sqrt(variance) + 1e-8)


@subroutine
def _work(
    side: int,
    index: int,
    net: Mlp,
    head: Head,
    split: int,
    state: OptimizerState,
    samples: Samples,
    objective: Objective,
    statistics: Array,
) -> None:
    """One side's turn: step with the gradient of the minibatch before, then find this one's."""
    offset, size = (0, split) if side == ACTOR else (split, len(state.parameters) - split)
    if index > 0:
        squares = statistics[ACTOR, index - 1, SQUARED_NORM] + statistics[CRITIC, index - 1, SQUARED_NORM]
        descend(state, offset, size, index, math.sqrt(squares))
    if index == statistics.shape[1]:
        return

    count, features = samples.inputs.shape
    epoch, position = divmod(index, statistics.shape[1] // len(samples.order))
    first = position * samples.batch_size
    batch = window(samples.order, epoch * count + first, min(samples.batch_size, count - first))
    moments = _moments(samples.targets, batch, objective.normalize_advantage)
    totals = window(statistics, (side * statistics.shape[1] + index) * STATISTICS, STATISTICS)
    if side == ACTOR:
        for j in range(head.gaussians):
            state.gradients[head.log_std + j] = 0

    upcoming = window(samples.order, epoch * count + first, samples.order.size - epoch * count - first)
    for start in range(0, len(batch), CHUNK):
        rows = window(batch, start, min(CHUNK, len(batch) - start))
        for i in range(len(rows)):
            source, target = window(samples.inputs, rows[i] * features, features), mlp.input_row(net, i)
            for j in range(features):
                target[j] = source[j]
            # Shuffled rows miss the cache, so ask for the next chunk's while this one is computed.
            ahead = upcoming[min(start + len(rows) + i, len(upcoming) - 1)]
            prefetch(samples.targets, ahead * samples.targets.shape[1])
            for j in range(0, features + 15, 16):
                prefetch(samples.inputs, ahead * features + j)
        mlp.forward(net, state.parameters, len(rows))
        if side == ACTOR:
            _policy_loss(net, head, state, samples, rows, objective, moments, totals)
        else:
            _value_loss(net, samples.targets, rows, objective, moments[0], totals)
        mlp.backward(net, state.parameters, state.gradients, len(rows), start == 0)
    totals[SQUARED_NORM] = squared_norm(window(state.gradients, offset, size))


@lean_kernel
def update(
    leading: bool,
    board: Array,
    nets: tuple[Mlp, Mlp],
    head: Head,
    split: int,
    state: OptimizerState,
    samples: Samples,
    objective: Objective,
    statistics: Array,
) -> int:
    """Run every minibatch and return the number of steps taken. The critic's parameters start at `split`.

    It stops, before the step, at a minibatch whose KL is over the limit or whose gradient is not finite.
    """
    minibatches = statistics.shape[1]
    turn = 0
    while True:
        turn = turns.begin(board, leading, turn)
        if turn > minibatches:
            break
        for side in range(2):
            if turns.takes(board, leading, turn, side):
                _work(side, turn, nets[side], head, split, state, samples, objective, statistics)
                turns.finish(board, turn, side)
        if leading:
            turns.await_both_sides(board, turn)
            if turn == minibatches or statistics[ACTOR, turn, KL] > objective.kl_limit:
                break
            if not is_finite(statistics[ACTOR, turn, SQUARED_NORM] + statistics[CRITIC, turn, SQUARED_NORM]):
                break
        turn += 1
    return turn
