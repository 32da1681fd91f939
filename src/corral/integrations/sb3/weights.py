"""Puts the tensors of an SB3 policy into their places in Corral's network."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from corral.core.errors import InputError
from corral.integrations.sb3.inputs import InputRoute
from corral.nn.actor_critic import ActorCritic
from corral.nn.encoders import Encoder
from corral.nn.policy import Policy

_NATURE_LAYERS = ("cnn.0", "cnn.2", "cnn.4", "linear.0")
_EXTRACTOR_COPIES = ("features_extractor.", "pi_features_extractor.", "vf_features_extractor.")


class Weights(ABC):
    """SB3's tensors, ticked off as they find their place, so that none can be dropped unseen."""

    prefix: str  # of the actor's feature extractor
    left: dict[str, Tensor]

    @abstractmethod
    def layers(self) -> dict[str, Any]:
        """The settings for all that comes after the encoder."""

    @abstractmethod
    def place(self, policy: Policy, routes: Mapping[str, InputRoute]) -> None: ...

    def extractor(self, key: str, prefix: str | None = None) -> str:
        prefix = prefix or self.prefix
        return f"{prefix}extractors.{key}." if key else prefix

    def architecture(self, cnns: set[str]) -> dict[str, Any]:
        """The settings that the shapes of the weights give away."""
        if not cnns:
            return self.layers()
        width = self._get(f"{self.extractor(min(cnns))}linear.0.bias").numel()
        return self.layers() | {"encoder_kwargs": {"features_dim": width}}

    def fill(self, policy: Policy, routes: Mapping[str, InputRoute]) -> None:
        self.place(policy, routes)
        for name in self.left:
            raise InputError(f"The model has weights that Corral's network has no place for: {name:.100}.")

    def _widths(self, stack: str) -> list[int]:
        pattern = rf"{re.escape(stack)}\.\d+\.bias"
        return [bias.numel() for name, bias in self.left.items() if re.fullmatch(pattern, name)]

    def _fill_encoder(self, encoder: Encoder, routes: Mapping[str, InputRoute], prefix: str) -> list[int]:
        """Returns the position of each of its outputs among SB3's."""
        columns: list[int] = []
        for (key, route), part in zip(routes.items(), encoder.parts, strict=True):
            layers = [layer for layer in part.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
            for name, layer in zip(_NATURE_LAYERS, layers, strict=False):
                self._copy_layer(layer, self.extractor(key, prefix) + name)
            width = len(layers[-1].weight) if layers else np.prod(encoder.shapes[key], dtype=int)
            columns += (len(columns) + (np.arange(width) if route.columns is None else route.columns)).tolist()
        return columns

    def _reorder(self, layer: nn.Module, columns: list[int]) -> None:
        layer.get_parameter("weight").copy_(layer.get_parameter("weight")[:, columns])

    def _copy_log_std(self, target: Tensor, name: str) -> None:
        if self._get(name).shape[1:] == (1,) and target.ndim == 2:  # gSDE with full_std=False
            self.left[name] = self.left[name].expand(-1, target.shape[1])
        self._copy(target, name)

    def _copy_layer(self, layer: nn.Module, name: str, suffix: str = "") -> nn.Module:
        for part in ("weight", "bias"):
            self._copy(layer.get_parameter(part), f"{name}.{part}{suffix}")
        return layer

    def _copy(self, target: Tensor, name: str) -> None:
        if (shape := self._get(name).shape) != target.shape:
            raise InputError(f"The model's {name} has shape {tuple(shape)}, not {tuple(target.shape)}.")
        target.copy_(self._take(name))

    def _take(self, name: str) -> Tensor:
        self._get(name)
        return self.left.pop(name)

    def _get(self, name: str) -> Tensor:
        if name not in self.left:
            raise InputError(f"The model lacks {name}, so its network is not one of SB3's own.")
        return self.left[name]


class ActorCriticWeights(Weights):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        has_own = any(name.startswith("pi_features_extractor.") for name in weights)
        self.prefix = _EXTRACTOR_COPIES[has_own]
        others = tuple(prefix for prefix in _EXTRACTOR_COPIES if prefix != self.prefix)
        self.left = {name: value for name, value in weights.items() if not name.startswith(others)}

    def layers(self) -> dict[str, Any]:
        widths = {"pi": self._widths("mlp_extractor.policy_net"), "vf": self._widths("mlp_extractor.value_net")}
        settings: dict[str, Any] = {"net_arch": widths}
        if "lstm_actor.bias_hh_l0" in self.left:
            critic = "none" if "critic.weight" in self.left else "shared"
            settings["critic_memory"] = "separate" if "lstm_critic.bias_hh_l0" in self.left else critic
            settings |= {"memory": "lstm", "memory_size": self.left["lstm_actor.bias_hh_l0"].numel() // 4}
        return settings

    def place(self, policy: Policy, routes: Mapping[str, InputRoute]) -> None:
        network = cast(ActorCritic, policy.network)
        columns = self._fill_encoder(network.encoder, routes, self.prefix)

        # Each side's layers, in order. The first reads the encoder's output.
        actor: list[nn.Module] = []
        critic: list[nn.Module] = []
        for side, memory, name in (
            (actor, network.actor_memory, "actor"),
            (critic, network.critic_memory, "critic"),
        ):
            if memory:
                self._copy_layer(memory.input, f"lstm_{name}", "_ih_l0")
                self._copy_layer(memory.hidden, f"lstm_{name}", "_hh_l0")
                side.append(memory.input)
        if network.critic_input:
            critic.append(self._copy_layer(network.critic_input, "critic"))
        for side, stack, name in (
            (actor, network.actor, "policy_net"),
            (critic, network.critic, "value_net"),
        ):
            for index in range(0, len(stack), 2):
                side.append(self._copy_layer(stack[index], f"mlp_extractor.{name}.{index}"))
        if isinstance(policy.action_space, spaces.MultiBinary):  # one logit for each bit becomes (0, logit)
            for name in ("action_net.weight", "action_net.bias"):
                logits = torch.atleast_1d(self._get(name))
                self.left[name] = torch.stack([torch.zeros_like(logits), logits], dim=1).flatten(0, 1)
        if network.head.gaussians:
            self._copy_log_std(network.head.log_std, "log_std")
        actor.append(self._copy_layer(network.head.output, "action_net"))
        critic.append(self._copy_layer(network.value, "value_net"))
        shares_memory = network.actor_memory and policy.settings.critic_memory == "shared"
        for first in [actor[0]] if shares_memory else [actor[0], critic[0]]:
            self._reorder(first, columns)
