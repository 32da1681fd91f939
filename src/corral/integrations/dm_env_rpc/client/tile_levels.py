"""A level as the settings of the Unity tile game."""

import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from corral.integrations.dm_env_rpc.client.tile_settings import FOODS, MAP, STARTS
from corral.sims.arguments import whole
from corral.sims.tiles import Level
from corral.sims.tiles.plans import make_plan
from corral.sims.tiles.records import FOOD, START
from corral.sims.tiles.tile_set import Table


@dataclass(frozen=True)
class LevelSettings:
    """A level, and the settings that build it and join it."""

    level: Level
    table: Table
    level_id: int | None
    create: dict[str, Any]
    join: dict[str, Any]
    is_random: bool = False  # then `level` is a flat placeholder, and `draw` gives each episode's level

    @classmethod
    def of(
        cls, level: Any, table: Table, starts: Any = None, foods: Any = None, level_id: Any = None
    ) -> "LevelSettings":
        """From the arguments of the tile world's `load_level`. A seed or a tensor means the tiles of `table`."""
        if isinstance(level, str) and level.strip().isdecimal() and len(level) < 100:
            level = int(level)
        if isinstance(level, numbers.Integral):
            level = Level.generate(whole(level, "A level's seed", 0), table=table)
        elif isinstance(level, np.ndarray):
            level = Level.from_tensor(level.tolist(), table)
        (plan,) = make_plan(level, Level.flat().size, starts, foods, level_id)
        if plan["is_random"]:
            return replace(cls.of("flat", table, level_id=level_id), is_random=True)
        level = Level(plan["tiles"][: plan["size"] ** 2].tobytes())
        join = {
            name: np.flatnonzero(plan["places"] & bit).astype(np.int32)
            for name, bit in ((STARTS, START), (FOODS, FOOD))
        }
        return cls(level, table, level_id, {MAP: level.to_tensor(table)}, join)

    def draw(self, generator: np.random.Generator) -> "LevelSettings":
        return self.of(generator.integers(2**62), self.table, level_id=self.level_id) if self.is_random else self
