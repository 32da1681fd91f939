"""Defaults, chosen for time to a good policy: by kind of space, by algorithm, then for well-known envs.

A setting that the user gives always wins. Falling schedules end above zero, so that learning goes on when
`learn` is called again.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.runs.config import Config
from corral.sources.normalizers import Replaced
from corral.sources.rpc.names import asks_for_tile_game, default_count, is_remote


@dataclass(frozen=True)
class Preset:
    name: str
    pattern: str
    steps: int  # what `corral train` runs without --steps
    settings: Mapping[str, Any] = field(default_factory=dict)
    on_cuda: Mapping[str, Any] = field(default_factory=dict)  # where updates are cheap
    training_kwargs: Mapping[str, Any] = field(default_factory=dict)
    evaluation_kwargs: Mapping[str, Any] = field(default_factory=dict)
    suits: Callable[[Config], bool] = lambda config: True  # beside the name
    algos: tuple[str, ...] = ("ppo", "a2c")

    def fits(self, name: str, config: Config) -> bool:
        return config.algo in self.algos and re.fullmatch(self.pattern, name) is not None and self.suits(config)


def _argument(config: Config, name: str, default: object = None) -> str:
    return str(config.env_kwargs.get(name, default)).strip().lower()


def senses_time(config: Config) -> bool:
    return config.memory != "none" or config.frame_stack > 1


def _may_hold_actions(config: Config) -> bool:
    """A policy with a sense of time must be trained at the rate at which it will drive. A wrapper may give it one."""
    return not (senses_time(config) or config.wrappers) and _argument(config, "action_repeat", 3) == "3"


_ATARI = r"(ale_py:)?(ALE/\w+-v\d|\w+NoFrameskip-v\d)"
_ANY_ENV = Preset("", "", 1_000_000)
_VECTORS = {"n_envs": 16, "n_steps": 128}
_CONTINUOUS = {"log_std_init": -0.5}
_MEMORY = {"net_arch": [64], "n_epochs": 8}
_IMAGES = {"net_arch": [], "activation": "relu", "n_epochs": 3, "learning_rate": 5e-4, "ent_coef": 0.01}
_TILE_EVALUATION = {"eval_episodes": 64, "eval_deterministic": False}  # a greedy walker can stay stuck on a wall
_RACER = r"corral/Racer-v\d"
_RACING = {
    "n_envs": 128,
    "batch_size": 512,
    "n_epochs": 4,
    "learning_rate": [1e-3, 7e-4, 3e-5],
    "log_std_init": 0.0,
    "clip_reward": [2, 10, 20, 20],  # a crash is cheap at first, or the car learns to stand still
    "eval_episodes": 64,
}
# Without a wandering centreline, a policy trusts the map more than its lidar and crashes anywhere else.
# Training episodes are also short, or one that has stopped crashing would never practise a standing start.
_PRACTICE = {"centerline_noise": 0.2, "start_angle": 0.4}
_ONE_LAP = {"max_steps": 10_000, "max_idle_steps": 300, "laps": 1, "centerline_noise": 0.0, "start_angle": 0.0}
_A2C = {
    "n_steps": 5,
    "n_epochs": 1,
    "learning_rate": 7e-4,
    "gae_lambda": 1.0,
    "normalize_advantage": False,
    "optimizer": "rmsprop",
}
_OFF_POLICY = {
    "n_envs": 1,
    "n_steps": 1,
    "activation": "relu",
    "ortho_init": False,
    "normalize": "obs",
    "optimizer_eps": 1e-8,
}
_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    "dqn": {
        **_OFF_POLICY,
        "net_arch": [128, 128],
        "learning_rate": [1e-3, 1e-4],
        "batch_size": 128,
        "n_steps": 3,
        "learning_starts": 1000,
        "train_freq": 4,
        "gradient_steps": 2,
        "tau": 1.0,
        "target_update_interval": 250,
        "exploration_fraction": 0.15,
        "max_grad_norm": 10,
    },
    "sac": {**_OFF_POLICY, "net_arch": [256, 256], "ent_coef": "auto", "max_grad_norm": None},
}
_IMAGES_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    "dqn": {
        "buffer_size": 100_000,
        "net_arch": [128],
        "learning_rate": 2e-4,
        "batch_size": 32,
        "gradient_steps": 1,
        "target_update_interval": 1000,
    },
    "sac": {"buffer_size": 100_000, "batch_size": 64},
}

PRESETS = (
    Preset("CartPole", r"CartPole-v\d", 50_000, {"n_steps": 10, "gamma": 0.995}, algos=("dqn",)),
    Preset("LunarLander", r"LunarLander-v\d", 100_000, {"dueling": True}, algos=("dqn",)),
    Preset("Pendulum", r"Pendulum-v\d", 20_000, {"learning_rate": 1e-3, "net_arch": [64, 64]}, algos=("sac",)),
    Preset(
        "Atari",
        _ATARI,
        10_000_000,
        {"frame_stack": 4, "learning_starts": 20_000, "exploration_final_eps": 0.01},
        on_cuda={"encoder": "nature"},
        algos=("dqn",),
    ),
    Preset(
        "CartPole",
        r"CartPole-v\d",
        100_000,
        {
            "n_envs": 8,
            "n_steps": 32,
            "n_epochs": 20,
            "gae_lambda": 0.9,
            "learning_rate": [1e-3, 5e-5],
            "clip_range": [0.2, 0.02],
        },
    ),
    Preset("Pendulum", r"Pendulum-v\d", 300_000, {"gamma": 0.95, "learning_rate": [1e-3, 1e-4]}),
    Preset(
        "LunarLander",
        r"LunarLander(Continuous)?-v\d",
        1_000_000,
        {"n_steps": 256, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01, "learning_rate": [1e-3, 5e-5]},
    ),
    Preset(
        "MuJoCo",
        r"(Hopper|Walker2d|HalfCheetah|Ant|Humanoid)-v\d",
        1_000_000,
        {"n_steps": 256, "gamma": 0.995, "learning_rate": [1e-3, 2e-5]},
    ),
    # At 20 Hz a policy learns from a third of the steps. At 60 Hz it then has time in hand, and rarely crashes.
    Preset(
        "racer",
        _RACER,
        2_000_000,
        {**_RACING, "n_steps": 32, "gamma": 0.99, "gae_lambda": 0.9},
        training_kwargs={**_PRACTICE, "max_steps": 200, "action_repeat": 3, "randomization": 0.26},
        evaluation_kwargs={**_ONE_LAP, "action_repeat": 1, "randomization": 0.2},
        suits=_may_hold_actions,
    ),
    Preset(
        "fixed-rate racer",
        _RACER,
        5_000_000,
        {**_RACING, "n_steps": 64, "gamma": 0.997},
        training_kwargs={**_PRACTICE, "max_steps": 600},
        evaluation_kwargs=_ONE_LAP,
    ),
    Preset(
        "tile rays",
        r"corral/Tiles-v\d",
        10_000_000,
        {
            "n_envs": 128,
            "n_steps": 64,
            "batch_size": 512,
            "n_epochs": 3,
            "gamma": 0.98,
            "ent_coef": 0.01,
            "learning_rate": [1e-3, 1e-4],
            **_TILE_EVALUATION,
        },
        suits=lambda config: _argument(config, "obs") == "rays",
    ),
    Preset(
        "tile pixels",
        r"corral/Tiles-v\d",
        1_000_000,
        {
            "memory": "lstm",
            "critic_memory": "shared",
            "n_envs": 32,
            "n_steps": 32,
            "n_epochs": 2,
            "gamma": 0.97,
            "gae_lambda": 0.9,
            "normalize_images": True,
            "clip_obs": 5,
            "learning_rate": [7e-4, 1e-4],
            **_TILE_EVALUATION,
        },
    ),
    Preset(
        "Atari",
        _ATARI,
        10_000_000,
        {
            "frame_stack": 4,
            "normalize": False,
            "normalize_images": True,
            "clip_obs": 5,
            "n_steps": 64,
            "learning_rate": [4e-4, 5e-5],
            "clip_range": 0.1,
            "ent_coef": 0.02,
            "vf_coef": 1.0,
            "eval_deterministic": False,
        },
        on_cuda={"encoder": "nature"},
    ),
    Preset(
        "Procgen",
        r"envpool:\w+(Easy|Hard|Extreme|Memory)-v\d",
        25_000_000,
        {
            "encoder": "impala",
            "n_envs": 64,
            "n_steps": 64,
            "batch_size": 256,
            "n_epochs": 2,
            "normalize": "reward",
            "clip_range_vf": 0.2,
            "eval_deterministic": False,
            "eval_episodes": 64,
        },
        on_cuda={"n_steps": 256, "batch_size": 2048, "n_epochs": 3, "gamma": 0.999},
    ),
)


def preset_for(config: Config) -> Preset:
    name = config.env if config.preset and isinstance(config.env, str) else ""
    if is_remote(name) and asks_for_tile_game(config.env_kwargs):
        name = "corral/Tiles-v0"
    return next((preset for preset in PRESETS if preset.fits(name, config)), _ANY_ENV)


def default_env_count(given: Config) -> int:
    return default_count(
        given.env, int({**_BY_ALGORITHM.get(given.algo, _VECTORS), **preset_for(given).settings}["n_envs"])
    )


def with_defaults(given: Config, n_envs: int, images: bool, continuous: bool, on_cuda: bool) -> Config:
    """The whole config, now that the envs are open. `images` says whether the policy will see any."""
    defaults: dict[str, Any] = dict(_BY_ALGORITHM.get(given.algo, _VECTORS))
    if given.off_policy:
        defaults |= {"log_std_init": -3} if given.use_sde else {}
        defaults |= {"n_steps": 1} if given.hindsight != "none" else {}
    else:
        defaults |= _CONTINUOUS if continuous else {}
        defaults |= _MEMORY if given.memory != "none" else {}
    defaults |= _IMAGES_BY_ALGORITHM.get(given.algo, _IMAGES) if images and given.encoder != "mlp" else {}
    defaults |= preset_for(given).settings
    defaults |= preset_for(given).on_cuda if on_cuda else {}
    # With fewer envs than planned, each runs for longer.
    defaults["n_steps"] *= max(1, defaults["n_envs"] // n_envs)
    defaults |= _A2C if given.algo == "a2c" else {}
    values = {**defaults, **given.given(), "n_envs": n_envs}
    if given.algo == "a2c" and "batch_size" not in given.model_fields_set:
        values["batch_size"] = n_envs * values["n_steps"]
    return Config.parse(values)


def with_replaced_normalizers(config: Config, replaced: Replaced, images: bool) -> Config:
    """A whole config that also does the work of the env's normalisers, even if `normalize` was turned off for them."""
    if not (replaced.observations or replaced.rewards):
        return config
    parts = config.normalizes_observations or replaced.observations, config.normalizes_rewards or replaced.rewards
    values = config.given() | {"normalize": {(True, False): "obs", (False, True): "reward"}.get(parts, True)}
    if images and replaced.observations:
        values["normalize_images"] = True
    return Config.parse(replaced.limits | values)


def sequence_length(config: Config) -> int:
    """How many steps a memory is trained through; 1 without one."""
    if config.memory == "none":
        return 1
    if config.sequence_length is None:
        longest = min(config.n_steps, config.batch_size)
        length = next(length for length in range(longest, 0, -1) if config.n_steps % length == 0)
        if length < min(longest, 8):
            notice(f"The memory learns through only {length} step(s). Choose an n_steps with larger divisors.")
        return length
    if config.n_steps % config.sequence_length or config.sequence_length > config.batch_size:
        raise InputError(
            f"sequence_length={config.sequence_length} must divide n_steps={config.n_steps} "
            f"and fit into batch_size={config.batch_size}."
        )
    return config.sequence_length
