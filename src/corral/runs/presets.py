"""The well-known envs for which algorithms have presets, and how a run's defaults are put together.

A setting that the user gives always wins.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from corral.algorithms.declaration import Task
from corral.envs.adapters.remote_names import asks_for_tile_game, default_count, is_remote
from corral.envs.normalizers import Replaced
from corral.envs.resolve import TENSOR_ENVS, tensor_env_count
from corral.runs.config import Config


@dataclass(frozen=True)
class EnvFamily:
    """Envs that share a preset. An algorithm's `presets` has its settings for them, under this name."""

    name: str
    pattern: str
    training_kwargs: Mapping[str, Any] = field(default_factory=dict)
    evaluation_kwargs: Mapping[str, Any] = field(default_factory=dict)
    suits: Callable[[Config], bool] = lambda config: True  # beside the name
    is_for_any_algorithm: bool = False  # its env arguments then hold for one that has no preset, too

    def fits(self, name: str, config: Config) -> bool:
        is_named = re.fullmatch(self.pattern, name) is not None
        return is_named and (self.is_for_any_algorithm or self.name in config.algorithm.presets) and self.suits(config)


def _argument(config: Config, name: str, default: object = None) -> str:
    return str(config.env_kwargs.get(name, default)).strip().lower()


def sees_past_steps(config: Config) -> bool:
    """Whether the policy sees past steps, through a memory or a frame stack."""
    return config.memory != "none" or config.frame_stack > 1


def _may_repeat_actions(config: Config) -> bool:
    """A policy that sees past steps, perhaps through a wrapper, must be trained at the rate at which it will drive."""
    return not (sees_past_steps(config) or config.wrappers) and _argument(config, "action_repeat", 3) == "3"


def _is_lidar(config: Config) -> bool:
    return _argument(config, "obs") == "lidar"


def _is_lidar_race(config: Config) -> bool:
    return _argument(config, "obs", "lidar") == "lidar"


_STEPS_WITHOUT_A_PRESET = 1_000_000
_RACER = r"corral/Racer-v\d"
# Without a wandering centreline, a policy trusts the map more than its lidar and crashes anywhere else.
# Training episodes are also short, or one that has stopped crashing would never practise a standing start.
_PRACTICE = {"centerline_noise": 0.2, "start_angle": 0.4}
_ONE_LAP = {"max_steps": 10_000, "max_idle_steps": 300, "laps": 1, "centerline_noise": 0.0, "start_angle": 0.0}
# Real cars, and other simulators' cars, lie within these ranges.
_REAL_CARS = {
    "action_repeat": 3,
    "action_delay": [1, 7],
    "servo_lag": [0.0, 0.08],
    "motor_lag": [0.05, 0.3],
    "brake_lag": [0.03, 0.15],
    "steering_offset": [-0.02, 0.02],
    "max_steering": [0.36, 0.4189],
    "max_steering_rate": [2.8, 5.0],
    "gravity_height": [0.06, 0.09],  # high, so that a policy learns not to brake hard in a bend
    "friction": [0.85, 1.6],
    "wheel_inertia": [0.002, 0.008],
    "rear_grip": [0.95, 1.2],
    "body_length": [0.5, 0.64],
    "body_width": [0.27, 0.37],
    "lidar_offset": [0.0, 0.3],
    "lidar_angle": [-0.03, 0.03],
    "lidar_noise": 0.03,
    "lidar_dropout": 0.005,
    "speed_noise": 0.1,
}
_LIDAR_PRACTICE = {
    **_REAL_CARS,
    "circuits": 64,
    "start_angle": 0.4,
    "max_steps": 300,
    "max_stall_time": 1.5,
    "wall_penalty": 0.4,
}
_LIDAR_LAP = {"max_steps": 10_000, "max_stall_time": 5.0, "laps": 1, "start_angle": 0.0}

FAMILIES = (
    EnvFamily("CartPole", r"CartPole-v\d"),
    EnvFamily("Pendulum", r"Pendulum-v\d"),
    EnvFamily("LunarLander", r"LunarLander(Continuous)?-v\d"),
    EnvFamily(
        "lidar racer",
        _RACER,
        _LIDAR_PRACTICE,
        _LIDAR_LAP,
        suits=_is_lidar,
        is_for_any_algorithm=True,
    ),
    EnvFamily(
        "race",
        r"corral/Race-v\d",
        _LIDAR_PRACTICE | {"start_angle": 0.1, "speed_bonus": 0.3, "crash_penalty": 200},
        _LIDAR_LAP,
        suits=_is_lidar_race,
        is_for_any_algorithm=True,
    ),
    # At 20 Hz a policy learns from a third of the steps. Driven at 60 Hz it reacts sooner, and rarely crashes.
    EnvFamily(
        "racer",
        _RACER,
        training_kwargs={**_PRACTICE, "max_steps": 200, "action_repeat": 3, "randomization": 0.26},
        evaluation_kwargs={**_ONE_LAP, "action_repeat": 1, "randomization": 0.2},
        suits=_may_repeat_actions,
    ),
    EnvFamily("fixed-rate racer", _RACER, {**_PRACTICE, "max_steps": 600}, _ONE_LAP),
    EnvFamily("tile rays", r"corral/Tiles-v\d", suits=lambda config: _argument(config, "obs") == "rays"),
    EnvFamily("tile pixels", r"corral/Tiles-v\d"),
    EnvFamily("Atari", r"(ale_py:)?(ALE/\w+-v\d|\w+NoFrameskip-v\d)"),
    EnvFamily("Procgen", r"envpool:\w+(Easy|Hard|Extreme|Memory)-v\d"),
)


def family_of(config: Config) -> EnvFamily:
    """The env's family, if the algorithm has a preset for it. Otherwise one with no name."""
    name = config.env if config.preset and isinstance(config.env, str) else ""
    if is_remote(name) and asks_for_tile_game(config.env_kwargs):
        name = "corral/Tiles-v0"
    return next((family for family in FAMILIES if family.fits(name, config)), EnvFamily("", ""))


def default_steps(given: Config) -> int:
    """What `corral train` runs without --steps."""
    preset = given.algorithm.presets.get(family_of(given).name)
    steps = int(given.algorithm.defaults.get("total_steps") or (preset.steps if preset else _STEPS_WITHOUT_A_PRESET))
    if given.algorithm.off_policy or given.collector != "local" or not (usual := tensor_env_count(given.env)):
        return steps
    return steps * max((given.n_envs or given.env_kwargs.get("num_envs", usual)) // TENSOR_ENVS, 1)  # as many updates


def default_env_count(given: Config) -> int:
    task = Task(given.with_algorithm().given(), family_of(given).name)
    return default_count(given.env, int(given.algorithm.default_settings(task)["n_envs"]))


def with_defaults(given: Config, n_envs: int, images: bool, on_cuda: bool, tensor_device: str | None = None) -> Config:
    """The whole config, now that the envs are open. `images` says whether the policy will see any."""
    values = given.with_algorithm().given()
    task = Task(values, family_of(given).name, n_envs, images and given.encoder != "mlp", on_cuda, tensor_device)
    return given.with_algorithm({**given.algorithm.default_settings(task), **values, "n_envs": n_envs})


def with_replaced_normalizers(config: Config, replaced: Replaced, images: bool) -> Config:
    """A whole config that also does the work of the env's normalisers, even if `normalize` was turned off for them."""
    if not (replaced.observations or replaced.rewards):
        return config
    parts = config.normalizes_observations or replaced.observations, config.normalizes_rewards or replaced.rewards
    values = config.given() | {"normalize": {(True, False): "obs", (False, True): "reward"}.get(parts, True)}
    if images and replaced.observations:
        values["normalize_images"] = True
    return config.with_algorithm(replaced.limits | values)
