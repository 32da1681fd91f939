"""`corral/Racer-v0` as a Gymnasium vector env, and as a single env."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from corral.core.errors import InputError, suggestion
from corral.core.spaces import Array
from corral.sims.racer.atlas import Centerlines, Maps, open_tracks
from corral.sims.racer.fleet import Fleet
from corral.sims.racer.level_space import Circuits, track_of
from corral.sims.racer.records import REPORTED_STATE
from corral.sims.racer.settings import STEPS_PER_SECOND, RacerSettings
from corral.sims.racer.tracks import Track
from corral.sims.racer.tracks.curves import Direction
from corral.vector.buffers import StepBuffers

Info = dict[str, Any]

MAX_CARS = 2**20
_OPTIONS = ("pose", "reset_mask")


class _Racer:
    """What the single env and the vector env have in common."""

    _fleet: Fleet
    render_mode: str | None
    level_space = Circuits()  # what `corral evolve` draws and mutates levels with

    @property
    def settings(self) -> RacerSettings:
        return self._fleet.settings

    @property
    def tracks(self) -> tuple[Track, ...]:
        """One track for each map. `info["map"]` says which of them a car is on."""
        return self._fleet.tracks

    @property
    def centerline(self) -> Array:
        """The first map's centreline: (N, 2), in metres and in driving order."""
        return self.tracks[0].centerline.copy()

    @property
    def track_length(self) -> float:
        return self.tracks[0].length

    def load_map(
        self,
        map: Maps = None,
        *,
        centerline: Centerlines = None,
        direction: Direction | None = None,
        free_thresh: float | None = None,
    ) -> None:
        """Change maps. Unless a reset comes first, the next step truncates every episode on the old ones."""
        self._fleet.change_tracks(open_tracks(map, centerline, direction, free_thresh))

    def get_state(self) -> dict[str, Array]:
        """A copy of all that later steps depend on, random streams included."""
        return self._fleet.get_state()

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._fleet.set_state(state)

    def _set_actions(self, actions: Any, shape: tuple[int, ...]) -> None:
        values = _finite_array(actions, "action")
        if values.shape != shape:
            raise InputError(f"The racer takes actions of shape {shape}, not {values.shape}.")
        self._fleet.buffers.actions[0][:] = values

    def _reset(self, seeds: Sequence[int | None], options: Mapping[str, Any] | None) -> Array:
        options, count = options or {}, self._fleet.count
        for name in options.keys() - set(_OPTIONS):  # a wrapper may pass on options of its own
            if hint := suggestion(str(name), _OPTIONS):
                raise InputError(f"The racer has no reset option {name!r}.{hint}")
        mask = np.asarray(options.get("reset_mask", np.ones(count, bool)))
        if mask.shape != (count,) or mask.dtype != bool:
            raise InputError(f"reset_mask must be a boolean array of shape ({count},).")
        if len(seeds) != count or not all(seed is None or _is_whole(seed, 0) for seed in seeds):
            raise InputError(f"seed must be a whole number, 0 or more, or a list of {count} of them.")
        if "pose" not in options:
            return self._fleet.reset(seeds, mask)
        poses = _finite_array(options["pose"], "pose")
        if poses.shape not in ((3,), (count, 3)):
            raise InputError(f"pose must be x, y and heading, for all cars or for each, not {poses.shape}.")
        self._fleet.reset(seeds, mask)
        return self._fleet.place(np.broadcast_to(poses, (count, 3)), mask)


class RacerVectorEnv(_Racer, VectorEnv[Array, Array, Array]):
    """Many cars, each alone on its track. `settings` are the fields of `RacerSettings`."""

    def __init__(
        self,
        num_envs: int = 1,
        map: Maps = None,
        *,
        centerline: Centerlines = None,
        direction: Direction | None = None,
        free_thresh: float | None = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        if not _is_whole(num_envs, 1) or num_envs > MAX_CARS:
            raise InputError(f"num_envs must be a whole number from 1 to {MAX_CARS:,}, not {num_envs!r}.")
        self.num_envs, self.render_mode = int(num_envs), _checked_render_mode(render_mode)
        self.metadata = {**RacerEnv.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        parsed, tracks = RacerSettings.parse(settings), open_tracks(map, centerline, direction, free_thresh)
        self._fleet = Fleet(self.num_envs, tracks, parsed, autoreset=True, trails=render_mode is not None)
        self.single_observation_space = self._fleet.observation_space
        self.single_action_space = Box(-1, 1, (2,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[Array, Info]:
        """Car i gets `seed + i`, or the list's entry. The options are `reset_mask` and `pose`."""
        if isinstance(seed, Iterable):
            seeds = list(seed)
        else:
            seeds = [seed + index if seed is not None else None for index in range(self.num_envs)]
        return self._reset(seeds, options), _batch_info(self._fleet.cars, np.ones(self.num_envs, bool))

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, Info]:
        fleet, buffers = self._fleet, self._fleet.buffers
        self._set_actions(actions, (self.num_envs, 2))
        metrics = fleet.step(buffers)
        info = _batch_info(fleet.cars, buffers.valid)
        if metrics is not None:
            ended = buffers.terminated | buffers.truncated
            final_observations = np.full(self.num_envs, None, object)
            for index in np.flatnonzero(ended):
                final_observations[index] = buffers.final_observations[0][index].copy()
            metrics.update({f"_{name}": ended.copy() for name in metrics})
            final = _batch_info(fleet.finished, ended)
            final.update(episode_metrics=metrics, _episode_metrics=ended.copy())
            info.update(final_obs=final_observations, _final_obs=ended.copy())
            info.update(final_info=final, _final_info=ended)
        observations, rewards = buffers.observations[0].copy(), buffers.rewards.copy()
        return observations, rewards, buffers.terminated.copy(), buffers.truncated.copy(), info

    def step_into(self, buffers: StepBuffers) -> dict[str, Array] | None:
        """Step in place, with no infos. If any episode ended, return the metrics, NaN for the other cars.

        Actions are not checked: a NaN counts as 0.
        """
        return self._fleet.step(buffers)

    def call_envs(self, indices: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Through this, the engine's `call("load_level", level, indices=...)` reaches some of the cars."""
        if name != "load_level":
            return self.get_envs_attr(indices, name)
        self._fleet.give_track(indices, track_of(*args, **kwargs))
        return [None] * len(indices)

    def get_envs_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        raise AttributeError(f"The racer has no {name!r}.{suggestion(name, [*dir(self), 'load_level'])}")

    def set_envs_attr(self, indices: Sequence[int], name: str, values: Sequence[Any]) -> None:
        raise InputError(f"The racer has no {name!r} to set. Its settings are fixed when it is made.")

    def render(self) -> tuple[Any, ...] | None:
        return tuple(self.render_envs(range(self.num_envs))) if self.render_mode else None

    def render_envs(self, indices: Iterable[int]) -> list[Array]:
        """An RGB frame for each of these cars."""
        if self.render_mode is None:
            raise InputError('To render the racer, make it with render_mode="rgb_array".')
        return self._fleet.render(list(indices))

    def close_extras(self, **_: Any) -> None:
        if hasattr(self, "_fleet"):  # Gymnasium also closes an env whose constructor raised
            self._fleet.close()


class RacerEnv(_Racer, gymnasium.Env[Array, Array]):
    """One car. With the same seed and actions, it drives exactly as a car of the vector env does."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": STEPS_PER_SECOND}

    def __init__(
        self,
        map: Maps = None,
        *,
        centerline: Centerlines = None,
        direction: Direction | None = None,
        free_thresh: float | None = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self.render_mode = _checked_render_mode(render_mode)
        parsed, tracks = RacerSettings.parse(settings), open_tracks(map, centerline, direction, free_thresh)
        self._fleet = Fleet(1, tracks, parsed, autoreset=False, trails=render_mode is not None)
        self.observation_space = self._fleet.observation_space
        self.action_space = Box(-1, 1, (2,), np.float32)

    def load_level(self, level: Mapping[str, Any]) -> None:
        """Change to a circuit of `level_space`, as `load_map` changes to a map."""
        self._fleet.give_track([0], track_of(level))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        """`options["pose"]` starts the car at a given x, y and heading."""
        observations = self._reset([seed], options)
        super().reset(seed=None if seed is None else int(seed))
        return observations[0], self._info()

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        buffers = self._fleet.buffers
        self._set_actions(action, (2,))
        metrics = self._fleet.step(buffers)
        info = self._info()
        if metrics is not None:
            info["episode_metrics"] = {name: float(values[0]) for name, values in metrics.items()}
        observation, reward = buffers.observations[0][0].copy(), float(buffers.rewards[0])
        return observation, reward, bool(buffers.terminated[0]), bool(buffers.truncated[0]), info

    def render(self) -> Any:
        return self._fleet.render([0])[0] if self.render_mode else None

    def _info(self) -> Info:
        cars = self._fleet.cars
        info = {"state": _states(cars)[0], "map": int(cars["map"][0]), "laps": int(cars["laps"][0])}
        if info["laps"]:
            info.update({name: float(cars[name][0]) for name in ("last_lap_time", "best_lap_time")})
        return info


def _states(cars: Array) -> Array:
    """The reported fields come first in a car's record."""
    return np.ndarray((len(cars), len(REPORTED_STATE)), np.float64, cars, strides=(cars.itemsize, 8)).copy()


def _batch_info(cars: Array, present: Array) -> Info:
    info = {"state": _states(cars), "map": cars["map"].copy(), "laps": cars["laps"].copy()}
    info.update(_state=present.copy(), _map=present.copy(), _laps=present.copy())
    lapped = present & (info["laps"] > 0)
    info.update(last_lap_time=cars["last_lap_time"].copy(), _last_lap_time=lapped)
    info.update(best_lap_time=cars["best_lap_time"].copy(), _best_lap_time=lapped.copy())
    return info


def _finite_array(values: Any, name: str) -> Array:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"The racer's {name} must be an array of numbers, not {values!r:.60}.") from None
    if not np.isfinite(array).all():
        raise InputError(f"The racer was given NaN or infinity in its {name}.")
    return array


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= least


def _checked_render_mode(mode: str | None) -> str | None:
    if mode not in (None, "rgb_array"):
        hint = suggestion(str(mode), ["rgb_array"])
        raise InputError(f"The racer's render_mode is 'rgb_array' or None, not {mode!r}.{hint}")
    return mode
