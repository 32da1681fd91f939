"""The arrays through which envs and learners talk. One row for each env, written in place."""

from dataclasses import dataclass
from typing import NamedTuple

from corral.core.spaces import Array


@dataclass(frozen=True)
class StepBuffers:
    """The caller fills `actions`; a step overwrites the rest. Lists hold one C-ordered array for each leaf.

    An env resets in the step that ends its episode: `observations` then starts the next episode, and
    `final_observations` has the last one. An env starts afresh wherever `terminated | truncated | ~valid`.
    """

    actions: list[Array]
    observations: list[Array]
    final_observations: list[Array]  # meaningful where an episode ended and `has_final` is true
    rewards: Array  # float64
    terminated: Array
    truncated: Array
    valid: Array  # false on a next-step source's filler step and on a step lost to a crash
    has_final: Array  # false where an episode ended and the source hid its last observation


class Episode(NamedTuple):
    """A finished episode, with its raw return. For Atari it is a whole game, unclipped."""

    env: int
    total_reward: float
    length: int
    metrics: dict[str, float]  # `is_success` and `episode_metrics` from its last info
