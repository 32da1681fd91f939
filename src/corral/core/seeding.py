"""One run seed, spread over independent streams."""

from enum import IntEnum

import numpy as np

SPLIT_MIX_STEP = np.uint64(0x9E3779B97F4A7C15)


class Stream(IntEnum):
    TRAINING_ENVS = 0
    EVALUATION_ENVS = 1
    WEIGHTS = 2
    EXPLORATION = 3
    MINIBATCHES = 4
    RESTARTS = 5
    VIDEO = 6
    SURVEY = 7
    RANDOM_PLAY = 8
    OPPONENTS = 9
    LEVELS = 10
    RAY_WORKERS = 20


def split_mix(bits: np.uint64) -> np.uint64:
    """The output function of SplitMix64 (Steele, Lea and Flood 2014), whose state grows by `SPLIT_MIX_STEP`.

    Kernels compile it for streams whose whole state is one number. Seeded results rest on it, so it never changes.
    """
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def derive_seeds(seed: int, stream: Stream, count: int, generation: int = 0) -> list[int]:
    """`count` distinct seeds, unrelated to those of any other seed, stream or generation.

    With the usual seed + i, runs 0 and 1 would share all their envs but one. Seeds fit a signed 32-bit
    integer, which is all that many simulators take. A longer list starts with the shorter one.
    """
    start = int(np.random.SeedSequence(seed, spawn_key=(int(stream), generation)).generate_state(1)[0])
    return [(start + index) % 2**31 for index in range(count)]


def derive_generator(seed: int, stream: Stream) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream),)))
