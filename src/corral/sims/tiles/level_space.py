"""The tile world's levels for curricula: the data of a level file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.sims.tiles import routes
from corral.sims.tiles.encodings import VERSION
from corral.sims.tiles.level import Level
from corral.sims.tiles.scratch import new_scratch
from corral.sims.tiles.tile_set import Table

Data = Mapping[str, Any]

_KEYS = {"version", "data", "start", "food"}
_GOALS = 8  # routes to every cell would cost more than generating the level
_PICTURE_PIXELS = 216
_MAX_SEEN = 20_000
_seen: dict[bytes, Level] = {}


@dataclass(frozen=True)
class Terrains:
    """Each episode draws its own start and food: a policy learns fixed ones by heart. An unseen level may fix them."""

    size: int = 9
    table: Table = "fastwfc"
    round_steps: int = 1

    @property
    def defaults(self) -> dict[str, float]:
        return {"threshold": 0.5, "round_steps": self.round_steps}

    def simplest(self) -> Data:
        return Level.flat(self.size).to_data()

    def generate(self, seed: int) -> Data:
        return _to_data(Level.generate(seed, self.size, table=self.table))

    def mutate(self, level: Data, seed: int) -> Data:
        return _to_data(terrain_of(level).mutate(seed, table=self.table))

    def measure(self, level: Data) -> dict[str, float]:
        """Of the mean route in the largest region, from each of its cells to a few that are spread over it."""
        terrain = terrain_of(level)
        region = terrain.largest_region().astype(np.int64)
        goals = region[:: math.ceil(len(region) / _GOALS)].copy()
        costs = np.empty((len(goals), terrain.size**2), np.int32)
        routes.fill_costs(new_scratch(), terrain.tiles, terrain.size, goals, costs)
        lengths, ramps = np.divmod(costs[:, region], routes.CELL)
        return {"route_length": float(lengths.mean()), "route_ramps": float(ramps.mean())}

    def draw(self, level: Data) -> Array:
        terrain = terrain_of(level)
        return terrain.picture(cell_pixels=_PICTURE_PIXELS // terrain.size)


def _to_data(terrain: Level) -> Data:
    data = terrain.to_data()
    _remember(bytes(data["data"]), terrain)
    return data


def terrain_of(data: Data) -> Level:
    """`Level.from_data`, without checking the rules again for a level that was seen recently."""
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
