"""The first-person picture, 90 degrees wide.

Each column of pixels follows one line across the ground, from near to far, and so from the bottom of the picture up.
It marks only the top pixel of each face that it meets. One vectorised pass then runs those colours downward.
"""

import math

import numpy as np

from corral.core.jit import inline, kernel, subroutine
from corral.core.spaces import Array
from corral.sims.tiles.ground import LEVEL_HEIGHT, exit_time, ground_segment, off_axis, standing_point
from corral.sims.tiles.scratch import Record
from corral.sims.tiles.tile_set import IS_RAMP, LOWS

EYE = 1.3  # levels above the feet: enough to see onto a ledge of one level
HORIZON = 0.4  # its share of the way down the picture
BORDER_TOP = 7.0

LEVEL_COLOURS = np.array([(160, 160, 166), (70, 120, 225), (240, 212, 70), (244, 142, 46), (218, 56, 56), (250,) * 3])
FOOD_COLOUR, AGENT_COLOUR = (40, 235, 80), (232, 70, 232)
_FOOD_RADIUS, _AGENT_RADIUS = 0.35, 0.28

# Paints 0 to 5 are the levels and 6 to 10 the ramps. No channel is ever 0, which means "unmarked".
_RAMPS, _BORDER, _SKY, _FOOD, _AGENT = 6, 11, 12, 13, 14
_RAMP_COLOURS = 0.7 * LEVEL_COLOURS[1:] + 0.3 * LEVEL_COLOURS[:-1]
_PAINTS = np.vstack([LEVEL_COLOURS, _RAMP_COLOURS, (104, 88, 80), (176, 212, 240), FOOD_COLOUR, AGENT_COLOUR])
_SHADES = 127
_PALETTE = (_PAINTS[:, None] * np.linspace(0, 1, _SHADES + 1)[:, None]).round().clip(1, 255).astype(np.uint8)
_FACING_X, _FACING_Y, _FACING_DIAGONAL = 0.62, 0.78, 0.70
_NEAREST = 1e-4


@inline
def _set_pixel(image: Array, row: int, column: int, paint: int, light: float) -> None:
    shade = np.uint64(light * _SHADES)
    for channel in range(3):
        image[np.uint64(row), np.uint64(3 * column + channel)] = _PALETTE[np.uint64(paint), shade, channel]


@inline
def _dimmed(light: float, depth: float) -> float:
    return light * min(max(1.03 - 0.03 * depth, 0.55), 1.0)


@inline
def _first_row(height: float, eye: float, scale: float, horizon: float) -> int:
    """The first row whose centre is below a point. `scale` is pixels for each level at the point's depth."""
    return int(max(horizon + (eye - height) * scale + 0.5, 0.0))


@inline
def _trace(image: Array, pixel: int, world: Record, agent: Record, cos: float, sin: float, limit: float) -> int:
    """The top row that the ground nearer than `limit` covers in one column. With no limit, also mark the column."""
    side, marking = len(image), limit == math.inf
    right = (2 * pixel + 1) / side - 1
    dx, dy = off_axis(cos + right * sin), off_axis(right * cos - sin)
    per_x, per_y, focal = 1 / dx, 1 / dy, side / 2 * LEVEL_HEIGHT
    x, y, eye, horizon, size = agent.x, agent.y, agent.z + EYE, side * HORIZON, world.size
    column, row, top = int(x), int(y), side
    near, scale, facing = 0.0, focal / _NEAREST, _FACING_X
    while top > 0 and near < limit and 0 <= column < size and 0 <= row < size:
        tile, u, v = world.tiles[np.uint64(row * size + column)], x - column, y - row
        exit_x, exit_y = exit_time(u, per_x), exit_time(v, per_y)
        leaves = min(exit_x, exit_y, limit)
        far, near_height, far_height = ground_segment(tile, u, v, dx, dy, near, leaves)
        paint = _RAMPS + LOWS[tile] - 1 if IS_RAMP[tile] else int(far_height) - 1
        wall = _first_row(near_height, eye, scale, horizon)
        if wall < top:
            top = wall
            if marking:
                _set_pixel(image, top, pixel, paint, _dimmed(facing, near))
        scale = focal / max(far, _NEAREST)
        floor = _first_row(far_height, eye, scale, horizon)
        if floor < top:
            top = floor
            if marking:
                depth = (0.5 - u) * cos - (0.5 - v) * sin
                _set_pixel(image, top, pixel, paint, _dimmed(1 - 0.08 * ((column + row) & 1), depth))
        near, facing = far, _FACING_DIAGONAL
        if far == leaves:
            along_x = exit_x < exit_y
            column += (1 if dx > 0 else -1) * along_x
            row += (1 if dy > 0 else -1) * (not along_x)
            facing = _FACING_X if along_x else _FACING_Y
    if marking and top > 0:
        _set_pixel(image, 0, pixel, _SKY, 1.0)
        wall = _first_row(BORDER_TOP, eye, scale, horizon)
        if wall < top:
            _set_pixel(image, wall, pixel, _BORDER, _dimmed(facing + 0.2, near))
    return top


@subroutine
def _run_down(above: Array, below: Array) -> None:
    for index in range(len(below)):
        mark, inherited = below[index], above[index]
        below[index] = mark if mark else inherited


@subroutine
def _ball(image: Array, world: Record, agent: Record, x: float, y: float, z: float, radius: float, paint: int) -> None:
    """A ball that hovers just over the point, behind whatever ground is nearer."""
    side, cos, sin = len(image), math.cos(agent.heading), math.sin(agent.heading)
    depth, right = (x - agent.x) * cos - (y - agent.y) * sin, (x - agent.x) * sin + (y - agent.y) * cos
    if depth < radius / 2:
        return
    scale = side / 2 / depth
    middle, extent = side / 2 + right * scale, max(radius * scale, 0.75)  # never less than a pixel
    centre = side * HORIZON + ((agent.z + EYE - z) * LEVEL_HEIGHT - 1.1 * radius) * scale
    for pixel in range(max(math.ceil(middle - extent - 0.5), 0), min(math.floor(middle + extent + 0.5), side)):
        across = (pixel + 0.5 - middle) / extent
        half = extent * math.sqrt(max(1 - across * across, 0.0))
        hidden = _trace(image, pixel, world, agent, cos, sin, depth - radius / 2)
        for row in range(max(math.ceil(centre - half - 0.5), 0), min(math.floor(centre + half + 0.5), hidden)):
            down = (row + 0.5 - centre) / extent
            _set_pixel(image, row, pixel, paint, max(1 - 0.2 * ((across + 0.3) ** 2 + (down + 0.4) ** 2), 0.5))


@inline
def _range(world: Record, agents: Array, me: int, other: int) -> float:
    """The squared distance to another agent. An agent's own index stands for the food."""
    x, y, _ = standing_point(world, world.food) if other == me else (agents[other].x, agents[other].y, 0.0)
    distance: float = (x - agents[me].x) ** 2 + (y - agents[me].y) ** 2
    return distance


@subroutine
def draw(image: Array, world: Record, agents: Array, me: int, ranges: Array) -> None:
    """What `agents[me]` sees. `image` is (side, 3 * side), and `ranges` is working memory."""
    agent = agents[me]
    for row in range(image.shape[0]):
        for index in range(image.shape[1]):
            image[row, index] = 0
    cos, sin = math.cos(agent.heading), math.sin(agent.heading)
    for pixel in range(len(image)):
        _trace(image, pixel, world, agent, cos, sin, math.inf)
    for row in range(1, len(image)):
        _run_down(image[row - 1], image[row])

    for other in range(len(agents)):
        ranges[other] = _range(world, agents, me, other)
    for _ in range(len(agents)):
        farthest = 0
        for other in range(len(agents)):
            if ranges[other] > ranges[farthest]:
                farthest = other
        ranges[farthest] = -1
        if farthest == me:
            x, y, z = standing_point(world, world.food)
            _ball(image, world, agent, x, y, z, _FOOD_RADIUS, _FOOD)
        else:
            seen = agents[farthest]
            _ball(image, world, agent, seen.x, seen.y, seen.z, _AGENT_RADIUS, _AGENT)


@kernel
def render_view(side: int, worlds: Array, world: int, agents: Array, me: int) -> Array:
    image = np.empty((side, side, 3), np.uint8)
    draw(image.reshape(side, 3 * side), worlds[world], agents, me, np.empty(len(agents)))
    return image
