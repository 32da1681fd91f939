"""Puts envs, a policy, a collector and a learner together, and is all that a checkpoint must hold of them."""

import gc
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from corral.algorithms.base import Groups, RunContext
from corral.algorithms.registry import build_policy, stored_name
from corral.algorithms.schedules import value_at
from corral.collect.actors import choose_actor
from corral.collect.collector import Collector
from corral.collect.experience import Experience
from corral.collect.local import LocalCollector
from corral.collect.remote.collector import RayCollector
from corral.collect.warm_up import warm_up
from corral.compiler.guards import structure_of
from corral.core.cores import available_cores, torch_threads
from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.seeding import Stream, derive_generator, derive_seeds
from corral.core.spaces import describe
from corral.policy.convolutions import CnnThreads
from corral.policy.observations import check_spaces
from corral.policy.policy import Policy
from corral.policy.preprocessing import Preprocessor
from corral.policy.torch_rng import seeded_torch
from corral.policy.weights import from_arrays, shape_mismatch, to_arrays
from corral.runs import devices, footprint, presets
from corral.runs.config import Config
from corral.runs.env_state import EnvState
from corral.runs.preset_arguments import describe_env_kwargs
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.env_attributes import attributes_to_store
from corral.runs.storage.env_changes import check_key_order, has_other_env
from corral.runs.teaching import Teacher
from corral.sources.normalizers import Replaced
from corral.vector.envs import Envs

# Below these, PyTorch's threads cost more than they give: a network's parameters, and a batch's inputs.
_MANY_PARAMETERS, _MANY_INPUTS = 500_000, 500_000
_WORTH_COLLECTING = 2**25  # bytes; a search for garbage takes a tenth of a second


class Agent:
    def __init__(self, given: Config, envs: Envs, device: torch.device, parent: Policy | None = None) -> None:
        """`given` need not be complete. `parent` is a policy to start from."""
        observations, actions, count = envs.single_observation_space, envs.single_action_space, envs.num_envs
        images = bool(Preprocessor(observations, given).images)
        config = presets.with_defaults(given, count, images, images and device.type == "cuda")
        config = presets.with_replaced_normalizers(config, Replaced.of(envs), images)
        self.config, self.envs, self.env_state = config, envs, EnvState(envs)
        self.lock = threading.RLock()  # held while the run's state changes, so that another thread can save it whole

        with seeded_torch(derive_seeds(config.seed, Stream.WEIGHTS, 1)[0]), torch_threads(1):
            with footprint.WeightBudget():
                self.policy = policy = build_policy(observations, actions, dict(config))
            self._bytes = footprint.check_run_fits(config, policy, device.type == "cpu")
            if config.ortho_init:
                policy.network.initialize_orthogonally()
        if parent:
            _inherit(policy, parent)
        policy.generator, policy.trusted = derive_generator(config.seed, Stream.WEIGHTS), True
        self.gpu_is_idle = devices.leaves_gpu_idle(device, config, policy.network)
        policy.to("cpu" if self.gpu_is_idle else device)

        cores, generator = available_cores(), derive_generator(config.seed, Stream.MINIBATCHES)
        run = RunContext(count, generator, self._compute_reward, bool(config.init_from), min(2, cores))
        with seeded_torch(derive_seeds(config.seed, Stream.WEIGHTS, 2)[1]), torch_threads(1):
            self.algorithm = config.algorithm(policy, config, run)
        self.algorithm.explore(0)
        self.collector, self.rollout = self._choose_collector(), self.algorithm.rollout
        self._structure = structure_of(policy.network)

        # PyTorch's sums depend on its thread count, so that must not depend on the engine's backend.
        inputs = sum(math.prod(shape) for shape in policy.network.encoder.shapes.values())
        size = sum(parameter.numel() for parameter in policy.parameters())
        heavy = size > _MANY_PARAMETERS or inputs * config.batch_size > _MANY_INPUTS
        self.update_threads = cores if heavy and self.algorithm.backend.fallback_reason and device.type == "cpu" else 1
        self.acting_threads = self.update_threads if inputs * count > _MANY_INPUTS else 1
        self.threads = CnnThreads(policy.network, config.kernels)
        self.in_episodes = False  # whether the envs stand where the collector left them
        self.fresh_starts = 0
        self.teacher = Teacher()

    def follow_network_changes(self) -> None:
        """Compile again if the user has added, replaced or frozen a part of the network since the last call."""
        if (structure := structure_of(self.policy.network)) != self._structure:
            self._structure = structure
            self.algorithm.select_backend()
            if isinstance(self.collector, LocalCollector):
                actor = choose_actor(self.policy, self.envs.num_envs, self.config.kernels, self.config.cuda_graphs)
                actor.state, self.collector.actor = self.collector.actor.state, actor

    def _choose_collector(self) -> Collector:
        envs, policy, fast_paths = self.envs, self.policy, (self.config.kernels, self.config.cuda_graphs)
        exploration = derive_generator(self.config.seed, Stream.EXPLORATION)
        if self.config.collector == "ray":
            return RayCollector(envs, policy, exploration, *fast_paths)
        return LocalCollector(envs, policy, choose_actor(policy, envs.num_envs, *fast_paths), exploration)

    def _compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        try:
            return self.envs.call("compute_reward", achieved, desired, info, indices=0)[0]
        except InputError:  # a batched simulator answers only for all its envs
            return self.envs.call("compute_reward", achieved, desired, info)[0]

    def begin_episodes(self) -> None:
        """Reset the envs if they need it. The first time, also give the normaliser statistics to start from."""
        if self.in_episodes:
            return
        preprocessor, count = self.policy.preprocessor, self.envs.num_envs
        seeds = derive_seeds(self.config.seed, Stream.TRAINING_ENVS, count, self.fresh_starts)
        self.fresh_starts += 1
        self.collector.reset(seeds)
        if preprocessor.lacks_statistics:
            with self.threads.using(self.acting_threads):
                warm_up(self.collector, self.policy, count, self.rollout.steps)
        self.in_episodes = True

    def collect(self) -> int:
        """Fill the rollout, and return how many of its steps count."""
        self.begin_episodes()
        self.in_episodes = False
        self.algorithm.hold_noise(self.collector.generator)
        with self.threads.using(self.acting_threads):
            self.collector.fill(self.rollout)
        self.collector.work_ahead(self.rollout)
        self.in_episodes = True
        return int(np.count_nonzero(self.rollout.valid))

    def record(self, steps: int) -> Experience:
        """That many steps of each env, which nothing learns from."""
        footprint.check_experience_fits(self.policy, steps * self.envs.num_envs)
        self.begin_episodes()
        self.in_episodes = False
        self.algorithm.break_episodes()
        with self.threads.using(self.acting_threads):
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
        state, restarts = self.env_state.get() if self.in_episodes else None, self.envs.restarts
        self.in_episodes = False
        yield self.envs
        if state is not None and self.envs.restarts == restarts:  # a new Ray worker lacks the frames and the memory
            self.in_episodes = self.env_state.set(state)

    def update(self, progress: float) -> dict[str, float]:
        if not self.teacher.learns:
            self.algorithm.break_episodes()
            return {}
        with self.threads.using(self.update_threads):
            return self.algorithm.update(progress)

    def checkpoint(self) -> Checkpoint:
        """All but the episodes under way. It asks nothing of the simulators."""
        header, groups = self.algorithm.state()
        header |= {
            "env": self.policy.env,
            "n_envs": self.envs.num_envs,
            "ray_workers": self._ray_workers,
            "fresh_starts": self.fresh_starts,
            "exploration": self.collector.generator.bit_generator.state,
        }
        groups |= {"policy": to_arrays(self.policy), "teacher": self.teacher.get_state()}
        groups["attributes"] = attributes_to_store(self.envs)
        return Checkpoint(header, groups)

    def episode_groups(self) -> Groups:
        """The rest of a checkpoint. Empty where the simulators cannot save their state."""
        if (collector := self.collector.state() if self.in_episodes else None) and (envs := self.env_state.get()):
            return {"envs": envs, "collector": collector, "episodes": self.algorithm.episode_state()}
        return {}

    def check_fits(self, checkpoint: Checkpoint) -> None:
        _check_shapes(self.policy, checkpoint.groups["policy"], "The checkpoint")

    def restore(self, checkpoint: Checkpoint) -> None:
        header, groups = checkpoint.header, checkpoint.groups
        self.check_fits(checkpoint)
        from_arrays(self.policy, groups["policy"])
        self.algorithm.restore(header, groups)
        self.fresh_starts = header["fresh_starts"]
        self.collector.generator.bit_generator.state = header["exploration"]
        same_shares = header["n_envs"] == self.envs.num_envs and header.get("ray_workers", 0) == self._ray_workers
        if "envs" in groups and same_shares and not has_other_env(checkpoint, self.policy):
            self.collector.reset(derive_seeds(self.config.seed, Stream.TRAINING_ENVS, self.envs.num_envs))
            if self.env_state.set(groups["envs"]):
                self.collector.restore(groups["collector"])
                self.algorithm.restore_episodes(groups["episodes"])
                self.in_episodes = True
        elif self.fresh_starts:
            notice("The checkpoint holds no state for these envs, so they start fresh episodes.")

    def release(self) -> None:
        """Free all but the policy's weights."""
        del self.algorithm, self.collector, self.rollout, self.threads
        self.policy.zero_grad(set_to_none=True)
        if self._bytes > _WORTH_COLLECTING:
            gc.collect()  # a learner refers to itself

    @property
    def _ray_workers(self) -> int:
        return self.config.ray_workers if self.config.collector == "ray" else 0

    def plan(self) -> list[tuple[str, str]]:
        config, envs, policy = self.config, self.envs, self.policy
        preset, table = presets.family_of(config).name, policy.coding.table
        fallback_reason, fused = self.algorithm.backend.fallback_reason, self.algorithm.backend.fused
        threads = min(fused.threads, fused.stages.most_tasks) if fused else self.update_threads
        path, *why = devices.describe_path(policy, config, threads, self.gpu_is_idle, fallback_reason)
        first, *more = self.algorithm.describe()
        limits = dict.fromkeys(f"±{value_at(config.clip_reward, progress):g}" for progress in (0, 1))
        rewards = f"clipped to {' at first, then '.join(limits)}" if self.algorithm.clips_rewards else "as they are"
        if config.normalizes_rewards:
            rewards = f"scaled, {rewards}"
        return [
            ("env", f"{envs.name} x {envs.num_envs}"),
            *(("", line) for line in (*envs.plan, *describe_env_kwargs(config))),
            ("observations", describe(envs.single_observation_space)),
            *(("", line) for line in policy.preprocessor.describe()),
            (
                "actions",
                describe(envs.single_action_space) + ("" if table is None else f", as a choice of {len(table):,}"),
            ),
            ("rewards", rewards),
            ("network", policy.network.describe()),
            (config.algorithm_name, f"{first}; {preset} preset" if preset else first),
            *(("", line) for line in more),
            ("path", path),
            *[("", "its CNN runs in Numba kernels")] * self.threads.go_to_kernels(self.update_threads),
            *(("", line) for line in why),
        ]


def _inherit(policy: Policy, parent: Policy) -> None:
    if type(policy.network).__qualname__ != type(parent.network).__qualname__:
        theirs, ours = stored_name(parent.settings.algo), stored_name(policy.settings.algo)
        raise InputError(f"init_from has a network for algo={theirs}, not {ours}.")
    check_spaces(parent.preprocessor, parent.coding.layout, policy.observation_space, policy.action_space)
    check_key_order(parent.observation_space, parent.action_space, policy)
    _check_shapes(policy, arrays := to_arrays(parent), "init_from")
    from_arrays(policy, arrays)


def _check_shapes(policy: Policy, arrays: dict[str, Any], origin: str) -> None:
    if mismatch := shape_mismatch(policy, arrays):
        raise InputError(f"{origin} does not fit the network of these settings and this env: {mismatch}.")
