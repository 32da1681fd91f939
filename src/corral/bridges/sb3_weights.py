"""Puts the tensors of an SB3 policy into their places in Corral's network."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from corral.bridges.sb3_inputs import Route
from corral.core.errors import InputError
from corral.policy.policy import Policy

_NATURE_LAYERS = ("cnn.0", "cnn.2", "cnn.4", "linear.0")
_EXTRACTOR_COPIES = ("features_extractor.", "pi_features_extractor.", "vf_features_extractor.")


class Weights:
    """SB3's tensors, ticked off as they find their place, so that none can be dropped unseen."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        has_own = any(name.startswith("pi_features_extractor.") for name in weights)
        self.prefix = _EXTRACTOR_COPIES[has_own]
        others = tuple(prefix for prefix in _EXTRACTOR_COPIES if prefix != self.prefix)
        self.left = {name: value for name, value in weights.items() if not name.startswith(others)}

    def extractor(self, key: str) -> str:
        return f"{self.prefix}extractors.{key}." if key else self.prefix

    def architecture(self, cnns: set[str]) -> dict[str, Any]:
        """The settings that the shapes of the weights give away."""

        def widths(net: str) -> list[int]:
            pattern = rf"mlp_extractor\.{net}\.\d+\.bias"
            return [bias.numel() for name, bias in self.left.items() if re.fullmatch(pattern, name)]

        settings: dict[str, Any] = {"net_arch": {"pi": widths("policy_net"), "vf": widths("value_net")}}
        if cnns:
            width = self._get(f"{self.extractor(min(cnns))}linear.0.bias").numel()
            settings["encoder_kwargs"] = {"features_dim": width}
        if "lstm_actor.bias_hh_l0" in self.left:
            critic = "none" if "critic.weight" in self.left else "shared"
            settings["critic_memory"] = "separate" if "lstm_critic.bias_hh_l0" in self.left else critic
            settings |= {"memory": "lstm", "memory_size": self.left["lstm_actor.bias_hh_l0"].numel() // 4}
        return settings

    def fill(self, policy: Policy, routes: Mapping[str, Route], expln: bool) -> None:
        network = policy.network
        columns: list[int] = []
        for (key, route), part in zip(routes.items(), network.encoder.parts, strict=True):
            layers = [layer for layer in part.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
            for name, layer in zip(_NATURE_LAYERS, layers, strict=False):
                self._copy_layer(layer, self.extractor(key) + name)
            width = len(layers[-1].weight) if layers else np.prod(network.encoder.shapes[key], dtype=int)
            columns += (len(columns) + (np.arange(width) if route.columns is None else route.columns)).tolist()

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
        self._prepare_head(policy, expln)
        actor.append(self._copy_layer(network.head.output, "action_net"))
        critic.append(self._copy_layer(network.value, "value_net"))
        shares_memory = network.actor_memory and policy.settings.critic_memory == "shared"
        for first in [actor[0]] if shares_memory else [actor[0], critic[0]]:
            first.get_parameter("weight").copy_(first.get_parameter("weight")[:, columns])
        for name in self.left:
            raise InputError(f"The model has weights that Corral's network has no place for: {name:.100}.")

    def _prepare_head(self, policy: Policy, expln: bool) -> None:
        head = policy.network.head
        if isinstance(policy.action_space, spaces.MultiBinary):  # one logit for each bit becomes (0, logit)
            for name in ("action_net.weight", "action_net.bias"):
                logits = torch.atleast_1d(self._get(name))
                self.left[name] = torch.stack([torch.zeros_like(logits), logits], dim=1).flatten(0, 1)
        if head.gaussians:
            log_std = self._get("log_std")
            if head.use_sde and expln:
                log_std = torch.where(log_std > 0, (log_std + 1e-6).log1p().log1p(), log_std)
            if head.use_sde and log_std.shape[1:] == (1,):  # full_std=False
                log_std = log_std.expand(-1, head.gaussians)
            self.left["log_std"] = log_std
            self._copy(head.log_std, "log_std")

    def _copy_layer(self, layer: nn.Module, name: str, suffix: str = "") -> nn.Module:
        for part in ("weight", "bias"):
            self._copy(layer.get_parameter(part), f"{name}.{part}{suffix}")
        return layer

    def _copy(self, target: Tensor, name: str) -> None:
        if (shape := self._get(name).shape) != target.shape:
            raise InputError(f"The model's {name} has shape {tuple(shape)}, not {tuple(target.shape)}.")
        target.copy_(self.left.pop(name))

    def _get(self, name: str) -> Tensor:
        if name not in self.left:
            raise InputError(f"The model lacks {name}, so its network is not one of SB3's own.")
        return self.left[name]
