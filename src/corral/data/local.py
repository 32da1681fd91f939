"""Fills rollouts from envs in this process or its workers."""

import time
from collections.abc import Callable

import numpy as np

from corral.core.errors import SimulatorError, TrainingError
from corral.core.spaces import Array
from corral.data.actors import Actor
from corral.data.collector import Collector, RolloutAbandonedError
from corral.data.experience import Experience, record_experience
from corral.data.frames import FrameWriter
from corral.data.rollout import Frames, Rollout
from corral.data.step_infos import RolloutWithInfos
from corral.envs.engine.envs import Envs
from corral.kernels.recording import ENDED, NEEDS_BOOTSTRAP, NOT_FINITE, record_step
from corral.nn.policy import Policy


class LocalCollector(Collector):
    def __init__(self, envs: Envs, policy: Policy, actor: Actor, generator: np.random.Generator) -> None:
        super().__init__(envs, policy, generator)
        self.actor, self.network, self.coding = actor, policy.network, policy.coding  # a module's attributes are slow
        buffers, coding = envs.buffers, policy.coding
        self.writer = FrameWriter(policy.preprocessor, buffers.observations)
        self.final_writer = FrameWriter(policy.preprocessor, buffers.final_observations)
        self.env_actions = np.zeros((envs.num_envs, coding.scaling.shape[1]))
        self.action_views = [
            (buffer.reshape(envs.num_envs, -1), self.env_actions[:, columns])
            for buffer, columns in zip(buffers.actions, coding.columns, strict=True)
        ]
        self.tail = Frames(policy, 0, envs.num_envs).tail()
        self.env_steps = 0  # that each env has taken; errors quote it
        self.was_reset = False

    def reset(self, seeds: list[int] | None = None) -> None:
        self.envs.reset_in_place(seeds)
        self.envs.pop_episodes()
        self.writer.check(self.env_steps)
        blank = Frames(self.policy, 0, self.envs.num_envs)
        self.writer.write(blank, blank.stack - 1)
        self.tail, self.was_reset = blank.tail(), True

    def forget_warm_up(self) -> None:
        self.reset()
        self.env_steps = 0

    def fill(self, rollout: Rollout, after_step: Callable[[], None] | None = None, noise: Array | None = None) -> None:
        """`noise`, a row for each step and env, takes the place of the generator's."""
        envs, actor, writer, buffers = self.envs, self.actor, self.writer, self.envs.buffers
        outcome = buffers.rewards, buffers.terminated, buffers.truncated, buffers.valid
        stored = rollout.rewards, rollout.terminated, rollout.truncated, rollout.valid
        coding, masked = self.coding, rollout.masks.size > 0
        rollout.start_from(self.tail)
        if self.was_reset:  # a Ray worker gets the policy, and with it the frames' origins, only after its reset
            writer.write(rollout, rollout.stack - 1)
            self.was_reset = False
        actor.begin(rollout)

        noises = self.network.noise(self.generator, rollout.envs, rollout.steps) if noise is None else noise
        for step, step_noise in enumerate(noises):
            slot = step + rollout.stack
            if masked:
                self._check_masks(rollout.masks[slot - 1])
            actor.act(step, step_noise)
            if not coding.write(self.env_actions, rollout.actions, step):
                raise TrainingError("The policy's action is NaN. Lower learning_rate, or set normalize=true.")
            for buffer, values in self.action_views:
                buffer[...] = values
            started = time.monotonic()
            if started > self.deadline:
                raise RolloutAbandonedError
            if isinstance(rollout, RolloutWithInfos):
                rollout.step_envs(envs, step)
            else:
                envs.step_in_place()
            self.env_seconds += time.monotonic() - started
            self.env_steps += 1
            writer.write(rollout, slot)
            flags = record_step(step, outcome, stored, rollout.ages, rollout.frames[0], slot)
            if flags & NOT_FINITE or writer.has_more_to_check:
                self._check_step()
            if flags & ENDED and rollout.finals:
                self._keep_finals(rollout, rollout.finals, step)
            elif flags & NEEDS_BOOTSTRAP:
                self._bootstrap_truncated(rollout, step)
            if after_step:
                after_step()
        if not rollout.finals:
            actor.compute_values(rollout.steps, np.arange(rollout.envs))
        self.tail = [part.copy() for part in rollout.tail()]

    def record(self, steps: int, noise: Array | None = None) -> Experience:
        rollout = Rollout(self.policy, steps, self.envs.num_envs)
        return record_experience(self.envs, rollout, lambda after_step: self.fill(rollout, after_step, noise))

    def _keep_finals(self, rollout: Rollout, finals: Frames, step: int) -> None:
        buffers = self.envs.buffers
        self.final_writer.write(finals, step)
        # A simulator may end an episode because it blew up. Nothing bootstraps from that.
        sound = np.isfinite(finals.frames[0][step]).all(1)
        rollout.has_final[step] = buffers.has_final & sound
        if self.final_writer.has_more_to_check or not sound.all():
            cut_short = buffers.truncated & buffers.valid & ~buffers.terminated
            self.final_writer.check(self.env_steps, np.flatnonzero(cut_short & buffers.has_final))

    def _bootstrap_truncated(self, rollout: Rollout, step: int) -> None:
        """Value the episodes that a time limit ended, by putting their last observations in the next slot."""
        buffers = self.envs.buffers
        cut_short = buffers.truncated & buffers.valid & ~buffers.terminated
        rollout.final_values[step] = rollout.values[step]  # all that is known where the source hides the end
        known = np.flatnonzero(cut_short & buffers.has_final)
        if not len(known):
            return
        self.final_writer.check(self.env_steps, known)
        self.final_writer.write(rollout, step + rollout.stack)
        rollout.ages[step + 1, known] = rollout.ages[step, known] + 1
        self.actor.compute_values(step + 1, known)
        rollout.final_values[step, known] = rollout.values[step + 1, known]
        rollout.ages[step + 1, known] = 0
        self.writer.write(rollout, step + rollout.stack)

    def _check_step(self) -> None:
        buffers = self.envs.buffers
        self.writer.check(self.env_steps)
        for env in np.flatnonzero(~np.isfinite(buffers.rewards) & buffers.valid):
            raise SimulatorError(f"Env {env} returned the reward {buffers.rewards[env]} at step {self.env_steps}.")

    def _check_masks(self, masks: Array) -> None:
        for env in self.policy.coding.without_a_choice(masks):
            if not self.envs.buffers.may_await_reset(env):
                raise SimulatorError(f"Env {env} allows no action: its mask is empty at step {self.env_steps}.")

    def state(self) -> dict[str, Array]:
        tail = {f"tail.{index}": part for index, part in enumerate(self.tail)}
        return {"memory": self.actor.state, "env_steps": np.array(self.env_steps), **tail}

    def restore(self, state: dict[str, Array]) -> None:
        self.actor.state, self.env_steps = state["memory"].copy(), int(state["env_steps"])
        self.was_reset = False
        self.tail = [state[f"tail.{index}"] for index in range(len(self.tail))]
