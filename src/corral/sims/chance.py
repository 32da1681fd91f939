"""Each env's own random stream: Steele, Lea and Flood's SplitMix64."""

import math
from typing import Any, TypeAlias

import numpy as np

from corral.core.jit import inline

Record: TypeAlias = Any  # an element of a structured array, with a field `random_state`

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def stream_from_seed(seed: int | None) -> np.uint64:
    return np.uint64(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


@inline
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * _MULTIPLIERS[0]
    bits = (bits ^ (bits >> np.uint64(27))) * _MULTIPLIERS[1]
    return bits ^ (bits >> np.uint64(31))


@inline
def uniform(owner: Record) -> float:
    """The stream's next number in [0, 1)."""
    owner.random_state += _INCREMENT
    return (_mix(owner.random_state) >> np.uint64(11)) * 2.0**-53


@inline
def noise_at(owner: Record, moment: int, channel: int) -> float:
    """A near-normal number, the sum of four uniform ones, fixed by the episode, the moment and the channel.

    It leaves the stream alone, so looking at an env twice, or turning noise on, changes nothing else.
    """
    bits = np.int64(_mix(_mix(owner.random_state) + np.uint64((moment << 16) + channel) * _INCREMENT))
    total = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48 & 0xFFFF)
    return (total - 2 * 0xFFFF) * (math.sqrt(3) / 0x10000)


@inline
def noise(owner: Record, channel: int) -> float:
    """Noise that is new at every step."""
    return noise_at(owner, owner.steps, channel)
