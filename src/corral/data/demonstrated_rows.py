"""Puts demonstrations into every minibatch that is drawn from replay (Ball et al. 2023, arXiv:2302.02948)."""

import numpy as np

from corral.data.demonstrations import Demonstrations, fill_rollout, rollout_for
from corral.data.replay import DrawnSteps, Replay
from corral.data.rollout import Rollout
from corral.kernels.replay import RANDOM, DrawOptions
from corral.nn.policy import Policy


class DemonstratedRows:
    """The demonstrations have a replay of their own, so the learner's steps never overwrite them.

    Args:
        policy: The one that learns.
        demonstrations: The episodes.
        drawn: The learner's minibatches, end to end.
        batch_size: Rows in each.
        share: Of those rows. They are the first ones, which hindsight would otherwise relabel.
    """

    def __init__(
        self, policy: Policy, demonstrations: Demonstrations, drawn: DrawnSteps, batch_size: int, share: float
    ) -> None:
        self.policy, self.demonstrations, self.drawn = policy, demonstrations, drawn
        self.flags = (np.arange(drawn.rows) % batch_size < max(round(share * batch_size), 1)).astype(np.float32)
        self._rows = np.flatnonzero(self.flags)
        self._columns = np.concatenate([self._rows, drawn.rows + self._rows])
        self._own = DrawnSteps(policy, len(self._rows))
        self.replay: Replay | None = None

    def load(self) -> Rollout:
        """Fill its replay. Returns the same steps as a rollout."""
        policy, episodes = self.policy, self.demonstrations.episodes
        fill_rollout(rollout := rollout_for(policy, episodes), policy, episodes)
        capacity = rollout.steps + len(episodes) + 2 * (rollout.stack + 1)
        self.replay = Replay(policy, capacity, 1, 0, keeps_terminal_frames=False)
        self.replay.add_once(rollout)
        return rollout

    def mix_in(self, options: DrawOptions, learners: Replay) -> None:
        assert self.replay is not None
        own, drawn = self._own, self.drawn
        self.replay.ring.counters[RANDOM] = -learners.ring.counters[RANDOM]  # so that a checkpoint holds its state too
        self.replay.fill(own, options)
        drawn.actions[self._rows], drawn.rewards[self._rows] = own.actions, own.rewards
        drawn.discounts[self._rows] = own.discounts
        for target, source in zip(*([one.ages, one.masks, *one.frames] for one in (drawn, own)), strict=True):
            target[:, self._columns] = source
