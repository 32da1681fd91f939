"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495): what was reached becomes the goal."""

from collections.abc import Callable
from typing import Any

import numpy as np

from corral.collect.replay import Batch, Replay
from corral.core.errors import InputError, SimulatorError
from corral.core.notices import notice
from corral.core.spaces import Array, describe
from corral.kernels.off_policy.replay import NONE, Recipe
from corral.policy.preprocessing import Preprocessor

RewardFunction = Callable[[Any, Any, Any], Any]
_ROWS_TO_COMPARE = 7
_FAULTS = (SimulatorError, InputError, AttributeError, ValueError, TypeError)


class Hindsight:
    def __init__(self, preprocessor: Preprocessor, compute_reward: RewardFunction) -> None:
        vectors = {vector.leaf.name: vector for vector in preprocessor.vectors}
        if not {"achieved_goal", "desired_goal"} <= vectors.keys():
            raise InputError(
                "hindsight needs a Dict observation in which the policy sees achieved_goal and desired_goal, neither "
                f"of them an image. This one is {describe(preprocessor.layout.space)}."
            )
        self.achieved, self.desired = vectors["achieved_goal"], vectors["desired_goal"]
        if len({(goal.leaf.shape, goal.width, goal.one_hot) for goal in (self.achieved, self.desired)}) > 1:
            found = " and ".join(describe(goal.leaf.space) for goal in (self.achieved, self.desired))
            raise InputError(f"hindsight needs achieved_goal and desired_goal to be alike, and they are {found}.")
        self.compute_reward = compute_reward
        self.takes_batches: bool | None = None
        self.compared_with_steps = False

    def as_if_reached(self, frames: Array) -> Array:
        """A copy of vector frames whose desired goals are the achieved ones."""
        frames = frames.copy()
        frames[..., self.desired.columns] = frames[..., self.achieved.columns]
        return frames

    def relabel(self, batch: Batch, replay: Replay, recipe: Recipe) -> None:
        frames, rows = batch.frames[0], np.flatnonzero(batch.goals != NONE)
        if not len(rows):
            return
        goals = replay.stores[0][batch.goals[rows], self.achieved.columns]
        reached = frames[-1, batch.rows + rows, self.achieved.columns]

        def rewards_for(desired: Array) -> Array:
            scaled: Array = self.rewards(reached, desired) * recipe.reward_scale
            return scaled.clip(-recipe.reward_limit, recipe.reward_limit)

        rewards = rewards_for(goals)
        if not self.compared_with_steps:
            self.compared_with_steps = True
            for_real_goals = rewards_for(frames[-1, rows, self.desired.columns])
            if np.isclose(for_real_goals, batch.rewards[rows], 1e-3, 1e-5).mean() < 0.5:
                notice(
                    "The env's compute_reward does not give the rewards that its steps do, so relabelled rows are "
                    "rewarded otherwise than real ones. Does a wrapper change rewards or goals?"
                )
        frames[:, rows, self.desired.columns] = frames[:, batch.rows + rows, self.desired.columns] = goals
        batch.rewards[rows] = rewards

    def check(self, frames: Array) -> None:
        """Call `compute_reward` once on vector frames, so that a fault shows before the warm-up and not after."""
        self._one_by_one(*(self._decode(frames[:1, goal.columns]) for goal in (self.achieved, self.desired)))

    def rewards(self, achieved: Array, desired: Array) -> Array:
        achieved, desired = self._decode(achieved), self._decode(desired)
        if self.takes_batches is None and len(achieved) > 1:
            self.takes_batches = self._agrees_on_batches(achieved, desired)
            if not self.takes_batches:
                notice("The env's compute_reward does not take batches, so it is called for each goal. That is slower.")
        rewards = self._together(achieved, desired) if self.takes_batches else self._one_by_one(achieved, desired)
        if not np.isfinite(rewards).all():
            raise SimulatorError("The env's compute_reward returned NaN or infinity.")
        return rewards

    def _agrees_on_batches(self, achieved: Array, desired: Array) -> bool:
        """One written for single goals often returns something for a batch too: a norm over all of it, say."""
        compared = slice(_ROWS_TO_COMPARE)
        expected = self._one_by_one(achieved[compared], desired[compared])
        try:
            return bool(np.allclose(self._together(achieved, desired)[compared], expected, 1e-4, 1e-6))
        except _FAULTS:
            return False

    def _together(self, achieved: Array, desired: Array) -> Array:
        infos = np.array([{} for _ in achieved])
        return np.asarray(self.compute_reward(achieved, desired, infos), float).reshape(len(achieved))

    def _one_by_one(self, achieved: Array, desired: Array) -> Array:
        try:
            found = [self.compute_reward(one, other, {}) for one, other in zip(achieved, desired, strict=True)]
            return np.asarray(found, float).reshape(len(achieved))
        except _FAULTS as error:
            try:
                return self._together(achieved, desired)  # some take nothing but batches
            except _FAULTS:
                raise InputError(
                    "hindsight needs compute_reward(achieved_goal, desired_goal, info) on the env, which gives a "
                    f"number for an empty info. {str(error).splitlines()[0]}"
                ) from error

    def _decode(self, columns: Array) -> Array:
        """Goals as the env gave them."""
        leaf = self.achieved.leaf
        if self.achieved.one_hot:
            columns = columns.nonzero()[1].reshape(len(columns), -1) - self.achieved.hot_offsets
        return columns.reshape(len(columns), *leaf.shape).astype(leaf.dtype)
