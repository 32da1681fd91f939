"""A car's place along the centreline, and its laps."""

import math

from corral.core.jit import inline, subroutine
from corral.core.spaces import Array
from corral.sims.racer.records import Record
from corral.sims.racer.settings import TICKS_PER_SECOND
from corral.sims.racer.walls import wrap_angle


@inline
def point_at(area: Record, points: Array, station: float) -> tuple[float, float, float]:
    """The centreline's x, y and heading, so many metres from its first point, in any lap."""
    place = (station - area.length * math.floor(station / area.length)) / area.spacing
    index = min(max(int(place), 0), area.points - 1)
    before, after, share = (
        points[area.first_point + index],
        points[area.first_point + index + 1],
        place - index,
    )
    return (
        before[0] + share * (after[0] - before[0]),
        before[1] + share * (after[1] - before[1]),
        before[2] + share * wrap_angle(after[2] - before[2]),
    )


@inline
def _row(area: Record, index: int) -> int:
    """The row of `points` for an index that is at most one lap out of range."""
    row: int = area.first_point + index + area.points * ((index < 0) - (index >= area.points))
    return row


@subroutine
def update_station(car: Record, area: Record, points: Array) -> float:
    """Find the car's new station and offset, and return how many metres it has gained.

    Only the line near its last station is searched, within about three times its offset, so a car on
    the track does not jump to a stretch behind a wall.
    """
    nearest = int(car.station / area.spacing)
    radius = 2 + int((3 * abs(car.offset) + 2 * (abs(car.moved_x) + abs(car.moved_y))) / area.spacing)
    radius = min(max(radius, 2), area.points // 4)
    while radius > 0:  # coarse to fine
        stride, middle, least = 1 + radius // 5, nearest, math.inf
        for index in range(middle - radius, middle + radius + 1, stride):
            point = points[_row(area, index)]
            distance = (point[0] - car.x) ** 2 + (point[1] - car.y) ** 2
            if distance < least:
                nearest, least = index, distance
        radius = stride - 1

    before, point, after = _row(area, nearest - 1), _row(area, nearest), _row(area, nearest + 1)
    along_x, along_y = points[after, 0] - points[before, 0], points[after, 1] - points[before, 1]
    east, north = car.x - points[point, 0], car.y - points[point, 1]
    scale = 1 / math.sqrt(along_x**2 + along_y**2 + 1e-18)
    past = min(max((east * along_x + north * along_y) * scale, -area.spacing), area.spacing)
    station = nearest * area.spacing + past
    gained: float = station - car.station
    car.station = station - area.length * math.floor(station / area.length)
    car.offset = (north * along_x - east * along_y) * scale
    return gained


@inline
def count_laps(car: Record, area: Record, gained: float) -> None:
    """A lap ends when progress first reaches another whole length, so rocking over the line earns none."""
    car.progress += gained
    if car.progress >= car.furthest + 1:
        car.furthest, car.furthest_at = int(car.progress), car.steps
    beyond = car.progress - (car.laps + 1) * area.length
    if beyond >= 0 and gained > 0 and not car.crashed:
        crossed = (car.ticks - min(beyond / gained, 1.0)) / TICKS_PER_SECOND
        car.last_lap_time, car.lap_started = crossed - car.lap_started, crossed
        if car.laps == 0:
            car.first_lap_time = car.best_lap_time = car.last_lap_time
        car.best_lap_time = min(car.best_lap_time, car.last_lap_time)
        car.laps += 1
