"""`corral/Race-v0` as a batch of races, in the joint form that `corral.envs.multi_agent.joint` describes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout
from corral.envs.engine.buffers import StepBuffers, allocate_buffers
from corral.envs.multi_agent.joint import ACTS, LENGTH, RETURN, REWARD, SUCCESS, TERMINATED, TRUNCATED, joint_spaces
from corral.sims.arguments import checked_render_mode, whole
from corral.sims.racer import racing
from corral.sims.racer.car_batch import CarBatch
from corral.sims.racer.env import MAX_CARS, finite_array, metadata_for, tracks_for
from corral.sims.racer.packed_maps import Centerlines, Maps
from corral.sims.racer.settings import RacerSettings
from corral.sims.racer.tracks import Track
from corral.sims.racer.tracks.curves import Direction
from corral.sims.vector_env import BuiltInVectorEnv, Info, Seed, with_masks

MOST_CARS = 8
RACE_DEFAULTS = {"obs": "lidar", "laps": 1, "max_stall_time": 5.0}


class _RaceBatch(CarBatch):
    """A race has a power of two of lanes, so that none spans two blocks. Those beyond its cars stay empty."""

    def __init__(self, races: int, size: int, tracks: tuple[Track, ...], settings: RacerSettings, trails: bool) -> None:
        self.lanes = 1 << (size - 1).bit_length()
        super().__init__(races * self.lanes, tracks, settings, autoreset=True, trails=trails, rivals=size - 1)
        self.standings, self.final_standings = np.zeros((2, self.count), racing.STANDING)
        self._kernel, self._more_arguments = racing.run, (self.standings, self.final_standings, self.lanes)


class RaceVectorEnv(BuiltInVectorEnv):
    """It takes the arguments of `RacerVectorEnv`, and `cars`, the number in each race."""

    def __init__(
        self,
        num_envs: int = 1,
        map: Maps = None,
        *,
        cars: int = 2,
        circuits: int = 0,
        centerline: Centerlines = None,
        direction: Direction | None = None,
        free_thresh: float | None = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self.num_envs, size = whole(num_envs, "num_envs", 1, MAX_CARS // MOST_CARS), whole(cars, "cars", 2, MOST_CARS)
        self.render_mode, self.settings = (
            checked_render_mode(render_mode),
            RacerSettings.parse(RACE_DEFAULTS | settings),
        )
        if self.settings.obstacles or self.settings.opponents:
            raise InputError("A race has neither obstacles nor scripted opponents. For more cars, give cars=N.")
        self.tracks = tracks_for(map, circuits, centerline, direction, free_thresh)
        self._batch = batch = _RaceBatch(self.num_envs, size, self.tracks, self.settings, render_mode is not None)
        self.agents = [f"car_{number}" for number in range(size)]
        observed, acted = joint_spaces([batch.observation_space] * size, [batch.action_space] * size)
        self._declare(observed, acted, metadata_for(self.settings) | {"joint_agents": self.agents, "is_opposed": True})
        self._buffers = self._checked = allocate_buffers(self._layout, Layout(acted), self.num_envs)
        self._returns = np.zeros((self.num_envs, size))

    def _by_race(self, rows: Array) -> Array:
        """A view of (races, cars, ...)."""
        return rows.reshape(self.num_envs, self._batch.lanes, *rows.shape[1:])[:, : len(self.agents)]

    def _spread(self, leaves: list[Array], targets: list[Array], races: Any = slice(None)) -> None:
        """From a row for each car, to the leaves of each agent."""
        for number, leaf in enumerate(map(self._by_race, leaves)):
            for car, target in enumerate(targets[number : -1 : len(leaves)]):
                target[races] = leaf[races, car]

    def reset(self, *, seed: Seed = None, options: Info | None = None) -> tuple[Any, Info]:
        (seeds, mask), batch, observations = (
            self._seeds_and_mask(seed, options),
            self._batch,
            self._buffers.observations,
        )
        by_lane = [one for one in seeds for _ in range(batch.lanes)]
        self._spread(batch.reset(by_lane, mask.repeat(batch.lanes)), observations)
        observations[-1][:], self._returns[mask] = 0, 0
        observations[-1][..., ACTS] = ~self._by_race(batch.standings["is_out"])
        return self._layout.unflatten([leaf.copy() for leaf in observations]), {}

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        values, buffers, final_info = finite_array(actions, "actions"), self._buffers, None
        if values.shape != (shape := (len(self.agents), self.num_envs, 2)):
            raise InputError(f"The races take actions of shape {shape}, not {values.shape}.")
        for buffer, own in zip(buffers.actions, values, strict=True):
            buffer[:] = own
        if (metrics := self.step_into(buffers)) is not None:
            is_over = buffers.terminated | buffers.truncated
            final_info = with_masks({"episode_metrics": with_masks(metrics, is_over)}, is_over)
        return self._outcome(buffers, {}, final_info)

    def step_into(self, buffers: StepBuffers) -> dict[str, Array] | None:
        if buffers is not self._checked:
            buffers.check_like(self._buffers)
            self._checked = buffers
        batch, own, status = self._batch, self._batch.buffers, buffers.observations[-1]
        for car, actions in enumerate(buffers.actions):
            self._by_race(own.actions[0])[:, car] = actions
        has_endings = batch.step(own) is not None
        self._spread(own.observations, buffers.observations)
        for column, rows in (REWARD, own.rewards), (TERMINATED, own.terminated), (TRUNCATED, own.truncated):
            status[..., column] = self._by_race(rows)
        status[..., ACTS] = ~self._by_race(batch.standings["is_out"])
        self._returns += status[..., REWARD]
        buffers.rewards[:] = status[..., REWARD].sum(axis=1) / len(self.agents)
        buffers.valid[:] = buffers.has_final[:] = True
        buffers.terminated[:] = buffers.truncated[:] = False
        return self._end_races(buffers, own.has_final[:: batch.lanes]) if has_endings else None

    def _end_races(self, buffers: StepBuffers, is_over: Array) -> dict[str, Array]:
        status, final_status = buffers.observations[-1], buffers.final_observations[-1]
        self._spread(self._batch.buffers.final_observations, buffers.final_observations, is_over)
        final_status[is_over] = status[is_over]
        final_status[is_over, :, ACTS] = status[is_over, :, :ACTS] = 0
        buffers.truncated[:] = is_over & final_status[..., TRUNCATED].any(axis=1)
        buffers.terminated[:] = is_over & ~buffers.truncated
        cars, standings = self._by_race(self._batch.finished), self._by_race(self._batch.final_standings)
        by_car = {
            RETURN: self._returns,
            SUCCESS: standings["has_won"],
            "contact": standings["had_contact"],
            "crashed": cars["crashed"],
            "lap_time": cars["first_lap_time"],
        }
        metrics = {LENGTH: np.where(is_over, cars["steps"].max(axis=1), np.nan)}
        for name, values in by_car.items():
            columns = np.where(is_over, values.T, np.nan)
            metrics |= {f"{agent}/{name}": column for agent, column in zip(self.agents, columns, strict=True)}
        self._returns[is_over] = 0
        return metrics

    def winners(self, is_over: bool) -> Array:
        """By race and car: who has won the race that is under way, or the one that was last over."""
        return self._by_race((self._batch.final_standings if is_over else self._batch.standings)["has_won"])

    def _frames(self, rows: Iterable[int]) -> list[Array]:
        """Each follows the first car that is still racing."""
        followed = self._by_race(self._batch.standings["is_out"]).argmin(axis=1)
        return self._batch.render([race * self._batch.lanes + followed[race] for race in rows])

    def _load_level(self, rows: Sequence[int], /, level: Any) -> None:
        raise InputError("A race has no levels.")

    def get_envs_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        raise AttributeError(f"A race has no {name!r}.")

    def close_extras(self, **_: Any) -> None:
        if hasattr(self, "_batch"):  # Gymnasium also closes an env whose constructor raised
            self._batch.close()
