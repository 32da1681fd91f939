"""A first-person world of cubes, corners and ramps, with food to find: `corral/Tiles-v0`."""

from corral.sims.tiles.level import Level, Route

__all__ = ["Level", "Route"]
