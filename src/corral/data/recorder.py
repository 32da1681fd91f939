"""What happens on either side of a step: actions go to the engine's buffers, and its results into a rollout."""

from typing import Any

import numpy as np

from corral.core.errors import SimulatorError, TrainingError
from corral.core.spaces import Array
from corral.data.actors import Actor
from corral.data.frames import FrameWriter
from corral.data.rollout import Frames, Rollout
from corral.envs.engine.buffers import StepBuffers
from corral.kernels.recording import ENDED, NEEDS_BOOTSTRAP, NOT_FINITE
from corral.nn.policy import Policy

NAN_ACTION = "The policy's action is NaN. Lower learning_rate, or set normalize=true."


class StepRecorder:
    """Its methods work on some envs, each at its cursor in the actor's rollout. The others may be in mid-step."""

    def __init__(self, buffers: StepBuffers, policy: Policy) -> None:
        self.buffers, self.coding = buffers, policy.coding
        self.writer = FrameWriter(policy.preprocessor, buffers.observations)
        self.final_writer = FrameWriter(policy.preprocessor, buffers.final_observations)
        self.env_actions = np.zeros((len(buffers.rewards), self.coding.scaling.shape[1]))
        self.action_views = [
            (buffer.reshape(len(buffer), -1), self.env_actions[:, columns])
            for buffer, columns in zip(buffers.actions, self.coding.columns, strict=True)
        ]

    def arguments(self, rollout: Rollout) -> tuple[tuple[Any, ...], int]:
        """The arguments of `record_step` after the envs, and those of its flags that matter to this rollout."""
        buffers = self.buffers
        outcome = buffers.rewards, buffers.terminated, buffers.truncated, buffers.valid
        stored = rollout.rewards, rollout.terminated, rollout.truncated, rollout.valid
        arguments = rollout.cursors, outcome, stored, rollout.ages, rollout.frames[0], rollout.stack
        return arguments, NOT_FINITE | (ENDED if rollout.finals else NEEDS_BOOTSTRAP)

    def act(self, actor: Actor, envs: Array, noise: Array) -> None:
        """Choose these envs' actions, and hand them to the engine."""
        rollout = actor.rollout
        if rollout.masks.size:
            self._check_masks(rollout, envs)
        actor.act(envs, noise)
        if not self.coding.write(self.env_actions, rollout.actions, rollout.cursors, envs):
            raise TrainingError(NAN_ACTION)
        for buffer, values in self.action_views:
            buffer[...] = values  # the rows of envs in mid-step keep their values

    def attend_to(self, actor: Actor, envs: Array, flags: int) -> None:
        """The rarer work after these envs' steps have been recorded. `flags` are those of `record_step`."""
        rollout = actor.rollout
        if flags & NOT_FINITE or self.writer.has_more_to_check:
            self._check_step(rollout, envs)
        if flags & ENDED and rollout.finals:
            self._keep_finals(rollout, rollout.finals, envs)
        elif flags & NEEDS_BOOTSTRAP:
            self._bootstrap_truncated(actor, envs)

    def _cut_short(self, envs: Array) -> Array:
        """Those of these envs whose episode a time limit has just ended."""
        buffers = self.buffers
        cut_short: Array = envs[(buffers.truncated & buffers.valid & ~buffers.terminated)[envs]]
        return cut_short

    def _keep_finals(self, rollout: Rollout, finals: Frames, envs: Array) -> None:
        has_final, ended = self.buffers.has_final, envs[rollout.ages[rollout.cursors[envs], envs] == 0]
        steps = rollout.cursors[ended] - 1
        self.final_writer.write(finals, steps, ended)
        # A simulator may end an episode because it blew up. Nothing bootstraps from that.
        sound = np.isfinite(finals.frames[0][steps, ended]).all(1)
        rollout.has_final[steps, ended] = has_final[ended] & sound
        if self.final_writer.has_more_to_check or not sound.all():
            self.final_writer.check(rollout.first_step + rollout.cursors, self._cut_short(ended[has_final[ended]]))

    def _bootstrap_truncated(self, actor: Actor, envs: Array) -> None:
        """Value the episodes that a time limit ended, by putting their last observations in the next slot."""
        rollout, envs = actor.rollout, self._cut_short(envs)
        if not (has_final := self.buffers.has_final[envs]).all():
            last = rollout.cursors[envs] - 1, envs
            rollout.final_values[last] = rollout.values[last]  # all that is known where the source hides the end
            envs = envs[has_final]
            if not len(envs):
                return
        self.final_writer.check(rollout.first_step + rollout.cursors, envs)
        cursors = rollout.cursors[envs]
        last, slots = (cursors - 1, envs), cursors + (rollout.stack - 1)
        self.final_writer.write(rollout, slots, envs)
        rollout.ages[cursors, envs] = rollout.ages[last] + 1
        actor.compute_values(envs)
        rollout.final_values[last] = rollout.values[cursors, envs]
        rollout.ages[cursors, envs] = 0
        self.writer.write(rollout, slots, envs)

    def _check_step(self, rollout: Rollout, envs: Array) -> None:
        buffers, steps = self.buffers, rollout.first_step + rollout.cursors
        self.writer.check(steps, envs)
        for env in envs[(~np.isfinite(buffers.rewards) & buffers.valid)[envs]]:
            raise SimulatorError(f"Env {env} returned the reward {buffers.rewards[env]} at step {steps[env]}.")

    def _check_masks(self, rollout: Rollout, envs: Array) -> None:
        masks = rollout.masks[rollout.cursors[envs] + (rollout.stack - 1), envs]
        for env in envs[self.coding.without_a_choice(masks)]:
            if not self.buffers.may_await_reset(env):
                step = rollout.first_step + rollout.cursors[env]
                raise SimulatorError(f"Env {env} allows no action: its mask is empty at step {step}.")
