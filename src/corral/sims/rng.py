"""Each env's own random stream: Steele, Lea and Flood's SplitMix64."""

import math
from typing import Any, TypeAlias

import numpy as np

from corral.core.jit import inline
from corral.core.seeding import SPLIT_MIX_STEP, split_mix
from corral.core.spaces import Array

Record: TypeAlias = Any  # an element of a structured array, with a field `random_state`

_mix = inline(split_mix)


def stream_from_seed(seed: int | None) -> np.uint64:
    return np.uint64(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


@inline
def uniform(owner: Record) -> float:
    """The stream's next number in [0, 1)."""
    owner.random_state += SPLIT_MIX_STEP
    return (_mix(owner.random_state) >> np.uint64(11)) * 2.0**-53


@inline
def new_stream(owner: Record) -> Any:
    """The state of another stream, which this one's next number fixes."""
    owner.random_state += SPLIT_MIX_STEP
    return _mix(owner.random_state)


@inline
def draw(owner: Record, bounds: Array) -> float:
    """Uniform between a low and a high bound. Where they are equal, the stream is left alone."""
    value: float = bounds[0] + (bounds[1] - bounds[0]) * uniform(owner) if bounds[0] < bounds[1] else bounds[0]
    return value


@inline
def _bits_at(owner: Record, moment: int, channel: int) -> Any:
    return np.int64(_mix(_mix(owner.random_state) + np.uint64((moment << 16) + channel) * SPLIT_MIX_STEP))


@inline
def noise_at(owner: Record, moment: int, channel: int) -> float:
    """A near-normal number, the sum of four uniform ones, fixed by the episode, the moment and the channel.

    It leaves the stream alone, so looking at an env twice, or turning noise on, changes nothing else.
    """
    bits = _bits_at(owner, moment, channel)
    total: int = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48 & 0xFFFF)
    return (total - 2 * 0xFFFF) * (math.sqrt(3) / 0x10000)


@inline
def noise(owner: Record, channel: int) -> float:
    """Noise that is new at every step."""
    return noise_at(owner, owner.steps, channel)


@inline
def happens(owner: Record, channel: int, probability: float) -> bool:
    """An event that is drawn anew at every step. Like `noise`, it leaves the stream alone."""
    return bool(_bits_at(owner, owner.steps, channel) & 0xFFFFFF < probability * 0x1000000)
