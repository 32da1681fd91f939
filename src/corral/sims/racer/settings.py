"""Everything about the car and the task that a user can change. Units are SI, and angles are radians."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from corral.core.errors import InputError
from corral.sims.arguments import as_settings

TICKS_PER_SECOND = 60  # a step is `action_repeat` ticks
# As a share of mass * wheel_radius². A lighter wheel spins up faster than the substeps can follow, and loses its grip.
_LIGHTEST_WHEEL = 0.02

Positive = Annotated[float, Field(ge=1e-6, le=1e6)]
NotNegative = Annotated[float, Field(ge=0, le=1e6)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, lt=2**62)]


class RacerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Episodes
    max_steps: Count = 10_000
    laps: Count | None = None
    max_idle_steps: Count | None = None
    randomization: Annotated[float, Field(ge=0, le=0.9)] = 0.2
    start_angle: Annotated[float, Field(ge=0, le=math.pi)] = 0.0
    action_repeat: Annotated[int, Field(ge=1, le=60)] = 1
    action_delay: Annotated[int, Field(ge=0, le=600)] = 0  # ticks

    # Sensors
    beams: Annotated[int, Field(ge=1, le=8192)] = 108
    field_of_view: Annotated[float, Field(gt=0, le=math.tau + 1e-3)] = math.radians(270)
    min_range: NotNegative = 0.06
    max_range: Annotated[float, Field(gt=0, le=1000)] = 10.0
    lidar_offset: Annotated[float, Field(ge=-100, le=100)] | None = None  # by default, at the front axle
    lidar_noise: NotNegative = 0.0
    speed_noise: NotNegative = 0.0
    yaw_rate_noise: NotNegative = 0.0
    centerline_noise: Annotated[float, Field(ge=0, le=10)] = 0.0
    lookahead_points: Annotated[int, Field(ge=0, le=1000)] = 10
    lookahead_spacing: Annotated[float, Field(gt=0, le=100)] = 1.0

    # Reward
    progress_reward: float = 100.0
    speed_bonus: float = 0.1
    wall_penalty: float = 0.1
    wall_decay: NotNegative = 3.0
    crash_penalty: float = 100.0

    # The car
    front_axle: Positive = 0.15532
    rear_axle: Positive = 0.16868
    gravity_height: NotNegative = 0.01434
    mass: Positive = 3.906
    yaw_inertia: Positive = 0.04712
    wheel_radius: Positive = 0.059
    wheel_inertia: Positive = 0.008
    max_acceleration: Positive = 9.51
    friction: Positive = 1.0  # a factor on the tyres' peak force
    stiffness: Positive = 1.0  # a factor on their slope at no slip
    induced_side_force: Annotated[float, Field(ge=-1, le=1)] = -0.027825  # Pacejka's r_vy1
    front_brake_share: Share = 0.5
    front_drive_share: Share = 0.5
    drag: NotNegative = 0.00735
    max_steering: Annotated[float, Field(gt=0, le=1.4)] = 0.5236
    max_steering_rate: Annotated[float, Field(gt=0, le=100)] = 3.2
    min_speed: Annotated[float, Field(ge=-200, le=0)] = -5.0
    max_speed: Annotated[float, Field(gt=0, le=200)] = 20.0
    body_length: Annotated[float, Field(ge=0.01, le=100)] = 0.5
    body_width: Annotated[float, Field(ge=0.01, le=100)] = 0.27

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Settings from an env's keyword arguments, or an error that names the bad one."""
        values = as_settings(given, cls.model_fields, ["map", "centerline", "direction", "free_thresh"], "The racer")
        try:
            settings = cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Input ")
            unit = " (it is in radians)" if name in ("field_of_view", "max_steering") else ""
            raise InputError(f"The racer's {name} {reason}, not {values[name]!r}{unit}.") from None
        if settings.min_range >= settings.max_range:
            raise InputError("The racer's min_range must be less than its max_range.")
        lightest = _LIGHTEST_WHEEL * settings.mass * settings.wheel_radius**2 * settings.stiffness
        return settings.model_copy(update={"wheel_inertia": max(settings.wheel_inertia, lightest)})
