"""The tile world, served with the Unity game's settings and names, but within the protocol."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.envs.engine.envs import Envs
from corral.integrations.dm_env_rpc.client import tile_game as game
from corral.integrations.dm_env_rpc.client.env import INTERRUPTED, REWARD, RUNNING
from corral.integrations.dm_env_rpc.client.served_spaces import encode_spaces
from corral.integrations.dm_env_rpc.client.tile_settings import FOODS, MAP, MAX_STEPS, STARTS
from corral.integrations.dm_env_rpc.server.fields import Field, one_number
from corral.integrations.dm_env_rpc.server.world import World
from corral.sims.tiles import Level
from corral.sims.tiles.encodings import table_index
from corral.sims.tiles.moving import STAND
from corral.sims.tiles.plans import make_plan
from corral.sims.tiles.settings import TilesSettings


class TileWorld(World):
    """`env_kwargs` are a world's defaults, which a client's settings replace."""

    seed_setting = "episode_seed"  # the game calls its map `seed`

    def __init__(self, open_envs: Callable[[dict[str, Any]], Envs], env_kwargs: Mapping[str, Any], draws: bool) -> None:
        kwargs = dict(env_kwargs)
        self._table = kwargs.pop("tile_table", "fastwfc")
        table_index(self._table)
        self._level_arguments = {
            "level": kwargs.pop("level", "random"),
            **{x: kwargs.pop(x, None) for x in ("starts", "foods")},
        }
        self._settings = settings = TilesSettings.from_arguments(kwargs)
        if settings.agents > 1:
            raise InputError(f"A served world has one agent, so it cannot have agents={settings.agents}.")
        self._arguments_before_join = self._level_arguments
        self._steps, self._limit = 0, settings.max_steps
        # The limit comes with each agent, so it is counted here.
        kwargs = settings.model_dump() | self._level_arguments | {"jump": True, "max_steps": game.NO_LIMIT}
        super().__init__(open_envs, kwargs, draws)

    def _fields(self) -> tuple[list[Field], list[Field]]:
        move = Field(game.MOVE, spaces.Box(0, game.MOVES - 1, (1,), np.int8))
        move.idle = np.array([STAND])
        side = self._settings.resolution
        if self._settings.obs == "pixels":
            view = Field(game.IMAGE, spaces.Box(0, 255, (side, side, 4), np.uint8))
        else:
            view = Field(game.RAYS, self.envs.observation_layout.leaves[0].space)
        flags = Field(REWARD, spaces.Box(0, 1, ())), Field(game.DONE, spaces.Box(0, 1, (), np.int8))
        return [move, Field(game.JUMP, spaces.Box(0, 1, (1,), np.int8))], [view, *flags]

    def spaces(self) -> bytes:
        return encode_spaces({})  # the tensors have the game's shapes, not the env's

    def _observed(self) -> list[Any]:
        (view,) = self._latest_observations
        if self._settings.obs == "pixels":  # the bottom row comes first, as the game's clients expect
            view = np.dstack([view[::-1], np.full(view.shape[:2], 255, np.uint8)])
        return [view, self._reward, self._state != RUNNING]

    def _act(self, actions: list[Array]) -> None:
        super()._act([np.concatenate(actions)])

    def _setting_names(self, request: str) -> tuple[str, ...]:
        own = (STARTS, FOODS, MAX_STEPS) if request in ("join_world", "reset") else (MAP,)
        return *own, self.seed_setting

    def _apply(self, request: str, settings: Mapping[str, Array]) -> None:
        arguments, limit = self._level_arguments, self._limit
        if request == "join_world":  # the game ignores a limit in Reset
            arguments, limit = self._arguments_before_join, self._settings.max_steps
            if MAX_STEPS in settings:
                limit = one_number(settings[MAX_STEPS], MAX_STEPS, 1)
        if MAP in settings:
            arguments = {"level": Level.from_tensor(settings[MAP], self._table), "starts": None, "foods": None}
        for argument, name in (("starts", STARTS), ("foods", FOODS)):
            if name in settings:
                arguments = arguments | {argument: np.unique(settings[name])}
        if arguments is not self._level_arguments:
            # Checking here refuses the request. The same error from inside the env would count as a crash.
            make_plan(size=self._settings.size, level_id=None, **arguments)
            self.envs.call("load_level", **arguments)
            self._at_start = False
        self._level_arguments, self._limit = arguments, limit
        if MAP in settings:
            self._arguments_before_join = arguments

    def _start_episode(self) -> None:
        super()._start_episode()
        self._steps = 0

    def _advance(self, actions: list[Array]) -> None:
        super()._advance(actions)
        self._steps += 1
        if self._state == RUNNING and self._steps >= self._limit:
            self._state = INTERRUPTED
