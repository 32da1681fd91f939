"""A worker's columns of a rollout, as they travel, and how the columns of all workers become one."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from corral.core.spaces import Array
from corral.data.experience import Experience
from corral.data.rollout import Frames, Rollout


class Fragment(NamedTuple):
    arrays: list[Array]  # each of (steps or slots, envs, ...)
    finals: list[Array]  # only the last frames of the episodes that ended

    @classmethod
    def of(cls, rollout: Rollout) -> "Fragment":
        return cls(_arrays(rollout), [array[_ended(rollout)] for array in _finals(rollout)])


def join_fragments(rollout: Rollout, fragments: Sequence[Fragment], shares: Sequence[range]) -> None:
    for index, array in enumerate(_arrays(rollout)):
        np.concatenate([fragment.arrays[index] for fragment in fragments], 1, array)
    ended = _ended(rollout)
    for index, array in enumerate(_finals(rollout)):
        for fragment, envs in zip(fragments, shares, strict=True):
            array[:, envs.start : envs.stop][ended[:, envs.start : envs.stop]] = fragment.finals[index]


def _arrays(frames: Frames) -> list[Array]:
    return [*frames.frames, *(value for value in vars(frames).values() if getattr(value, "ndim", 0) > 1)]


def _finals(rollout: Rollout) -> list[Array]:
    finals = rollout.finals
    return [array[: rollout.steps] for array in (*finals.frames, finals.masks)] if finals else []


def _ended(rollout: Rollout) -> Array:
    return rollout.terminated | rollout.truncated


def join_experience(parts: Sequence[Experience]) -> Experience:
    return Experience(*(_side_by_side([getattr(part, field.name) for part in parts]) for field in fields(Experience)))


def _side_by_side(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _side_by_side([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(map(_side_by_side, zip(*parts, strict=True)))
    return None if parts[0] is None else np.concatenate(parts, 1)
