"""Everything about the task that a user can change. Lengths are in cells, heights in levels, angles in radians."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field

from corral.core.settings import Settings
from corral.sims.arguments import as_settings
from corral.sims.tiles.scratch import MAX_AGENTS
from corral.sims.tiles.tile_set import MAX_SIZE, MIN_SIZE

STEPS_PER_SECOND = 15


class TilesSettings(Settings):
    size: int = Field(9, ge=MIN_SIZE, le=MAX_SIZE)  # of a flat, random or seeded level
    obs: Literal["pixels", "rays"] = "pixels"
    resolution: int = Field(84, ge=16, le=1024)
    agents: int = Field(1, ge=1, le=MAX_AGENTS)  # in each world
    max_steps: int = Field(200, ge=1, lt=2**62)
    min_distance: float = Field(3.0, ge=0, le=100)  # from a start to the food, in a straight line
    reach: float = Field(0.5, gt=0, le=10)  # how near an agent must come to the food
    move: float = Field(0.25, gt=0, le=1)
    turn: float = Field(math.pi / 8, gt=0, le=math.pi)
    jump: bool = False
    jump_height: float = Field(4.0, gt=0, le=6)

    @classmethod
    def from_arguments(cls, given: Mapping[str, Any]) -> Self:
        values = as_settings(given, cls.model_fields, ["level", "starts", "foods"], "The tile world")
        return cls.parse(values)
