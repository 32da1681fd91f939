"""Fills rollouts from Ray workers. Each fills its own columns, so the learner cannot tell them from local ones.

The noise is drawn here and sent along, and the statistics are updated here. So the number of workers changes
nothing in a run, and a checkpoint needs nothing from any one of them.
"""

import functools
import time
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.data.collector import Collector, RolloutAbandonedError
from corral.data.experience import Experience
from corral.data.rollout import Rollout
from corral.envs.engine.envs import Envs
from corral.envs.engine.overdue import OverdueStep
from corral.integrations.ray.engine import RayEngine
from corral.integrations.ray.fragments import join_experience, join_fragments
from corral.integrations.ray.workers import PendingCalls
from corral.nn.policy import Policy
from corral.nn.weights import to_arrays

_POLL_SECONDS = 0.05
_FIRST_ROLLOUT_SECONDS = 300.0  # after this the first rollout is overdue
_TIMES_THE_LONGEST = 5  # and a later one after this many times the longest so far


class RayCollector(Collector):
    """Asks every worker for its envs' columns of each rollout.

    Args:
        envs: Those of a `RayEngine`.
        policy: The learner's. Its weights go to the workers before each rollout.
        generator: Draws the exploration noise.
        kernels: Whether the workers may act with the CPU kernels.
        graphs: Whether they may act with CUDA graphs.
    """

    def __init__(self, envs: Envs, policy: Policy, generator: np.random.Generator, kernels: bool, graphs: bool) -> None:
        super().__init__(envs, policy, generator)
        assert isinstance(envs.engine, RayEngine)
        self.engine, self.ray_workers = envs.engine, envs.engine.ray_workers
        self._longest_rollout = 0.0  # in seconds
        # The algorithm and the encoder may be a user's classes, which travel with the envs' files.
        settings = {name: value for name, value in policy.settings if name not in ("algo", "encoder")}
        arguments = settings, kernels, graphs, policy.device.type == "cuda" and self.ray_workers.settings.ray_gpus > 0
        self.engine.policy_request = "build_collector", arguments
        self.ray_workers.ask("build_collector", dict.fromkeys(self.ray_workers.workers, arguments))

    def reset(self, seeds: list[int]) -> None:
        shares = enumerate(self.engine.shares)
        self.ray_workers.ask("start_afresh", {w: (seeds[rows.start : rows.stop],) for w, rows in shares})
        self.envs.pop_episodes()

    def forget_warm_up(self) -> None:
        self.ray_workers.ask("forget_warm_up", dict.fromkeys(self.ray_workers.workers, ()))
        self.envs.pop_episodes()

    def fill(self, rollout: Rollout) -> None:
        started = time.monotonic()
        job = self._send("sample", rollout.steps, rollout.sequence_length, type(rollout))
        overdue_at = started + (_TIMES_THE_LONGEST * self._longest_rollout or _FIRST_ROLLOUT_SECONDS)
        answers = self.ray_workers.gather(job, functools.partial(self._while_waiting, overdue_at))
        join_fragments(rollout, [fragment for fragment, _, _ in answers.values()], self.engine.shares)
        self.engine.add_episodes({worker: tally for worker, (_, _, tally) in answers.items()})
        in_envs = sum(seconds for _, seconds, _ in answers.values()) / len(answers)
        waited = time.monotonic() - started
        self.env_seconds += min(in_envs, waited)
        self._longest_rollout = max(self._longest_rollout, in_envs, waited)

    def record(self, steps: int) -> Experience:
        return join_experience(list(self.ray_workers.gather(self._send("record", steps)).values()))

    def _send(self, method: str, steps: int, *arguments: Any) -> PendingCalls:
        self.ray_workers.use_new_actors()
        weights = self.ray_workers.ray.put(to_arrays(self.policy))
        noise = np.stack(list(self.policy.network.noise(self.generator, self.envs.num_envs, steps)))
        parts = [np.ascontiguousarray(noise[:, rows.start : rows.stop]) for rows in self.engine.shares]
        return self.ray_workers.send(method, {worker: (weights, part, *arguments) for worker, part in enumerate(parts)})

    def _while_waiting(self, overdue_at: float) -> None:
        if time.monotonic() > min(overdue_at, self.deadline):
            OverdueStep(self.engine).step(self._wait_for_workers)
        if time.monotonic() > self.deadline:
            raise RolloutAbandonedError

    def _wait_for_workers(self) -> None:
        """Past the deadline they are told to stop after their current step, so only one that hangs keeps us here."""
        is_cancelled = False
        while self.ray_workers.busy_workers():
            if not is_cancelled and time.monotonic() > self.deadline:
                is_cancelled = self.ray_workers.cancel_sampling()
                if not is_cancelled:
                    return
            time.sleep(_POLL_SECONDS)  # not in Ray's own wait, which would swallow the watchdog's exception

    def state(self) -> dict[str, Array] | None:
        """None where a worker is lost."""
        states = self.ray_workers.try_asking("collector_state")
        return None if states is None else self.engine.joined(states)

    def restore(self, state: dict[str, Array]) -> None:
        self.ray_workers.ask("restore_collector", self.engine.split(state))
