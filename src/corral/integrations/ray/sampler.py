"""One worker's part of a run: Corral's own engine, a copy of the policy, and a local collector between them."""

import copy
import pickle
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import ray
import torch

from corral.algorithms.registry import build_policy
from corral.core.cores import available_cores
from corral.core.spaces import Array
from corral.data.actors import choose_actor
from corral.data.collector import RolloutAbandonedError
from corral.data.experience import Experience
from corral.data.local import LocalCollector
from corral.data.rollout import Rollout
from corral.envs.engine.block import Info, InfoWanted, Seeds, State
from corral.envs.engine.buffers import Episode, StepBuffers
from corral.envs.engine.sources import Description
from corral.envs.make import CONSTRUCTOR_SEEDS
from corral.integrations.ray.fragments import Fragment
from corral.integrations.ray.shipping import Opener
from corral.nn.convolutions import CnnThreads

Tally = tuple[list[Episode], int]  # the episodes and the simulators' restarts since the last answer
_FOR_THE_POLICY = ("algo", "encoder", "encoder_kwargs")
_POLL_SECONDS = 0.2


class Sampler:
    def __init__(
        self,
        options: Mapping[str, Any],
        opener: Opener,
        rows: range,
        is_exact: bool,
        seed: int,
        constructor_seeds: list[int],
        requests: bytes,
    ) -> None:
        """Open this worker's envs.

        Args:
            options: Those of `make`, and the policy's algorithm and encoder.
            opener: Opens envs from the options.
            rows: The envs that are this worker's, as the run counts them.
            is_exact: Whether the user chose the count. Otherwise a simulator may bring its own.
            seed: The `seed` of `make`.
            constructor_seeds: For the global generators in each env's constructor.
            requests: Pickled calls of this sampler's methods, which bring a replacement up to date.
        """
        torch.set_num_threads(available_cores())
        self._policy_code = {name: options[name] for name in _FOR_THE_POLICY}
        for_envs = {name: value for name, value in options.items() if name not in _FOR_THE_POLICY}
        for_envs |= {"n_envs": len(rows) if is_exact else None, "seed": seed}
        if isinstance(options["env"], list | tuple):
            for_envs["env"] = options["env"][rows.start : rows.stop]
        CONSTRUCTOR_SEEDS.set(constructor_seeds)
        self.envs = opener(for_envs, default_count=len(rows))
        self._rollout: Rollout | None = None
        self._restarts, self._next_poll = 0, 0.0
        self.collector: LocalCollector | None = None
        try:
            for method, arguments in pickle.loads(requests):
                getattr(self, method)(*arguments)
        except BaseException:
            self.envs.close()
            raise

    def describe(self) -> tuple[str, Description, list[str], int, int]:
        return self.envs.name, self.envs.engine.description, self.envs.plan, self.envs.num_envs, self.envs.engine.groups

    def build_collector(self, settings: Mapping[str, Any], kernels: bool, graphs: bool, may_use_gpu: bool) -> None:
        envs = self.envs
        spaces = envs.single_observation_space, envs.single_action_space
        policy = build_policy(*spaces, {**settings, **self._policy_code})
        policy.to("cuda" if may_use_gpu and torch.cuda.is_available() else "cpu")
        self._weights, self._threads = policy.state_dict(), CnnThreads(policy.network, kernels)
        actor = choose_actor(policy, envs.num_envs, kernels, graphs)
        self.collector = LocalCollector(envs, policy, actor, np.random.default_rng(0))  # the learner sends the noise

    def start_afresh(self, seeds: list[int]) -> None:
        if self.collector:
            self.collector.reset(seeds)
        else:
            self.envs.reset_in_place(seeds)

    def forget_warm_up(self) -> None:
        assert self.collector
        self.collector.forget_warm_up()

    def sample(
        self, weights: State, noise: Array, sequence_length: int, rollout_type: type[Rollout] = Rollout
    ) -> tuple[Fragment, float, Tally]:
        """A fragment, and the seconds that the envs took for it."""
        collector = self._with(weights)
        if not self._rollout or (self._rollout.steps, self._rollout.sequence_length) != (len(noise), sequence_length):
            self._rollout = rollout_type(collector.policy, len(noise), self.envs.num_envs, sequence_length)
        # Ray's arrays are read-only, which neither kernels nor envs expect.
        with self._threads.using(torch.get_num_threads()):
            collector.fill(self._rollout, self._leave_if_cancelled, noise.copy())
        return Fragment.of(self._rollout), collector.pop_env_seconds(), self._tally()

    def _leave_if_cancelled(self) -> None:
        if (now := time.monotonic()) > self._next_poll:
            self._next_poll = now + _POLL_SECONDS
            if getattr(ray.get_runtime_context(), "is_canceled", bool)():  # older Rays cannot tell
                raise RolloutAbandonedError

    def record(self, weights: State, noise: Array) -> Experience:
        collector = self._with(weights)
        with self._threads.using(torch.get_num_threads()):
            experience = collector.record(len(noise), noise.copy())
        collector.pop_env_seconds()
        self.envs.pop_episodes()
        return experience

    def _with(self, weights: State) -> LocalCollector:
        assert self.collector
        for name, value in weights.items():
            self._weights[name].copy_(torch.tensor(value))
        return self.collector

    def _tally(self) -> Tally:
        before, self._restarts = self._restarts, self.envs.restarts
        return self.envs.pop_episodes(), self._restarts - before

    def reset(
        self, seeds: Seeds, options: Info | None, mask: Array, with_info: bool
    ) -> tuple[StepBuffers, Info, Tally]:
        return self.envs.buffers, self.envs.engine.reset(seeds, options, mask, with_info), self._tally()

    def step(self, actions: list[Array], with_info: InfoWanted, hold: Array | None) -> tuple[StepBuffers, Info, Tally]:
        for buffer, values in zip(self.envs.buffers.actions, actions, strict=True):
            buffer[...] = values
        return self.envs.buffers, self.envs.engine.step(with_info, hold) or {}, self._tally()

    def on_envs(self, indices: list[int], method: str, *arguments: Any) -> tuple[Any, ...]:
        engine, arguments = self.envs.engine, copy.deepcopy(arguments)
        return engine.call(indices, *arguments) if method == "call" else engine.on_envs(indices, method, *arguments)

    def set_attr(self, name: str, values: dict[int, Any]) -> None:
        self.envs.engine.set_attr(name, copy.deepcopy(values))

    def get_state(self) -> State | None:
        return self.envs.get_state()

    def set_state(self, state: State) -> None:
        self.envs.set_state(state)

    def collector_state(self) -> State | None:
        assert self.collector
        return self.collector.state()

    def restore_collector(self, state: State) -> None:
        assert self.collector
        self.collector.restore(state)
