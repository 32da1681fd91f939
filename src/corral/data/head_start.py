"""Lets envs that have finished a rollout take the first steps of the next, while the slowest finish theirs.

That needs the next rollout's weights before this one has ended, so it works only where learning overlaps stepping.
The steps are then exactly those that the envs would have taken later.
"""

import copy
import itertools
from collections.abc import Callable

import numpy as np

from corral.core.spaces import Array
from corral.data.actors import Actor
from corral.data.own_pace import Hook, OwnPace
from corral.data.rollout import Rollout

_MOST_STEPS = 128  # envs drift apart only as the square root of a rollout's length


class HeadStart:
    """The *head* is a short rollout that holds those first steps. Each env's column is copied over when it is full.

    Args:
        pace: Steps the envs.
        actor: Acts in the head, on a copy of the policy.
        like: The rollouts to fill.
        take_next_weights: Gives that copy the next rollout's weights if they are known yet, and says whether it did.
    """

    def __init__(self, pace: OwnPace, actor: Actor, like: Rollout, take_next_weights: Callable[[], bool]) -> None:
        self.pace, self.actor, self.take_next_weights = pace, actor, take_next_weights
        self.head = Rollout(actor.policy, min(like.steps // 2, _MOST_STEPS), like.envs, like.sequence_length)
        self.in_head = np.zeros(like.envs, bool)
        self._is_open = False  # whether the head belongs to the next rollout, and no longer to the one being filled

    def fill(self, actor: Actor, noise: Array, after_steps: Hook) -> None:
        """As `OwnPace.fill`, but it may return with some envs in the middle of the next rollout's steps."""
        pace, rollout, head, in_head = self.pace, actor.rollout, self.head, self.in_head
        self._is_open = False
        while True:
            if not self._is_open:
                self._leave_head(actor, np.flatnonzero(in_head & (head.cursors == head.steps)))
            is_done = rollout.cursors == rollout.steps
            self.admit(actor, is_done)
            pace.send(actor, np.flatnonzero(~(pace.is_stepping | in_head | is_done)), noise)
            if in_head.any():
                due = in_head & ~pace.is_stepping & (head.cursors < head.steps)
                pace.send(self.actor, np.flatnonzero(due), self._noise)
            if is_done.all():
                return
            arrived = pace.receive()
            pace.record(actor, arrived[~in_head[arrived]])
            pace.record(self.actor, arrived[in_head[arrived]])
            if after_steps:
                after_steps()

    def admit(self, actor: Actor, is_done: Array) -> None:
        """Move the envs that have finished the actor's rollout into the head, if it is free and its weights known."""
        if not (self._is_open or (is_done.any() and not self.in_head.any() and self.take_next_weights())):
            return
        rollout, head = actor.rollout, self.head
        if not self._is_open:
            self._is_open, head.first_step = True, rollout.first_step + rollout.steps
            generator = copy.deepcopy(self.pace.collector.generator)  # the next rollout draws the same numbers again
            noises = actor.policy.network.noise(generator, rollout.envs, rollout.steps)
            self._noise: Array = np.stack(list(itertools.islice(noises, head.steps)))
            self.actor.begin(head)
        if len(envs := np.flatnonzero(is_done & ~self.in_head)):
            head.start_from(rollout.tail(), envs)
            self.actor.state[envs], head.cursors[envs], self.in_head[envs] = actor.state[envs], 0, True

    def _leave_head(self, actor: Actor, envs: Array) -> None:
        if len(envs):
            actor.rollout.begin_with(self.head.arrays(), envs)
            actor.state[envs], self.in_head[envs] = self.actor.state[envs], False

    def finish(self) -> None:
        """Between rollouts: take every env to the end of the head, so that timing does not decide where it stands."""
        self.in_head[:] = False
        with self.pace.collector.acting():  # other threads would round differently
            self.pace.fill(self.actor, self._noise)
