"""Fills an off-policy rollout with one call to the kernels between two steps of the envs.

Such a rollout is a few steps long and is filled again and again, so every call that it takes is prepared once.
The result is that of `LocalCollector`'s own loop, bit for bit.
"""

import functools
import time

import numpy as np

from corral.core.errors import TrainingError
from corral.data.actors import Actor, KernelActor
from corral.data.collector import Collector, RolloutAbandonedError
from corral.data.recorder import NAN_ACTION, StepRecorder
from corral.data.rollout import Frames, Rollout
from corral.kernels import acting
from corral.kernels.array_jobs import assignment, random_fill
from corral.kernels.recording import record_step
from corral.kernels.sequences import Call, CallSequence, Job
from corral.nn.network import NOISE_AT_ONCE, Network

_MOST_STEPS = 256  # preparing a step takes about a millisecond


def can_prepare(actor: Actor, recorder: StepRecorder, rollout: Rollout) -> bool:
    network = actor.policy.network
    return (
        isinstance(actor, KernelActor)
        and actor.program is not None
        and type(rollout) is Rollout
        and network.off_policy
        and rollout.steps <= _MOST_STEPS
        and rollout.valid.size * sum(network.noise_columns) <= NOISE_AT_ONCE
        and type(network).noise is Network.noise
        and not network.settings.use_sde
        and not recorder.writer.has_more_to_check
    )


class PreparedSteps:
    """Build it where `can_prepare` holds, after `actor.begin`. A rollout starts from `tail`, and leaves its own there.

    Args:
        collector: Has the envs, the generator and the deadline, and counts the time spent waiting.
        actor: Acts in the rollout that it began last.
        recorder: Does the rarer work after a step.
    """

    def __init__(self, collector: Collector, actor: KernelActor, recorder: StepRecorder) -> None:
        self.collector, self.actor, self.recorder = collector, actor, recorder
        self.rollout, self.state, self.program = actor.rollout, actor.state, actor.program
        rollout, policy = self.rollout, actor.policy
        self.tail = Frames(policy, 0, rollout.envs).tail()
        self._noise = np.zeros((rollout.steps, *actor.no_noise.shape), np.float32)
        noise, normals = self._noise.reshape(rollout.valid.size, -1), policy.network.noise_columns[0]

        start = assignment(rollout.cursors, np.zeros_like(rollout.cursors))
        for array, part in zip((rollout.ages, rollout.masks, *rollout.frames), self.tail, strict=True):
            start += assignment(array[: len(part)], part)
        start += policy.preprocessor.normalization_jobs()
        start += random_fill(noise[:, :normals], collector.generator, "standard_normal")
        start += random_fill(noise[:, normals:], collector.generator, "standard_exponential")
        end = [job for pair in zip(self.tail, rollout.tail(), strict=True) for job in assignment(*pair)]
        following = [*map(self._acting, range(1, rollout.steps)), end]
        self._start = CallSequence([*start, *self._acting(0)])
        self._after_steps = [CallSequence([*self._recording(step), *jobs]) for step, jobs in enumerate(following)]

    def fits(self, actor: KernelActor, rollout: Rollout) -> bool:
        return rollout is self.rollout and actor.state is self.state and actor.program is self.program

    def _acting(self, step: int) -> list[Job]:
        actor, recorder, rollout, noise = self.actor, self.recorder, self.rollout, self._noise[step]
        if rollout.masks.size or recorder.coding.table is not None:
            return [functools.partial(recorder.act, actor, actor.all_envs, noise)]
        scaling = recorder.env_actions, rollout.actions, rollout.cursors, actor.all_envs, recorder.coding.scaling
        return [
            Call(acting.act, (actor.all_envs, True, noise, actor.state, *actor.arguments)),
            Call(acting.to_env_units, scaling, _refuse_action, usual=True),
            *(job for buffer, values in recorder.action_views for job in assignment(buffer, values)),
        ]

    def _recording(self, step: int) -> list[Job]:
        rollout, writer, envs, slot = self.rollout, self.recorder.writer, self.actor.all_envs, step + self.rollout.stack
        if writer.wide_vectors or writer.mask is not None:
            jobs: list[Job] = [functools.partial(writer.write, rollout, slot)]
        else:
            frame = rollout.frames[0][slot]
            jobs = [job for vector, values in writer.vectors for job in assignment(frame[:, vector.columns], values)]
        attend = functools.partial(self.recorder.attend_to, self.actor, envs)
        return [*jobs, Call(record_step, (envs, *self.recorder.arguments(rollout)[0]), attend)]

    def fill(self) -> None:
        collector = self.collector
        self._start()
        for after_step in self._after_steps:
            started = time.perf_counter()
            if time.monotonic() > collector.deadline:
                raise RolloutAbandonedError
            collector.envs.step_in_place()
            collector.env_seconds += time.perf_counter() - started
            after_step()


def _refuse_action(_: int) -> None:
    raise TrainingError(NAN_ACTION)
