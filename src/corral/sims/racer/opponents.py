"""The scripted rivals of `opponents=N`: boxes that drive along the centreline, each at its own pace."""

import math

from corral.core.jit import inline, subroutine
from corral.core.spaces import Array
from corral.sims.racer.boxes import ASIDE, PACE, STATION, X, Y, distance_to, shape_like
from corral.sims.racer.course import point_at
from corral.sims.racer.records import Record
from corral.sims.racer.settings import TICKS_PER_SECOND
from corral.sims.racer.walls import clearance_at, wrap_angle
from corral.sims.rng import draw, uniform

_SPACING, _FURTHEST_ASIDE, _LOOKAHEAD, _FOLLOWING_GAP = 3.0, 0.5, 1.5, 1.5  # metres
_ACCELERATION, _CORNERING = 4.0, 6.0  # m/s²


@inline
def _set_pose(box: Array, car: Record, area: Record, clearance: Array, points: Array) -> None:
    x, y, heading = point_at(area, points, box[STATION])
    room = max(clearance_at(area, clearance, x, y) - car.body_width, 0.0)
    aside = min(max(box[ASIDE], -room), room)
    shape_like(box, car, heading)
    box[X], box[Y] = x - aside * math.sin(heading), y + aside * math.cos(heading)


@subroutine
def line_up(boxes: Array, car: Record, area: Record, clearance: Array, points: Array, rules: Record) -> None:
    """Ahead of the car."""
    spacing = min(_SPACING, area.length / (len(boxes) + 2))
    for index in range(len(boxes)):
        box = boxes[index]
        box[STATION] = car.station + spacing * (index + 1 + uniform(car) / 2)
        box[PACE], box[ASIDE] = draw(car, rules.opponent_speed), _FURTHEST_ASIDE * (2 * uniform(car) - 1)
        _set_pose(box, car, area, clearance, points)


@subroutine
def drive_opponents(boxes: Array, car: Record, area: Record, clearance: Array, points: Array) -> None:
    """For one tick. They slow down for bends, and never run into the car from behind."""
    for index in range(len(boxes)):
        box = boxes[index]
        here, ahead = point_at(area, points, box[STATION])[2], point_at(area, points, box[STATION] + _LOOKAHEAD)[2]
        curvature = abs(wrap_angle(ahead - here)) / _LOOKAHEAD + 1e-9
        speed = min(box[PACE], math.sqrt(_CORNERING / curvature), _ACCELERATION * car.ticks / TICKS_PER_SECOND)
        gap = (car.station - box[STATION]) % area.length
        if gap < _FOLLOWING_GAP + car.body_length and distance_to(box, car.x, car.y) < _FOLLOWING_GAP:
            speed = min(speed, 0.8 * max(car.speed, 0.0))
        box[STATION] += speed / TICKS_PER_SECOND
        _set_pose(box, car, area, clearance, points)
