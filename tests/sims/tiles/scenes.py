"""Small levels with known answers, and the ground worked out the plain way."""

import math

import numpy as np

from corral.sims.tiles import Level
from corral.sims.tiles.env import TilesVectorEnv
from corral.sims.tiles.tile_set import TILES

EAST, NORTH, WEST = 0.0, math.pi / 2, math.pi
_IDS = {**{str(level): (level, 0) for level in range(1, 7)}, ">": (22, 3)}


def level_of(*rows):
    """Digits are cubes, and > is a ramp from level 1 to 2 that rises to the east."""
    return Level.from_tensor(np.array([_IDS[mark] for row in rows for mark in row]))


TERRACE = level_of("11122", "11122", "11>22", "11122", "11122")
PIT = level_of("33333", "33333", "33133", "33333", "33333")


def plain_height(level, x, y):
    """At points inside the level."""
    tiles = [TILES[tile] for tile in level.tiles]
    cell, east, south = y.astype(int) * level.size + x.astype(int), x % 1, y % 1
    kind, low, high = (np.array([tile.shape[field] for tile in tiles])[cell] for field in range(3))
    rotation = np.array([tile.rotation for tile in tiles])[cell]
    ramp = low + np.choose(rotation, [1 - south, 1 - east, south, east])
    is_high = np.choose(rotation, [south > east, south + east > 1, south < east, south + east < 1])
    return np.where(kind == "ramp", ramp, np.where(is_high, high, low))


def staged(level, *poses, food=0, **settings):
    """One world, with an agent on the ground at each x, y and heading. Returns the env and what they see."""
    envs = TilesVectorEnv(len(poses), level, agents=len(poses), **{"obs": "rays", "reach": 1e-3, **settings})
    envs.reset(seed=0)
    x, y, heading = np.array(poses, float).T
    placed = {"agent/x": x, "agent/y": y, "agent/z": plain_height(level, x, y) * 1.0, "agent/heading": heading}
    envs.set_state({**envs.get_state(), **placed, "world/food": np.array([food])})
    return envs, envs.reset(options={"reset_mask": np.zeros(len(poses), bool)})[0]


def after(envs, *actions):
    """The first agent's x, y, height and heading after each action."""
    return np.array([envs.step(np.array([action]))[4]["pose"][0] for action in actions])
