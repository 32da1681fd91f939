"""The arrays through which envs and learners talk. One row for each env, written in place."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout

_CACHE_LINE = 64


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

    def check_like(self, model: "StepBuffers") -> None:
        """For a simulator whose kernel checks no bounds."""
        for name, field in vars(model).items():
            own = getattr(self, name)
            for given, wanted in zip(own, field, strict=True) if isinstance(field, list) else [(own, field)]:
                if given.shape != wanted.shape or given.dtype != wanted.dtype or not given.flags.c_contiguous:
                    raise InputError(f"The {name} buffer must be C-ordered {wanted.dtype} of shape {wanted.shape}.")

    def may_await_reset(self, env: int) -> bool:
        """Whether this env still shows the end of its episode, as a next-step source does before its filler step."""
        pairs = zip(self.observations, self.final_observations, strict=True)
        ended = self.terminated[env] or self.truncated[env]
        return bool(ended) and all((shown[env] == final[env]).all() for shown, final in pairs)


class Episode(NamedTuple):
    """A finished episode, with its raw return. For Atari it is a whole game, unclipped."""

    env: int
    total_reward: float
    length: int
    metrics: dict[str, float]  # `is_success` and `episode_metrics` from its last info
    info: dict[str, tuple[float, float, float]] = {}  # the sum, the mean and the last of each number in its infos

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Episode":
        """The first release stored no `info`."""
        episode = cls(*fields)
        return episode._replace(info={name: (total, mean, last) for name, (total, mean, last) in episode.info.items()})


def allocate_buffers(
    observations: Layout, actions: Layout, count: int, allocate: Callable[[int], Any] = bytearray
) -> StepBuffers:
    """Lay buffers over the memory that `allocate(bytes)` gives, in the same way in every process."""
    leaves = (*actions.leaves, *observations.leaves, *observations.leaves)
    kinds: list[tuple[tuple[int, ...], Any]] = [((count, *leaf.shape), leaf.dtype) for leaf in leaves]
    kinds += [((count,), dtype) for dtype in (np.float64, bool, bool, bool, bool)]
    sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in kinds]
    offsets = [0, *itertools.accumulate(-(-size // _CACHE_LINE) * _CACHE_LINE for size in sizes)]
    memory = allocate(offsets.pop())
    arrays = (np.ndarray(*kind, memory, offset) for kind, offset in zip(kinds, offsets, strict=True))
    return StepBuffers(
        [next(arrays) for _ in actions.leaves],
        [next(arrays) for _ in observations.leaves],
        [next(arrays) for _ in observations.leaves],
        *arrays,
    )


def select_rows(buffers: StepBuffers, rows: range) -> StepBuffers:
    """A view of some neighbouring rows."""
    part = slice(rows.start, rows.stop)
    views: dict[str, Any] = {
        name: [leaf[part] for leaf in field] if isinstance(field, list) else field[part]
        for name, field in vars(buffers).items()
    }
    return StepBuffers(**views)
