"""A nested Gymnasium space as a flat list of leaves, each of which is one array."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from corral.core.errors import InputError

Array = NDArray[Any]
Space = spaces.Space[Any]
LeafSpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


@dataclass(frozen=True)
class Leaf:
    """One array of a space, and the keys and positions that lead to it."""

    path: tuple[str | int, ...]
    space: LeafSpace

    @functools.cached_property
    def name(self) -> str:
        """The path with dots between its parts; empty where the space is not nested."""
        return ".".join(map(str, self.path))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.space.dtype)

    def pick(self, value: Any) -> Any:
        """This leaf's part of a nested value, or of a nested batch."""
        for part in self.path:
            value = value[part]
        return value


class Layout:
    """Converts between a space's nested values and a list with one entry for each leaf."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.leaves = tuple(_find_leaves(space, ()))
        if not self.leaves:
            raise InputError(f"The space {space} is empty.")
        self.nested = self.leaves[0].path != ()
        self._structure = _structure_of(space)

    def allocate(self, *batch_shape: int) -> list[Array]:
        return [np.zeros((*batch_shape, *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def flatten(self, value: Any) -> list[Any]:
        return [leaf.pick(value) for leaf in self.leaves]

    def unflatten(self, parts: Sequence[Any]) -> Any:
        return _nest(self._structure, iter(parts)) if self.nested else parts[0]


def _find_leaves(space: Space, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _find_leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from _find_leaves(child, (*path, position))
    elif isinstance(space, LeafSpace):
        yield Leaf(path, space)
    else:
        where = f" at {'.'.join(map(str, path))!r}" if path else ""
        raise InputError(
            f"The {type(space).__name__} space{where} has no fixed size. "
            "Corral takes Box, Discrete, MultiDiscrete and MultiBinary, in any nesting of Dict and Tuple."
        )


def _structure_of(space: Space) -> Any:
    """Plain dicts and lists, with None for each leaf. A step walks these several times faster than spaces."""
    if isinstance(space, spaces.Dict):
        return {key: _structure_of(child) for key, child in space.spaces.items()}
    return list(map(_structure_of, space.spaces)) if isinstance(space, spaces.Tuple) else None


def _nest(structure: Any, parts: Iterator[Any]) -> Any:
    if type(structure) is dict:
        return {key: next(parts) if child is None else _nest(child, parts) for key, child in structure.items()}
    return tuple([next(parts) if child is None else _nest(child, parts) for child in structure])


def set_spaces(envs: VectorEnv, observations: Space, actions: Space) -> None:
    """Give a vector env its four spaces, from those of one env."""
    envs.single_observation_space, envs.single_action_space = observations, actions
    envs.observation_space = batch_space(observations, envs.num_envs)
    envs.action_space = batch_space(actions, envs.num_envs)


def describe(space: Space) -> str:
    """One short line for plans and errors. Gymnasium's own form prints every bound."""
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key}: {describe(child)}" for key, child in space.spaces.items()) + "}"
    if isinstance(space, spaces.Tuple):
        return "(" + ", ".join(describe(child) for child in space.spaces) + ")"
    if isinstance(space, spaces.Box):
        bounded = space.low.size > 0 and space.is_bounded()
        bounds = f" in [{float(space.low.min()):g}, {float(space.high.max()):g}]" if bounded else ""
        return f"Box({'x'.join(map(str, space.shape)) or 'scalar'} {space.dtype}{bounds})"
    return " ".join(str(space).split())


def bounds_of(space: LeafSpace) -> tuple[Any, Any]:
    """The lowest and the highest values, which broadcast to the space's shape."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
