"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495): what was reached becomes the goal."""

import numpy as np

from corral.core.errors import InputError, SimulatorError
from corral.core.spaces import Array, describe
from corral.data.replay import DrawnSteps, Replay
from corral.data.rollout import Rollout
from corral.data.step_infos import RolloutWithInfos, decode_infos
from corral.envs.engine.block import Info
from corral.envs.goal_rewards import GoalRewards, GoalStep, goal_names
from corral.envs.goal_rewards import RewardFunction as RewardFunction
from corral.kernels.hindsight import EPISODE, FINAL, FUTURE, draw_goals
from corral.kernels.replay import NONE, WRITTEN, DrawOptions
from corral.nn.preprocessing import Preprocessor

_STRATEGIES = {"future": FUTURE, "final": FINAL, "episode": EPISODE}


class Hindsight:
    """
    Args:
        preprocessor: The policy's, which knows where the goals are in a frame.
        compute_reward: The env's.
        replay: The steps to relabel.
        strategy: Which frames of its episode a row may take its goal from: future, final or episode.
        ratio: Relabelled rows for each real one.
    """

    def __init__(
        self, preprocessor: Preprocessor, compute_reward: RewardFunction, replay: Replay, strategy: str, ratio: int
    ) -> None:
        vectors = {vector.leaf.name: vector for vector in preprocessor.vectors}
        if not (names := goal_names(list(vectors))):
            raise InputError(
                "hindsight needs a Dict observation in which the policy sees achieved_goal and desired_goal, neither "
                f"of them an image. This one is {describe(preprocessor.layout.space)}."
            )
        self.achieved, self.desired = (vectors[name] for name in names)
        if len({(goal.leaf.shape, goal.width, goal.one_hot) for goal in (self.achieved, self.desired)}) > 1:
            found = " and ".join(describe(goal.leaf.space) for goal in (self.achieved, self.desired))
            raise InputError(f"hindsight needs achieved_goal and desired_goal to be alike, and they are {found}.")
        self.rewards, self.raw_values = GoalRewards(compute_reward), preprocessor.raw_values
        self.replay, self.strategy, self.ratio = replay, _STRATEGIES[strategy], ratio
        self._episodes, self._shortcuts = np.zeros((2, replay.capacity), np.int64)  # derived, so never saved
        self._indexed = 0

    def as_if_reached(self, frames: Array) -> Array:
        """A copy of vector frames whose desired goals are the achieved ones."""
        frames = frames.copy()
        frames[..., self.desired.columns] = frames[..., self.achieved.columns]
        return frames

    def draw_goals(self, slots: Array) -> Array:
        """For each step's slot in replay, the slot of a frame whose achieved goal it is to take, or NONE."""
        ring, goals = self.replay.ring, np.empty_like(slots)
        draw_goals(ring[:], self._episodes, self._shortcuts, self._indexed, self.strategy, slots, goals)
        self._indexed = int(ring.counters[WRITTEN])
        return goals

    def relabel(self, batch: DrawnSteps, batch_size: int, options: DrawOptions, highest_reward: float) -> None:
        """Give the first rows of each minibatch other goals, and the rewards that they earn under those."""
        replay, frames = self.replay, batch.frames[0]
        rows = np.flatnonzero(np.arange(batch.rows) % batch_size < batch_size * self.ratio // (self.ratio + 1))
        goal_slots = self.draw_goals(batch.slots[-1, rows])
        if not len(rows := rows[goal_slots != NONE]):
            return
        goal_frames, slots = replay.stores[0][goal_slots[goal_slots != NONE]], batch.slots[-1, rows]
        reached = self.raw_values(self.achieved, frames[-1, batch.rows + rows])
        infos = [Info() for _ in rows]
        if replay.infos is not None:
            infos = decode_infos(replay.infos[batch.slots[-1, batch.rows + rows]])
        rewards = self.rewards(reached, self.raw_values(self.achieved, goal_frames), infos)

        # What a crash costs beyond compute_reward, it costs under any goal.
        if len(ends := np.flatnonzero(replay.ring.terminated[slots])):
            real_goals, paid = self.raw_values(self.desired, frames[-1, rows[ends]]), replay.ring.rewards[slots[ends]]
            computed = self.rewards(reached[ends], real_goals, [infos[end] for end in ends])
            rewards[ends] -= np.where(np.isclose(computed, paid), 0, np.maximum(computed - paid, 0))

        goals = goal_frames[:, self.achieved.columns]
        frames[:, rows, self.desired.columns] = frames[:, batch.rows + rows, self.desired.columns] = goals
        batch.rewards[rows] = (rewards * options.reward_scale).clip(-options.reward_limit, highest_reward)

    def check(self, rollout: Rollout) -> None:
        """Raise unless `compute_reward` gives every step's reward. Relabelled rows would teach another task."""
        assert rollout.finals
        ended = rollout.terminated | rollout.truncated
        steps, envs = np.nonzero(rollout.valid & (rollout.has_final | ~ended))
        if not len(steps):
            return
        frames, finals = rollout.frames[0], rollout.finals.frames[0]
        before = rollout.current(frames)[steps, envs]
        after = np.where(ended[steps, envs, None], finals[steps, envs], frames[steps + rollout.stack, envs])
        infos, advice = [Info() for _ in steps], " If compute_reward reads info, set copy_info_dict=true."
        if isinstance(rollout, RolloutWithInfos):
            infos, advice = decode_infos(rollout.infos[steps, envs]), ""
        paid = rollout.rewards[steps, envs]
        # Whether it takes batches is found from relabelled goals, whose rewards vary more.
        compute = self.rewards if self.rewards.takes_batches else self.rewards.one_by_one
        computed = compute(self.raw_values(self.achieved, after), self.raw_values(self.desired, before), infos)
        for row in np.flatnonzero(~self.rewards.agree(computed, paid)):
            goals = [
                self.raw_values(goal, seen[[row]])[0]
                for seen in (before, after)
                for goal in (self.achieved, self.desired)
            ]
            outcome = infos[row], float(paid[row]), bool(rollout.terminated[steps[row], envs[row]])
            if problem := self.rewards.disagreement(GoalStep._make([*goals, *outcome])):
                raise SimulatorError(
                    f"{problem} hindsight needs them to agree. Does a wrapper change rewards or goals?{advice}"
                )
