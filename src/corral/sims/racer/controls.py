"""From an action to the steering rate and the throttle that reach the car in a tick."""

import numpy as np
from gymnasium.spaces import Box

from corral.core.jit import inline
from corral.core.spaces import Array
from corral.sims.racer.records import Record
from corral.sims.racer.settings import LEAGUE_CAR, TICKS_PER_SECOND, RacerSettings

_TICK = 1 / TICKS_PER_SECOND


def action_space(settings: RacerSettings) -> Box:
    if settings.obs != "lidar":
        return Box(-1, 1, (2,), np.float32)
    lock = max(
        settings.highest("max_steering"), LEAGUE_CAR["max_steering"]
    )  # so one policy fits any car that turns less
    return Box(np.array([-lock, settings.min_speed], np.float32), np.array([lock, settings.max_speed], np.float32))


@inline
def _within(value: float, low: float, high: float) -> float:
    """NaN counts as 0."""
    return value if low <= value <= high else high if value > high else low if value < low else 0.0


@inline
def _follow(car: Record, angle: float, speed: float, rules: Record) -> tuple[float, float]:
    """The servo and the motor each close their error at a rate in proportion to it."""
    steering_error = _within(angle, -car.max_steering, car.max_steering) + car.steering_offset - car.steering
    speed_error = _within(speed, rules.min_speed, rules.max_speed) - car.speed
    lag = car.brake_lag if speed_error * car.speed < 0 else car.motor_lag
    return (
        steering_error / (max(car.servo_lag, _TICK) * car.max_steering_rate),
        speed_error / (max(lag, _TICK) * car.max_acceleration),
    )


@inline
def _after_delay(car: Record, steering: float, drive: float, delayed: Array) -> tuple[float, float]:
    """Send an action, and return the one that arrives. `delayed` is a ring of the latest, for the longest delay."""
    sent_at = car.ticks - int(car.action_delay)
    due, newest = delayed[max(sent_at, 0) % len(delayed)], delayed[car.ticks % len(delayed)]
    arriving = (steering, drive) if sent_at == car.ticks else (due[0] * 1.0, due[1] * 1.0)  # as float64
    newest[0], newest[1] = steering, drive
    return arriving if sent_at >= 0 else (0.0, 0.0)


@inline
def take_action(car: Record, action: Array, delayed: Array, rules: Record) -> None:
    steering, drive = _within(action[0], -1e6, 1e6), _within(action[1], -1e6, 1e6)
    if len(delayed):
        steering, drive = _after_delay(car, steering, drive, delayed)
    if rules.lidar_only:
        steering, drive = _follow(car, steering, drive, rules)
    car.steer, car.throttle = _within(steering, -1.0, 1.0), _within(drive, -1.0, 1.0)
