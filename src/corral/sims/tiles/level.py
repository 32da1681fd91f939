"""A level: square terrain that obeys the adjacency rules."""

import json
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from corral.core.errors import InputError
from corral.core.files import expand_home, write_atomically
from corral.core.spaces import Array
from corral.sims.arguments import whole
from corral.sims.rng import stream_from_seed
from corral.sims.tiles import collapse, encodings, routes
from corral.sims.tiles.scratch import new_scratch
from corral.sims.tiles.tile_set import HIGHS, LOWS, MAX_SIZE, MIN_SIZE, TILES, Table

MAX_FILE_BYTES = 4_000_000


@dataclass(frozen=True)
class Route:
    cells: tuple[int, ...]  # from the start to the goal, both included
    ramps: int  # how many it climbs

    @property
    def length(self) -> int:
        return len(self.cells) - 1


@dataclass(frozen=True, repr=False)
class Level:
    """Immutable and hashable; make one with a class method. Cell `size * row + column` has row 0 in the north.

    `table` is a build of the Unity game: "fastwfc" has all 26 shapes, and "published" 13 of them under other ids.
    """

    _tiles: bytes

    def __post_init__(self) -> None:
        if not isinstance(self._tiles, bytes) or max(self._tiles, default=0) >= len(TILES):
            raise InputError("Make a level with Level.flat, generate, load, from_data or from_tensor.")
        encodings.side_length(len(self._tiles))

    @classmethod
    def flat(cls, size: int = 9) -> Self:
        return cls(bytes(whole(size, "A level's size", MIN_SIZE, MAX_SIZE) ** 2))

    @classmethod
    def generate(cls, seed: int, size: int = 9, *, table: Table = "fastwfc") -> Self:
        tiles, index = cls.flat(size).tiles, encodings.table_index(table)
        collapse.generate(_seeded(seed), tiles, int(size), index, tiles, 1.0)
        return cls(tiles.tobytes())

    def mutate(self, seed: int, strength: float = 0.1, *, table: Table = "fastwfc") -> Self:
        """A different level, collapsed again with each cell's present tile favoured by 1 / strength².

        Strength 1 forgets the parent, and about 0.08 is the Unity clients' `new_weight` of 162.
        """
        if not isinstance(strength, numbers.Real) or not 0 < strength <= 1:
            raise InputError(f"A mutation's strength must be above 0 and at most 1, not {strength!r}.")
        memory, index, parent_weight = _seeded(seed), encodings.table_index(table), max(float(strength), 1e-3) ** -2
        child = self.tiles
        while child.tobytes() == self._tiles:
            collapse.generate(memory, child, self.size, index, self.tiles, parent_weight)
            parent_weight = max(1.0, parent_weight / 2)  # so that a faint mutation soon ends
        return type(self)(child.tobytes())

    @property
    def size(self) -> int:
        return math.isqrt(len(self._tiles))

    @property
    def tiles(self) -> Array:
        """A new array with each cell's index in `tile_set.TILES`."""
        return np.frombuffer(self._tiles, np.uint8).copy()

    @property
    def heights(self) -> Array:
        """Each cell's mean height in levels, as (row, column)."""
        return np.reshape((LOWS + HIGHS)[self.tiles] / 2, (self.size, self.size))

    def largest_region(self) -> Array:
        """The largest set of cells that can all reach each other, as the Unity game's int32 position list."""
        memory = new_scratch()
        label = routes.largest_region(memory, self.tiles, self.size)
        return np.flatnonzero(memory["cells"][0, : len(self._tiles)] == label).astype(np.int32)

    def shortest_path(self, start: int, goal: int) -> Route | None:
        """The route through the fewest cells, and among those up the fewest ramps. None if there is no way."""
        start, goal = (whole(cell, "A cell", 0, len(self._tiles) - 1) for cell in (start, goal))
        cells = np.empty(2 * len(self._tiles), np.int64)
        cost = routes.trace_route(new_scratch(), self.tiles, self.size, start, goal, cells)
        length, ramps = divmod(cost, routes.CELL)
        return None if cost == routes.UNREACHABLE else Route(tuple(cells[: length + 1].tolist()), ramps)

    def path_table(self) -> tuple[Array, Array]:
        """The length and the ramps of every shortest path, each as `[start, goal]`, and -1 where there is no way."""
        goals = np.arange(len(self._tiles))
        costs = np.empty((len(goals), len(goals)), np.int32)
        routes.fill_costs(new_scratch(), self.tiles, self.size, goals, costs)
        lengths, ramps = np.where(costs.T == routes.UNREACHABLE, -1, np.divmod(costs.T, routes.CELL))
        return lengths, ramps

    def picture(self, route: Route | None = None, *, cell_pixels: int = 32) -> Array:
        """The level from above, north up, as RGB. A route is drawn from a start to the food."""
        from corral.sims.tiles.pictures import draw_level

        if route is not None and not (isinstance(route, Route) and max(route.cells) < len(self._tiles)):
            raise InputError(f"A route comes from this level's shortest_path, and is not {route!r:.60}.")
        return draw_level(self.tiles, whole(cell_pixels, "cell_pixels", 4, 256), route.cells if route else ())

    def to_tensor(self, table: Table = "fastwfc") -> Array:
        """The game's `seed` setting: int32 of shape (cells, 1, 2), with wire ids and rotations."""
        return encodings.encode(self.tiles, table)

    @classmethod
    def from_tensor(cls, tensor: Any, table: Table = "fastwfc") -> Self:
        return cls(encodings.decode(tensor, table).tobytes())

    def to_data(self) -> dict[str, Any]:
        """What `save` writes: plain values for JSON or YAML."""
        return encodings.to_data(self.tiles)

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        return cls(encodings.from_data(data).tobytes())

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(expand_home(path), json.dumps(self.to_data()).encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a JSON file of ours, or of either generator of the Unity game."""
        return cls.from_data(read_level_file(path))

    def __repr__(self) -> str:
        return f"<Level {self.size}x{self.size}, heights {LOWS[self.tiles].min()} to {HIGHS[self.tiles].max()}>"


def read_level_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a file that holds a sound level, with their names in lower case."""
    try:
        with expand_home(path).open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise InputError(f"A level file has at most {MAX_FILE_BYTES:,} bytes.")
        encodings.from_data(data := json.loads(text))
    except OSError as error:
        raise InputError(f"Cannot read the level {path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"The level {path} is not JSON: {error}.") from None
    return {name.lower(): value for name, value in data.items()}


def _seeded(seed: int) -> Array:
    memory = new_scratch()
    memory["random_state"] = stream_from_seed(whole(seed, "A level's seed", 0))
    return memory
