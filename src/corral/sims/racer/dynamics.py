"""The single-track drift model, for sixteen cars at once.

Althoff and Würsching, "CommonRoad: Vehicle Models" (2020), with Pacejka's tyres under combined slip and no
camber, plus air drag. The tyre coefficients keep Pacejka's names.
"""

from typing import NamedTuple

from corral.core.jit import inline, subroutine
from corral.core.spaces import Array
from corral.sims.racer.lane_maths import arctan, cos, logistic, sin, wrap
from corral.sims.racer.lanes import Lanes, absolute, load, maximum, minimum, spread, sqrt, store, where
from corral.sims.racer.records import Record
from corral.sims.racer.settings import TICKS_PER_SECOND

SUBSTEPS = 6
GRAVITY = 9.81

# Slip angles mean nothing at a standstill, so a slow car blends into the kinematic model.
BLEND_SPEED, BLEND_WIDTH, CREEP_SPEED = 0.2, 0.05, 0.1
WHEEL_SETTLING_TIME = 0.02

P_CX1, P_DX1, P_EX1, P_KX1, P_HX1, P_VX1 = 1.6411, 1.1739, 0.46403, 5.42, 0.0012297, -8.8098e-6
P_CY1, P_DY1, P_EY1, P_KY1 = 1.3507, 1.0489, -0.0074722, -5.33
R_BX1, R_BX2, R_CX1, R_EX1, R_HX1 = 13.276, -13.778, 1.2568, 0.65225, 0.0050722
R_BY1, R_BY2, R_BY3, R_CY1, R_EY1, R_HY1 = 7.1433, 9.1916, -0.027856, 1.0719, -0.27572, 5.7448e-6
R_VY4, R_VY5, R_VY6 = 12.12, 1.9, -10.704

# Runge-Kutta's four stages: each one's share of the result, and how far ahead of the start the next looks.
_STAGE_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)
_STAGE_LEADS = (0.5, 0.5, 1.0, 0.0)


class Motion(NamedTuple):
    """The model's nine states, or their rates of change."""

    x: Lanes
    y: Lanes
    heading: Lanes
    speed: Lanes
    steering: Lanes
    yaw_rate: Lanes
    slip: Lanes
    front_spin: Lanes
    rear_spin: Lanes


class Chassis(NamedTuple):
    """What holds through a tick."""

    front_axle: Lanes
    rear_axle: Lanes
    gravity_height: Lanes
    mass: Lanes
    yaw_inertia: Lanes
    wheel_radius: Lanes
    wheel_inertia: Lanes
    friction: Lanes
    stiffness: Lanes
    rear_grip: Lanes
    max_steering: Lanes
    induced_side_force: Lanes
    acceleration: Lanes
    steering_rate: Lanes


@inline
def _magic_angle(slip: Lanes, shape: float, curvature: float) -> Lanes:
    """The angle inside Pacejka's magic formula, for a slip that is already scaled by the factor B."""
    return shape * arctan(slip - curvature * (slip - arctan(slip)))


@inline
def _cos_arctan(x: Lanes) -> Lanes:
    return 1.0 / sqrt(1.0 + x * x)


@inline
def _tyre_forces(slip: Lanes, slip_angle: Lanes, weight: Lanes, car: Chassis) -> tuple[Lanes, Lanes]:
    """The force along a wheel and across it, under the `weight` that it bears."""
    sharpness = car.stiffness / car.friction
    scaled_slip = sharpness * (P_KX1 / (P_CX1 * P_DX1)) * (P_HX1 - slip)
    pure_along = sin(_magic_angle(scaled_slip, P_CX1, P_EX1) + P_VX1 * weight)
    pure_across = sin(_magic_angle(sharpness * (P_KY1 / (P_CY1 * P_DY1)) * slip_angle, P_CY1, P_EY1))

    # Slip in one direction takes grip from the other. Each share is divided by its value at no slip, the
    # cosine of a tiny angle: along the wheel two terms of the series give it, and across it is 1.
    factor = R_BX1 * _cos_arctan(R_BX2 * slip)
    share_along = cos(_magic_angle(factor * (slip_angle + R_HX1), R_CX1, R_EX1))
    share_along = share_along * (1.0 + (R_CX1 * R_HX1) ** 2 / 2 * factor * factor)
    factor = R_BY1 * _cos_arctan(R_BY2 * (slip_angle - R_BY3))
    share_across = cos(_magic_angle(factor * (slip + R_HY1), R_CY1, R_EY1))
    induced = car.induced_side_force * _cos_arctan(R_VY4 * slip_angle) * sin(R_VY5 * arctan(R_VY6 * slip))

    grip = car.friction * weight
    return P_DX1 * grip * pure_along * share_along, P_DY1 * grip * (pure_across * share_across + induced)


@inline
def _stop_at_limits(rate: Lanes, value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    return where(((value <= low) & (rate <= 0.0)) | ((value >= high) & (rate >= 0.0)), 0.0, rate)


@inline
def _rates(now: Motion, car: Chassis, rules: Record) -> Motion:
    steering_rate = _stop_at_limits(car.steering_rate, now.steering, 0.0 - car.max_steering, car.max_steering)
    acceleration = _stop_at_limits(car.acceleration, now.speed, rules.min_speed, rules.max_speed)
    per_wheelbase, per_mass = 1.0 / (car.front_axle + car.rear_axle), 1.0 / car.mass
    slip, course = wrap(now.slip), wrap(now.heading + now.slip)
    sin_slip, cos_slip, sin_steer, cos_steer = sin(slip), cos(slip), sin(now.steering), cos(now.steering)
    moving = now.speed > CREEP_SPEED

    # How each wheel moves over the ground, and the forces that follow.
    forward, sideways = now.speed * cos_slip, now.speed * sin_slip
    front_sideways = sideways + now.yaw_rate * car.front_axle
    front_angle = where(moving, arctan(front_sideways / forward) - now.steering, 0.0)
    rear_angle = where(moving, arctan((sideways - now.yaw_rate * car.rear_axle) / forward), 0.0)
    front_ground = maximum(forward * cos_steer + front_sideways * sin_steer, 0.0)
    rear_ground = maximum(forward, 0.0)
    front_slip = 1.0 - car.wheel_radius * now.front_spin / maximum(front_ground, CREEP_SPEED)
    rear_slip = 1.0 - car.wheel_radius * now.rear_spin / maximum(rear_ground, CREEP_SPEED)
    front_weight = car.mass * per_wheelbase * (GRAVITY * car.rear_axle - acceleration * car.gravity_height)
    rear_weight = car.mass * GRAVITY - front_weight
    front_along, front_across = _tyre_forces(front_slip, front_angle, front_weight, car)
    rear_along, rear_across = _tyre_forces(rear_slip, rear_angle, rear_weight * car.rear_grip, car)

    # The drift model: those forces in the body's frame, then along and across the direction of travel.
    front_left = front_along * sin_steer + front_across * cos_steer
    push, left = front_along * cos_steer - front_across * sin_steer + rear_along, front_left + rear_across
    drift_speed = (push * cos_slip + left * sin_slip) * per_mass
    drift_slip = where(moving, (left * cos_slip - push * sin_slip) * per_mass / now.speed - now.yaw_rate, 0.0)
    drift_yaw = (front_left * car.front_axle - rear_across * car.rear_axle) * (1.0 / car.yaw_inertia)
    drive = car.mass * acceleration
    front_drive = drive * where(acceleration > 0.0, rules.front_drive_share, rules.front_brake_share)
    spin_per_force = car.wheel_radius / car.wheel_inertia
    drift_front = where(now.front_spin >= 0.0, (front_drive - front_along) * spin_per_force, 0.0)
    drift_rear = where(now.rear_spin >= 0.0, (drive - front_drive - rear_along) * spin_per_force, 0.0)

    # The kinematic model, in which the wheels roll where they point.
    tan_steer = sin_steer / cos_steer
    tan_rate = steering_rate * (1.0 + tan_steer * tan_steer)
    cos_rolling_slip = _cos_arctan(tan_steer * car.rear_axle * per_wheelbase)
    rolling_heading = now.speed * cos_rolling_slip * tan_steer * per_wheelbase
    rolling_slip = tan_rate * car.rear_axle * per_wheelbase * cos_rolling_slip * cos_rolling_slip
    forward_rate = acceleration * cos_slip - sideways * rolling_slip
    rolling_yaw = (forward_rate * tan_steer + forward * tan_rate) * per_wheelbase
    per_radius, settling = 1.0 / car.wheel_radius, 1 / WHEEL_SETTLING_TIME
    rolling_front = (front_ground * per_radius - maximum(now.front_spin, 0.0)) * settling
    rolling_rear = (rear_ground * per_radius - maximum(now.rear_spin, 0.0)) * settling

    drift = logistic((now.speed - BLEND_SPEED) * (2 / BLEND_WIDTH))
    rolling = 1.0 - drift
    drag = rules.drag * per_mass * now.speed * absolute(now.speed)
    return Motion(
        now.speed * cos(course),
        now.speed * sin(course),
        drift * now.yaw_rate + rolling * rolling_heading,
        drift * drift_speed + rolling * acceleration - drag,
        steering_rate,
        drift * drift_yaw + rolling * rolling_yaw,
        drift * drift_slip + rolling * rolling_slip,
        drift * drift_front + rolling * rolling_front,
        drift * drift_rear + rolling * rolling_rear,
    )


@inline
def _after(start: Motion, rates: Motion, seconds: float) -> Motion:
    return Motion(
        start.x + rates.x * seconds,
        start.y + rates.y * seconds,
        start.heading + rates.heading * seconds,
        start.speed + rates.speed * seconds,
        start.steering + rates.steering * seconds,
        start.yaw_rate + rates.yaw_rate * seconds,
        start.slip + rates.slip * seconds,
        start.front_spin + rates.front_spin * seconds,
        start.rear_spin + rates.rear_spin * seconds,
    )


@inline
def _within_limits(now: Motion, car: Chassis, rules: Record) -> Motion:
    return Motion(
        now.x,
        now.y,
        now.heading,
        minimum(maximum(now.speed, rules.min_speed), rules.max_speed),
        minimum(maximum(now.steering, 0.0 - car.max_steering), car.max_steering),
        now.yaw_rate,
        now.slip,
        maximum(now.front_spin, 0.0),
        maximum(now.rear_spin, 0.0),
    )


@subroutine
def drive(cars: Array, first: int, rules: Record) -> None:
    """Integrate one tick for the sixteen cars from `first`.

    The pose is left to the caller, which has walls to mind, and the change in it is stored instead. That
    also keeps positions in float64, so a car is as exact far from the origin as near it.
    """
    car = Chassis(
        load(cars["front_axle"], first),
        load(cars["rear_axle"], first),
        load(cars["gravity_height"], first),
        load(cars["mass"], first),
        load(cars["yaw_inertia"], first),
        load(cars["wheel_radius"], first),
        load(cars["wheel_inertia"], first),
        load(cars["friction"], first),
        load(cars["stiffness"], first),
        load(cars["rear_grip"], first),
        load(cars["max_steering"], first),
        spread(rules.induced_side_force),
        load(cars["throttle"], first) * load(cars["max_acceleration"], first),
        load(cars["steer"], first) * load(cars["max_steering_rate"], first),
    )
    heading = load(cars["heading"], first)
    now = Motion(
        spread(0.0),
        spread(0.0),
        heading,
        load(cars["speed"], first),
        load(cars["steering"], first),
        load(cars["yaw_rate"], first),
        load(cars["slip"], first),
        load(cars["front_spin"], first),
        load(cars["rear_spin"], first),
    )
    seconds = 1 / (TICKS_PER_SECOND * SUBSTEPS)
    probe = result = now
    for evaluation in range(4 * SUBSTEPS):  # one loop, so that the model is compiled once
        stage = evaluation % 4
        rates = _rates(probe, car, rules)
        result = _after(result, rates, seconds * _STAGE_WEIGHTS[stage])
        probe = _after(now, rates, seconds * _STAGE_LEADS[stage])
        if stage == 3:
            now = probe = result = _within_limits(result, car, rules)
    store(cars["moved_x"], first, now.x)
    store(cars["moved_y"], first, now.y)
    store(cars["turned"], first, now.heading - heading)
    store(cars["speed"], first, now.speed)
    store(cars["steering"], first, now.steering)
    store(cars["yaw_rate"], first, now.yaw_rate)
    store(cars["slip"], first, wrap(now.slip))
    store(cars["front_spin"], first, now.front_spin)
    store(cars["rear_spin"], first, now.rear_spin)
