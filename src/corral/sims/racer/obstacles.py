"""Puts an episode's obstacles on the track, with room to pass each."""

import math

from corral.core.errors import InputError
from corral.core.jit import inline, subroutine
from corral.core.spaces import Array
from corral.sims.racer.boxes import COS, HALF_LENGTH, HALF_WIDTH, NOWHERE, SIN, X, Y
from corral.sims.racer.course import point_at
from corral.sims.racer.records import Record
from corral.sims.racer.tracks import Track
from corral.sims.racer.walls import clearance_at
from corral.sims.rng import draw, uniform

# All are metres.
_CLEAR_AHEAD, _CLEAR_BEHIND = 4.0, 2.0  # of the start
_LEAST_SPACING = 2.5  # along the centreline
_FURTHEST_ASIDE = 1.0  # from it; further out, a box would be in nobody's way
_PASSING_ROOM = 0.6  # beside a box, beyond the car's width
_WIDEST_ROOM = 5.0
_TRIES = 40


def check_room(track: Track, obstacles: int) -> None:
    if obstacles > (most := max(int((track.length - _CLEAR_AHEAD - _CLEAR_BEHIND) / _LEAST_SPACING), 0)):
        raise InputError(
            f"{track.name} is {track.length:.0f} m long, and has room for {most} obstacles, not {obstacles}."
        )


@inline
def _room(area: Record, clearance: Array, x: float, y: float, heading: float) -> float:
    """Metres to the wall in that direction."""
    reach = 0.0
    while reach < _WIDEST_ROOM:
        clear = clearance_at(area, clearance, x + reach * math.cos(heading), y + reach * math.sin(heading))
        if clear == 0:
            break
        reach += max(clear - 1.5 * area.resolution, area.resolution / 2)
    return reach


@subroutine
def scatter(boxes: Array, car: Record, area: Record, clearance: Array, points: Array, rules: Record) -> None:
    """One box in each equal part of the lap that lies ahead of the car. A part that is too narrow stays empty."""
    for index in range(len(boxes)):
        box, part = boxes[index], (area.length - _CLEAR_AHEAD - _CLEAR_BEHIND) / len(boxes)
        box[X] = box[Y] = NOWHERE
        for _ in range(_TRIES):
            turn = math.pi * uniform(car)
            box[COS], box[SIN] = math.cos(turn), math.sin(turn)
            box[HALF_LENGTH], box[HALF_WIDTH] = draw(car, rules.obstacle_size) / 2, draw(car, rules.obstacle_size) / 2
            radius = math.sqrt(box[HALF_LENGTH] ** 2 + box[HALF_WIDTH] ** 2)
            ahead = _CLEAR_AHEAD + index * part + uniform(car) * (part - _LEAST_SPACING)
            x, y, heading = point_at(area, points, car.station + ahead)
            left = _room(area, clearance, x, y, heading + math.pi / 2) - radius
            right = _room(area, clearance, x, y, heading - math.pi / 2) - radius
            low, high = -min(right, _FURTHEST_ASIDE), min(left, _FURTHEST_ASIDE)
            aside = low + uniform(car) * (high - low)
            x, y = x - aside * math.sin(heading), y + aside * math.cos(heading)
            is_passable = low < high and max(left - aside, right + aside) >= car.body_width + _PASSING_ROOM
            if is_passable and (x - car.x) ** 2 + (y - car.y) ** 2 > (radius + car.body_length) ** 2:
                box[X], box[Y] = x, y
                break
