"""Plays a simulator at random, without the engine, which would mend or hide its faults."""

import copy
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout
from corral.envs.checker.findings import CheckFinding, UncheckableError
from corral.envs.checker.masks import ActionMasks, find_mask
from corral.envs.checker.values import judge_keys, judge_leaf, observation_arrays
from corral.envs.engine.block import Info
from corral.envs.engine.probe import made_legal
from corral.envs.engine.reach import Reach
from corral.envs.engine.reset_rules import declared_rule
from corral.envs.engine.values import as_array

# The attributes that decide the next actions. They are copied when the env's state is saved.
_POSITION = ("actions", "resetting", "_generator", "_mask")
_SHARE_AT_LIMITS = 0.1  # of the continuous actions


class Step(NamedTuple):
    observations: list[Array]
    rewards: Array  # this and the flags have one entry for each env, also where there is only one
    terminated: Array
    truncated: Array
    info: Info


class Subject:
    """The env under test, single or batched. Every value that it returns is checked.

    Args:
        env: The env, as its source built it.
        rule: The reset rule that the user gave for a batched env, in place of the one that it declares.
        reach: The global generators and data that its code can use.
        findings: Where the first finding of each name is kept. A fault replaces a warning.
    """

    def __init__(self, env: Any, rule: str | None, reach: Reach, findings: dict[str, CheckFinding]) -> None:
        self.env, self.reach, self.findings = env, reach, findings
        self.batched = hasattr(env, "single_observation_space")
        self.count = int(env.num_envs) if self.batched else 1
        self.rule = self.declared_rule = (rule or declared_rule(env)) if self.batched else "disabled"
        prefix = "single_" if self.batched else ""
        try:
            self.layout = Layout(getattr(env, f"{prefix}observation_space"))
            self.action_layout = Layout(getattr(env, f"{prefix}action_space"))
        except InputError as error:
            raise UncheckableError("space", str(error)) from None
        space = self.action_layout.space
        self.actions = batch_space(space, self.count) if self.batched else copy.deepcopy(space)
        self._has_box_actions = any(isinstance(leaf.space, Box) for leaf in self.action_layout.leaves)
        self.observations: list[Array] = []
        self.resetting = np.zeros(self.count, bool)  # the envs whose next step is only their reset
        self.call = ""
        self._steps = 0
        self._held: list[tuple[Array, Array]] = []  # the last arrays that it gave, and copies of them
        self._masks, self._generator = ActionMasks(self.action_layout, self.count), np.random.default_rng(0)
        self._mask: Array | None = None

    def note(self, *findings: CheckFinding) -> None:
        for finding in findings:
            if finding.is_fault > self.findings.setdefault(finding.name, finding).is_fault:
                self.findings[finding.name] = finding

    def get_position(self) -> dict[str, Any]:
        return copy.deepcopy({name: getattr(self, name) for name in _POSITION})

    def set_position(self, position: dict[str, Any]) -> None:
        vars(self).update(position)
        self._held = []

    def reset(self, seed: int | None = None, mask: Array | None = None) -> list[Array]:
        self.call = "reset()"
        if seed is not None:
            self.actions.seed(0)
            self._steps, self._generator = 0, np.random.default_rng(0)
        options = {"reset_mask": mask.copy()} if self.batched and mask is not None else None
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UncheckableError("api", "reset did not return a pair that ends in an info dict.")
        self.resetting = np.zeros(self.count, bool)
        self._observe(*result, "after a reset", np.ones(self.count, bool) if mask is None else mask, options is None)
        return self.observations

    def step(self) -> Step:
        self.call = "step()"
        self._steps += 1
        action, when = self._choose(), f"at step {self._steps}"
        sent = self._as_bytes(action)
        result = self.env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 5:
            given = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
            raise UncheckableError("api", f"step returned {given}, not 5 values.")
        if self._as_bytes(action) != sent:
            self.note(
                CheckFinding("changed-action", f"step changed the action that it was given, {when}.", is_fault=False)
            )
        observation, reward, terminated, truncated, info = result
        if not isinstance(info, dict):
            raise UncheckableError("api", f"step's info is a {type(info).__name__}, not a dict.")
        rewards = self._column(reward, "reward", "reward").astype(float)
        if not np.isfinite(rewards).all():
            self.note(CheckFinding("nan", f"The reward is {rewards[~np.isfinite(rewards)][0]} {when}."))
        terminated, truncated = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        ended = terminated | truncated
        self.resetting = ended & (self.rule == "next_step")
        self._observe(observation, info, when, ~ended | (self.rule == "same_step"))
        return Step(self.observations, rewards, terminated, truncated, info)

    def advance(self) -> Step:
        """Step, and reset the envs that end, unless they do that by themselves."""
        step = self.step()
        self.reset_ended(step)
        return step

    def reset_ended(self, step: Step) -> None:
        if self.rule == "disabled" and (ended := step.terminated | step.truncated).any():
            self.reset(mask=ended)

    def _choose(self) -> Any:
        """A random action. A simulator with a mask may well refuse an illegal one."""
        action = made_legal(self.env, self.actions.sample())
        if self._has_box_actions and self._generator.random() < _SHARE_AT_LIMITS:
            action = self._at_limits(action)
        return action if self._mask is None else self._masks.draw(self._mask, action, self._generator)

    def _at_limits(self, action: Any) -> Any:
        """Move each bounded value to its nearer limit, where clipped actions lie and random samples never do."""
        parts = self.action_layout.flatten(action)
        for index, leaf in enumerate(self.action_layout.leaves):
            if isinstance(space := leaf.space, Box) and space.is_bounded():
                parts[index] = np.where(parts[index] < space.low / 2 + space.high / 2, space.low, space.high)
        return self.action_layout.unflatten(parts)

    def _as_bytes(self, action: Any) -> list[bytes]:
        try:
            return [np.asarray(part).tobytes() for part in self.action_layout.flatten(action)]
        except LookupError:  # the simulator has taken a key out
            return []

    def _column(self, value: Any, what: str, finding: str) -> Array:
        array = as_array(value)
        if array.dtype.kind not in "biuf" or array.size != self.count:
            raise UncheckableError(finding, f"step returned {what}={value!r:.80}, not one value for each env.")
        return array.reshape(self.count)

    def _flags(self, value: Any, what: str) -> Array:
        column = self._column(value, what, "api")
        if column.dtype != bool and (column != column.astype(bool)).any():
            self.note(CheckFinding("api", f"step returned {what}={value!r:.80}, which is neither true nor false."))
        return column.astype(bool)

    def _observe(self, observation: Any, info: Info, when: str, acting: Array, judged: bool = True) -> None:
        """`acting` are the envs whose next action counts."""
        if not all(array.tobytes() == kept.tobytes() for array, kept in self._held):
            self.note(CheckFinding("reused-arrays", f"An observation that it had returned was overwritten {when}."))
        arrays = observation_arrays(self.layout, observation, (self.count,) if self.batched else (), when)
        for leaf, array in zip(self.layout.leaves, arrays, strict=True) if judged else ():
            self.note(*judge_leaf(leaf, array, when))
        self.note(*judge_keys(self.layout.space, observation))
        self._held = [(array, array.copy()) for array in arrays]
        self.observations = [kept for _, kept in self._held]
        if not self._masks.width or not acting.any():
            return
        call, self.call = self.call, "action_masks()"
        if (mask := find_mask(self.env, observation, info)) is not None:
            rows = self._masks.as_rows(mask)
            if rows is not None and self.batched and "_action_mask" in info:  # Gymnasium's note of who gave one
                rows[~info["_action_mask"]] = 1
            if rows is not None and self._mask is not None:
                rows[~acting] = self._mask[~acting]
            self._mask = rows
            self.note(*self._masks.judge(rows, acting, when))
        else:
            self._mask = None
        self.call = call
