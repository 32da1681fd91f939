"""PPO's network: the actor and the critic, on one encoder."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.spaces import Array
from corral.policy.actions import ActionCoding
from corral.policy.encoders import Encoder
from corral.policy.heads import ActionHead
from corral.policy.layers import dense, dense_stack
from corral.policy.memory import Memory
from corral.policy.network import Network
from corral.policy.settings import PolicySettings


class ActorCritic(Network):
    """encoder -> memory -> hidden layers -> action head or value. Without memory the state has no columns."""

    def __init__(self, encoder: Encoder, coding: ActionCoding, settings: PolicySettings) -> None:
        super().__init__(encoder, settings)
        kind, size = settings.memory, settings.memory_size
        width = encoder.width if kind == "none" else size
        actor, critic = [width, *settings.hidden_widths("pi")], [width, *settings.hidden_widths("vf")]

        # The order matters: the kernels want all of the actor's parameters before the critic's.
        self.actor_memory = None if kind == "none" else Memory(kind, encoder.width, size)
        self.actor = dense_stack(width, actor[1:], settings.activation)
        self.head = ActionHead(actor[-1], coding, settings)
        separate = settings.critic_memory == "separate"
        self.critic_memory = Memory(kind, encoder.width, size) if kind != "none" and separate else None
        forgetful = kind != "none" and settings.critic_memory == "none"
        self.critic_input = dense(encoder.width, size) if forgetful else None
        self.critic = dense_stack(width, critic[1:], settings.activation)
        self.value = dense(critic[-1], 1)

        self.actor_state_size = self.actor_memory.state_size if self.actor_memory else 0
        self.state_size = self.actor_state_size * (2 if self.critic_memory else 1)

    def act(self, features: Tensor, memory: Tensor, mask: Tensor | None, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.actor_memory:
            features, memory = self.actor_memory.step(features, memory)
        latent = self.actor(features)
        distribution = self.head(latent, mask)
        return distribution.mode() if noise is None else self.head.sample(distribution, latent, noise), memory

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> Iterator[Array]:
        return self.head.noise(generator, rows, steps)

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One step of both: the head's input, the values and the new state."""
        for_actor = for_critic = features
        if self.actor_memory:
            own, other = state[:, : self.actor_state_size], state[:, self.actor_state_size :]
            for_actor, state = self.actor_memory.step(features, own)
            for_critic = self.critic_input(features) if self.critic_input else for_actor
            if self.critic_memory:
                for_critic, other = self.critic_memory.step(features, other)
                state = torch.cat([state, other], dim=1)
        return self.actor(for_actor), self._values(for_critic), state

    def forward(self, features: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        """Whole sequences: the head's input and the values. Rows go step by step; `keep` is (steps, sequences)."""
        for_actor = for_critic = features
        if self.actor_memory:
            own, other = state[:, : self.actor_state_size], state[:, self.actor_state_size :]
            sequences = features.unflatten(0, keep.shape)
            for_actor = self.actor_memory(sequences, own, keep).flatten(0, 1)
            for_critic = self.critic_input(features) if self.critic_input else for_actor
            if self.critic_memory:
                for_critic = self.critic_memory(sequences, other, keep).flatten(0, 1)
        return self.actor(for_actor), self._values(for_critic)

    def _values(self, features: Tensor) -> Tensor:
        values: Tensor = self.value(self.critic(features))
        return values.squeeze(1).float()

    def acting_layers(self) -> list[nn.Module]:
        return [*self.actor, self.head.output]

    def output_gains(self) -> dict[nn.Module, float]:
        return {self.head.output: 0.01, self.value: 1.0}

    def describe_layers(self) -> list[str]:
        settings = self.settings
        critic = {"separate": "each for actor and critic", "shared": "shared", "none": "for the actor"}
        memory = f"{settings.memory.upper()} of {settings.memory_size}, {critic[settings.critic_memory]}"
        widths = self.describe_widths(actor=settings.hidden_widths("pi"), critic=settings.hidden_widths("vf"))
        return [memory, widths] if self.actor_memory else [widths]
