"""The network of on-policy algorithms: a stochastic actor and a critic of the state's value."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.nn.heads import ActionHead, Distribution, drift
from corral.nn.memory import Memory
from corral.nn.mlp import dense
from corral.nn.network import Exploration, Network, NetworkSpec


class ActorCritic(Network):
    """encoder -> memory -> hidden layers -> action head or value. Without memory the state has no columns.

    The two share the encoder, unless `critic_obs_keys` gives the critic more to see.
    """

    off_policy = False

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        settings = spec.settings
        kind, size, has_memory = settings.memory, settings.memory_size, settings.memory != "none"
        self.critic_encoder = spec.critic_encoder() if spec.preprocessor.critic_leaves else None
        if self.critic_encoder and has_memory and settings.critic_memory == "shared":
            raise InputError("With critic_obs_keys, the critic needs its own memory. Set critic_memory=separate.")
        critic_features = (self.critic_encoder or self.encoder).width

        self.actor_memory = Memory(kind, self.encoder.width, size) if has_memory else None
        self.actor = spec.actor_mlp(size if has_memory else self.encoder.width)
        self.head = ActionHead(self.actor.width, spec)
        is_separate, is_forgetful = (has_memory and settings.critic_memory == how for how in ("separate", "none"))
        self.critic_memory = Memory(kind, critic_features, size) if is_separate else None
        self.critic_input = dense(critic_features, size) if is_forgetful else None
        self.critic = spec.critic_mlp(size if has_memory else critic_features)
        self.value = spec.output_layer(self.critic.width, 1)
        self.actor_state_size = self.actor_memory.state_size if self.actor_memory else 0
        self.state_size = self.actor_state_size * (2 if self.critic_memory else 1)

    @property
    def noise_columns(self) -> tuple[int, int]:
        return self.head.log_std.numel(), self.head.logits

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> Iterator[Array]:
        """Correlated noise starts anew with each rollout, as gSDE's does."""
        correlation, normals, last = self.settings.noise_correlation, self.noise_columns[0], None
        for noise in super().noise(generator, rows, steps):
            if correlation:
                if last is not None:
                    noise[:, :normals] = drift(last, noise[:, :normals], correlation)
                last = noise[:, :normals]
            yield noise

    def predict(
        self, features: Tensor, memory: Tensor, mask: Tensor | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if self.actor_memory:
            features, memory = self.actor_memory.step(features, memory)
        latent = self.actor(features)
        distribution = self.head(latent, mask)
        return distribution.mode() if noise is None else self.head.sample(distribution, latent, noise), memory

    def explore(self, inputs: dict[str, Tensor], state: Tensor, mask: Tensor | None, noise: Tensor) -> Exploration:
        new_states = []

        def remember(memory: Memory, features: Tensor, own_state: Tensor) -> Tensor:
            outputs, new_state = memory.step(features, own_state)
            new_states.append(new_state)
            return outputs

        latent, values = self._latent_and_values(inputs, state, remember)
        distribution = self.head(latent, mask)
        actions = self.head.sample(distribution, latent, noise)
        state = torch.cat(new_states, dim=1) if new_states else state
        return Exploration(actions, distribution.log_prob(actions), values, state)

    def forward(
        self, inputs: dict[str, Tensor], mask: Tensor | None, state: Tensor | None, keep: Tensor | None
    ) -> tuple[Distribution, Tensor]:
        """The distribution and the value of each row of whole sequences, with the arguments of a `RolloutBatch`."""

        def remember(memory: Memory, features: Tensor, own_state: Tensor) -> Tensor:
            assert keep is not None
            outputs: Tensor = memory(features.unflatten(0, keep.shape), own_state, keep)
            return outputs.flatten(0, 1)

        latent, values = self._latent_and_values(inputs, state, remember)
        return self.head(latent, mask), values

    def imitation_loss(
        self,
        inputs: dict[str, Tensor],
        mask: Tensor | None,
        actions: Tensor,
        memory: tuple[Tensor | None, Tensor | None],
        ent_coef: Tensor | float,
    ) -> Tensor:
        """The negative log-likelihood with a deviation of 1. A learned one would shrink to nothing on a controller."""
        mean, _, log_probs = self(inputs, mask, *memory)[0]
        gaussians, terms = self.head.gaussians, []
        if mean is not None:
            terms.append(0.5 * (mean - actions[:, :gaussians]).square().sum(1))
        if log_probs is not None:
            choices = Distribution(None, None, log_probs)
            terms.append(-choices.log_prob(actions[:, gaussians:]) - ent_coef * choices.entropy())
        return torch.stack(terms, dim=1).sum(1)

    def limit_noise(self, deviation: float) -> None:
        if not self.settings.use_sde:
            self.head.log_std.data.clamp_(max=math.log(deviation))

    def actor_parameters(self) -> list[nn.Parameter]:
        """All that its actions depend on, with those that the critic shares."""
        parts = self.encoder, self.actor_memory, self.actor, self.head
        return [parameter for part in parts if part is not None for parameter in part.parameters()]

    def _latent_and_values(
        self, inputs: dict[str, Tensor], state: Tensor | None, remember: Callable[[Memory, Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The head's input and the values. `remember` runs a memory on some features, from its part of the state."""
        for_actor = self.encoder(inputs)
        for_critic = self.critic_encoder(inputs) if self.critic_encoder else for_actor
        if self.actor_memory and state is not None:
            for_actor = remember(self.actor_memory, for_actor, state[:, : self.actor_state_size])
            if self.critic_memory:
                for_critic = remember(self.critic_memory, for_critic, state[:, self.actor_state_size :])
            else:
                for_critic = self.critic_input(for_critic) if self.critic_input else for_actor
        return self.actor(for_actor), self.value(self.critic(for_critic)).squeeze(1).float()

    def describe_layers(self) -> list[str]:
        settings = self.settings
        critic = {"separate": "each for actor and critic", "shared": "shared", "none": "for the actor"}
        memory = f"{settings.memory.upper()} of {settings.memory_size}, {critic[settings.critic_memory]}"
        return [memory, *super().describe_layers()] if self.actor_memory else super().describe_layers()
