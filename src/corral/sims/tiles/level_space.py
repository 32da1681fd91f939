"""The tile world's levels as a curriculum meets them: the data of a level file, with a start and a food cell."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from corral.core.spaces import Array
from corral.sims.tiles.encodings import VERSION
from corral.sims.tiles.level import Level
from corral.sims.tiles.tile_set import Table

Data = Mapping[str, Any]

_KEYS = {"version", "data", "start", "food"}
_PLACING_TRIES = 20
_SHIFT = 2  # cells, along each axis, by which an edit moves the start or the food
_PICTURE_PIXELS = 216
_MAX_SEEN = 20_000
_seen: dict[bytes, Level] = {}


@dataclass(frozen=True)
class Terrains:
    """Levels in which the game itself places the agent and the food."""

    size: int = 9
    table: Table = "fastwfc"
    defaults: ClassVar = {"threshold": 0.5}

    def simplest(self) -> Data:
        return Level.flat(self.size).to_data()

    def generate(self, seed: int) -> Data:
        return Level.generate(seed, self.size, table=self.table).to_data()

    def mutate(self, level: Data, seed: int) -> Data:
        return terrain_of(level).mutate(seed, table=self.table).to_data()

    def measure(self, level: Data) -> dict[str, float]:
        """The shortest route from the start to the food; without them, the mean route in the largest region."""
        terrain = terrain_of(level)
        if "start" in level and "food" in level and (route := terrain.shortest_path(level["start"], level["food"])):
            return {"route_length": route.length, "route_ramps": route.ramps}
        region = terrain.largest_region()
        lengths, ramps = (float(table[np.ix_(region, region)].mean()) for table in terrain.path_table())
        return {"route_length": lengths, "route_ramps": ramps}

    def draw(self, level: Data) -> Array:
        terrain = terrain_of(level)
        route = terrain.shortest_path(level["start"], level["food"]) if "start" in level and "food" in level else None
        return terrain.picture(route, cell_pixels=_PICTURE_PIXELS // terrain.size)


@dataclass(frozen=True)
class Tasks(Terrains):
    """Levels with a start and a food cell of their own, which decide how hard one is more than its terrain does."""

    min_distance: float = 3.0
    # A level takes as long to make and load as some forty steps of training.
    defaults: ClassVar = {**Terrains.defaults, "round_steps": 512}

    def generate(self, seed: int) -> Data:
        """As `level="random"` draws an episode."""
        generator = np.random.default_rng(seed)
        terrain = Level.generate(seed, self.size, table=self.table)
        while len(region := terrain.largest_region()) < 2:
            terrain = Level.generate(int(generator.integers(2**31)), self.size, table=self.table)
        for first, gap in generator.random((_PLACING_TRIES, 2)).tolist():
            index = int(first * len(region))
            start, food = int(region[index]), int(region[index - 1 - int(gap * (len(region) - 1))])
            if self._are_apart(terrain, start, food):
                break
        return {**_to_data(terrain), "start": start, "food": food}

    def mutate(self, level: Data, seed: int) -> Data:
        """Change a few tiles, or shift the start or the food. There is still a way between the two."""
        if "start" not in level or "food" not in level:
            region = terrain_of(level).largest_region()
            level = {**level, "start": int(region[0]), "food": int(region[-1])}
        generator, terrain = np.random.default_rng(seed), terrain_of(level)
        for choice, down, across in generator.random((_PLACING_TRIES, 3)).tolist():
            places = {"start": level["start"], "food": level["food"]}
            if choice < 1 / 3:
                child = terrain.mutate(int(down * 2**31), table=self.table)
                if child.shortest_path(*places.values()):
                    return {**_to_data(child), **places}
                continue
            name = "start" if choice < 2 / 3 else "food"
            row, column = divmod(level[name], terrain.size)
            places[name] = _shifted(row, down, terrain.size) * terrain.size + _shifted(column, across, terrain.size)
            is_new = places[name] != level[name]
            if is_new and self._are_apart(terrain, *places.values()) and terrain.shortest_path(*places.values()):
                return {**level, **places}
        return level

    def _are_apart(self, terrain: Level, start: int, food: int) -> bool:
        (row, column), (other_row, other_column) = divmod(start, terrain.size), divmod(food, terrain.size)
        return (row - other_row) ** 2 + (column - other_column) ** 2 >= max(self.min_distance**2, 1)


def _shifted(place: int, chance: float, size: int) -> int:
    return min(max(place + int(chance * (2 * _SHIFT + 1)) - _SHIFT, 0), size - 1)


def _to_data(terrain: Level) -> Data:
    data = terrain.to_data()
    _remember(bytes(data["data"]), terrain)
    return data


def terrain_of(data: Data) -> Level:
    """`Level.from_data`, without checking the rules again for a level that was seen of late."""
    values = data.get("data")
    if data.get("version") != VERSION or not isinstance(values, list) or not data.keys() <= _KEYS:
        return Level.from_data(data)
    try:
        key = bytes(values)
    except (TypeError, ValueError):
        return Level.from_data(data)
    return _seen.get(key) or _remember(key, Level.from_data(data))


def _remember(key: bytes, terrain: Level) -> Level:
    if len(_seen) >= _MAX_SEEN:
        _seen.clear()
    _seen[key] = terrain
    return terrain
