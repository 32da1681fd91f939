"""Everything about the car and the task that a user can change. Units are SI, and angles are radians."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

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
Misalignment = Annotated[float, Field(ge=-0.5, le=0.5)]
Size = Annotated[float, Field(ge=0.01, le=100)]

Number = TypeVar("Number")
Drawn: TypeAlias = Number | tuple[Number, Number]  # one value, or a range from which each episode draws one

# With `obs=lidar` the defaults are those of the car in the F1TENTH league's simulator.
LEAGUE_CAR = {
    "front_axle": 0.15875,
    "rear_axle": 0.17145,
    "gravity_height": 0.074,
    "mass": 3.74,
    "rear_grip": 1.15,
    "max_steering": 0.4189,
    "body_length": 0.58,
    "body_width": 0.31,
    "min_speed": 0.0,
    "max_speed": 10.0,
}
_OF_DRIVE_COMMANDS = ("servo_lag", "motor_lag", "brake_lag", "steering_offset")
MAP_ARGUMENTS = ["map", "circuits", "centerline", "direction", "free_thresh"]


class RacerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    obs: Literal["full", "lidar"] = "full"

    # Episodes
    max_steps: Count = 10_000
    laps: Count | None = None
    max_idle_steps: Count | None = None
    max_stall_time: Positive | None = None
    randomization: Annotated[float, Field(ge=0, le=0.9)] = 0.2
    start_angle: Annotated[float, Field(ge=0, le=math.pi)] = 0.0
    action_repeat: Annotated[int, Field(ge=1, le=60)] = 1
    action_delay: Drawn[Annotated[int, Field(ge=0, le=600)]] = 0  # ticks
    obstacles: Annotated[int, Field(ge=0, le=256)] = 0
    obstacle_size: Drawn[Annotated[float, Field(ge=0.01, le=10)]] = (0.2, 0.5)
    opponents: Annotated[int, Field(ge=0, le=7)] = 0
    opponent_speed: Drawn[Annotated[float, Field(ge=0, le=50)]] = (2.0, 4.0)

    # Sensors
    beams: Annotated[int, Field(ge=1, le=8192)] = 108
    field_of_view: Annotated[float, Field(gt=0, le=math.tau + 1e-3)] = math.radians(270)
    min_range: NotNegative = 0.06
    max_range: Annotated[float, Field(gt=0, le=1000)] = 10.0
    lidar_offset: Drawn[Annotated[float, Field(ge=-100, le=100)]] | None = None  # by default, at the front axle
    lidar_angle: Drawn[Misalignment] = 0.0
    lidar_noise: NotNegative = 0.0
    lidar_dropout: Share = 0.0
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
    front_axle: Drawn[Positive] = 0.15532
    rear_axle: Drawn[Positive] = 0.16868
    gravity_height: Drawn[NotNegative] = 0.01434
    mass: Drawn[Positive] = 3.906
    yaw_inertia: Drawn[Positive] = 0.04712
    wheel_radius: Drawn[Positive] = 0.059
    wheel_inertia: Drawn[Positive] = 0.008
    max_acceleration: Drawn[Positive] = 9.51
    friction: Drawn[Positive] = 1.0  # a factor on the tyres' peak force
    stiffness: Drawn[Positive] = 1.0  # a factor on their slope at no slip
    rear_grip: Drawn[Annotated[float, Field(ge=0.1, le=10)]] = 1.0  # a factor on both, for the rear tyres
    induced_side_force: Annotated[float, Field(ge=-1, le=1)] = -0.027825  # Pacejka's r_vy1
    front_brake_share: Share = 0.5
    front_drive_share: Share = 0.5
    drag: NotNegative = 0.00735
    max_steering: Drawn[Annotated[float, Field(gt=0, le=1.4)]] = 0.5236
    max_steering_rate: Drawn[Annotated[float, Field(gt=0, le=100)]] = 3.2
    min_speed: Annotated[float, Field(ge=-200, le=0)] = -5.0
    max_speed: Annotated[float, Field(gt=0, le=200)] = 20.0
    body_length: Drawn[Size] = 0.5
    body_width: Drawn[Size] = 0.27

    # How the car follows a steering angle and a speed. Lags are time constants.
    servo_lag: Drawn[NotNegative] = 0.02
    motor_lag: Drawn[NotNegative] = 0.2
    brake_lag: Drawn[NotNegative] = 0.05
    steering_offset: Drawn[Misalignment] = 0.0

    def lowest(self, name: str) -> Any:
        value = getattr(self, name)
        return value[0] if isinstance(value, tuple) else value

    def highest(self, name: str) -> Any:
        value = getattr(self, name)
        return value[1] if isinstance(value, tuple) else value

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Settings from an env's keyword arguments, or an error that names the bad one."""
        values = as_settings(given, cls.model_fields, MAP_ARGUMENTS, "The racer")
        if isinstance(values.get("obs"), str):
            values["obs"] = values["obs"].strip().lower()
            values = LEAGUE_CAR | values if values["obs"] == "lidar" else values
        try:
            settings = cls(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            as_number, *as_range = (one["msg"] for one in error.errors() if one["loc"][0] == name)
            problem = as_range[0] if as_range and isinstance(values[name], list | tuple) else as_number
            reason = problem.removeprefix("Input ") if problem.startswith("Input ") else "takes a range as [low, high]"
            unit = " (it is in radians)" if name in ("field_of_view", "max_steering") else ""
            raise InputError(f"The racer's {name} {reason}, not {values[name]!r}{unit}.") from None
        if settings.min_range >= settings.max_range:
            raise InputError("The racer's min_range must be less than its max_range.")
        for name, value in settings:
            if isinstance(value, tuple) and value[0] > value[1]:
                raise InputError(f"The racer's {name} takes a range as [low, high], not {values[name]!r}.")
            if name in _OF_DRIVE_COMMANDS and name in values and settings.obs != "lidar":
                raise InputError(f"The racer's {name} needs obs=lidar, whose action is a steering angle and a speed.")
        return settings._with_heavy_enough_wheels()

    def _with_heavy_enough_wheels(self) -> Self:
        mass, radius, stiffness, rear_grip = map(self.highest, ("mass", "wheel_radius", "stiffness", "rear_grip"))
        lightest = _LIGHTEST_WHEEL * mass * radius**2 * stiffness * max(rear_grip, 1)
        low, high = max(self.lowest("wheel_inertia"), lightest), max(self.highest("wheel_inertia"), lightest)
        return self.model_copy(update={"wheel_inertia": (low, high) if low < high else low})
