"""EnvPool: `envpool:Id` names, Procgen's level ranges, and live pools."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from corral.core.cores import available_cores
from corral.core.errors import InputError, MissingExtraError, import_extra, suggestion
from corral.core.spaces import Array, set_spaces
from corral.envs.adapters.contract import Request
from corral.envs.adapters.env_pool_spaces import masked_choices, with_true_bounds
from corral.envs.adapters.foreign import descends_from

PREFIX = "envpool:"
_TRAINING_LEVELS = {0: 200, 1: 500}  # by distribution mode: Easy and Hard, as in the Procgen paper
_LEVEL_LIMIT = 2**31 - 1
_RENDER_ARGUMENTS = ("render_width", "render_height", "render_camera_id")
_PROCGEN_FRAMES_PER_SECOND = 15
_COPIED_ATTRIBUTES = ("_render_", "_gym_")  # attributes of a pool that its config lacks: how it renders, and its spaces


def is_pool_name(name: str) -> bool:
    return name.startswith(PREFIX)


def is_pool(env: Any) -> bool:
    return descends_from(env, "envpool", "EnvPoolMixin")


def on_training_levels(env: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments with which evaluation envs play the training levels, unless the user has asked for unseen ones."""
    return {"unseen_levels": False, **kwargs} if _is_procgen_name(env) else dict(kwargs)


def level_range_for(eval_env: Any, training_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The training arguments that a Procgen evaluation env needs in order to play only unseen levels."""
    level_range = {name: training_kwargs[name] for name in ("start_level", "num_levels") if name in training_kwargs}
    return level_range if level_range and _is_procgen_name(eval_env) else {}


def _is_procgen_name(env: Any) -> bool:
    return isinstance(env, str) and is_pool_name(env) and "start_level" in _default_config(env)


def _default_config(name: str) -> dict[str, Any]:
    envpool, task = import_extra("envpool", "envpool"), name.removeprefix(PREFIX)
    if task not in (tasks := envpool.list_all_envs()):
        raise InputError(f"EnvPool has no env {task!r}.{suggestion(task, tasks)}")
    try:
        return dict(envpool.make_spec(task).config._asdict())
    except ImportError as error:
        if "Qt" not in str(error):
            raise
        raise MissingExtraError(
            "Procgen needs Qt 5. Run: sudo apt install libqt5gui5 (Fedora: sudo dnf install qt5-qtbase-gui)"
        ) from None


def build_pool(request: Request) -> "EnvPoolAdapter":
    envpool, task = import_extra("envpool", "envpool"), request.name.removeprefix(PREFIX)
    defaults, kwargs, plan = _default_config(request.name), dict(request.kwargs), []
    is_procgen = "start_level" in defaults
    known = [*defaults, *_RENDER_ARGUMENTS, "from_pixels", *(["unseen_levels"] if is_procgen else [])]
    for key in kwargs.keys() - set(known):
        raise InputError(f"{request.name} takes no argument {key!r}.{suggestion(key, known)}")
    if is_procgen:
        plan.append(_choose_levels(kwargs, defaults["distribution_mode"], request.evaluation))
    if request.evaluation:
        kwargs |= {name: False for name in ("episodic_life", "reward_clip") if name in defaults}
    if "use_combined_action" in defaults:  # otherwise ViZDoom's buttons are unbounded floats, pressed unless exactly 0
        kwargs.setdefault("use_combined_action", True)
        _create_vizdoom_folder()
    kwargs.setdefault("num_threads", min(request.count, available_cores()))
    if "seed" not in kwargs:  # EnvPool's default would make every unseeded run the same
        kwargs.setdefault("env_seed", request.seeds or _random_seeds(np.random.default_rng(), request.count))
    kwargs |= {"num_envs": request.count, "render_mode": request.render_mode}
    try:
        pool = envpool.make_gymnasium(task, **kwargs)
    except (AssertionError, TypeError) as error:  # its own message lists C++ signatures
        raise InputError(f"{request.name} cannot take {request.kwargs}: check each value's type.") from error
    return EnvPoolAdapter(pool, plan, unused=True)


def _create_vizdoom_folder() -> None:
    """Each game creates this folder if it is missing. One that loses the race exits, and the pool waits for ever."""
    try:
        Path("_vizdoom").mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"ViZDoom needs a folder _vizdoom in the working folder: {error.strerror}.") from None


def _choose_levels(kwargs: dict[str, Any], mode: int, evaluation: bool) -> str:
    """The arguments name the training levels. Evaluation plays those that come after them."""
    start = kwargs.setdefault("start_level", 0)
    count = kwargs.setdefault("num_levels", _TRAINING_LEVELS.get(mode, 0))
    if not all(type(number) is int and 0 <= number < _LEVEL_LIMIT // 2 for number in (start, count)):
        raise InputError(f"start_level and num_levels are whole numbers from 0 to 1e9, not {start!r} and {count!r}.")
    if not isinstance(unseen := kwargs.pop("unseen_levels", True), bool):
        raise InputError(f"unseen_levels is true or false, not {unseen!r}.")
    if count == 0:
        return "Procgen: all levels"
    if evaluation and unseen:
        kwargs |= {"start_level": start + count, "num_levels": _LEVEL_LIMIT - start - count}
        return f"Procgen: unseen levels, from {start + count}"
    return f"Procgen: levels {start} to {start + count - 1}"


def _random_seeds(generator: np.random.Generator, count: int) -> list[int]:
    return [int(seed) for seed in generator.integers(2**31, size=count)]


class EnvPoolAdapter(VectorEnv):
    """A pool as a vector env. A pool is seeded only when it is built, so a seeded reset builds a new one.

    Args:
        pool: A synchronous pool from `envpool.make_gymnasium`.
        plan: Lines for the printed plan.
        unused: Whether the pool has never been reset, so that a reset with its own seeds can keep it.
    """

    def __init__(self, pool: Any, plan: list[str] | None = None, unused: bool = False) -> None:
        config = pool.config
        if not hasattr(type(pool), "single_observation_space"):
            raise InputError("Build the pool with envpool.make_gymnasium, or name it as envpool:Id.")
        if pool.is_async or config["max_num_players"] > 1:
            raise InputError("Corral steps a pool as a whole: it needs one player, and no batch_size.")
        self.pool, self.num_envs, self.render_mode = pool, len(pool), pool.render_mode
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # EnvPool's bounds are float64
            actions, self._to_pool_actions = masked_choices(pool.observation_space, with_true_bounds(pool.action_space))
            set_spaces(self, with_true_bounds(pool.observation_space), actions)
        self._unused = unused
        self._is_procgen = "start_level" in config
        self._tracks_raw_score = "reward_clip" in config and bool(
            config["episodic_life"] or config["reward_clip"]
        )  # Atari
        self._scores, self._ended = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        self.metadata = {
            "autoreset_mode": AutoresetMode.NEXT_STEP,
            "masked_reset": True,
            "reports_episodes": self._tracks_raw_score,
            "render_modes": ["rgb_array"],
            "plan": plan or [],
        }
        if self._is_procgen:
            self.metadata["render_fps"] = _PROCGEN_FRAMES_PER_SECOND

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        mask = options.pop("reset_mask", None)
        if options:
            raise InputError(f"EnvPool takes no reset options, but got {', '.join(options)}.")
        if mask is not None and not (mask.all() and seed is not None):
            return self._reset_rows(mask)
        if seed is not None:
            given = seed if isinstance(seed, list) else range(seed, seed + self.num_envs)
            super().reset(seed=next(one for one in given if one is not None))
            spare = _random_seeds(self.np_random, self.num_envs)
            self._rebuild_pool([other if one is None else one % 2**31 for one, other in zip(given, spare, strict=True)])
        self._unused = False
        self._scores[:] = self._ended[:] = 0
        observations, info = self.pool.reset()
        return observations, info

    def _rebuild_pool(self, seeds: list[int]) -> None:
        old = self.pool
        if not (self._unused and list(old.config["env_seed"]) == seeds):
            self.pool = type(old)(type(old.spec)(old.spec.config._replace(env_seed=seeds)))
            vars(self.pool).update(
                {key: value for key, value in vars(old).items() if key.startswith(_COPIED_ATTRIBUTES)}
            )

    def _reset_rows(self, mask: Array) -> tuple[Any, dict[str, Any]]:
        """EnvPool returns the chosen rows alone."""
        rows = mask.nonzero()[0].astype(np.int32)
        if self._tracks_raw_score and self._ended[mask].all():  # after a lost life, only a step plays on
            observations, *_, info = self.pool.step(np.zeros(len(rows), np.int32), rows)
        else:
            observations, info = self.pool.reset(rows)
            self._scores[mask] = 0
        self._ended[mask] = False

        def spread(part: Any) -> Any:
            if isinstance(part, dict):
                return {key: spread(value) for key, value in part.items()}
            whole = np.zeros((self.num_envs, *part.shape[1:]), part.dtype)
            whole[info["env_id"]] = part
            return whole

        return spread(observations), spread(info)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        actions = self._to_pool_actions(actions) if self._to_pool_actions else actions
        observations, rewards, terminated, truncated, info = self.pool.step(actions)
        ended = self._ended[:] = terminated | truncated
        if self._tracks_raw_score:
            self._scores += info["reward"]
            if (over := info["terminated"].astype(bool) | truncated).any():
                info["episode"], info["_episode"] = (
                    {"r": self._scores.copy(), "l": info["elapsed_step"]},
                    over,
                )
                self._scores[over] = 0
        if self._is_procgen and ended.any():
            info["is_success"], info["_is_success"] = info["prev_level_complete"].astype(bool), ended
        return observations, rewards, terminated, truncated, info

    def render(self) -> tuple[Any, ...]:
        return tuple(self.render_envs(list(range(self.num_envs))))

    def render_envs(self, indices: list[int]) -> list[Any]:
        return list(self.pool.render(indices))

    def close_extras(self, **kwargs: Any) -> None:
        vars(self).pop("pool", None)  # its threads end with the last reference
