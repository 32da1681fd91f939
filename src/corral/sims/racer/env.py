"""`corral/Racer-v0` as a Gymnasium vector env, and as a single env."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from corral.core.errors import InputError, suggestion
from corral.core.spaces import Array
from corral.envs.engine.buffers import StepBuffers
from corral.sims.arguments import checked_render_mode, checked_seed, whole
from corral.sims.racer.car_batch import CarBatch
from corral.sims.racer.level_space import MAX_CIRCUITS, Circuits, track_of, varied_circuit
from corral.sims.racer.packed_maps import Centerlines, Maps, open_tracks
from corral.sims.racer.records import REPORTED_STATE
from corral.sims.racer.settings import TICKS_PER_SECOND, RacerSettings
from corral.sims.racer.tracks import Track
from corral.sims.racer.tracks.curves import Direction
from corral.sims.vector_env import BuiltInVectorEnv, Info, Seed, with_masks

MAX_CARS = 2**20
_OPTIONS = ("pose", "reset_mask")


class _Racer:
    """What the single env and the vector env have in common."""

    _cars: CarBatch
    render_mode: str | None
    level_space = Circuits()  # what `corral evolve` draws and mutates levels with

    @property
    def settings(self) -> RacerSettings:
        return self._cars.settings

    @property
    def tracks(self) -> tuple[Track, ...]:
        """One track for each map. `info["map"]` says which of them a car is on."""
        return self._cars.tracks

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
        circuits: int = 0,
        centerline: Centerlines = None,
        direction: Direction | None = None,
        free_thresh: float | None = None,
    ) -> None:
        """Change maps. Unless a reset comes first, the next step truncates every episode on the old ones."""
        self._cars.change_tracks(tracks_for(map, circuits, centerline, direction, free_thresh))

    def get_state(self) -> dict[str, Array]:
        """A copy of all that later steps depend on, random streams included."""
        return self._cars.get_state()

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._cars.set_state(state)

    def _set_actions(self, actions: Any, shape: tuple[int, ...]) -> None:
        values = finite_array(actions, "action")
        if values.shape != shape:
            raise InputError(f"The racer takes actions of shape {shape}, not {values.shape}.")
        self._cars.buffers.actions[0][:] = values

    def _frames(self, rows: Iterable[int]) -> list[Array]:
        return self._cars.render(list(rows))

    def _load_level(self, rows: Sequence[int], /, level: Mapping[str, Any]) -> None:
        self._cars.give_track(rows, track_of(level))

    def _reset(self, seeds: Sequence[int | None], mask: Array, options: Mapping[str, Any] | None) -> list[Array]:
        options, count = options or {}, self._cars.count
        for name in options.keys() - set(_OPTIONS):  # a wrapper may pass on options of its own
            if hint := suggestion(str(name), _OPTIONS):
                raise InputError(f"The racer has no reset option {name!r}.{hint}")
        if "pose" not in options:
            return self._cars.reset(seeds, mask)
        poses = finite_array(options["pose"], "pose")
        if poses.shape not in ((3,), (count, 3)):
            raise InputError(f"pose must be x, y and heading, for all cars or for each, not {poses.shape}.")
        self._cars.reset(seeds, mask)
        return self._cars.place(np.broadcast_to(poses, (count, 3)), mask)


class RacerVectorEnv(_Racer, BuiltInVectorEnv):
    """Many cars, each alone on its track.

    Args:
        num_envs: The number of cars.
        map: A ROS map's YAML file, the seed of a generated circuit, a `Track`, or a list of these to draw from.
        circuits: Without a `map`, how many generated circuits of varied shapes to draw from.
        centerline: A CSV of the line to follow, or one for each map. By default the line is found from the walls.
        direction: Clockwise or anticlockwise.
        free_thresh: Replaces the value in the map's YAML file.
        render_mode: `rgb_array` or None.
        settings: The fields of `RacerSettings`.
    """

    def __init__(
        self,
        num_envs: int = 1,
        map: Maps = None,
        *,
        circuits: int = 0,
        centerline: Centerlines = None,
        direction: Direction | None = None,
        free_thresh: float | None = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self.num_envs, self.render_mode = whole(num_envs, "num_envs", 1, MAX_CARS), checked_render_mode(render_mode)
        parsed, tracks = RacerSettings.parse(settings), tracks_for(map, circuits, centerline, direction, free_thresh)
        self._cars = CarBatch(self.num_envs, tracks, parsed, autoreset=True, trails=render_mode is not None)
        self._declare(self._cars.observation_space, self._cars.action_space, metadata_for(parsed))

    def reset(self, *, seed: Seed = None, options: Info | None = None) -> tuple[Array, Info]:
        """The options are `reset_mask` and `pose`."""
        observations = self._cars.layout.unflatten(self._reset(*self._seeds_and_mask(seed, options), options))
        return observations, _batch_info(self._cars.cars, np.ones(self.num_envs, bool))

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, Info]:
        cars, buffers, final_info = self._cars, self._cars.buffers, None
        self._set_actions(actions, (self.num_envs, 2))
        if (metrics := cars.step(buffers)) is not None:
            ended = buffers.terminated | buffers.truncated
            final_info = _batch_info(cars.finished, ended)
            final_info |= with_masks({"episode_metrics": with_masks(metrics, ended)}, ended)
        return self._outcome(buffers, _batch_info(cars.cars, buffers.valid), final_info)

    def step_into(self, buffers: StepBuffers) -> dict[str, Array] | None:
        """Step in place, with no infos. If any episode ended, return the metrics, NaN for the other cars.

        Actions are not checked: a NaN counts as 0.
        """
        return self._cars.step(buffers)

    def get_envs_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        raise AttributeError(f"The racer has no {name!r}.{suggestion(name, [*dir(self), 'load_level'])}")

    def set_envs_attr(self, indices: Sequence[int], name: str, values: Sequence[Any]) -> None:
        raise InputError(f"The racer has no {name!r} to set. Its settings are fixed when it is made.")

    def close_extras(self, **_: Any) -> None:
        if hasattr(self, "_cars"):  # Gymnasium also closes an env whose constructor raised
            self._cars.close()


class RacerEnv(_Racer, gymnasium.Env[Any, Array]):
    """One car. With the same seed and actions, it drives exactly as a car of the vector env does.

    It takes the arguments of `RacerVectorEnv`, except `num_envs`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": TICKS_PER_SECOND}

    def __init__(
        self,
        map: Maps = None,
        *,
        circuits: int = 0,
        centerline: Centerlines = None,
        direction: Direction | None = None,
        free_thresh: float | None = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self.render_mode = checked_render_mode(render_mode)
        parsed, tracks = RacerSettings.parse(settings), tracks_for(map, circuits, centerline, direction, free_thresh)
        self.metadata = metadata_for(parsed)
        self._cars = CarBatch(1, tracks, parsed, autoreset=False, trails=render_mode is not None)
        self.observation_space, self.action_space = self._cars.observation_space, self._cars.action_space

    def load_level(self, level: Mapping[str, Any]) -> None:
        """Change to a circuit of `level_space`, as `load_map` changes to a map."""
        self._load_level([0], level)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        """`options["pose"]` starts the car at a given x, y and heading."""
        seed = checked_seed(seed)
        observations = self._reset([seed], np.ones(1, bool), options)
        super().reset(seed=seed)
        return self._observation(observations), self._info()

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        buffers = self._cars.buffers
        self._set_actions(action, (2,))
        metrics = self._cars.step(buffers)
        info = self._info()
        if metrics is not None:
            info["episode_metrics"] = {name: float(values[0]) for name, values in metrics.items()}
        observation, reward = self._observation(buffers.observations), float(buffers.rewards[0])
        return observation, reward, bool(buffers.terminated[0]), bool(buffers.truncated[0]), info

    def render(self) -> Any:
        return self._frames([0])[0] if self.render_mode else None

    def _observation(self, leaves: list[Array]) -> Any:
        return self._cars.layout.unflatten([leaf[0].copy() for leaf in leaves])

    def _info(self) -> Info:
        cars = self._cars.cars
        info = {"state": _states(cars)[0], "map": int(cars["map"][0]), "laps": int(cars["laps"][0])}
        if info["laps"]:
            info.update({name: float(cars[name][0]) for name in ("last_lap_time", "best_lap_time")})
        return info


def tracks_for(
    maps: Maps, circuits: int, centerline: Centerlines, direction: Direction | None, free_thresh: float | None
) -> tuple[Track, ...]:
    if (count := whole(circuits, "circuits", 0, MAX_CIRCUITS)) and maps is None:
        if centerline is not None:
            raise InputError("A centerline belongs to a map. Give that too, with map=.")
        maps = [varied_circuit(seed) for seed in range(count)]
    return open_tracks(maps, centerline, direction, free_thresh)


def _states(cars: Array) -> Array:
    """The reported fields come first in a car's record."""
    return np.ndarray((len(cars), len(REPORTED_STATE)), np.float64, cars, strides=(cars.itemsize, 8)).copy()


def _batch_info(cars: Array, present: Array) -> Info:
    info = with_masks({"state": _states(cars), "map": cars["map"].copy(), "laps": cars["laps"].copy()}, present)
    lap_times = {name: cars[name].copy() for name in ("last_lap_time", "best_lap_time")}
    return info | with_masks(lap_times, present & (info["laps"] > 0))


def finite_array(values: Any, name: str) -> Array:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"The racer's {name} must be an array of numbers, not {values!r:.60}.") from None
    if not np.isfinite(array).all():
        raise InputError(f"The racer was given NaN or infinity in its {name}.")
    return array


def metadata_for(settings: RacerSettings) -> Info:
    return {**RacerEnv.metadata, "render_fps": TICKS_PER_SECOND / settings.action_repeat}
