"""Steps envs with a policy's actions and stores nothing. Evaluation, video and watching all use it."""

from collections.abc import Iterator

import numpy as np
import torch

from corral.core.errors import SimulatorError
from corral.core.seeding import Stream, derive_generator
from corral.core.spaces import Array, describe
from corral.envs.engine.envs import Envs
from corral.envs.normalizers import check_no_normalizer
from corral.nn.observations import check_spaces, other_channel_order
from corral.nn.policy import Policy


class Player:
    """Carries the policy's state from step to step, and clears it where an episode starts."""

    def __init__(self, policy: Policy, envs: Envs, deterministic: bool, seed: int) -> None:
        preprocessor = policy.preprocessor
        check_spaces(preprocessor, policy.coding.layout, envs.single_observation_space, envs.single_action_space)
        if policy.settings.replace_normalizers:
            check_no_normalizer(envs)
        self.policy, self.envs = policy, envs
        self.generator = None if deterministic else derive_generator(seed, Stream.EVALUATION_ENVS)
        leaves = zip(envs.observation_layout.leaves, envs.buffers.observations, strict=True)
        buffers = {leaf.name: buffer for leaf, buffer in leaves}
        self.observations = {leaf.name: buffers[leaf.name] for leaf in preprocessor.used_leaves}
        for image in preprocessor.images:
            if image.leaf.name in self.observations and buffers[image.leaf.name].shape[1:] != image.leaf.shape:
                self.observations[image.leaf.name] = other_channel_order(image, buffers[image.leaf.name])
        self.discrete = [part for part in preprocessor.vectors if part.one_hot and part.leaf.name in self.observations]
        self.state = policy.initial_state(envs.num_envs)
        self.starts: Array = np.ones(envs.num_envs, bool)
        self.steps = 0

    def reset(self, seeds: list[int] | None) -> None:
        self.envs.reset_in_place(seeds)
        self.envs.pop_episodes()
        self.starts[:] = True
        self.steps = 0

    @torch.inference_mode()
    def step(self) -> None:
        policy, buffers, device = self.policy, self.envs.buffers, self.policy.device
        for env, fault in self._faults():
            raise SimulatorError(f"Evaluation env {env} returned {fault} at step {self.steps}.")
        observation = {name: torch.from_numpy(values).to(device) for name, values in self.observations.items()}
        noise = None
        if self.generator:
            noise = torch.from_numpy(next(policy.network.noise(self.generator, len(self.starts), 1))).to(device)
        starts = torch.from_numpy(self.starts).to(device) if self.state else None
        actions, self.state = policy.forward(observation, self.state, starts, noise)
        for buffer, action in zip(buffers.actions, actions, strict=True):
            buffer[...] = action.cpu().numpy()
        self.envs.step_in_place()
        self.starts = buffers.terminated | buffers.truncated | ~buffers.valid
        self.steps += 1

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
            masks = self.observations[preprocessor.mask_leaf.name].reshape(len(self.starts), -1) != 0
            for env in self.policy.coding.without_a_choice(masks):
                if not self.envs.buffers.may_await_reset(env):
                    yield env, "an empty action mask"
