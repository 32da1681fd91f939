"""Fills a rollout without waiting for the slowest env: whichever envs are due act as one batch."""

import math
import time
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from corral.core.spaces import Array
from corral.data.actors import Actor
from corral.data.collector import Collector, RolloutAbandonedError
from corral.data.recorder import StepRecorder
from corral.kernels.recording import record_step

Hook = Callable[[], None] | None

_LEAST_STALL = 0.01  # seconds beyond an env's usual step; a busy machine causes shorter ones


class OwnPace:
    """Each env has its own column of the noise, so the order in which they fall due changes nothing.

    Args:
        collector: Has the envs and the deadline, and counts the time spent waiting.
        recorder: Moves actions and results between the envs and a rollout.
    """

    def __init__(self, collector: Collector, recorder: StepRecorder) -> None:
        self.collector, self.envs, self.recorder = collector, collector.envs, recorder
        self.is_stepping = np.zeros(self.envs.num_envs, bool)
        self._arrivals: Array = np.zeros((0, 0))  # when each step of the latest `fill` ended

    def fill(self, actor: Actor, noise: Array, after_steps: Hook = None) -> None:
        """Take every env from its cursor to the end of the actor's rollout. Some may be in mid-step already."""
        cursors, steps = actor.rollout.cursors, actor.rollout.steps
        self._arrivals = np.zeros(actor.rollout.valid.shape)
        self.send(actor, np.flatnonzero(~self.is_stepping & (cursors < steps)), noise)
        while self.is_stepping.any():
            arrived = self.receive()
            self._arrivals[cursors[arrived], arrived] = time.perf_counter()
            self.record(actor, arrived)
            self.send(actor, arrived[cursors[arrived] < steps], noise)
            if after_steps:
                after_steps()

    def send(self, actor: Actor, envs: Array, noise: Array) -> None:
        """Act for these envs, and start their steps. `noise` has a row for each step and env of the rollout."""
        if not len(envs):
            return
        self.recorder.act(actor, envs, noise[actor.rollout.cursors[envs], envs])
        if time.monotonic() > self.collector.deadline:
            while self.is_stepping.any():
                self.receive()
            raise RolloutAbandonedError
        self.envs.send(envs.tolist())
        self.is_stepping[envs] = True

    def receive(self) -> Array:
        started = time.perf_counter()
        arrived = self.envs.receive()
        self.collector.env_seconds += time.perf_counter() - started
        self.is_stepping[arrived] = False
        return arrived

    def record(self, actor: Actor, envs: Array) -> None:
        if not len(envs):
            return
        rollout, recorder = actor.rollout, self.recorder
        recorder.writer.write(rollout, rollout.cursors[envs] + rollout.stack, envs)
        arguments, needs_attention = recorder.arguments(rollout)
        flags = record_step(envs, *arguments) & needs_attention
        if flags or recorder.writer.has_more_to_check:
            recorder.attend_to(actor, envs, flags)

    def tail_seconds(self) -> float:
        """How long an env can expect to wait for the last, at the end of a rollout like the latest.

        It is worked out from the spread of all the steps, which varies far less between runs than one such wait does.
        """
        if len(self._arrivals) < 2 or not self._arrivals.all():
            return 0.0
        durations, groups = np.diff(self._arrivals, axis=0), self.envs.engine.groups
        delays = durations - np.median(durations, axis=0)
        variance = np.where(delays > _LEAST_STALL, delays, 0).var(axis=0).mean()
        largest_of_normals = NormalDist().inv_cdf((groups - 0.375) / (groups + 0.25))  # Blom's approximation
        return largest_of_normals * math.sqrt(variance * len(self._arrivals))
