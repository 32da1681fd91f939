"""Steps envs with a player's actions and stores nothing. Evaluation, video and watching all use it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from corral.core.errors import SimulatorError
from corral.core.seeding import Stream, derive_generator
from corral.core.spaces import Array, describe
from corral.envs.engine.block import Info
from corral.envs.engine.buffers import Episode
from corral.envs.engine.envs import Envs
from corral.envs.normalizers import check_no_normalizer
from corral.nn.convolutions import CnnThreads
from corral.nn.observations import check_spaces, other_channel_order
from corral.nn.policy import Policy


class BasePlayer(ABC):
    plays_one_env = False  # whether only env 0 follows it

    def __init__(self, envs: Envs) -> None:
        self.envs, self.steps = envs, 0

    def threads(self) -> AbstractContextManager[None]:
        """The context in which to act."""
        return nullcontext()

    def reset(self, seeds: list[int] | None) -> None:
        self.envs.reset_in_place(seeds)
        self.envs.pop_episodes()
        self.steps = 0

    @abstractmethod
    def act(self) -> list[Array]:
        """The actions for the observations in the buffers, as an array for each leaf."""

    def scored(self, episodes: list[Episode]) -> list[Episode]:
        """Those of an evaluation, in the order of their seeds, as they count for this player."""
        return episodes

    def step(self, hold: Array | None = None, with_numbers: bool = False) -> Info:
        """Act and step. The arguments and the result are those of `Envs.step_except`."""
        for buffer, action in zip(self.envs.buffers.actions, self.act(), strict=True):
            buffer[...] = action
        numbers = self.envs.step_except(hold, with_numbers)
        self.steps += 1
        return numbers


class Player(BasePlayer):
    """Carries the policy's state from step to step, and clears it where an episode starts.

    Args:
        policy: The policy that acts.
        envs: Open envs.
        deterministic: Take the most likely actions, and not sampled ones.
        seed: Fixes the sampled actions.
        kernels: Act on the kernels where they can run the policy.
    """

    def __init__(self, policy: Policy, envs: Envs, deterministic: bool, seed: int, kernels: bool = True) -> None:
        preprocessor = policy.preprocessor
        check_spaces(preprocessor, policy.coding.layout, envs.single_observation_space, envs.single_action_space)
        if policy.settings.replace_normalizers:
            check_no_normalizer(envs)
        super().__init__(envs)
        self.policy, self.kernels = policy, kernels
        self.deterministic, self.generator = deterministic, derive_generator(seed, Stream.EVALUATION_ENVS)
        self.is_compiled = kernels and policy.programs.prepare(policy, deterministic)
        self.nested_observations = envs.observation_layout.unflatten(envs.buffers.observations)
        self.action_layout = policy.coding.layout
        leaves = zip(envs.observation_layout.leaves, envs.buffers.observations, strict=True)
        buffers = {leaf.name: buffer for leaf, buffer in leaves}
        self.observations = {leaf.name: buffers[leaf.name] for leaf in preprocessor.used_leaves}
        for image in preprocessor.images:
            if image.leaf.name in self.observations and buffers[image.leaf.name].shape[1:] != image.leaf.shape:
                self.observations[image.leaf.name] = other_channel_order(image, buffers[image.leaf.name])
        self.discrete = [part for part in preprocessor.vectors if part.one_hot and part.leaf.name in self.observations]
        self.state: dict[str, Any] | None = None  # arrays or, on a GPU, tensors

    def threads(self) -> AbstractContextManager[None]:
        return CnnThreads(self.policy.network, self.kernels).using(1)

    def reset(self, seeds: list[int] | None) -> None:
        super().reset(seeds)
        self.state = None

    def act(self) -> list[Array]:
        policy, buffers = self.policy, self.envs.buffers
        starts = buffers.terminated | buffers.truncated | ~buffers.valid if self.state else None
        if self.is_compiled:
            seen = self.nested_observations, self.state, starts
            if prediction := policy.programs.predict(policy, *seen, self.deterministic, self.generator):
                self.state = prediction[1]
                return self.action_layout.flatten(prediction[0])
        return self._act_in_torch(starts)

    @torch.inference_mode()
    def _act_in_torch(self, starts: Array | None) -> list[Array]:
        policy, device, count = self.policy, self.policy.device, self.envs.num_envs
        for env, fault in self._faults():
            raise SimulatorError(f"Evaluation env {env} returned {fault} at step {self.steps}.")
        observation = {name: torch.from_numpy(values).to(device) for name, values in self.observations.items()}
        noise = None
        if not self.deterministic:
            noise = torch.from_numpy(next(policy.network.noise(self.generator, count, 1))).to(device)
        state = {name: torch.as_tensor(value) for name, value in (self.state or policy.initial_state(count)).items()}
        is_start = None if starts is None else torch.from_numpy(starts).to(device)
        actions, state = policy.forward(observation, state, is_start, noise)
        self.state = {name: value.numpy() if value.is_cpu else value for name, value in state.items()}
        return [action.cpu().numpy() for action in actions]

    def _faults(self) -> Iterator[tuple[int, str]]:
        preprocessor = self.policy.preprocessor
        for name, values in self.observations.items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                where = f"observation key {name!r}" if name else "its observation"
                yield np.argwhere(~np.isfinite(values))[0, 0], f"NaN or inf in {where}"
        for vector in preprocessor.vectors:
            for env in vector.outside(self.observations[vector.leaf.name]) if vector in self.discrete else ():
                yield env, f"a value outside {describe(vector.leaf.space)}"
        if preprocessor.mask_leaf:
            masks = self.observations[preprocessor.mask_leaf.name].reshape(self.envs.num_envs, -1) != 0
            for env in self.policy.coding.without_a_choice(masks):
                if not self.envs.buffers.may_await_reset(env):
                    yield env, "an empty action mask"
