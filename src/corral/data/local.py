"""Fills rollouts from envs in this process or its workers."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from corral.core.errors import SimulatorError, TrainingError
from corral.core.spaces import Array
from corral.data import pacing
from corral.data.actors import Actor
from corral.data.collector import Collector, RolloutAbandonedError
from corral.data.experience import Experience, record_experience
from corral.data.frames import FrameWriter
from corral.data.rollout import Frames, Rollout
from corral.data.step_infos import RolloutWithInfos
from corral.envs.engine.envs import Envs
from corral.kernels.recording import ENDED, NEEDS_BOOTSTRAP, NOT_FINITE, record_step
from corral.nn.policy import Policy

Hook = Callable[[], None] | None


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
        self.all_envs = np.arange(envs.num_envs)
        self.env_steps = 0  # that each env took before this rollout; errors quote it
        self.was_reset = False
        self.are_envs_slow: bool | None = None  # in the latest rollout

    def reset(self, seeds: list[int] | None = None) -> None:
        self.envs.reset_in_place(seeds)
        self.envs.pop_episodes()
        self.writer.check(np.full(self.envs.num_envs, self.env_steps), self.all_envs)
        blank = Frames(self.policy, 0, self.envs.num_envs)
        self.writer.write(blank, blank.stack - 1)
        self.tail, self.was_reset = blank.tail(), True

    def forget_warm_up(self) -> None:
        self.reset()
        self.env_steps = 0

    def fill(self, rollout: Rollout, after_steps: Hook = None, noise: Array | None = None) -> None:
        """Fill the rollout, with the envs at their own pace where that pays.

        Args:
            rollout: What to fill.
            after_steps: Called whenever some envs have taken a step.
            noise: A row for each step and env, which takes the place of the generator's.
        """
        if not pacing.may_leave_lock_step(self.envs, rollout):
            return self._fill(self._in_lock_step, rollout, after_steps, noise)
        earlier = self.env_seconds
        self._fill(self._in_lock_step if self.are_envs_slow is False else self._apart, rollout, after_steps, noise)
        self.are_envs_slow = pacing.is_slow((self.env_seconds - earlier) / rollout.steps, self.are_envs_slow)
        return None

    def record(self, steps: int, noise: Array | None = None) -> Experience:
        rollout = Rollout(self.policy, steps, self.envs.num_envs)
        return record_experience(self.envs, rollout, lambda copy: self._fill(self._in_lock_step, rollout, copy, noise))

    def _fill(self, take_steps: Callable[..., None], rollout: Rollout, after_steps: Hook, noise: Array | None) -> None:
        rollout.start_from(self.tail)
        rollout.cursors.fill(0)
        if self.was_reset:  # a Ray worker gets the policy, and with it the frames' origins, only after its reset
            self.writer.write(rollout, rollout.stack - 1)
            self.was_reset = False
        self.actor.begin(rollout)
        noises = self.network.noise(self.generator, rollout.envs, rollout.steps) if noise is None else noise
        take_steps(rollout, noises, after_steps)
        if not rollout.finals:
            self.actor.compute_values(self.all_envs)
        self.env_steps += rollout.steps
        self.tail = [part.copy() for part in rollout.tail()]

    def _in_lock_step(self, rollout: Rollout, noises: Iterable[Array], after_steps: Hook) -> None:
        envs, writer, everyone = self.envs, self.writer, self.all_envs
        recording, needs_attention = self._recording(rollout)
        for step, noise in enumerate(noises):
            self._act(rollout, everyone, noise)
            started = time.monotonic()
            if started > self.deadline:
                raise RolloutAbandonedError
            if isinstance(rollout, RolloutWithInfos):
                rollout.step_envs(envs, step)
            else:
                envs.step_in_place()
            self.env_seconds += time.monotonic() - started
            writer.write(rollout, step + rollout.stack)
            flags = record_step(everyone, *recording) & needs_attention
            if flags or writer.has_more_to_check:
                self._attend_to(rollout, everyone, flags)
            if after_steps:
                after_steps()

    def _apart(self, rollout: Rollout, noises: Iterable[Array], after_steps: Hook) -> None:
        """Act for whichever envs are due. Each has its own column of the noise, so their order changes nothing."""
        envs, writer, cursors, noise = self.envs, self.writer, rollout.cursors, np.stack(list(noises))
        recording, needs_attention = self._recording(rollout)
        due, stepping = self.all_envs, 0
        while len(due) or stepping:
            if len(due):
                self._act(rollout, due, noise[cursors[due], due])
            started = time.monotonic()
            if started > self.deadline:
                while stepping:
                    stepping -= len(envs.receive())
                raise RolloutAbandonedError
            envs.send(due.tolist())
            arrived = envs.receive()
            stepping += len(due) - len(arrived)
            self.env_seconds += time.monotonic() - started
            writer.write(rollout, cursors[arrived] + rollout.stack, arrived)
            flags = record_step(arrived, *recording) & needs_attention
            if flags or writer.has_more_to_check:
                self._attend_to(rollout, arrived, flags)
            if after_steps:
                after_steps()
            due = arrived[cursors[arrived] < rollout.steps]

    def _recording(self, rollout: Rollout) -> tuple[tuple[Any, ...], int]:
        """The arguments of `record_step` after the envs, and those of its flags that matter to this rollout."""
        buffers = self.envs.buffers
        outcome = buffers.rewards, buffers.terminated, buffers.truncated, buffers.valid
        stored = rollout.rewards, rollout.terminated, rollout.truncated, rollout.valid
        arguments = rollout.cursors, outcome, stored, rollout.ages, rollout.frames[0], rollout.stack
        return arguments, NOT_FINITE | (ENDED if rollout.finals else NEEDS_BOOTSTRAP)

    def _act(self, rollout: Rollout, envs: Array, noise: Array) -> None:
        """Choose these envs' actions, and hand them to the engine."""
        if rollout.masks.size:
            self._check_masks(rollout, envs)
        self.actor.act(envs, noise)
        if not self.coding.write(self.env_actions, rollout.actions, rollout.cursors, envs):
            raise TrainingError("The policy's action is NaN. Lower learning_rate, or set normalize=true.")
        for buffer, values in self.action_views:
            buffer[...] = values

    def _attend_to(self, rollout: Rollout, envs: Array, flags: int) -> None:
        """The rarer work after these envs' steps have been recorded. `flags` are those of `record_step`."""
        if flags & NOT_FINITE or self.writer.has_more_to_check:
            self._check_step(rollout, envs)
        if flags & ENDED and rollout.finals:
            self._keep_finals(rollout, rollout.finals, envs)
        elif flags & NEEDS_BOOTSTRAP:
            self._bootstrap_truncated(rollout, envs)

    def _cut_short(self, envs: Array) -> Array:
        """Those of these envs whose episode a time limit has just ended."""
        buffers = self.envs.buffers
        cut_short: Array = envs[(buffers.truncated & buffers.valid & ~buffers.terminated)[envs]]
        return cut_short

    def _keep_finals(self, rollout: Rollout, finals: Frames, envs: Array) -> None:
        has_final, ended = self.envs.buffers.has_final, envs[rollout.ages[rollout.cursors[envs], envs] == 0]
        steps = rollout.cursors[ended] - 1
        self.final_writer.write(finals, steps, ended)
        # A simulator may end an episode because it blew up. Nothing bootstraps from that.
        sound = np.isfinite(finals.frames[0][steps, ended]).all(1)
        rollout.has_final[steps, ended] = has_final[ended] & sound
        if self.final_writer.has_more_to_check or not sound.all():
            self.final_writer.check(self.env_steps + rollout.cursors, self._cut_short(ended[has_final[ended]]))

    def _bootstrap_truncated(self, rollout: Rollout, envs: Array) -> None:
        """Value the episodes that a time limit ended, by putting their last observations in the next slot."""
        envs = self._cut_short(envs)
        if not (has_final := self.envs.buffers.has_final[envs]).all():
            last = rollout.cursors[envs] - 1, envs
            rollout.final_values[last] = rollout.values[last]  # all that is known where the source hides the end
            envs = envs[has_final]
            if not len(envs):
                return
        self.final_writer.check(self.env_steps + rollout.cursors, envs)
        cursors = rollout.cursors[envs]
        last, slots = (cursors - 1, envs), cursors + (rollout.stack - 1)
        self.final_writer.write(rollout, slots, envs)
        rollout.ages[cursors, envs] = rollout.ages[last] + 1
        self.actor.compute_values(envs)
        rollout.final_values[last] = rollout.values[cursors, envs]
        rollout.ages[cursors, envs] = 0
        self.writer.write(rollout, slots, envs)

    def _check_step(self, rollout: Rollout, envs: Array) -> None:
        buffers, steps = self.envs.buffers, self.env_steps + rollout.cursors
        self.writer.check(steps, envs)
        for env in envs[(~np.isfinite(buffers.rewards) & buffers.valid)[envs]]:
            raise SimulatorError(f"Env {env} returned the reward {buffers.rewards[env]} at step {steps[env]}.")

    def _check_masks(self, rollout: Rollout, envs: Array) -> None:
        masks = rollout.masks[rollout.cursors[envs] + (rollout.stack - 1), envs]
        for env in envs[self.coding.without_a_choice(masks)]:
            if not self.envs.buffers.may_await_reset(env):
                step = self.env_steps + rollout.cursors[env]
                raise SimulatorError(f"Env {env} allows no action: its mask is empty at step {step}.")

    def state(self) -> dict[str, Array]:
        tail = {f"tail.{index}": part for index, part in enumerate(self.tail)}
        return {"memory": self.actor.state, "env_steps": np.array(self.env_steps), **tail}

    def restore(self, state: dict[str, Array]) -> None:
        self.actor.state, self.env_steps = state["memory"].copy(), int(state["env_steps"])
        self.was_reset = False
        self.tail = [state[f"tail.{index}"] for index in range(len(self.tail))]
