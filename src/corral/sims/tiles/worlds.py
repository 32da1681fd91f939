"""The worlds of one env and their state. The single and the vector Gymnasium env both wrap this."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from corral.core.cores import available_cores
from corral.core.errors import InputError
from corral.core.spaces import Array, Layout
from corral.envs.engine.buffers import StepBuffers, allocate_buffers
from corral.sims.rng import stream_from_seed
from corral.sims.thread_pool import ThreadPool
from corral.sims.tiles import rays, stepping
from corral.sims.tiles.level import Level
from corral.sims.tiles.moving import MOVES
from corral.sims.tiles.records import AGENT, ENDING, NO_ID, WORLD, pack_rules
from corral.sims.tiles.scratch import new_scratch
from corral.sims.tiles.settings import TilesSettings
from corral.sims.tiles.tile_set import MAX_SIZE, MIN_SIZE, TILES

_ROWS_PER_THREAD = {"pixels": 8, "rays": 96}  # for fewer, waking a thread takes longer than the work
_ROWS_IN_BLOCK = {"pixels": 1, "rays": 16}


class Worlds:
    """Steps and resets a batch of worlds. Rows `settings.agents * w` onward are the agents of world `w`.

    Args:
        count: The number of rows, which is that of all agents.
        plan: The level, starts and food that episodes begin with, from `make_plan`.
        settings: The task.
        autoreset: Whether a world restarts in the step that ends its episode.
    """

    def __init__(self, count: int, plan: Array, settings: TilesSettings, *, autoreset: bool) -> None:
        self.count, self.settings = count, settings
        side, pixels = settings.resolution, settings.obs == "pixels"
        self.observation_space = Box(0, 255, (side, side, 3), np.uint8) if pixels else Box(-1, 1, (rays.SIZE,))
        self.action_space: Any = MultiDiscrete([MOVES, 2]) if settings.jump else Discrete(MOVES)
        self.buffers = allocate_buffers(Layout(self.observation_space), Layout(self.action_space), count)
        self.world_of = np.arange(count) // settings.agents
        self.worlds = np.zeros(self.world_of[-1] + 1, WORLD)
        self.agents, self.endings = np.zeros(count, AGENT), np.zeros(count, ENDING)
        self._plans = np.repeat(plan, len(self.worlds))
        self._rules = pack_rules(settings, autoreset)
        self._memory = new_scratch()
        self._bound: tuple[StepBuffers, tuple[Array, ...]] | None = None
        self._thread_pool = ThreadPool(
            min(available_cores(), len(self.worlds), count // _ROWS_PER_THREAD[settings.obs]) - 1
        )
        self._block = max(1, _ROWS_IN_BLOCK[settings.obs] // settings.agents)
        self._started = False

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_bound": None}

    def plan(self, rows: Iterable[int], plan: Array) -> None:
        self._plans[self.world_of[list(rows)]] = plan

    def level(self, row: int) -> Level:
        world = self.world(row)
        return Level(world["tiles"][: world["size"] ** 2].tobytes())

    def level_id(self, row: int) -> int | None:
        number = int(self.world(row)["level_id"])
        return None if number == NO_ID else number

    def world(self, row: int) -> Any:
        self._require_reset("looking at it")
        return self.worlds[self.world_of[row]]

    def reset(self, seeds: Sequence[int | None], mask: Array) -> Array:
        """A world takes the seed of its first row."""
        firsts = slice(None, None, self.settings.agents)
        if not mask.all():
            self._require_reset("resetting only some of its envs")
        if (mask != mask[firsts][self.world_of]).any():
            raise InputError(f"The {self.settings.agents} agents of a world reset together; reset_mask splits one.")
        streams = self.worlds["random_state"]
        for index, (seed, chosen) in enumerate(zip(seeds[firsts], mask[firsts], strict=True)):
            if chosen and (seed is not None or not self._started):
                streams[index] = stream_from_seed(seed)
        self._started = True
        self.buffers.truncated[:] = mask
        self._run(self._arguments(self.buffers), is_reset=True)
        return self.buffers.observations[0].copy()

    def step(self, buffers: StepBuffers) -> bool:
        """Whether any episode ended."""
        if self._bound is None or self._bound[0] is not buffers:
            self._require_reset("stepping it")
            self._bound = buffers, self._arguments(buffers)
        buffers.valid.fill(True)
        buffers.has_final.fill(True)
        return self._run(self._bound[1], is_reset=False)

    def get_state(self) -> dict[str, Array]:
        self._require_reset("saving its state")
        return {name: field.copy() for name, field in self._fields().items()}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """The kernel checks no bounds, so whatever it uses as an index is checked here."""
        fields = self._fields()
        for name, field in fields.items():
            if name not in state or np.shape(state[name]) != field.shape or state[name].dtype != field.dtype:
                raise InputError(f"The state needs {name!r} as {field.dtype} {field.shape}. Is it from another env?")
        size = state["world/size"]
        limits = {
            **dict.fromkeys(("world/size", "plan/size"), (MIN_SIZE, MAX_SIZE + 1)),
            **dict.fromkeys(("world/tiles", "plan/tiles"), (0, len(TILES))),
            **dict.fromkeys(("agent/x", "agent/y"), (0, size[self.world_of])),
            **dict.fromkeys(("agent/z", "agent/heading", "agent/rising"), (-100, 100)),
            "world/food": (0, size**2),
        }
        for name, (least, beyond) in limits.items():
            if not ((least <= state[name]) & (state[name] < beyond)).all():
                raise InputError(f"The state's {name!r} is out of range.")
        for name, field in fields.items():
            field[:] = state[name]
        self._started = True

    def close(self) -> None:
        self._thread_pool.close()

    def _fields(self) -> dict[str, Array]:
        groups = {"world": self.worlds, "plan": self._plans, "agent": self.agents}
        return {f"{group}/{name}": array[name] for group, array in groups.items() for name in array.dtype.names or ()}

    def _require_reset(self, doing: str) -> None:
        if not self._started:
            raise ResetNeeded(f"Reset the tile world before {doing}.")

    def _arguments(self, buffers: StepBuffers) -> tuple[Array, ...]:
        buffers.check_like(self.buffers)
        shape = (self.count, self.settings.resolution, -1) if self.settings.obs == "pixels" else (self.count, -1)
        return (
            buffers.actions[0].reshape(self.count, -1),
            buffers.observations[0].reshape(shape),
            buffers.final_observations[0].reshape(shape),
            *(buffers.rewards, buffers.terminated, buffers.truncated),
            *(self.worlds, self._plans, self.agents, self.endings, self._rules),
        )

    def _run(self, arguments: tuple[Array, ...], is_reset: bool) -> bool:
        # Each call has a new array, so that a thread which wakes late sees that its job is already done.
        job = np.zeros(stepping.JOB_SIZE, np.int64)
        job[stepping.IS_RESET], job[stepping.WORLDS_IN_BLOCK] = is_reset, self._block
        if not is_reset:
            self._thread_pool.submit(stepping.run, job, new_scratch, arguments)
        stepping.run(job, self._memory, *arguments)
        return bool(job[stepping.ANY_ENDED])
