"""Moving a car's rectangular body among the walls."""

import math

from corral.core.jit import inline, is_finite, subroutine
from corral.core.spaces import Array
from corral.sims.racer.records import Record, to_grid

_DIAGONAL = math.sqrt(2)
_IMPOSSIBLE_TRAVEL = 10.0  # metres in one tick


@inline
def wrap_angle(angle: float) -> float:
    """The same direction, in [-π, π)."""
    return angle - math.tau * math.floor(angle / math.tau + 0.5)


@inline
def clearance_at(area: Record, clearance: Array, world_x: float, world_y: float) -> float:
    """Metres from the centre of that point's cell to that of the nearest wall cell."""
    x, y = to_grid(area, world_x, world_y)
    if not (0 <= x < area.columns and 0 <= y < area.rows):
        return 0.0
    distance: float = clearance[area.first_cell + int(y) * area.columns + int(x)]
    return distance


@inline
def _touches_wall(car: Record, area: Record, clearance: Array) -> bool:
    """Whether the body overlaps any blocked cell, by the separating axes of the two."""
    x, y = to_grid(area, car.x, car.y)
    cos, sin = math.cos(car.heading - area.yaw), math.sin(car.heading - area.yaw)
    cells_per_metre = 1 / area.resolution
    length, width = car.body_length / 2 * cells_per_metre, car.body_width / 2 * cells_per_metre
    reach_x, reach_y = length * abs(cos) + width * abs(sin), length * abs(sin) + width * abs(cos)
    if not (reach_x <= x < area.columns - reach_x and reach_y <= y < area.rows - reach_y):
        return True
    cell_reach = (abs(cos) + abs(sin)) / 2
    for row in range(int(y - reach_y), int(y + reach_y) + 1):
        column = int(x - reach_x)
        while column <= x + reach_x:
            clear = clearance[area.first_cell + row * area.columns + column]
            if clear == 0:
                east, north = column + 0.5 - x, row + 0.5 - y
                ahead, left = east * cos + north * sin, north * cos - east * sin
                if abs(ahead) < length + cell_reach and abs(left) < width + cell_reach:
                    return True
            column += max(1, int(clear * cells_per_metre))
    return False


@subroutine
def move(car: Record, area: Record, clearance: Array) -> bool:
    """Apply the tick's change of pose, stopping at the first touch of a wall. Say whether there was one.

    Near a wall the car goes a cell at a time, so no speed carries it through.
    """
    corner = math.sqrt(car.body_length**2 + car.body_width**2) / 2
    travel = math.sqrt(car.moved_x**2 + car.moved_y**2)
    spin = abs(car.yaw_rate) + abs(car.slip) + car.front_spin + car.rear_spin
    if not (travel < _IMPOSSIBLE_TRAVEL and is_finite(car.turned + spin)):  # too stiff to integrate
        car.moved_x = car.moved_y = car.turned = 0.0
        car.speed = car.yaw_rate = car.slip = car.front_spin = car.rear_spin = 0.0
        return True
    near = clearance_at(area, clearance, car.x, car.y) < corner + travel + _DIAGONAL * area.resolution
    sweep = travel + corner * min(abs(car.turned), math.pi)
    parts = 1 + int(sweep / area.resolution) if near else 1
    for _ in range(parts):
        car.x += car.moved_x / parts
        car.y += car.moved_y / parts
        car.heading = wrap_angle(car.heading + car.turned / parts)
        if near and _touches_wall(car, area, clearance):
            return True
    return False
