"""Calls a goal env's `compute_reward`, and compares it with the rewards that the env's steps pay."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from corral.core.errors import InputError, SimulatorError
from corral.core.notices import notice
from corral.core.spaces import Array
from corral.envs.engine.block import Info

RewardFunction = Callable[[Any, Any, Any], Any]
GOAL_KEYS = ("achieved_goal", "desired_goal")

_ROWS_TO_COMPARE = 7
_FAULTS = (SimulatorError, InputError, AttributeError, ValueError, TypeError, LookupError)
_TOLERANCE = 1e-3  # of a reward's size
_FLOAT32_ERROR = 4 * float(np.finfo(np.float32).eps)


class GoalStep(NamedTuple):
    """One real step of a goal env."""

    achieved_before: Array
    desired_before: Array
    achieved: Array
    desired: Array
    info: Info
    reward: float
    terminated: bool


def goal_names(names: Sequence[str]) -> list[str] | None:
    """The dotted names of the achieved and the desired goal, which a wrapper may have nested."""
    for name in sorted(names, key=len):
        prefix = name.removesuffix(GOAL_KEYS[0])
        if prefix != name and prefix[-1:] in ("", ".") and prefix + GOAL_KEYS[1] in names:
            return [prefix + key for key in GOAL_KEYS]
    return None


class GoalRewards:
    """Wraps a `compute_reward(achieved_goal, desired_goal, info)`, and finds out whether it takes batches."""

    def __init__(self, compute_reward: RewardFunction) -> None:
        self.compute_reward = compute_reward
        self.takes_batches: bool | None = None
        self._largest_reward = 0.0

    def __call__(self, achieved: Array, desired: Array, infos: Sequence[Info]) -> Array:
        """One reward for each row of goals, whether `compute_reward` takes single goals, batches or both."""
        if self.takes_batches is None and len(achieved) > max(achieved.shape[1:], default=1):
            self.takes_batches = self._agrees_on_batches(achieved, desired, infos)
            if not self.takes_batches:
                notice("The env's compute_reward does not take batches, so it is called for each goal. That is slower.")
        rewards = (self._as_batch if self.takes_batches else self.one_by_one)(achieved, desired, infos)
        if not np.isfinite(rewards).all():
            raise SimulatorError("The env's compute_reward returned NaN or infinity.")
        return rewards

    def _agrees_on_batches(self, achieved: Array, desired: Array, infos: Sequence[Info]) -> bool:
        """A function for single goals often returns a wrong result for a batch, such as one norm over all of it."""
        compared = slice(_ROWS_TO_COMPARE)
        expected = self.one_by_one(achieved[compared], desired[compared], infos[compared])
        try:
            return bool(np.allclose(self._as_batch(achieved, desired, infos)[compared], expected, 1e-4, 1e-6))
        except _FAULTS:
            return False

    def _as_batch(self, achieved: Array, desired: Array, infos: Sequence[Info]) -> Array:
        return np.asarray(self.compute_reward(achieved, desired, np.array(infos)), float).reshape(len(achieved))

    def one_by_one(self, achieved: Array, desired: Array, infos: Sequence[Info]) -> Array:
        try:
            found = [self.compute_reward(*row) for row in zip(achieved, desired, infos, strict=True)]
            return np.asarray(found, float).reshape(len(achieved))
        except _FAULTS as error:
            try:
                return self._as_batch(achieved, desired, infos)  # some take nothing but batches
            except _FAULTS:
                advice = "" if any(infos) else " If it reads info, set copy_info_dict=true."
                raise InputError(
                    "hindsight needs compute_reward(achieved_goal, desired_goal, info) on the env, which gives a "
                    f"number.{advice} {str(error).splitlines()[0]}"
                ) from error

    def agree(self, computed: Array | float, paid: Array | float) -> Array:
        """Whether rewards are equal but for rounding."""
        self._largest_reward = max(self._largest_reward, float(np.max(np.abs(paid))))
        return np.asarray(np.isclose(computed, paid, _TOLERANCE, _TOLERANCE * min(self._largest_reward, 1) + 1e-7))

    def disagreement(self, step: GoalStep) -> str | None:
        """What is wrong, if `compute_reward` does not account for the step's reward."""

        def reward(achieved: Array, desired: Array) -> float:
            return float(self.one_by_one(achieved[None], desired[None], [step.info])[0])

        computed = reward(step.achieved, step.desired_before)
        # A step that sets a new goal may be paid by either of the two.
        if self.agree(computed, step.reward) or self.agree(reward(step.achieved, step.desired), step.reward):
            return None
        nearby = [computed, *(reward(goal, step.desired_before) for goal in _goals_within_rounding(step))]
        if min(nearby) <= step.reward <= max(nearby) or self.agree(np.array(nearby), step.reward).any():
            return None
        # A terminal step, such as a crash, may carry a penalty that does not depend on the goal. An unpaid success
        # also pays too little, but there compute_reward has risen since the step before.
        penalty = computed - step.reward
        if step.terminated and penalty > 2 * max(computed - reward(step.achieved_before, step.desired_before), 0):
            return None
        achieved, desired = (_in_one_line(goal) for goal in (step.achieved, step.desired_before))
        return (
            f"A step paid {step.reward:g}, but compute_reward gives {computed:g} for its achieved goal {achieved} "
            f"and desired goal {desired}."
        )


def _goals_within_rounding(step: GoalStep) -> list[Array]:
    """Achieved goals that float32 cannot tell from this one. They may lie across a sparse reward's threshold."""
    achieved, desired = step.achieved, step.desired_before
    are_whole = all((goal == np.round(goal)).all() and np.abs(goal).max() < 2**24 for goal in (achieved, desired))
    if achieved.dtype.kind != "f" or are_whole or np.array_equal(achieved, desired):
        return []
    error = _FLOAT32_ERROR * np.maximum(np.abs(achieved), np.abs(desired)) * np.sign(desired - achieved)
    return [achieved + error, achieved - error]


def _in_one_line(goal: Array) -> str:
    return np.array2string(goal.ravel(), 1000, precision=4, threshold=8, separator=", ")
