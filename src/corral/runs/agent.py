"""Passes rollouts from a collector to an algorithm, with the right threads for each."""

import functools
import gc
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from corral.algorithms.base import Metrics, RunContext
from corral.compiler.guards import structure_of
from corral.core.cores import available_cores, torch_threads
from corral.core.errors import InputError
from corral.core.seeding import Stream, derive_generator, derive_seeds
from corral.data.actors import choose_actor
from corral.data.collector import Collector
from corral.data.demonstrations import Demonstrations
from corral.data.experience import Experience
from corral.data.local import LocalCollector
from corral.data.rollout import Rollout
from corral.data.warm_up import warm_up
from corral.envs.adapters.tensors import tensor_device
from corral.envs.engine.buffers import Episode
from corral.envs.engine.envs import Envs
from corral.nn.convolutions import CnnThreads
from corral.nn.lineup import Lineup
from corral.nn.policy import Policy
from corral.nn.torch_rng import seeded_torch
from corral.runs import footprint
from corral.runs.config import Config
from corral.runs.curriculum_hook import CurriculumHook
from corral.runs.devices import why_rollouts_use_host
from corral.runs.env_state import EnvState
from corral.runs.evaluation import Evaluation
from corral.runs.overlap.rounds import Rounds

# Below these, PyTorch's threads cost more than they give: a network's parameters, and a batch's inputs.
_MANY_PARAMETERS, _MANY_INPUTS = 500_000, 500_000
_WORTH_COLLECTING = 2**25  # bytes; below this, the tenth of a second that a garbage collection takes is wasted


class Agent:
    """Holds a run's envs, policy, collector and algorithm, and runs collections and updates.

    Args:
        config: The settings, with the defaults filled in.
        envs: The training envs.
        policy: The policy to train, on its device.
        new_collector: Builds the collector from the generator of exploration noise. It is called once the
            optimisers have moved the weights to their final addresses.
        demonstrations: The episodes of that setting, if any.
    """

    def __init__(
        self,
        config: Config,
        envs: Envs,
        policy: Policy,
        new_collector: Callable[[np.random.Generator], Collector],
        demonstrations: Demonstrations | None = None,
    ) -> None:
        self.config, self.envs, self.policy, self.env_state = config, envs, policy, EnvState(envs)
        self.lock = threading.RLock()  # held while the run's state changes, so that another thread can save it whole
        count, device = envs.num_envs, policy.device
        self._bytes = footprint.run_bytes(config, policy)

        cores, generator = available_cores(), derive_generator(config.seed, Stream.MINIBATCHES)
        calls = self._compute_reward, self._release_envs
        stays_on_device = not why_rollouts_use_host(config, envs, policy)
        run = RunContext(count, generator, *calls, bool(config.init_from), cores, demonstrations, stays_on_device)
        with seeded_torch(derive_seeds(config.seed, Stream.WEIGHTS, 2)[1]), torch_threads(1):
            self.algorithm = config.algorithm(policy, config, run)
        self.algorithm.explore(0)
        self.collector = new_collector(derive_generator(config.seed, Stream.EXPLORATION))
        self.rounds = Rounds(config, self.algorithm, self.collector, self.lock, self._learn, self._act_with)
        self._structure = structure_of(policy)

        # PyTorch's sums depend on its thread count, so that must not depend on the engine's backend.
        inputs = sum(math.prod(shape) for shape in policy.network.encoder.shapes.values())
        size = sum(parameter.numel() for parameter in policy.parameters())
        heavy = size > _MANY_PARAMETERS or inputs * config.batch_size > _MANY_INPUTS
        self.update_threads = cores if heavy and self.algorithm.backend.fallback_reason and device.type == "cpu" else 1
        self.acting_threads = self.update_threads if inputs * count > _MANY_INPUTS else 1
        self.threads = CnnThreads(policy.network, config.kernels)
        self.collector.acting = functools.partial(self.threads.using, self.acting_threads)
        self.in_episodes = False  # whether the envs are still in the state in which the collector left them
        self.fresh_starts = 0  # how often all envs were reset; each time takes new seeds
        self.curriculum_hook = CurriculumHook()
        self.replay_files: list[str] = []  # in the run folder, which checkpoints need not write again

    @property
    def rollout(self) -> Rollout:
        """The one that was collected last."""
        return self.rounds.rollout

    @property
    def learner(self) -> "Agent":
        """In a `Team`, the member whose turn it is."""
        return self

    @property
    def learners(self) -> list["Agent"]:
        return [self]

    def pop_episodes(self) -> list[Episode]:
        return self.envs.pop_episodes()

    def pop_env_seconds(self) -> float:
        """The simulators' share of the time spent collecting since the last call."""
        return self.collector.pop_env_seconds()

    def rated(self, against_random: Evaluation, play_against: Callable[[Lineup], Evaluation]) -> Evaluation:
        """In self-play, add a rating, for which it may play against earlier selves."""
        return against_random

    def note_evaluation(self, result: Evaluation) -> None:
        """A periodic evaluation has counted."""

    def describe_agents(self) -> list[str]:
        """Lines for the plan, where the env has several."""
        return []

    def follow_network_changes(self) -> None:
        """Compile again if the user has added, replaced, moved or frozen a part of the policy since the last call."""
        self.algorithm.keep_exploration()
        if structure_of(self.policy) == self._structure:
            return
        self.algorithm.reclaim_parameters()  # where they only got new data, that undoes the change
        if (structure := structure_of(self.policy)) != self._structure:
            self._structure = structure
            self.algorithm.select_backend()
            self.rounds.follow_network_changes()

    def _act_with(self, policy: Policy) -> None:
        self.collector.policy = policy
        if isinstance(self.collector, LocalCollector):
            actor = choose_actor(policy, self.envs.num_envs, self.config.kernels, self.config.cuda_graphs)
            actor.state, self.collector.actor = self.collector.actor.state, actor

    def _compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        def call() -> Any:
            try:
                return self.envs.call("compute_reward", achieved, desired, info, indices=0)[0]
            except InputError:  # a batched simulator answers only for all its envs
                return self.envs.call("compute_reward", achieved, desired, info)[0]

        return self.rounds.on_training_thread(call)

    def _release_envs(self) -> None:
        self.rounds.release_envs()

    def acting(self) -> AbstractContextManager[None]:
        """The threads for `collect`. Changing them takes longer than a cheap rollout, so one block may hold many."""
        return self.collector.acting()

    def begin_episodes(self) -> None:
        """Reset the envs if they need it. The first time, also give the normaliser statistics to start from."""
        if self.in_episodes:
            return
        preprocessor, count = self.policy.preprocessor, self.envs.num_envs
        seeds = derive_seeds(self.config.seed, Stream.TRAINING_ENVS, count, self.fresh_starts)
        self.fresh_starts += 1
        self.collector.reset(seeds)
        if preprocessor.lacks_statistics:
            with self.acting():
                warm_up(self.collector, self.policy, count, self.rollout.steps)
        if tensor_device(self.envs):
            self.envs.call("stagger_episodes", seeds[0])
        self.in_episodes = True

    def collect(self, progress: float = 0.0) -> int:
        """Fill the rollout, and return how many of its steps count. Follow it with `rounds.wait_for_update`.

        Args:
            progress: The fraction of the schedules, for an update that runs meanwhile.
        """
        self.curriculum_hook.before_rollout()
        self.begin_episodes()
        self.in_episodes = False
        self.algorithm.hold_noise(self.collector.generator)
        self.rounds.before_collection(progress)
        self.collector.fill(rollout := self.rounds.rollout)
        self.rounds.after_collection()
        self.in_episodes = True
        return rollout.count_valid()

    def record(self, steps: int) -> Experience:
        """Collect that many steps from each env, without learning from them."""
        footprint.check_experience_fits(self.policy, steps * self.envs.num_envs)
        self.follow_network_changes()
        self.begin_episodes()
        self.in_episodes = False
        self.rounds.break_episodes()
        self.rounds.refresh_actor()
        with self.acting():
            experience = self.collector.record(steps)
        self.in_episodes = True
        self.collector.pop_env_seconds()
        self.envs.pop_episodes()
        return experience

    @contextmanager
    def lending_envs(self) -> Iterator[Envs]:
        """Lend the envs between rollouts. Their episodes go on afterwards if they can save their state.

        Otherwise they end as truncated: the rollout has already bootstrapped from its last observation.
        """
        self.collector.catch_up()
        state, restarts = self.env_state.get() if self.in_episodes else None, self.envs.restarts
        self.in_episodes = False
        try:
            yield self.envs
        finally:
            self.curriculum_hook.load_levels()  # the borrower's resets have put others in their place
        if state is not None and self.envs.restarts == restarts:  # a new Ray worker lacks the frames and the memory
            self.in_episodes = self.env_state.set(state)

    def update(self, progress: float) -> Metrics:
        """Learn from the rollout at that fraction of the schedules, or keep it for the next round. Returns metrics."""
        return self.rounds.update(progress, self.curriculum_hook.before_update())

    def _learn(self, progress: float, is_late: bool) -> Metrics:
        algorithm = self.algorithm
        if is_late and not algorithm.off_policy:
            with self.threads.using(self.update_threads):
                algorithm.correct_for_lag()
        if algorithm.backend.fused:  # the kernels bring their own threads
            return algorithm.update(progress)
        with self.threads.using(self.update_threads):
            return algorithm.update(progress)

    def release(self) -> None:
        """Free all but the policy's weights."""
        self.rounds.end_thread()
        del self.algorithm, self.collector, self.rounds, self.threads
        self.policy.zero_grad(set_to_none=True)
        if self._bytes > _WORTH_COLLECTING:
            gc.collect()  # an algorithm's losses refer back to it
