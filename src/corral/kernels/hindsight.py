"""Draws goals from the episodes in replay, at a cost that does not depend on their length.

The frames of all envs are interleaved, so an episode's frames are about one in `n_envs` of those between its first and
its last. A goal is drawn from that range until it belongs to the episode. Where there are more envs than steps to
choose from, it costs less to follow the episode's links.
"""

from corral.core.jit import inline, lean_kernel
from corral.core.spaces import Array
from corral.kernels.replay import NONE, OLDEST, WRITTEN, Ring, random_below

FUTURE, FINAL, EPISODE = range(3)


@inline
def _next_known(ring: Ring, shortcuts: Array, serial: int) -> int:
    return max(shortcuts[serial % len(shortcuts)], ring.following[serial % len(shortcuts)])


@inline
def _last_frame(ring: Ring, shortcuts: Array, serial: int) -> int:
    """The episode's latest frame. The frames on the way remember it, so that no link is followed twice."""
    last = serial
    while _next_known(ring, shortcuts, last) > last:
        last = _next_known(ring, shortcuts, last)
    while serial != last:
        slot, serial = serial % len(shortcuts), _next_known(ring, shortcuts, serial)
        shortcuts[slot] = last
    return last


@inline
def _was_reached(ring: Ring, serial: int) -> bool:
    """Whether a step that replay still holds led to this frame."""
    before = ring.previous[serial % len(ring.previous)]
    return before >= ring.counters[OLDEST] and ring.following[before % len(ring.previous)] == serial


@inline
def _draw_along_links(ring: Ring, low: int, last: int) -> int:
    """One of the frames from `low` on that `last`'s episode reached."""
    serial, count = last, 0
    while serial >= low and _was_reached(ring, serial):
        serial, count = ring.previous[serial % len(ring.previous)], count + 1
    for _ in range(random_below(ring, count)):
        last = ring.previous[last % len(ring.previous)]
    return last


@lean_kernel
def draw_goals(
    ring_arrays: tuple[Array, Array, Array, Array, Array, Array],
    episodes: Array,
    shortcuts: Array,
    indexed: int,
    strategy: int,
    slots: Array,
    goals: Array,
) -> None:
    """Fill `goals` with the slot of a frame that each row's episode reached, or NONE.

    Args:
        ring_arrays: The replay's `Ring`.
        episodes: For each slot, the serial number of its episode's first frame, or one below the oldest frame's.
        shortcuts: For each slot, a later frame of its episode. That of an overwritten frame is too low to count.
        indexed: The serial number from which `episodes` has yet to be filled.
        strategy: Draw from the frames after the row's, take the last, or draw from the whole episode.
        slots: The frame that each row acted on.
        goals: Gets the result.
    """
    ring = Ring(*ring_arrays)
    capacity, oldest = len(episodes), ring.counters[OLDEST]
    for serial in range(max(indexed, oldest), ring.counters[WRITTEN]):
        before = ring.previous[serial % capacity]
        first = serial if before == NONE else before if before < oldest else episodes[before % capacity]
        episodes[serial % capacity] = first

    for row in range(len(slots)):
        serial, episode = oldest + (slots[row] - oldest) % capacity, episodes[slots[row]]
        last = _last_frame(ring, shortcuts, serial)
        low = max(episode, oldest) if strategy == EPISODE else serial + 1
        if last < low or not _was_reached(ring, last):
            goals[row] = NONE
            continue
        spacing = last - ring.previous[last % capacity]  # about `n_envs`
        if strategy == FINAL:
            goal = last
        elif last - low < spacing * spacing:
            goal = _draw_along_links(ring, low, last)
        else:
            goal = low + random_below(ring, last + 1 - low)
            while episodes[goal % capacity] != episode or not _was_reached(ring, goal):
                goal = low + random_below(ring, last + 1 - low)
        goals[row] = goal % capacity
