"""`corral/Tiles-v0` as a Gymnasium vector env, and as a single env."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from corral.core.errors import InputError, suggestion
from corral.core.spaces import Array
from corral.envs.engine.buffers import StepBuffers
from corral.sims.arguments import checked_render_mode, checked_seed, whole
from corral.sims.tiles.level import Level
from corral.sims.tiles.level_space import Terrains
from corral.sims.tiles.moving import MOVES, STAND
from corral.sims.tiles.plans import Cells, LevelLike, make_plan
from corral.sims.tiles.records import NO_ID, POSE
from corral.sims.tiles.settings import STEPS_PER_SECOND, TilesSettings
from corral.sims.tiles.worlds import Worlds
from corral.sims.vector_env import BuiltInVectorEnv, Info, Seed, with_masks

MAX_ENVS = 2**16
MAX_PIXELS = 2**29  # in one batch of observations
_ROUND_STEPS = 768  # a level takes as long to make and load as some forty steps of training
_ATTRIBUTES = ("level", "level_id")


class _Tiles:
    """What the single env and the vector env have in common."""

    _worlds: Worlds
    render_mode: str | None

    def _open(self, count: int, level: LevelLike, starts: Cells, foods: Cells, given: Info, autoreset: bool) -> None:
        settings = TilesSettings.from_arguments(given)
        if settings.obs == "pixels" and count * settings.resolution**2 > MAX_PIXELS:
            raise InputError(f"{count:,} envs at resolution {settings.resolution} are over {MAX_PIXELS:,} pixels.")
        plan = make_plan(level, settings.size, starts, foods, None)
        self._worlds = Worlds(count, plan, settings, autoreset=autoreset)

    @property
    def settings(self) -> TilesSettings:
        return self._worlds.settings

    @property
    def level_space(self) -> Terrains:
        """What `corral evolve` draws and mutates levels with."""
        if self.settings.agents > 1:
            raise InputError("A curriculum gives each env a level of its own, so it needs agents=1.")
        return Terrains(self.settings.size, round_steps=_ROUND_STEPS)

    def get_state(self) -> dict[str, Array]:
        """A copy of all that later steps depend on, loaded levels and random streams included."""
        return self._worlds.get_state()

    def set_state(self, state: Mapping[str, Array]) -> None:
        self._worlds.set_state({name: np.asarray(value) for name, value in state.items()})

    def _load_level(
        self,
        rows: Iterable[int],
        /,
        level: LevelLike,
        *,
        starts: Cells = None,
        foods: Cells = None,
        level_id: int | None = None,
    ) -> None:
        """A level that is loaded for one agent is loaded for its whole world."""
        self._worlds.plan(rows, make_plan(level, self.settings.size, starts, foods, level_id))

    def _set_actions(self, actions: Any, shape: tuple[int, ...]) -> None:
        given = np.asarray(actions)
        if given.shape != shape or given.dtype.kind not in "iu":
            raise InputError(f"Actions must be integers of shape {shape}, not {given.dtype} of shape {given.shape}.")
        columns = given.reshape(self._worlds.count, -1)
        moves, jumps = columns[:, 0], columns[:, 1:]
        if moves.min() < STAND or moves.max() >= MOVES or (jumps.size and (jumps >> 1).any()):
            raise InputError(f"A move is 0 to 6, or -1 to stand still, and a jump is 0 or 1, not {actions!r:.60}.")
        self._worlds.buffers.actions[0][:] = given

    def _info(self) -> Info:
        worlds = self._worlds
        return {"pose": _poses(worlds.agents), "food": worlds.worlds["food"][worlds.world_of]}

    def _metrics(self, ended: Array) -> dict[str, Array]:
        """NaN for the rows that go on, and as the id of a level that was given none."""
        endings = self._worlds.endings
        names = ("is_success", "route_length", "route_ramps")
        metrics = {name: np.where(ended, endings["agent"][name], np.nan) for name in names}
        return metrics | {"level_id": np.where(ended & (endings["level_id"] != NO_ID), endings["level_id"], np.nan)}

    def _frames(self, rows: Iterable[int]) -> list[Array]:
        return [self._frame(row) for row in rows]

    def _frame(self, row: int) -> Array:
        from corral.sims.tiles.pictures import draw_frame

        worlds = self._worlds
        level, index = worlds.level(row), int(worlds.world_of[row])
        return draw_frame(
            level.tiles, worlds.worlds, index, worlds.agents[worlds.world_of == index], row % self.settings.agents
        )


class TilesVectorEnv(_Tiles, BuiltInVectorEnv):
    """One row for each agent.

    As with Gymnasium's vector envs, `call("load_level", ...)` and `get_attr("level")` reach those of `TilesEnv`.

    Args:
        num_envs: The number of rows, which is that of all agents.
        level: The level to play. By default each episode has a new one.
        starts: The cells in which an agent may start.
        foods: The cells in which the food may lie.
        render_mode: `rgb_array` or None.
        settings: The fields of `TilesSettings`.
    """

    def __init__(
        self,
        num_envs: int = 1,
        level: LevelLike = "random",
        *,
        starts: Cells = None,
        foods: Cells = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self.num_envs, self.render_mode = whole(num_envs, "num_envs", 1, MAX_ENVS), checked_render_mode(render_mode)
        self._open(self.num_envs, level, starts, foods, settings, autoreset=True)
        self._declare(
            self._worlds.observation_space, self._worlds.action_space, TilesEnv.metadata | {"holds_next_level": True}
        )

    def reset(self, *, seed: Seed = None, options: Info | None = None) -> tuple[Array, Info]:
        """The one option is `reset_mask`."""
        _check_options(options)
        observations = self._worlds.reset(*self._seeds_and_mask(seed, options))
        return observations, with_masks(self._info(), np.ones(self.num_envs, bool))

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, Info]:
        buffers, endings, final_info = self._worlds.buffers, self._worlds.endings, None
        self._set_actions(actions, buffers.actions[0].shape)
        if (metrics := self.step_into(buffers)) is not None:
            final = {
                "pose": _poses(endings["agent"]),
                "food": endings["food"].copy(),
                "is_success": metrics.pop("is_success") == 1,
                "episode_metrics": metrics | {f"_{name}": ~np.isnan(values) for name, values in metrics.items()},
            }
            final_info = with_masks(final, buffers.terminated | buffers.truncated)
        return self._outcome(buffers, with_masks(self._info(), buffers.valid), final_info)

    def step_into(self, buffers: StepBuffers) -> dict[str, Array] | None:
        """Step in place, with no infos. If any episode ended, return the metrics. An unknown move does nothing."""
        return self._metrics(buffers.terminated | buffers.truncated) if self._worlds.step(buffers) else None

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(self.call_envs(range(self.num_envs), name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return tuple(self.get_envs_attr(range(self.num_envs), name))

    def get_envs_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        if name not in _ATTRIBUTES:
            raise AttributeError(f"The tile world has no {name!r}.{suggestion(name, [*_ATTRIBUTES, 'load_level'])}")
        return [getattr(self._worlds, name)(index) for index in indices]

    def set_envs_attr(self, indices: Sequence[int], name: str, values: Sequence[Any]) -> None:
        raise InputError(f"The tile world's {name!r} cannot be set. call('load_level', ...) changes its level.")

    def close_extras(self, **_: Any) -> None:
        if hasattr(self, "_worlds"):  # Gymnasium also closes an env whose constructor raised
            self._worlds.close()


class TilesEnv(_Tiles, gymnasium.Env[Array, Any]):
    """One agent. With the same seed and actions, it plays exactly as a lone agent of the vector env does."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": STEPS_PER_SECOND}

    def __init__(
        self,
        level: LevelLike = "random",
        *,
        starts: Cells = None,
        foods: Cells = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        self.render_mode = checked_render_mode(render_mode)
        self._open(1, level, starts, foods, settings, autoreset=False)
        self.observation_space, self.action_space = self._worlds.observation_space, self._worlds.action_space

    @property
    def level(self) -> Level:
        """That of the episode under way."""
        return self._worlds.level(0)

    @property
    def level_id(self) -> int | None:
        return self._worlds.level_id(0)

    def load_level(
        self, level: LevelLike, *, starts: Cells = None, foods: Cells = None, level_id: int | None = None
    ) -> None:
        """Play this level from the next episode on. `level_id` comes back in the metrics of its episodes."""
        self._load_level([0], level, starts=starts, foods=foods, level_id=level_id)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        _check_options(options)
        super().reset(seed=checked_seed(seed))
        return self._worlds.reset([seed], np.ones(1, bool))[0], self._own_info()

    def step(self, action: Any) -> tuple[Array, float, bool, bool, Info]:
        buffers = self._worlds.buffers
        self._set_actions(action, buffers.actions[0].shape[1:])
        ended, info = self._worlds.step(buffers), self._own_info()
        if ended:
            metrics = {name: float(value) for name, (value,) in self._metrics(buffers.valid).items() if value == value}
            info.update(is_success=bool(metrics.pop("is_success")), episode_metrics=metrics)
        observation, reward = buffers.observations[0][0].copy(), float(buffers.rewards[0])
        return observation, reward, bool(buffers.terminated[0]), bool(buffers.truncated[0]), info

    def render(self) -> Any:
        return self._frame(0) if self.render_mode else None

    def _own_info(self) -> Info:
        info = self._info()
        return {"pose": info["pose"][0], "food": int(info["food"][0])}


def _poses(agents: Array) -> Array:
    return np.column_stack([agents[name] for name in POSE])


def _check_options(options: Info | None) -> None:
    """A wrapper may pass on options of its own, but these would be lost in silence."""
    for name in (options or {}).keys() & {"level", "starts", "foods"}:
        raise InputError(f"The tile world has no reset option {name!r}. Call load_level before the reset.")
