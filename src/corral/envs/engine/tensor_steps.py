"""Steps a tensor simulator past the engine's buffers, and lets the engine account for those steps afterwards."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.core.errors import SimulatorError
from corral.core.spaces import Array
from corral.envs.engine.base_engine import BaseEngine
from corral.envs.engine.batched import BatchedBlock
from corral.envs.engine.endings import FINAL_OBSERVATION_KEYS
from corral.envs.engine.engine import Engine
from corral.envs.engine.faults import FaultError, UnusableError


def why_no_tensor_steps(engine: BaseEngine) -> str | None:
    """What keeps the tensor simulator of this engine from being stepped in that way, if anything."""
    block = engine.blocks.local if isinstance(engine, Engine) else None
    if not isinstance(block, BatchedBlock) or engine.may_restart:
        return "it steps in another process, or may be restarted"
    if not hasattr(type(block.env), "step_tensors"):
        return "its wrappers work on arrays"
    return None if block.known_rule == "same_step" else "it does not declare same-step resets"


class TensorSteps:
    """Call `step` any number of times, and then `account`. No `step` reads a tensor's value."""

    def __init__(self, engine: BaseEngine) -> None:
        assert isinstance(engine, Engine)
        assert isinstance(engine.blocks.local, BatchedBlock)
        self._engine, self._block = engine, engine.blocks.local
        self._extras: list[dict[str, Any]] = []

    def step(self, actions: list[Any]) -> tuple[dict[str, Any], list[Any], dict[str, Any] | None, Any]:
        """Apply a tensor for each leaf of the action.

        Returns:
            The observation's leaves by name; the rewards, terminations and truncations; the final observation's
            leaves, if the step gave any; and the rows in which those hold, or None for all that ended.
        """
        try:
            with self._block.calling("step()"):
                step = self._block.env.step_tensors(actions)
                key = next((key for key in FINAL_OBSERVATION_KEYS if key in step.extras), None)
                finals = None if key is None else self._leaves(step.extras[key])
                self._extras.append(self._numbers(step.extras))
                outcome = [column.reshape(self._engine.count) for column in step[1:4]]
                return self._leaves(step.observations), outcome, finals, step.extras.get(f"_{key}")
        except FaultError as fault:
            raise SimulatorError(str(fault)) from fault.__cause__

    def _leaves(self, observations: Any) -> dict[str, Any]:
        if isinstance(observations, list | np.ndarray):
            raise UnusableError("an observation or a final one that is not a batch of tensors")
        leaves = self._block.observation_layout.leaves
        return {leaf.name: leaf.pick(observations).reshape(self._engine.count, *leaf.shape) for leaf in leaves}

    def _numbers(self, extras: Mapping[str, Any]) -> dict[str, Any]:
        """Copies of the values that could be logged, where they are now."""
        kept: dict[str, Any] = {}
        for key, value in extras.items():
            if key in FINAL_OBSERVATION_KEYS or np.prod(getattr(value, "shape", (1,))[1:]) > 1:
                continue
            if isinstance(value, Mapping):
                kept[key] = self._numbers(value)
            else:
                kept[key] = value.clone() if hasattr(value, "clone") else copy.copy(value)
        return kept

    def account(self, rewards: Array, terminated: Array, truncated: Array) -> None:
        """Count the episodes of those steps, from what `step` returned, as arrays of (steps, envs)."""
        for step, extras in enumerate(self._extras):
            info = self._block.env.info_from(extras, terminated[step] | truncated[step])
            report = self._block.conclude_step(rewards[step], terminated[step], truncated[step], info)
            self._engine.episodes.record(report.metrics if report else None)
        self._extras.clear()
