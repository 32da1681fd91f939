"""The records that the kernels work on: a car, the rules, and where a map lies in the shared arrays."""

from typing import Any, TypeAlias

import numpy as np

from corral.core.jit import inline
from corral.core.spaces import Array
from corral.sims.racer.settings import RacerSettings

Record: TypeAlias = Any  # one element of a structured array, whose fields compiled code reads as attributes

REPORTED_STATE = ("x", "y", "heading", "speed", "steering", "yaw_rate", "slip")
RANDOMIZED = (
    *("front_axle", "rear_axle", "gravity_height", "mass", "yaw_inertia"),
    *("wheel_radius", "wheel_inertia", "max_acceleration", "friction", "stiffness"),
)
# `randomization` leaves these alone. Stored states may lack them.
FITTINGS = (
    *("action_delay", "lidar_offset", "lidar_angle", "rear_grip", "max_steering", "max_steering_rate"),
    *("body_length", "body_width", "servo_lag", "motor_lag", "brake_lag", "steering_offset"),
)


def _fields(dtype: type, *names: str) -> list[tuple[str, type]]:
    return [(name, dtype) for name in names]


CAR = np.dtype(
    [
        *_fields(np.float64, *REPORTED_STATE, "front_spin", "rear_spin"),
        *_fields(np.float64, *FITTINGS),
        *_fields(np.float32, *RANDOMIZED),
        *_fields(np.float32, "steer", "throttle"),  # the action that reaches the car in this tick
        *_fields(np.float32, "moved_x", "moved_y", "turned"),  # and what came of it
        ("crashed", np.bool_),
        ("station", np.float64),  # metres along the centreline from its first point
        ("offset", np.float64),  # metres to the left of the centreline
        ("progress", np.float64),  # metres along the centreline since the start; going back takes away
        *_fields(np.float64, "lap_started", "first_lap_time", "last_lap_time", "best_lap_time"),
        *_fields(np.int64, "map", "steps", "ticks", "laps"),
        *_fields(
            np.int64, "furthest", "furthest_at"
        ),  # the most whole metres of progress, and the step that reached them
        ("random_state", np.uint64),
    ],
    align=True,
)

MAP = np.dtype(
    [
        *_fields(np.int64, "rows", "columns", "first_cell"),
        *_fields(np.int64, "points", "first_point", "starts", "first_start"),
        *_fields(np.float64, "resolution", "length", "spacing"),
        *_fields(np.float64, "origin_x", "origin_y", "yaw", "cos_yaw", "sin_yaw"),
    ],
    align=True,
)

_WHOLE_NUMBERS = (
    *("max_steps", "laps", "max_idle_steps", "action_repeat"),
    *("obstacles", "opponents", "beams", "lookahead_points"),
)
_RANGES = (*RANDOMIZED, *FITTINGS, "obstacle_size", "opponent_speed")
_SINGLE_VALUES = [name for name in RacerSettings.model_fields if name not in ("obs", *_RANGES)]
RULES = np.dtype(
    [
        *((name, np.int64 if name in _WHOLE_NUMBERS else np.float64) for name in _SINGLE_VALUES),
        *((name, np.float64, 2) for name in _RANGES),
        *_fields(np.bool_, "lidar_only", "autoreset"),
    ],
    align=True,
)


def pack_rules(settings: RacerSettings, autoreset: bool) -> Array:
    """The settings as an array of one record."""
    values = {name: getattr(settings, name) for name in _SINGLE_VALUES}
    values |= {limit: values[limit] or 2**62 for limit in ("laps", "max_idle_steps", "max_stall_time")}
    ranges = np.array([(settings.lowest(name), settings.highest(name)) for name in _RANGES], float)  # None is NaN
    return np.array([(*values.values(), *ranges, settings.obs == "lidar", autoreset)], RULES)


@inline
def to_grid(area: Record, x: float, y: float) -> tuple[float, float]:
    """From world metres to continuous (column, row)."""
    east, north = (x - area.origin_x) / area.resolution, (y - area.origin_y) / area.resolution
    return east * area.cos_yaw + north * area.sin_yaw, north * area.cos_yaw - east * area.sin_yaw
