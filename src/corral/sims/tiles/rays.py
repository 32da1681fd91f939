"""The ray observation. A ray runs along the ground as a walker would, up and down ramps, to the first wall or drop."""

import math

import numpy as np

from corral.core.jit import inline, subroutine
from corral.core.spaces import Array
from corral.sims.tiles.ground import (
    LIP,
    SLOPE_U,
    SLOPE_V,
    SURFACES,
    exit_time,
    ground_segment,
    height_at,
    off_axis,
    standing_point,
)
from corral.sims.tiles.scratch import Record
from corral.sims.tiles.tile_set import IS_RAMP

RAYS = 16
_PER_RAY = _PER_TARGET = 5
SIZE = RAYS * _PER_RAY + 2 * _PER_TARGET
_COS, _SIN = np.cos(np.arange(RAYS) * math.tau / RAYS), np.sin(np.arange(RAYS) * math.tau / RAYS)


@inline
def _nearness(distance: float) -> float:
    return 1 / (1 + distance)


@inline
def _squashed(levels: float) -> float:
    return levels / (1 + abs(levels))


@subroutine
def _cast_ray(world: Record, x: float, y: float, dx: float, dy: float) -> tuple[float, float, float, float, float]:
    """How far a ray gets, the height of what stops it, the height that it gains, and the first ramp's slope.

    The slope is along the ray and to its left, and fades with distance. A ramp that stops the ray counts.
    """
    dx, dy = off_axis(dx), off_axis(dy)
    per_x, per_y, column, row, size = 1 / dx, 1 / dy, int(x), int(y), world.size
    start = height = height_at(world, x, y)
    near, along, across, ledge = 0.0, 0.0, 0.0, 1.0
    while 0 <= column < size and 0 <= row < size:
        tile, u, v = world.tiles[np.uint64(row * size + column)], x - column, y - row
        exit_x, exit_y = exit_time(u, per_x), exit_time(v, per_y)
        leaves = min(exit_x, exit_y)
        far, near_height, far_height = ground_segment(tile, u, v, dx, dy, near, leaves)
        if IS_RAMP[tile] and along == 0 and across == 0:
            east, south = SURFACES[tile, SLOPE_U] * _nearness(near / 2), SURFACES[tile, SLOPE_V] * _nearness(near / 2)
            along, across = east * dx + south * dy, east * dy - south * dx
        if abs(near_height - height) > LIP:
            ledge = _squashed(near_height - height)
            break
        near, height = far, far_height
        if far == leaves:
            along_x = exit_x < exit_y
            column += (1 if dx > 0 else -1) * along_x
            row += (1 if dy > 0 else -1) * (not along_x)
    return near, ledge, height - start, along, across


@inline
def _locate(seen: Array, at: int, world: Record, agent: Record, x: float, y: float, z: float) -> None:
    cos, sin = math.cos(agent.heading), math.sin(agent.heading)
    distance = max(math.sqrt((x - agent.x) ** 2 + (y - agent.y) ** 2), 1e-6)
    dx, dy = (x - agent.x) / distance, (y - agent.y) / distance
    seen[at], seen[at + 1] = dx * cos - dy * sin, -dx * sin - dy * cos
    seen[at + 2], seen[at + 3] = _nearness(distance), _squashed(z - agent.z)
    seen[at + 4] = _cast_ray(world, agent.x, agent.y, dx, dy)[0] >= distance


@subroutine
def sense(seen: Array, world: Record, agents: Array, me: int) -> None:
    agent = agents[me]
    cos, sin = math.cos(agent.heading), math.sin(agent.heading)
    for ray in range(RAYS):
        dx, dy = cos * _COS[ray] - sin * _SIN[ray], -sin * _COS[ray] - cos * _SIN[ray]
        distance, ledge, gained, along, across = _cast_ray(world, agent.x, agent.y, dx, dy)
        at = ray * _PER_RAY
        seen[at], seen[at + 1], seen[at + 2] = _nearness(distance), ledge, _squashed(gained)
        seen[at + 3], seen[at + 4] = along, across
    x, y, z = standing_point(world, world.food)
    _locate(seen, RAYS * _PER_RAY, world, agent, x, y, z)

    nearest, least = me, math.inf
    for other in range(len(agents)):
        squared = (agents[other].x - agent.x) ** 2 + (agents[other].y - agent.y) ** 2
        if other != me and squared < least:
            nearest, least = other, squared
    for index in range(SIZE - _PER_TARGET, SIZE):
        seen[index] = 0
    if nearest != me:
        _locate(seen, SIZE - _PER_TARGET, world, agent, agents[nearest].x, agents[nearest].y, agents[nearest].z)
