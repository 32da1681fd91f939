"""Exact ray casting on the grid of walls, sixteen beams at a time.

For each cell and each quadrant of directions, a table holds the side of the largest free square that starts
at the cell and opens that way. A beam leaps to where it leaves that square, so it takes a few leaps to reach
a wall, stops on the wall's very edge, and is not slowed by walls that it is leaving behind.
"""

import math

import numpy as np

from corral.core.jit import inline, kernel, subroutine
from corral.core.spaces import Array
from corral.sims.racer.lanes import (
    WIDTH,
    absolute,
    any_lane,
    floor,
    gather_bytes,
    load,
    maximum,
    minimum,
    spread,
    store,
    to_integers,
    where,
)
from corral.sims.racer.records import Record, to_grid
from corral.sims.racer.settings import RacerSettings

QUADRANTS = 4

# Sixteen neighbouring beams in flight. Each is mirrored so that it points up and to the right, as is its
# quadrant's table, and is measured in cells from the corner of the cell that it starts in.
FAN = np.dtype(
    {
        "names": [
            *("travelled", "start_x", "start_y", "along_x", "along_y", "start_cell"),
            *("table", "columns", "reach", "nudge", "queued"),
        ],
        "formats": [*[("f4", WIDTH)] * 5, ("i4", WIDTH), "i8", "i4", "f4", "f4", "i4"],
        "itemsize": 7 * 64,
        "aligned": True,
    }
)


def beam_angles(settings: RacerSettings) -> Array:
    half = settings.field_of_view / 2 if settings.beams > 1 else 0.0
    return np.linspace(-half, half, settings.beams)


def beam_directions(settings: RacerSettings) -> Array:
    """Cosines and sines of the beams, right to left, with the last repeated to fill its fan."""
    angles = np.pad(beam_angles(settings), (0, -settings.beams % WIDTH), mode="edge")
    return np.array([np.cos(angles), np.sin(angles)], np.float32)


def new_fans(directions: Array) -> Array:
    """One thread's working memory, enough for sixteen cars, starting on a cache line."""
    size = directions.shape[1] * FAN.itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(FAN)


def fill_free_squares(blocked: Array, tables: Array) -> None:
    for quadrant, table in enumerate(tables.reshape(QUADRANTS, *blocked.shape)):
        table[:] = ~blocked[:: -1 if quadrant & 2 else 1, :: -1 if quadrant & 1 else 1]
        table[[0, -1]] = table[:, [0, -1]] = 0
        _grow_squares(table)


@kernel
def _grow_squares(table: Array) -> None:
    """Turn each 1, a free cell, into the side of its square."""
    for row in range(table.shape[0] - 2, 0, -1):
        side = 0
        for column in range(table.shape[1] - 2, 0, -1):
            # A beam could enter such a cell only between two walls that touch at a corner.
            sealed = table[row - 1, column] == 0 and table[row, column - 1] == 0
            if table[row, column] == 0 or sealed:
                side = 0
            else:
                side = 1 + min(side, table[row + 1, column], table[row + 1, column + 1], 254)
            table[row, column] = side


@inline
def aim(fans: Array, first: int, car: Record, area: Record, directions: Array, rules: Record) -> None:
    """Start a car's beams, in the fans from `first`."""
    ahead, cos, sin = car.lidar_offset, math.cos(car.heading - area.yaw), math.sin(car.heading - area.yaw)
    x, y = to_grid(area, car.x, car.y)
    x = min(max(x + cos * ahead / area.resolution, 0.5), area.columns - 0.5)
    y = min(max(y + sin * ahead / area.resolution, 0.5), area.rows - 0.5)
    column, row = int(x), int(y)
    if car.lidar_angle:
        cos, sin = (
            math.cos(car.heading + car.lidar_angle - area.yaw),
            math.sin(car.heading + car.lidar_angle - area.yaw),
        )
    reach = min(rules.max_range / area.resolution, area.rows + area.columns)
    for index in range(directions.shape[1] // WIDTH):
        fan = fans[first + index]
        forward, left = load(directions[0], index * WIDTH), load(directions[1], index * WIDTH)
        along_x, along_y = forward * cos - left * sin, forward * sin + left * cos
        mirror_x, mirror_y = along_x < 0.0, along_y < 0.0
        quadrant = to_integers(where(mirror_x, 1.0, 0.0) + where(mirror_y, 2.0, 0.0))
        columns = to_integers(where(mirror_x, area.columns - 1 - column, column))
        rows = to_integers(where(mirror_y, area.rows - 1 - row, row))
        store(fan.start_cell, 0, (quadrant * area.rows + rows) * area.columns + columns)
        store(fan.start_x, 0, minimum(where(mirror_x, column + 1 - x, x - column), 0.999999))
        store(fan.start_y, 0, minimum(where(mirror_y, row + 1 - y, y - row), 0.999999))
        store(fan.along_x, 0, maximum(absolute(along_x), 1e-9))
        store(fan.along_y, 0, maximum(absolute(along_y), 1e-9))
        store(fan.travelled, 0, spread(0.0))
        fan.table, fan.columns, fan.reach = QUADRANTS * area.first_cell, area.columns, reach
        fan.nudge = 1e-6 * (reach + 256)  # enough to cross a cell's edge in spite of rounding
        fan.queued = first + index


@subroutine
def cast(fans: Array, count: int, squares: Array) -> None:
    """Carry every beam of the first `count` fans to a wall, or to the end of its reach.

    The fans take turns, so the processor works on several at once, and no branch depends on the map.
    """
    while count:
        unfinished = 0
        for turn in range(count):
            index = fans[turn].queued
            fan = fans[index]
            travelled = load(fan.travelled, 0)
            start_x, along_x = load(fan.start_x, 0), load(fan.along_x, 0)
            start_y, along_y = load(fan.start_y, 0), load(fan.along_y, 0)
            column, row = floor(start_x + travelled * along_x), floor(start_y + travelled * along_y)
            cell = load(fan.start_cell, 0) + to_integers(row) * fan.columns + to_integers(column)
            side = gather_bytes(squares, fan.table, cell)
            exit_x = (side + (column + (fan.nudge - start_x))) * (1.0 / along_x)
            exit_y = (side + (row + (fan.nudge - start_y))) * (1.0 / along_y)
            leap, free = minimum(exit_x, exit_y), side > 0.0
            store(fan.travelled, 0, where(free, minimum(leap, fan.reach), travelled))
            fans[unfinished].queued = index
            unfinished += any_lane(free & (leap < fan.reach))
        count = unfinished
