"""What a policy and a collector ask of a network, whichever algorithm trains it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.spaces import Array
from corral.nn.actions import ActionCoding
from corral.nn.encoders import Encoder
from corral.nn.mlp import MLP, dense
from corral.nn.preprocessing import Preprocessor
from corral.nn.settings import PolicySettings

NOISE_AT_ONCE = 2**16  # numbers; a block's normal ones are drawn before its exponential ones


class NetworkSpec:
    """The sizes and the parts from which a network is built. The parts follow the run's settings."""

    def __init__(self, preprocessor: Preprocessor, coding: ActionCoding, settings: PolicySettings) -> None:
        self.preprocessor, self.coding = preprocessor, coding
        self.settings: Any = settings  # the policy's, with those that the algorithm names in `network_settings`
        self.action_size = coding.width  # columns of an action: one for each continuous value and each choice
        self.choices = coding.logits  # the options of all discrete choices together

    def actor_encoder(self) -> Encoder:
        return Encoder(self.preprocessor, self.settings, for_critic=False)

    def critic_encoder(self) -> Encoder:
        """A new encoder, from the actor's observations and those of `critic_obs_keys` to `width` features."""
        return Encoder(self.preprocessor, self.settings, for_critic=True)

    def actor_mlp(self, inputs: int) -> MLP:
        """The actor's hidden layers. Their output has `width` values."""
        return MLP(inputs, self.settings.hidden_widths("pi"), self.settings)

    def critic_mlp(self, inputs: int) -> MLP:
        """The hidden layers of a critic or a Q network. Their output has `width` values."""
        return MLP(inputs, self.settings.hidden_widths("vf"), self.settings)

    def output_layer(self, inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
        """A last, linear layer. With `ortho_init` its weights start orthogonal, with this gain."""
        layer = dense(inputs, outputs)
        layer.orthogonal_gain = gain  # type: ignore[assignment]
        return layer


class Exploration(NamedTuple):
    """One step of acting in a rollout, with a row for each env."""

    actions: Tensor
    log_probs: Tensor | None  # this and the next only where an algorithm learns on-policy
    values: Tensor | None
    state: Tensor


class Network(nn.Module, ABC):
    off_policy: ClassVar[bool]  # whether its steps go into replay
    actor_state_size = 0  # columns of the memory that `predict` needs
    noise_size = 0  # normal numbers that a loss needs to sample one row's action
    state_size = 0  # columns of the state that `explore` carries from step to step

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.settings, self.action_size = spec.settings, spec.action_size
        self.encoder = spec.actor_encoder()

    @abstractmethod
    def predict(
        self, features: Tensor, memory: Tensor, mask: Tensor | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A row of actions for each row of the encoder's output, and the new memory. The best ones without noise."""

    @abstractmethod
    def explore(self, inputs: dict[str, Tensor], state: Tensor, mask: Tensor | None, noise: Tensor) -> Exploration:
        """Act in a rollout, on the preprocessed observations. `state` is zero where an episode starts."""

    @abstractmethod
    def imitation_loss(
        self,
        inputs: dict[str, Tensor],
        mask: Tensor | None,
        actions: Tensor,
        memory: tuple[Tensor | None, Tensor | None],
        ent_coef: Tensor | float,
    ) -> Tensor:
        """How far each row's best action is from the given one. `memory` is a `RolloutBatch`'s `state` and `keep`."""

    @property
    def can_imitate(self) -> bool:
        """Whether `imitation_loss` has a gradient."""
        return True

    def limit_noise(self, deviation: float) -> None:
        """After cloning: explore continuous actions with no more than this, on a scale from -1 to 1."""

    @property
    @abstractmethod
    def noise_columns(self) -> tuple[int, int]:
        """How many normal numbers a row's action takes, and how many exponential ones follow them."""

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> Iterator[Array]:
        """The noise for each step. It comes from outside, so the kernels and every device draw the same actions."""
        normals, exponentials = self.noise_columns
        settings, block = self.settings, max(1, NOISE_AT_ONCE // (rows * (normals + exponentials)))
        hold = 1 if not settings.use_sde else settings.sde_sample_freq if settings.sde_sample_freq > 0 else steps
        held = np.zeros((0, rows, normals), np.float32)
        for start in range(0, steps, block):
            noise = np.empty((min(block, steps - start), rows, normals + exponentials), np.float32)
            if hold > 1:
                renewed = np.arange(start, start + len(noise)) % hold == 0
                drawn = generator.standard_normal((renewed.sum(), rows, normals), np.float32)
                noise[..., :normals] = held = np.concatenate([held[-1:], drawn])[renewed.cumsum() - (start == 0)]
            elif normals:
                noise[..., :normals] = generator.standard_normal((len(noise), rows, normals), np.float32)
            if exponentials:
                noise[..., normals:] = generator.standard_exponential((len(noise), rows, exponentials), np.float32)
            yield from noise

    def describe_layers(self) -> list[str]:
        """Parts of the plan's line on the network."""
        return [self.describe_widths(actor=self.settings.hidden_widths("pi"), critic=self.settings.hidden_widths("vf"))]

    def describe(self) -> str:
        count = sum(parameter.numel() for parameter in self.parameters())
        return "; ".join([*self.encoder.labels, *self.describe_layers(), f"{count:,} parameters"])

    def describe_widths(self, **sides: list[int]) -> str:
        shapes = ", ".join(f"{side} {'x'.join(map(str, widths)) or 'linear'}" for side, widths in sides.items())
        extras = {"LayerNorm": self.settings.layer_norm, "residual": self.settings.residual}
        kinds = ", ".join([self.settings.activation, *(name for name, is_used in extras.items() if is_used)])
        return f"{shapes} {kinds}" if any(sides.values()) else shapes

    def initialize_orthogonally(self) -> None:
        """Hidden layers get a gain of √2. Users' encoders keep their weights."""

        def visit(module: nn.Module) -> None:
            if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
                with torch.no_grad():
                    gain = getattr(module, "orthogonal_gain", math.sqrt(2))
                    module.weight.copy_(nn.init.orthogonal_(torch.empty(module.weight.shape), gain))
                    if module.bias is not None:
                        module.bias.zero_()
            for child in module.children():
                if not getattr(child, "keeps_its_weights", False):
                    visit(child)

        visit(self)
