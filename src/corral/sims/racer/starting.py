"""How an episode starts: where, and in which car."""

import math

from corral.core.jit import inline, subroutine
from corral.core.spaces import Array
from corral.sims.racer.course import point_at
from corral.sims.racer.records import Record
from corral.sims.racer.walls import wrap_angle
from corral.sims.rng import draw, uniform


@inline
def _varied(car: Record, bounds: Array, rules: Record) -> float:
    value: float = draw(car, bounds) * (1 + rules.randomization * (2 * uniform(car) - 1))
    return value


@inline
def _draw_car(car: Record, rules: Record) -> None:
    car.front_axle = _varied(car, rules.front_axle, rules)
    car.rear_axle = _varied(car, rules.rear_axle, rules)
    car.gravity_height = _varied(car, rules.gravity_height, rules)
    car.mass = _varied(car, rules.mass, rules)
    car.yaw_inertia = _varied(car, rules.yaw_inertia, rules)
    car.wheel_radius = _varied(car, rules.wheel_radius, rules)
    car.wheel_inertia = _varied(car, rules.wheel_inertia, rules)
    car.max_acceleration = _varied(car, rules.max_acceleration, rules)
    car.friction = _varied(car, rules.friction, rules)
    car.stiffness = _varied(car, rules.stiffness, rules)
    car.lidar_angle = draw(car, rules.lidar_angle)
    car.rear_grip = draw(car, rules.rear_grip)
    car.max_steering = draw(car, rules.max_steering)
    car.max_steering_rate = draw(car, rules.max_steering_rate)
    car.body_length = draw(car, rules.body_length)
    car.body_width = draw(car, rules.body_width)
    car.servo_lag = draw(car, rules.servo_lag)
    car.motor_lag = draw(car, rules.motor_lag)
    car.brake_lag = draw(car, rules.brake_lag)
    car.steering_offset = draw(car, rules.steering_offset)
    car.lidar_offset = car.front_axle if math.isnan(rules.lidar_offset[0]) else draw(car, rules.lidar_offset)
    shortest, longest = rules.action_delay[0], rules.action_delay[1]
    car.action_delay = shortest + (int(uniform(car) * (longest - shortest + 1)) if shortest < longest else 0)


@subroutine
def restart(car: Record, choice: Array, areas: Array, points: Array, starts: Array, rules: Record) -> None:
    """`choice` holds the first of the maps that the car draws from, and their count."""
    car.map = choice[0] + int(uniform(car) * choice[1])
    area = areas[car.map]
    car.station = starts[area.first_start + int(uniform(car) * area.starts)] * area.spacing
    car.x, car.y, car.heading = point_at(area, points, car.station)
    car.speed = car.steering = car.yaw_rate = car.slip = car.front_spin = car.rear_spin = 0.0
    car.steer = car.throttle = car.moved_x = car.moved_y = car.turned = 0.0
    car.offset = car.progress = car.lap_started = 0.0
    car.first_lap_time = car.last_lap_time = car.best_lap_time = math.nan
    car.steps = car.ticks = car.laps = car.furthest = car.furthest_at = 0
    car.crashed = False
    _draw_car(car, rules)
    if rules.start_angle:
        car.heading = wrap_angle(car.heading + rules.start_angle * (2 * uniform(car) - 1))
