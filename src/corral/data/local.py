"""Fills rollouts from envs in this process or its workers."""

import json
import time
from collections.abc import Callable, Iterable

import numpy as np

from corral.core.spaces import Array
from corral.data import pacing
from corral.data.actors import Actor, KernelActor
from corral.data.collector import Collector, RolloutAbandonedError
from corral.data.experience import Experience, record_experience
from corral.data.head_start import HeadStart
from corral.data.own_pace import Hook, OwnPace
from corral.data.prepared_steps import PreparedSteps, can_prepare
from corral.data.recorder import StepRecorder
from corral.data.rollout import Frames, Rollout
from corral.data.step_infos import RolloutWithInfos
from corral.envs.engine.buffers import Episode
from corral.envs.engine.envs import Envs
from corral.kernels.recording import record_step
from corral.nn.policy import Policy


class LocalCollector(Collector):
    def __init__(self, envs: Envs, policy: Policy, actor: Actor, generator: np.random.Generator) -> None:
        super().__init__(envs, policy, generator)
        self.actor, self.network = actor, policy.network  # a module's attributes are slow
        self.recorder = StepRecorder(envs.buffers, policy)
        self.pace = OwnPace(self, self.recorder)
        self.tail = Frames(policy, 0, envs.num_envs).tail()
        self.all_envs = np.arange(envs.num_envs)
        self.env_steps = 0  # that each env took before this rollout
        self.was_reset = False
        self.are_envs_slow: bool | None = None  # in the latest rollout
        self.head_start: HeadStart | None = None
        self._prepared: PreparedSteps | None = None
        # What `catch_up` leaves for the next rollout: its first steps and their episodes, or what went wrong in them.
        self._head: dict[str, Array] = {}
        self._head_episodes: list[Episode] = []
        self._failure: Exception | None = None

    def reset(self, seeds: list[int] | None = None) -> None:
        self.envs.reset_in_place(seeds)
        self.envs.pop_episodes()
        self.pace.is_stepping[:] = False
        if self.head_start:
            self.head_start.in_head[:] = False
        self._head, self._head_episodes = {}, []
        if isinstance(self._failure, RolloutAbandonedError):
            self._failure = None
        self.recorder.writer.check(np.full(self.envs.num_envs, self.env_steps), self.all_envs)
        blank = Frames(self.policy, 0, self.envs.num_envs)
        self.recorder.writer.write(blank, blank.stack - 1)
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
        if self.head_start or self._head:
            self._fill(self._after_head, rollout, after_steps, noise)
            self._watch_for_calls()
        elif not pacing.may_leave_lock_step(self.envs, rollout):
            if after_steps or noise is not None or not self._fill_as_prepared(rollout):
                self._fill(self._in_lock_step, rollout, after_steps, noise)
        else:
            earlier = self.env_seconds
            self._fill(self._in_lock_step if self.are_envs_slow is False else self._apart, rollout, after_steps, noise)
            self.are_envs_slow = pacing.is_slow((self.env_seconds - earlier) / rollout.steps, self.are_envs_slow)

    def record(self, steps: int, noise: Array | None = None) -> Experience:
        self.catch_up()
        self._head, self._head_episodes = {}, []
        rollout = Rollout(self.policy, steps, self.envs.num_envs)
        return record_experience(self.envs, rollout, lambda copy: self._fill(self._in_lock_step, rollout, copy, noise))

    def _fill(self, take_steps: Callable[..., None], rollout: Rollout, after_steps: Hook, noise: Array | None) -> None:
        if self._failure:
            failure, self._failure = self._failure, None
            raise failure
        rollout.start_from(self.tail)
        rollout.cursors.fill(0)
        rollout.first_step = self.env_steps
        if self.was_reset:  # a Ray worker gets the policy, and with it the frames' origins, only after its reset
            self.recorder.writer.write(rollout, rollout.stack - 1)
            self.was_reset = False
        self.actor.begin(rollout)
        noises = self.network.noise(self.generator, rollout.envs, rollout.steps) if noise is None else noise
        take_steps(rollout, noises, after_steps)
        if not rollout.finals:
            self.actor.compute_values(self.all_envs)
        self.env_steps += rollout.steps
        self.tail = [part.copy() for part in rollout.tail()]

    def _fill_as_prepared(self, rollout: Rollout) -> bool:
        """Whether the rollout could be filled in that way, which is the quickest."""
        actor, prepared = self.actor, self._prepared
        if self.was_reset or self._failure or not (rollout.finals and isinstance(actor, KernelActor)):
            return False
        if prepared is None or not prepared.fits(actor, rollout):
            if not can_prepare(actor, self.recorder, rollout):
                return False
            actor.begin(rollout)
            prepared = self._prepared = PreparedSteps(self, actor, self.recorder)
        if actor.guard.owners or actor.rollout is not rollout:
            actor.begin(rollout)
            if not actor.program:
                return False
        if self.tail is not prepared.tail:
            for own, part in zip(prepared.tail, self.tail, strict=True):
                own[...] = part
            self.tail = prepared.tail
        rollout.first_step = self.env_steps
        prepared.fill()
        self.env_steps += rollout.steps
        return True

    def _in_lock_step(self, rollout: Rollout, noises: Iterable[Array], after_steps: Hook) -> None:
        envs, actor, everyone = self.envs, self.actor, self.all_envs
        recorder, writer = self.recorder, self.recorder.writer
        recording, needs_attention = recorder.arguments(rollout)
        for step, noise in enumerate(noises):
            recorder.act(actor, everyone, noise)
            started = time.perf_counter()
            if time.monotonic() > self.deadline:
                raise RolloutAbandonedError
            if isinstance(rollout, RolloutWithInfos):
                rollout.step_envs(envs, step)
            else:
                envs.step_in_place()
            self.env_seconds += time.perf_counter() - started
            writer.write(rollout, step + rollout.stack)
            flags = record_step(everyone, *recording) & needs_attention
            if flags or writer.has_more_to_check:
                recorder.attend_to(actor, everyone, flags)
            if after_steps:
                after_steps()

    def _apart(self, rollout: Rollout, noises: Iterable[Array], after_steps: Hook) -> None:
        self.pace.fill(self.actor, np.stack(list(noises)), after_steps)

    def _after_head(self, rollout: Rollout, noises: Iterable[Array], after_steps: Hook) -> None:
        self.envs.engine.before_next_call = None
        head, self._head = self._head, {}
        if head and rollout.can_begin_with(head):  # a resume may have changed its shape
            rollout.begin_with(head)
        self.envs.engine.finished += self._head_episodes
        self._head_episodes = []
        (self.head_start or self.pace).fill(self.actor, np.stack(list(noises)), after_steps)

    def begin_next_rollout(self) -> None:
        """The next rollout's weights are known by now. Whether its head had begun must not be left to timing."""
        if self.head_start:
            self.head_start.admit(self.actor, np.ones(self.envs.num_envs, bool))
            self._watch_for_calls()

    def _watch_for_calls(self) -> None:
        if self.head_start and self.head_start.in_head.all():
            self.envs.engine.before_next_call = self.catch_up

    def catch_up(self) -> None:
        engine, head_start = self.envs.engine, self.head_start
        if not (head_start and engine.before_next_call):
            return
        engine.before_next_call, unread, self._failure = None, len(engine.finished), RolloutAbandonedError()
        try:
            head_start.finish()
        except Exception as error:  # it belongs to the next rollout, and must not cost this one its checkpoint
            self._failure = error
            return
        self._failure, self._head_episodes, engine.finished[unread:] = None, engine.finished[unread:], []
        self._head, self.tail = head_start.head.arrays(), [part.copy() for part in head_start.head.tail()]
        self.actor.state[:] = head_start.actor.state

    def state(self) -> dict[str, Array] | None:
        self.catch_up()
        if self._failure:
            return None
        state = {"memory": self.actor.state, "env_steps": np.array(self.env_steps)}
        if self._head:
            state["head_episodes"] = np.frombuffer(json.dumps(self._head_episodes).encode(), np.uint8)
        state |= {f"head.{name}": part for name, part in self._head.items()}
        return state | {f"tail.{index}": part for index, part in enumerate(self.tail)}

    def restore(self, state: dict[str, Array]) -> None:
        self.actor.state, self.env_steps = state["memory"].copy(), int(state["env_steps"])
        self.was_reset = False
        self.tail = [state[f"tail.{index}"] for index in range(len(self.tail))]
        self._head = {name.removeprefix("head."): part for name, part in state.items() if name.startswith("head.")}
        if self._head:
            self._head_episodes = list(map(Episode.from_json, json.loads(state["head_episodes"].tobytes())))
