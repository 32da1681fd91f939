"""The cars of one env and their state. The single and the vector Gymnasium env both wrap this."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from corral.core.cores import available_cores
from corral.core.errors import InputError
from corral.core.spaces import Array, Layout
from corral.envs.engine.buffers import StepBuffers, allocate_buffers
from corral.sims.racer import stepping
from corral.sims.racer.boxes import BOX_SIZE
from corral.sims.racer.controls import action_space
from corral.sims.racer.lanes import WIDTH
from corral.sims.racer.lidar import beam_directions, new_fans
from corral.sims.racer.observation import columns_by_key, observation_space, row_space
from corral.sims.racer.obstacles import check_room
from corral.sims.racer.packed_maps import PackedMaps, pack_maps
from corral.sims.racer.records import CAR, FITTINGS, RANDOMIZED, pack_rules
from corral.sims.racer.settings import RacerSettings
from corral.sims.racer.tracks import Track
from corral.sims.rng import stream_from_seed
from corral.sims.thread_pool import ThreadPool

CARS_PER_THREAD = 48  # for fewer, waking a thread takes longer than the work
TRAIL_STEPS = 1200
_FIELDS: tuple[str, ...] = CAR.names or ()
_LAP_TIMES = ("first_lap_time", "last_lap_time", "best_lap_time")


class CarBatch:
    """Steps, resets and draws a batch of cars.

    Args:
        count: The number of cars.
        tracks: The tracks that each episode draws one of.
        settings: The car and the task.
        autoreset: Whether a car restarts in the step that ends its episode.
        trails: Whether to keep recent positions, which rendering needs.
        rivals: How many other cars each one meets, in a race.
    """

    _kernel: Any
    _more_arguments: tuple[Any, ...] = ()

    def __init__(
        self,
        count: int,
        tracks: tuple[Track, ...],
        settings: RacerSettings,
        *,
        autoreset: bool,
        trails: bool,
        rivals: int = 0,
    ) -> None:
        self.count, self.settings, self.tracks = count, settings, tracks
        self.observation_space, self.action_space = observation_space(settings), action_space(settings)
        self.layout = Layout(self.observation_space)
        self.buffers = self._new_buffers()
        # The kernel writes a car's observation as one row. With keys, that row is then copied into their buffers.
        self._rows = np.zeros((2, count, *row_space(settings).shape), np.float32) if self.layout.nested else None
        self.finished = np.zeros(count, CAR)  # each car as its last episode ended
        self._padded_cars = np.zeros(count + -count % WIDTH, CAR)
        for name in (*RANDOMIZED, *FITTINGS):
            self._padded_cars[name] = settings.highest(name) or 0
        self._delayed = np.zeros((count, settings.highest("action_delay"), 2), np.float32)
        self._boxes = np.zeros((count, settings.obstacles + settings.opponents + rivals, BOX_SIZE))
        self._trails = np.zeros((count, TRAIL_STEPS, 3), np.float32) if trails else None
        self._metrics = np.zeros((len(stepping.METRICS), count))
        self._rules = pack_rules(settings, autoreset)
        self._directions = beam_directions(settings)
        self._fans = new_fans(self._directions)
        self._maps = self._pack_maps(tracks)
        self._tracks_in_use = self._shared_tracks = tracks
        self._own_tracks: list[Track | None] = [None] * count
        self._choices = self._list_choices()
        self._checked_buffers: StepBuffers | None = None
        self._thread_pool = ThreadPool(min(available_cores(), count // CARS_PER_THREAD) - 1)
        self._kernel, self._started = stepping.run, False

    @property
    def cars(self) -> Array:
        return self._padded_cars[: self.count]

    def change_tracks(self, tracks: tuple[Track, ...]) -> None:
        """The new tracks come into use with the next full reset, or else at the end of the next step."""
        self._pack_maps(tracks)  # so that a track with no room for the car is refused now
        self.tracks = self._shared_tracks = tracks
        self._own_tracks = [None] * self.count

    def give_track(self, cars: Iterable[int], track: Track) -> None:
        """A track for these cars alone. It comes into use as those of `change_tracks` do."""
        for index in cars:
            self._own_tracks[index] = track
        own = dict.fromkeys(self._own_tracks)
        self.tracks = (*(self._shared_tracks if None in own else ()), *filter(None, own))

    def _list_choices(self) -> Array:
        """For each car, the first of the tracks that it draws from, and their count."""
        choices = {track: (index, 1) for index, track in enumerate(self.tracks)}
        shared = 0, len(self._shared_tracks)
        return np.array([choices[track] if track else shared for track in self._own_tracks], np.int64)

    def reset(self, seeds: Sequence[int | None], mask: Array) -> list[Array]:
        if not (self._started or mask.all()):
            raise ResetNeeded("Reset every car before resetting only some of them.")
        streams = self.cars["random_state"]
        for index, seed in enumerate(seeds):
            if mask[index] and (seed is not None or not self._started):
                streams[index] = stream_from_seed(seed)
        if mask.all():
            self._use_new_tracks()
        self._started = True
        return self.restart(mask)

    def restart(self, mask: Array, kind: int = stepping.RESET) -> list[Array]:
        """Restart the marked cars, and return the observations of all, as an array for each key."""
        buffers = self._new_buffers()
        buffers.truncated[:] = mask
        self._run(buffers, self._rules, kind)
        self._extend_trails()
        return buffers.observations

    def place(self, poses: Array, mask: Array) -> list[Array]:
        """Move freshly reset cars to the given x, y and heading, and return the observations of all."""
        for index in np.flatnonzero(mask):
            car, (x, y, heading) = self.cars[index], poses[index]
            line = self._tracks_in_use[car["map"]].centerline
            nearest = int(np.argmin(np.hypot(line[:, 0] - x, line[:, 1] - y)))
            area = self._maps.areas[car["map"]]
            line_x, line_y, line_heading = self._maps.points[area["first_point"] + nearest]
            beside = complex(x - line_x, y - line_y) * np.exp(-1j * line_heading)
            past = np.clip(beside.real, -area["spacing"], area["spacing"])
            car["x"], car["y"], car["heading"] = x, y, (heading + np.pi) % (2 * np.pi) - np.pi
            car["station"], car["offset"] = (nearest * area["spacing"] + past) % area["length"], beside.imag
        return self.restart(mask, stepping.SCATTER)

    def step(self, buffers: StepBuffers) -> dict[str, Array] | None:
        if buffers is not self._checked_buffers:
            self._check(buffers)
        if self.tracks is not self._tracks_in_use:
            return self._step_onto_new_tracks(buffers)
        endings = self._run(buffers, self._rules)
        if self._trails is not None:
            self._extend_trails()
        return self._episode_metrics() if endings else None

    def render(self, indices: Sequence[int]) -> list[Array]:
        from corral.sims.racer.rendering import draw_frame

        if not self._started or self._trails is None:
            raise ResetNeeded("Reset the racer before rendering it.")
        seen = self.layout.unflatten(self.restart(np.zeros(self.count, bool)))
        ranges = seen["scan"] if self.layout.nested else seen[:, : self.settings.beams]
        frames = []
        for index in indices:
            car = self.cars[index]
            steps = np.arange(max(0, car["steps"] + 1 - TRAIL_STEPS), car["steps"] + 1)
            trail, track = self._trails[index, steps % TRAIL_STEPS], self._tracks_in_use[car["map"]]
            frames.append(draw_frame(track, car, ranges[index], trail, self._boxes[index], self.settings))
        return frames

    def get_state(self) -> dict[str, Array]:
        if not self._started:
            raise ResetNeeded("Reset the racer before saving its state.")
        state = {name: self.cars[name].copy() for name in _FIELDS}
        state["delayed_actions"] = self._delayed.copy()
        if self._boxes.size:
            state["obstacles"] = self._boxes.copy()
        state["track_lengths"] = self._maps.areas["length"].copy()
        if self._trails is not None:
            state["trails"] = self._trails.copy()
        return state

    def set_state(self, state: Mapping[str, Array]) -> None:
        maps = self._pack_maps(self.tracks)
        state = {**self._fittings_for(state), **state}
        shapes = {**dict.fromkeys(_FIELDS, (self.count,)), "delayed_actions": self._delayed.shape}
        shapes |= {"obstacles": self._boxes.shape} if self._boxes.size else {}
        for name, shape in shapes.items():
            if name not in state or np.shape(state[name]) != shape:
                raise InputError(f"The state needs {name!r} with shape {shape}. Is it from another racer?")
            if name not in _LAP_TIMES and not np.isfinite(state[name]).all():
                raise InputError(f"The state's {name!r} is not finite.")
        lengths, saved_lengths = maps.areas["length"], state.get("track_lengths", ())
        if np.shape(saved_lengths) != lengths.shape or not np.allclose(saved_lengths, lengths):
            raise InputError("The state was saved on other maps than this racer has.")
        cars = np.zeros(self.count, CAR)
        for name in _FIELDS:
            cars[name] = state[name]
        in_range = (cars["map"] >= 0) & (cars["map"] < len(lengths)) & (cars["steps"] >= 0) & (cars["ticks"] >= 0)
        in_range &= (cars["action_delay"] >= 0) & (cars["action_delay"] <= self._delayed.shape[1])
        if not (in_range.all() and (cars["station"] == cars["station"].clip(0, lengths[cars["map"]])).all()):
            raise InputError("The state's 'map', 'steps', 'ticks', 'action_delay' or 'station' is out of range.")
        self._use_new_tracks()
        self.cars[:], self._delayed[:], self._started = cars, state["delayed_actions"], True
        if self._boxes.size:
            self._boxes[:] = state["obstacles"]
        if self._trails is not None:
            here = np.column_stack([cars["x"], cars["y"], cars["speed"]])[:, None]
            self._trails[:] = state["trails"] if np.shape(state.get("trails", ())) == self._trails.shape else here

    def _fittings_for(self, state: Mapping[str, Array]) -> dict[str, Array]:
        """Those of a state from format 1, in which all cars had the settings' own."""
        values = {name: self.settings.highest(name) for name in FITTINGS}
        on_the_axle = state.get("front_axle", np.zeros(self.count))
        return {name: on_the_axle if value is None else np.full(self.count, value) for name, value in values.items()}

    def close(self) -> None:
        self._thread_pool.close()

    def _run(self, buffers: StepBuffers, rules: Array, kind: int = stepping.STEP) -> int:
        # Each call has a new array, so that a thread which wakes late sees that its job is already done.
        job = np.zeros(stepping.JOB_SIZE, np.int64)
        job[stepping.KIND] = kind
        rows, final_rows = (*buffers.observations, *buffers.final_observations) if self._rows is None else self._rows
        arguments = (
            buffers.actions[0],
            rows,
            final_rows,
            buffers.rewards,
            buffers.terminated,
            buffers.truncated,
            buffers.valid,
            buffers.has_final,
            self._padded_cars,
            self.finished,
            self._delayed,
            self._boxes,
            self._metrics,
            rules,
            self._directions,
            self._choices,
            *self._maps,
            *self._more_arguments,
        )
        if kind == stepping.STEP:
            self._thread_pool.submit(self._kernel, job, lambda: new_fans(self._directions), arguments)
        endings: int = self._kernel(job, self._fans, *arguments)
        if self._rows is not None:
            for leaf, columns in enumerate(columns_by_key(self.settings).values()):
                buffers.observations[leaf][:] = rows[:, columns]
                if endings:
                    buffers.final_observations[leaf][:] = final_rows[:, columns]
        return endings

    def _step_onto_new_tracks(self, buffers: StepBuffers) -> dict[str, Array]:
        last_step = self._rules.copy()
        last_step["max_steps"], last_step["autoreset"] = 0, False
        self._run(buffers, last_step)
        metrics = self._episode_metrics()
        if self._rules["autoreset"][0]:
            self._use_new_tracks()
            for buffer, first in zip(buffers.observations, self.restart(np.ones(self.count, bool)), strict=True):
                buffer[:] = first
        return metrics

    def _use_new_tracks(self) -> None:
        if self.tracks is not self._tracks_in_use:
            self._maps, self._tracks_in_use = self._pack_maps(self.tracks), self.tracks
            self._choices = self._list_choices()
            self.cars["map"] = self.cars["station"] = 0

    def _pack_maps(self, tracks: tuple[Track, ...]) -> PackedMaps:
        for track in tracks:
            check_room(track, self.settings.obstacles)
        return pack_maps(tracks, self.settings.highest("body_length"), self.settings.highest("body_width"))

    def _new_buffers(self) -> StepBuffers:
        return allocate_buffers(self.layout, Layout(self.action_space), self.count)

    def _episode_metrics(self) -> dict[str, Array]:
        return dict(zip(stepping.METRICS, self._metrics.copy(), strict=True))

    def _extend_trails(self) -> None:
        if self._trails is not None:
            cars = self.cars
            here = np.column_stack([cars["x"], cars["y"], cars["speed"]])
            self._trails[np.arange(self.count), cars["steps"] % TRAIL_STEPS] = here

    def _check(self, buffers: StepBuffers) -> None:
        """The kernel checks no bounds, so each new set of buffers is checked once."""
        if not self._started:
            raise ResetNeeded("Reset the racer before stepping it.")
        buffers.check_like(self.buffers)
        self._checked_buffers = buffers
