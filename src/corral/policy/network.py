"""The actor and the critic, on one encoder."""

import math

import torch
from torch import Tensor, nn

from corral.policy.actions import ActionCoding
from corral.policy.encoders import Encoder
from corral.policy.heads import ActionHead
from corral.policy.layers import dense, dense_stack
from corral.policy.memory import Memory
from corral.policy.settings import PolicySettings


class ActorCritic(nn.Module):
    """encoder -> memory -> hidden layers -> action head or value. Without memory the state has no columns."""

    def __init__(self, encoder: Encoder, coding: ActionCoding, settings: PolicySettings) -> None:
        super().__init__()
        self.settings = settings
        kind, size = settings.memory, settings.memory_size
        width = encoder.width if kind == "none" else size
        actor, critic = [width, *settings.hidden_widths("pi")], [width, *settings.hidden_widths("vf")]

        # The order matters: the kernels want all of the actor's parameters before the critic's.
        self.encoder = encoder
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

    def initialize_orthogonally(self) -> None:
        """Gain √2, but 0.01 for the actor's outputs and 1 for the value. Users' modules keep their weights."""

        def visit(module: nn.Module) -> None:
            if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
                gain = 0.01 if module is self.head.output else 1.0 if module is self.value else math.sqrt(2)
                with torch.no_grad():
                    module.weight.copy_(nn.init.orthogonal_(torch.empty(module.weight.shape), gain))
                    if module.bias is not None:
                        module.bias.zero_()
            for child in module.children():
                if not getattr(child, "keeps_its_weights", False):
                    visit(child)

        visit(self)

    def step_actor(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step of the actor alone, on its own part of the state: the head's input and the new state."""
        if self.actor_memory:
            features, state = self.actor_memory.step(features, state)
        return self.actor(features), state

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

    def describe(self) -> str:
        settings = self.settings
        parts = list(self.encoder.labels)
        if self.actor_memory:
            critic = {"separate": "each for actor and critic", "shared": "shared", "none": "for the actor"}
            parts.append(f"{settings.memory.upper()} of {settings.memory_size}, {critic[settings.critic_memory]}")
        actor, critic_widths = ("x".join(map(str, settings.hidden_widths(side))) for side in ("pi", "vf"))
        activation = f" {settings.activation}" if actor or critic_widths else ""
        parts.append(f"actor {actor or 'linear'}, critic {critic_widths or 'linear'}{activation}")
        return f"{'; '.join(parts)}; {sum(parameter.numel() for parameter in self.parameters()):,} parameters"
