"""The replay's bookkeeping: a ring of frames, each linked to the one before and after it in its episode.

A frame's serial number counts all the frames before it, and its slot is that number modulo the capacity. Links are
serial numbers, so one to a frame that has been overwritten is known by being too low.
"""

from typing import NamedTuple

import numpy as np

from corral.core.jit import inline, lean_kernel
from corral.core.seeding import SPLIT_MIX_STEP, split_mix
from corral.core.spaces import Array
from corral.kernels.matrices import clamp, window

NONE = -1
OLDEST, WRITTEN, RANDOM = range(3)  # of `Ring.counters`
_TRIES = 100_000
_mix = inline(split_mix)


class Ring(NamedTuple):
    """For each frame, the step that was taken from it."""

    previous: Array  # NONE at an episode's start
    following: Array  # NONE where no step was taken; the frame's own number where the next one is not kept
    actions: Array
    rewards: Array
    terminated: Array
    counters: Array


class DrawOptions(NamedTuple):
    """How steps become the rows of a batch."""

    n_steps: int
    gamma: float
    reward_scale: float
    reward_limit: float


@inline
def _add_frame(ring: Ring, previous: int) -> int:
    serial, capacity = ring.counters[WRITTEN], len(ring.previous)
    ring.previous[serial % capacity], ring.following[serial % capacity] = previous, NONE
    ring.counters[WRITTEN] = serial + 1
    ring.counters[OLDEST] = max(ring.counters[OLDEST], serial + 1 - capacity)
    return int(serial)


@lean_kernel
def link(
    ring_arrays: tuple[Array, Array, Array, Array, Array, Array],
    latest: Array,
    sources: Array,
    added: Array,
    stack: int,
    keeps_terminal_frames: bool,
    ages: Array,
    actions: Array,
    outcome: tuple[Array, Array, Array, Array, Array],
) -> None:
    """Add a rollout's steps. `latest` holds the frame that each env stands at, from one call to the next.

    `sources` gets the rollout's row for each new frame, or the complement of a row of its final frames. `added`
    gets the serial number of the first new frame, and their count.
    """
    ring = Ring(*ring_arrays)  # Numba is slow to unpack a named tuple that comes from Python
    rewards, terminated, truncated, valid, has_final = outcome
    steps, envs = rewards.shape
    first, capacity = ring.counters[WRITTEN], len(ring.previous)
    for step in range(steps):
        for env in range(envs):
            serial, latest[env] = latest[env], NONE
            if not valid[step, env]:
                continue
            if ages[step, env] == 0 or serial < ring.counters[OLDEST]:  # an episode starts, or is joined midway
                serial = NONE
                for slot in range(max(stack - 1 - ages[step, env], 0), stack):
                    serial = _add_frame(ring, serial)
                    sources[serial - first] = (step + slot) * envs + env
            here = serial % capacity
            for j in range(actions.shape[2]):
                ring.actions[here, j] = actions[step, env, j]
            ring.rewards[here], ring.terminated[here] = rewards[step, env], terminated[step, env]
            ring.following[here] = ring.counters[WRITTEN]
            if not (terminated[step, env] or truncated[step, env]):
                latest[env] = _add_frame(ring, serial)
                sources[latest[env] - first] = (step + stack) * envs + env
            elif has_final[step, env] and (keeps_terminal_frames or not terminated[step, env]):
                sources[_add_frame(ring, serial) - first] = ~(step * envs + env)
            else:
                ring.following[here] = serial
    added[0], added[1] = first, ring.counters[WRITTEN] - first


@lean_kernel
def copy_frames(store: Array, frames: Array, finals: Array, sources: Array, added: Array) -> None:
    """Copy what `link` named. The three arrays are bytes, and `store` is (capacity, bytes of a frame)."""
    (capacity, size), first, count = store.shape, added[0], added[1]
    for i in range(count):
        target = window(store, (first + i) % capacity * size, size)
        source = (
            window(frames, sources[i] * size, size) if sources[i] >= 0 else window(finals, ~sources[i] * size, size)
        )
        for j in range(size):
            target[j] = source[j]


@inline
def random_below(ring: Ring, limit: int) -> int:
    """The stream's whole state is a counter, which checkpoints can hold."""
    ring.counters[RANDOM] += 1
    bits = _mix(np.uint64(ring.counters[RANDOM]) * SPLIT_MIX_STEP)
    return np.int64(bits % np.uint64(limit))  # type: ignore[return-value]


@inline
def _find_stack(ring: Ring, serial: int, slots: Array, ages: Array, row: int) -> bool:
    """Fill a column of `slots` with the stack that ends at a frame. False if a part has been overwritten."""
    capacity, age = len(ring.previous), 0
    slots[len(slots) - 1, row] = serial % capacity
    for position in range(len(slots) - 2, -1, -1):
        before = ring.previous[serial % capacity]
        if before != NONE:
            if before < ring.counters[OLDEST]:
                return False
            serial, age = before, age + 1
        slots[position, row] = serial % capacity
    ages[0, row] = age
    return True


@lean_kernel
def draw(
    ring_arrays: tuple[Array, Array, Array, Array, Array, Array],
    option_values: Array,
    slots: Array,
    ages: Array,
    actions: Array,
    rewards: Array,
    discounts: Array,
) -> bool:
    """Fill a batch with steps drawn uniformly. False if there is none to draw.

        reward = r[t] + gamma * r[t + 1] + ... + gamma^(n - 1) * r[t + n - 1]
        discount = gamma^n, or 0 where the episode terminated

    n is `n_steps`, or less where the episode ends or has not gone further yet. `slots` is (stack, 2 * rows): the
    stacks at t, then those at t + n.
    """
    ring = Ring(*ring_arrays)
    options = DrawOptions(int(option_values[0]), option_values[1], option_values[2], option_values[3])
    rows, capacity, oldest = len(rewards), len(ring.previous), ring.counters[OLDEST]
    held = ring.counters[WRITTEN] - oldest
    for row in range(rows):
        serial = NONE
        for _ in range(_TRIES if held else 0):
            drawn = oldest + random_below(ring, held)
            if ring.following[drawn % capacity] != NONE and _find_stack(ring, drawn, slots, ages, row):
                serial = drawn
                break
        if serial == NONE:
            return False
        for j in range(actions.shape[1]):
            actions[row, j] = ring.actions[serial % capacity, j]

        total, discount = 0.0, 1.0
        for _ in range(options.n_steps):
            here, limit = serial % capacity, options.reward_limit
            total += discount * clamp(ring.rewards[here] * options.reward_scale, -limit, limit)
            discount *= 0.0 if ring.terminated[here] else options.gamma
            before, serial = serial, ring.following[here]
            if serial == before or ring.following[serial % capacity] == NONE:
                break
        rewards[row], discounts[row] = total, discount
        _find_stack(ring, serial, slots, ages, rows + row)
    return True


@lean_kernel
def take_rows(target: Array, store: Array, slots: Array) -> None:
    """target[i] = store[slots[i]], for two matrices."""
    for row in range(len(slots)):
        slot = slots[row]
        for j in range(store.shape[1]):
            target[row, j] = store[slot, j]
