"""The shape of the ground: under a point, and along a line. Within a cell, u runs east and v south, from 0 to 1."""

import numpy as np

from corral.core.jit import inline
from corral.sims.tiles.scratch import Record
from corral.sims.tiles.tile_set import HIGHS, IS_CORNER, IS_RAMP, LOWS, ROTATIONS

LEVEL_HEIGHT = 0.5  # in cells
LIP = 0.2  # the highest step that a walker takes, in levels

# A tile's height is BASE + SLOPE . (u - 1/2, v - 1/2), and DROP less where SPLIT . (u - 1/2, v - 1/2) < 0.
BASE, SLOPE_U, SLOPE_V, SPLIT_U, SPLIT_V, DROP = range(6)
SURFACES = np.column_stack(
    [
        np.where(IS_RAMP, HIGHS - 0.5, HIGHS),
        np.array([(0, -1), (-1, 0), (0, 1), (1, 0)])[ROTATIONS] * IS_RAMP[:, None],
        np.array([(-1, 1), (1, 1), (1, -1), (-1, -1)])[ROTATIONS] * IS_CORNER[:, None],
        (HIGHS - LOWS) * IS_CORNER,
    ]
)


@inline
def tile_height(tile: int, u: float, v: float) -> float:
    u, v = u - 0.5, v - 0.5
    is_low = SURFACES[tile, SPLIT_U] * u + SURFACES[tile, SPLIT_V] * v < 0
    height: float = SURFACES[tile, BASE] + SURFACES[tile, SLOPE_U] * u + SURFACES[tile, SLOPE_V] * v
    return height - SURFACES[tile, DROP] if is_low else height


@inline
def height_at(world: Record, x: float, y: float) -> float:
    """Infinite past the border."""
    if not (0 <= x < world.size and 0 <= y < world.size):
        return np.inf
    column, row = int(x), int(y)
    return tile_height(world.tiles[row * world.size + column], x - column, y - row)


@inline
def standing_point(world: Record, cell: int) -> tuple[float, float, float]:
    """Where things stand in a cell: in its middle, or in the middle of a corner's high half."""
    tile = world.tiles[cell]
    x = cell % world.size + 0.5 + SURFACES[tile, SPLIT_U] / 5
    y = cell // world.size + 0.5 + SURFACES[tile, SPLIT_V] / 5
    return x, y, SURFACES[tile, BASE]


@inline
def off_axis(component: float) -> float:
    """A direction's component, kept from 0 so that it has an inverse."""
    return component if abs(component) > 1e-9 else 1e-9


@inline
def exit_time(start: float, inverse: float) -> float:
    """When a line that is at `start` at time 0 leaves the span from 0 to 1. `inverse` is 1 over its speed."""
    return ((inverse > 0) - start) * inverse


@inline
def ground_segment(
    tile: int, u: float, v: float, du: float, dv: float, near: float, far: float
) -> tuple[float, float, float]:
    """The plane that the line (u, v) + t (du, dv) crosses from time `near`, in a tile that it leaves at `far`.

    Returns when the plane ends, which is sooner at a corner's diagonal, and its height at both ends.
    """
    u, v, base = u - 0.5, v - 0.5, SURFACES[tile, BASE]
    if IS_CORNER[tile]:
        side = SURFACES[tile, SPLIT_U] * u + SURFACES[tile, SPLIT_V] * v
        rate = SURFACES[tile, SPLIT_U] * du + SURFACES[tile, SPLIT_V] * dv
        if near + 1e-9 < -side / rate < far:
            far = -side / rate
        height = base - SURFACES[tile, DROP] * (side + rate * (near + far) / 2 < 0)
        return far, height, height
    base += SURFACES[tile, SLOPE_U] * u + SURFACES[tile, SLOPE_V] * v
    slope = SURFACES[tile, SLOPE_U] * du + SURFACES[tile, SLOPE_V] * dv
    return far, base + slope * near, base + slope * far
