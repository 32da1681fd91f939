"""Plays a simulator at random, without the engine, which would mend or hide its faults."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout
from corral.sources.checker.findings import Finding, UncheckableError
from corral.sources.checker.values import judge_leaf, observation_arrays
from corral.vector.reset_rules import declared_rule


class Step(NamedTuple):
    observations: list[Array]
    rewards: Array  # this and the flags have one entry for each env, also where there is only one
    terminated: Array
    truncated: Array


class Subject:
    """A single or a batched env. It looks at each value on its way out, and keeps the first of each fault."""

    def __init__(self, env: Any, rule: str | None, findings: dict[str, Finding]) -> None:
        self.env, self.findings = env, findings
        self.batched = hasattr(env, "single_observation_space")
        self.count = int(env.num_envs) if self.batched else 1
        self.rule = (rule or declared_rule(env)) if self.batched else "disabled"
        prefix = "single_" if self.batched else ""
        try:
            self.layout = Layout(getattr(env, f"{prefix}observation_space"))
            self.action_layout = Layout(getattr(env, f"{prefix}action_space"))
        except InputError as error:
            raise UncheckableError("space", str(error)) from None
        self.actions = batch_space(self.action_layout.space, self.count) if self.batched else env.action_space
        self.info: dict[str, Any] = {}
        self.call = ""
        self._steps = 0
        self._observation: Any = None
        self._held: list[tuple[Array, Array]] = []  # the last arrays that it gave, and copies of them

    def note(self, *findings: Finding) -> None:
        for finding in findings:
            if finding.is_fault > self.findings.setdefault(finding.name, finding).is_fault:
                self.findings[finding.name] = finding

    def reset(self, seed: int | None = None, mask: Array | None = None) -> list[Array]:
        self.call = "reset()"
        if seed is not None:
            self.actions.seed(0)
            self._steps = 0
        options = {"reset_mask": mask.copy()} if self.batched and mask is not None else None
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UncheckableError("api", "reset did not return a pair that ends in an info dict.")
        self.info = result[1]
        return self._observe(result[0], "after a reset", judged=options is None)

    def step(self) -> Step:
        self.call = "step()"
        self._steps += 1
        result, when = self.env.step(self._choose()), f"at step {self._steps}"
        if not isinstance(result, tuple | list) or len(result) != 5:
            given = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
            raise UncheckableError("api", f"step returned {given}, not 5 values.")
        observation, reward, terminated, truncated, self.info = result
        if not isinstance(self.info, dict):
            raise UncheckableError("api", f"step's info is a {type(self.info).__name__}, not a dict.")
        rewards = self._column(reward, "reward", "reward").astype(float)
        if not np.isfinite(rewards).all():
            self.note(Finding("nan", f"The reward is {rewards[~np.isfinite(rewards)][0]} {when}."))
        flags = self._column(terminated, "terminated", "api"), self._column(truncated, "truncated", "api")
        return Step(self._observe(observation, when), rewards, *(flag.astype(bool) for flag in flags))

    def advance(self) -> Step:
        """Step, and reset the envs that end, unless they do that by themselves."""
        step = self.step()
        if self.rule == "disabled" and (ended := step.terminated | step.truncated).any():
            self.reset(mask=ended)
        return step

    def _choose(self) -> Any:
        """A random action. A simulator with a mask may well refuse an illegal one."""
        if isinstance(self.actions, spaces.Discrete):
            mask: Any = self.info.get("action_mask")
            if isinstance(self._observation, dict):
                mask = self._observation.get("action_mask", mask)
            if getattr(self.env, "has_wrapper_attr", None) and self.env.has_wrapper_attr("action_masks"):
                mask = self.env.get_wrapper_attr("action_masks")()
            if np.shape(mask) == (self.actions.n,):
                return self.actions.sample(np.asarray(mask).astype(bool).astype(np.int8))
        return self.actions.sample()

    def _column(self, value: Any, what: str, finding: str) -> Array:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf" or array.size != self.count:
            raise UncheckableError(finding, f"step returned {what}={value!r:.80}, not one value for each env.")
        return array.reshape(self.count)

    def _observe(self, observation: Any, when: str, judged: bool = True) -> list[Array]:
        if not all(array.tobytes() == copy.tobytes() for array, copy in self._held):
            self.note(Finding("reused-arrays", f"An observation that it had returned was overwritten {when}."))
        arrays = observation_arrays(self.layout, observation, (self.count,) * self.batched, when)
        for leaf, array in zip(self.layout.leaves, arrays, strict=True) if judged else ():
            self.note(*judge_leaf(leaf, array, when))
        self._observation, self._held = observation, [(array, array.copy()) for array in arrays]
        return [copy for _, copy in self._held]
