"""Boxes on the track: what the lidar sees of one, and whether a car touches it.

A box is a row of its centre, the cosine and the sine of its heading, and half of its length and its width. A
scripted opponent also has its station on the centreline, its top speed, and how far to the left it keeps.
"""

import math

from corral.core.jit import inline
from corral.core.spaces import Array
from corral.sims.racer.lanes import WIDTH, load, maximum, minimum, store, where
from corral.sims.racer.records import Record

BOX_SIZE = 9
X, Y, COS, SIN, HALF_LENGTH, HALF_WIDTH, STATION, PACE, ASIDE = range(BOX_SIZE)
NOWHERE = 1e6  # the place of a box that is not on the track


@inline
def shape_like(box: Array, car: Record, heading: float) -> None:
    box[COS], box[SIN] = math.cos(heading), math.sin(heading)
    box[HALF_LENGTH], box[HALF_WIDTH] = car.body_length / 2, car.body_width / 2


@inline
def _seen_from(box: Array, x: float, y: float) -> tuple[float, float]:
    """A point as (forward, left) in the box's frame."""
    east, north = x - box[X], y - box[Y]
    return east * box[COS] + north * box[SIN], north * box[COS] - east * box[SIN]


@inline
def _heading_in(box: Array, heading: float) -> tuple[float, float]:
    """The cosine and the sine of a heading in the box's frame."""
    cos, sin = math.cos(heading), math.sin(heading)
    return cos * box[COS] + sin * box[SIN], sin * box[COS] - cos * box[SIN]


@inline
def distance_to(box: Array, x: float, y: float) -> float:
    forward, left = _seen_from(box, x, y)
    return math.sqrt(max(abs(forward) - box[HALF_LENGTH], 0.0) ** 2 + max(abs(left) - box[HALF_WIDTH], 0.0) ** 2)


@inline
def touches(car: Record, box: Array) -> bool:
    """By the separating axes of the two rectangles."""
    (forward, left), (cos, sin) = _seen_from(box, car.x, car.y), _heading_in(box, car.heading)
    length, width, along, across = car.body_length / 2, car.body_width / 2, abs(cos), abs(sin)
    return bool(
        abs(forward) < box[HALF_LENGTH] + length * along + width * across
        and abs(left) < box[HALF_WIDTH] + length * across + width * along
        and abs(forward * cos + left * sin) < length + box[HALF_LENGTH] * along + box[HALF_WIDTH] * across
        and abs(left * cos - forward * sin) < width + box[HALF_LENGTH] * across + box[HALF_WIDTH] * along
    )


@inline
def stop_beams(fans: Array, first: int, car: Record, box: Array, area: Record, directions: Array) -> None:
    """Shorten those of a car's beams that meet the box before a wall. Its fans start at `first`, and have been cast."""
    ahead = car.lidar_offset
    x, y = _seen_from(box, car.x + ahead * math.cos(car.heading), car.y + ahead * math.sin(car.heading))
    cos, sin = _heading_in(box, car.heading + car.lidar_angle)
    for index in range(directions.shape[1] // WIDTH):
        forward, left = load(directions[0], index * WIDTH), load(directions[1], index * WIDTH)
        per_x, per_y = 1.0 / (forward * cos - left * sin), 1.0 / (forward * sin + left * cos)
        back, front = per_x * (-box[HALF_LENGTH] - x), per_x * (box[HALF_LENGTH] - x)
        right_side, left_side = per_y * (-box[HALF_WIDTH] - y), per_y * (box[HALF_WIDTH] - y)
        enters = maximum(maximum(minimum(back, front), minimum(right_side, left_side)), 0.0)
        leaves = minimum(maximum(back, front), maximum(right_side, left_side))
        travelled = load(fans[first + index].travelled, 0)
        nearer = minimum(enters * (1 / area.resolution), travelled)
        store(fans[first + index].travelled, 0, where(enters < leaves, nearer, travelled))
