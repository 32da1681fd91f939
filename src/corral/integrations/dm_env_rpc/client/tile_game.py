"""The profile for the Unity tile game, which also drives `corral serve corral/Tiles-v0`.

The game always says RUNNING, ends an episode with `done`, and cannot say whether time ran out. Its step counter
also runs on from one episode into the next. So it gets no limit that it could reach, and the client counts.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from gymnasium import spaces

from corral.core.errors import InputError, SimulatorError
from corral.core.spaces import Array
from corral.integrations.dm_env_rpc.client.env import (
    INTERRUPTED,
    REWARD,
    TERMINATED,
    Info,
    SessionEnv,
    read_number,
    read_slot,
)
from corral.integrations.dm_env_rpc.client.options import RemoteOptions
from corral.integrations.dm_env_rpc.client.session import Session
from corral.integrations.dm_env_rpc.client.tensors import write_tensor
from corral.integrations.dm_env_rpc.client.tile_settings import FOODS, MAP, MAX_STEPS, STARTS

if TYPE_CHECKING:
    from corral.integrations.dm_env_rpc.client.tile_levels import LevelSettings
    from corral.sims.tiles import Level
    from corral.sims.tiles.level_space import Terrains

MOVE, JUMP = "paddle", "jump"
IMAGE, RAYS, DONE = "RGBA_INTERLEAVED", "rays", "done"
MOVES = 7
NO_LIMIT = 2**30
_USUAL_LIMIT = 2000
_SIZE = 9


def is_tile_game(session: Session) -> bool:
    observations = set(session.observations.usable)
    return {MOVE, JUMP} <= set(session.actions.usable) and DONE in observations and bool({IMAGE, RAYS} & observations)


def prepare(options: RemoteOptions) -> tuple[RemoteOptions, "LevelSettings | None"]:
    """Options with the settings that the game requires, and the level in them."""
    from corral.integrations.dm_env_rpc.client.tile_levels import LevelSettings  # it brings in Numba

    options.refuse(("world",), "cannot go with the tile game, where one agent's ending ends everyone's episode")
    create, join, reset = (
        {**section, **_as_int32(section)} for section in (options.create, options.join, options.reset)
    )
    settings = None
    if MAP in create:
        options.refuse(("level",), f"and the create setting {MAP!r} both give the map. Keep one")
    if not (MAP in create and STARTS in join and FOODS in join):  # a map that comes with its lists goes unread
        level = np.asarray(create[MAP]["value"], object) if MAP in create else options.level
        settings = LevelSettings.of("flat" if level is None else level, options.tile_table)
        if settings.is_random:
            _refuse_cells(join | reset, "level='random'")
        create, join = settings.create | create, settings.join | join
    limit = join.get(MAX_STEPS, _USUAL_LIMIT)
    limit = limit.get("value") if isinstance(limit, Mapping) else limit
    if isinstance(limit, bool) or not isinstance(limit, int | np.integer) or limit < 1:
        raise InputError(f"The join setting {MAX_STEPS!r} must be a whole number of at least 1, not {limit!r}.")
    changes = {"create": create, "join": join | {MAX_STEPS: np.int64(NO_LIMIT)}, "reset": reset}
    steps = options.max_episode_steps or math.ceil(limit / options.action_repeat)
    return options.model_copy(update={**changes, "max_episode_steps": steps}), settings


def _refuse_cells(settings: Mapping[str, Any], beside: str) -> None:
    for name in (STARTS, FOODS):
        if name in settings:
            raise InputError(f"The setting {name!r} names the cells of one level, so it cannot go with {beside}.")


def _as_int32(section: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: section[name] for name in (MAP, STARTS, FOODS) if name in section}
    return {
        name: {"value": x.get("value") if isinstance(x, Mapping) else x, "dtype": "int32"} for name, x in given.items()
    }


class TileGameEnv(SessionEnv):
    """It has the spaces of `corral/Tiles-v0`, so a policy moves between the two."""

    def __init__(self, session: Session, options: RemoteOptions, settings: "LevelSettings | None") -> None:
        if not is_tile_game(session):
            raise InputError(f"The server is not the tile game, which has {MOVE}, {JUMP}, {IMAGE} and {DONE}.")
        offered = session.observations
        self._view = offered.slot(IMAGE if IMAGE in offered.usable else RAYS)
        fixed: tuple[str, ...] = ("actions", "reward", "picture")
        if options.observations != [self._view.name]:
            fixed += ("observations",)
        options.refuse(fixed, "is fixed for the tile game. To choose, set profile=none")
        self._reward, self._done = offered.slot(REWARD), offered.slot(DONE)
        self._move, self._jump = session.actions.slot(MOVE), session.actions.slot(JUMP)
        self._options = options
        self.action_space = spaces.MultiDiscrete([MOVES, 2]) if options.jump else spaces.Discrete(MOVES)
        shape, has_image = self._view.shape, self._view.name == IMAGE
        self._size = shape[1:] if shape[0] == 4 else shape[:2]  # the game says (4, 84, 84), and means (84, 84, 4)
        self.observation_space = (
            spaces.Box(0, 255, (*self._size, 3), np.uint8) if has_image else spaces.Box(-1, 1, shape)
        )
        self._latest: Array | None = None
        # The game numbers a new world by how many it has, so destroying an old one would make two share a name.
        session.destroys_after_failure = session.is_corral
        plan = [f"the Unity tile game's profile, with the {options.tile_table} tile table"]
        super().__init__(session, options, has_image, plan)
        self._level_settings = settings and self._checked(settings)
        self._next = settings if settings and settings.is_random else None

    @property
    def level(self) -> "Level | None":
        """The level of the episode under way, if this client chose it."""
        return self._level_settings.level if self._level_settings else None

    @property
    def level_id(self) -> int | None:
        return self._level_settings.level_id if self._level_settings else None

    @property
    def level_space(self) -> "Terrains":
        """What `corral evolve` draws and mutates levels with."""
        from corral.sims.tiles.level_space import Terrains

        return Terrains(_SIZE, self._options.tile_table)

    def load_level(self, level: Any, *, starts: Any = None, foods: Any = None, level_id: int | None = None) -> None:
        """Play this level from the next episode on. `level_id` comes back in the metrics of its episodes."""
        from corral.integrations.dm_env_rpc.client.tile_levels import LevelSettings

        _refuse_cells(self._options.reset, "load_level while it is a reset setting")
        self._next = self._checked(LevelSettings.of(level, self._options.tile_table, starts, foods, level_id))

    def _checked(self, settings: "LevelSettings") -> "LevelSettings":
        if settings.level.size != _SIZE and not self.session.is_corral:
            raise InputError(f"The Unity game's levels are {_SIZE} cells a side, not {settings.level.size}.")
        return settings

    def _before_episode(self) -> None:
        if settings := self._next:
            self._next = settings if settings.is_random else None
            self._level_settings = settings = settings.draw(self.np_random)
            options = self._options
            self.session.rebuild_world(options.create | settings.create, options.join | settings.join)
            self._running = False

    def _request(self, action: Any | None) -> Any:
        """With no actions the game starts a new episode, so a step always has both."""
        request = pb.EnvironmentRequest()
        request.step.requested_observations.extend(slot.uid for slot in (self._view, self._reward, self._done))
        if action is not None:
            move, jump = action if self._options.jump else (action, 0)
            write_tensor(request.step.actions[self._move.uid], np.array([move], np.int8))
            write_tensor(request.step.actions[self._jump.uid], np.array([jump], np.int8))
        return request

    def _outcome(self, reply: Any) -> tuple[float, bool, bool]:
        truncated = reply.state == INTERRUPTED
        terminated = not truncated and (reply.state == TERMINATED or read_number(reply, self._done) != 0)
        return read_number(reply, self._reward), terminated, truncated

    def _last_info(self, reward: float) -> Info:
        metrics = {} if self.level_id is None else {"level_id": self.level_id}
        return {"is_success": reward > 0, "episode_metrics": metrics}

    def _observe(self, reply: Any) -> Array:
        values = read_slot(reply, self._view, flat=True)
        if values.size != math.prod(self._view.shape):
            raise SimulatorError(f"The server's {self._view.name} has {values.size} values, not {self._view.shape}.")
        if self._view.name == RAYS:
            return values.copy()
        self._latest = values.reshape(*self._size, 4)[::-1, :, :3]  # the bottom row comes first
        return self._latest.copy()

    def render(self) -> Any:
        return None if self._latest is None else self._latest.copy()
