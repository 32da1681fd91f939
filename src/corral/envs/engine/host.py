"""One process's share of the simulators, from building the first to closing the last."""

import contextlib
import time
from dataclasses import replace
from typing import Any

from corral.core.errors import CorralError
from corral.envs.engine.batched import BatchedBlock
from corral.envs.engine.block import Block
from corral.envs.engine.buffers import StepBuffers, select_rows
from corral.envs.engine.building import build_env, reach_of_copy
from corral.envs.engine.faults import close_simulator, fault_from
from corral.envs.engine.moving import PackedEnvs
from corral.envs.engine.probe import Spare, StepCost, measure_step
from corral.envs.engine.reset_rules import can_hold, has_filler_steps, plan_lines
from corral.envs.engine.sharing import Sharing, compare_copies
from corral.envs.engine.single import SingleBlock
from corral.envs.engine.sources import Description, Source
from corral.envs.engine.threaded import ThreadedBlock
from corral.envs.engine.timeouts import unless_blocked
from corral.envs.engine.wrapper_chains import files_of, wrapper_chain

_PLAIN = (str, int, float, bool, list, tuple, type(None))


class Host:
    """The parent and each worker have one.

    Args:
        source: How to build the simulators.
        cursor: Where the block writes the index of the env at work. A worker's is in shared memory.
    """

    def __init__(self, source: Source, cursor: Any = None) -> None:
        self.source = source
        self.block: Block | None = None
        self.cursor = [0] if cursor is None else cursor
        self._first: Any | None = None  # built to be described, and not yet in a block
        self._build_seconds = 0.0

    def _take_first(self, usual_seconds: float | None = None) -> Any:
        env, self._first = self._first, None
        if env is not None:
            return env
        try:
            started = time.monotonic()
            with unless_blocked(usual_seconds):
                env = build_env(self.source, 0)
            self._build_seconds = time.monotonic() - started
            return env
        except CorralError:
            raise
        except BaseException as error:
            raise fault_from(error, self.source.name, range(0), "its constructor") from error

    def describe(self, usual_seconds: float | None = None) -> Description:
        """Build the first env. `usual_seconds` is how long that took for an open copy, which may block this one."""
        env = self._first = self._take_first(usual_seconds)
        reach = reach_of_copy(self.source, env)
        *wrappers, core = wrapper_chain(env)
        *foreign_wrappers, core = wrapper_chain(getattr(core, "foreign", core))
        return replace(
            self._description_of(env),
            is_known=reach.is_known,
            may_share=reach.may_share,
            is_self_contained=reach.is_self_contained,
            build_seconds=self._build_seconds,
            env_files=files_of([core]),
            wrapper_files=files_of(wrappers + foreign_wrappers),
        )

    def _description_of(self, env: Any) -> Description:
        declared = getattr(env, "metadata", None) or {}
        metadata: dict[str, Any] = {key: x for key, x in declared.items() if isinstance(x, _PLAIN)}
        shared = getattr(env, "render_mode", None), metadata
        plan = list(metadata.pop("plan", ()))
        if hasattr(env, "single_observation_space"):
            spaces = env.single_observation_space, env.single_action_space
            plan += plan_lines(env, self.source)
            resets = can_hold(env, self.source), has_filler_steps(env, self.source)
            return Description(*spaces, int(env.num_envs), *shared, plan, *resets)
        return Description(env.observation_space, env.action_space, None, *shared, plan)

    def probe(self, compare: bool) -> tuple[StepCost | None, Sharing | None]:
        """Time the first env, and with `compare` try it beside a second. No env that trains has seen the probe."""
        first = self._spare(self._take_first())
        if compare:
            sharing = compare_copies(first, self._new_spare, self._build_seconds)
            return first.cost, sharing
        with contextlib.closing(first):
            measure_step(first)
        return first.cost, None

    def _new_spare(self, index: int) -> Spare:
        return self._spare(build_env(self.source, index if len(self.source.builds) > 1 else 0))

    def _spare(self, env: Any) -> Spare:
        return Spare(env, reach_of_copy(self.source, env))

    def attach(self, description: Description, rows: range, buffers: StepBuffers) -> None:
        """Build the simulators of `rows`."""
        own = select_rows(buffers, rows)
        if description.batch_size is None:
            first, self._first = self._first, None
            self.block = block = (
                ThreadedBlock(self.source, description, rows, own)
                if self.source.remote and len(rows) > 1
                else SingleBlock(self.source, description, rows, own, self.cursor)
            )
            block.populate(first)
        else:
            self.block = BatchedBlock(self.source, description, rows, own, self._take_first())

    def take_in(
        self, description: Description, buffers: StepBuffers, rows: range, packed: PackedEnvs
    ) -> SingleBlock | None:
        """A second block in this process, with a worker's envs. None if they cannot be unpacked."""
        assert isinstance(self.block, SingleBlock)
        block = SingleBlock(self.source, description, rows, select_rows(buffers, rows), self.cursor)
        return block if block.unpack(packed, sibling=self.block) else None

    def close(self) -> None:
        owned = [self._first, self.block]
        self._first = self.block = None
        for thing in owned:
            if thing is not None and not self.source.borrowed and hasattr(thing, "close"):
                close_simulator(thing, self.source.name, range(0))
