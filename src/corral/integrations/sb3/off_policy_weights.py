"""The tensors of SB3's off-policy algorithms. Their target networks are left out: training starts those as copies."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from corral.algorithms.dqn import QNetwork
from corral.algorithms.sac import SACNetwork
from corral.algorithms.td3 import TD3Network
from corral.integrations.sb3.inputs import InputRoute
from corral.integrations.sb3.weights import Weights
from corral.nn.policy import Policy


class _StackedWeights(Weights):
    def _copy_stack(self, layers: Iterable[nn.Module], prefix: str, columns: list[int]) -> None:
        """The first layer reads the encoder's output, which may be in another order, and then any actions."""
        linear = [(index, layer) for index, layer in enumerate(layers) if isinstance(layer, nn.Linear)]
        for index, layer in linear:
            self._copy_layer(layer, f"{prefix}.{index}")
        self._reorder(linear[0][1], [*columns, *range(len(columns), linear[0][1].in_features)])


class DQNWeights(_StackedWeights):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.prefix = "q_net.features_extractor."
        self.left = {name: value for name, value in weights.items() if not name.startswith("q_net_target.")}

    def layers(self) -> dict[str, Any]:
        return {"net_arch": self._widths("q_net.q_net")[:-1]}

    def place(self, policy: Policy, routes: Mapping[str, InputRoute]) -> None:
        columns = self._fill_encoder(policy.network.encoder, routes, self.prefix)
        network = cast(QNetwork, policy.network)
        self._copy_stack([*network.hidden, network.output], "q_net.q_net", columns)


class _ActorAndCriticsWeights(_StackedWeights):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.prefix = "actor.features_extractor."
        self.left = {name: value for name, value in weights.items() if name.startswith(("actor.", "critic."))}

    def _layers(self, actor: list[int]) -> dict[str, Any]:
        count = sum(re.fullmatch(r"critic\.qf\d+\.0\.bias", name) is not None for name in self.left)
        return {"net_arch": {"pi": actor, "qf": self._widths("critic.qf0")[:-1]}, "n_critics": count}

    def _place_stacks(self, network: SACNetwork | TD3Network, routes: Mapping[str, InputRoute], actor: str) -> None:
        columns = self._fill_encoder(network.encoder, routes, self.prefix)
        self._copy_stack([*network.actor, network.output], actor, columns)
        columns = self._fill_encoder(network.critic.encoder, routes, "critic.features_extractor.")
        for index, name in enumerate(network.critic.names):
            self._copy_stack(network.critic.get_submodule(name).children(), f"critic.qf{index}", columns)


class TD3Weights(_ActorAndCriticsWeights):
    def layers(self) -> dict[str, Any]:
        return self._layers(self._widths("actor.mu")[:-1])

    def place(self, policy: Policy, routes: Mapping[str, InputRoute]) -> None:
        self._place_stacks(cast(TD3Network, policy.network), routes, "actor.mu")


class SACWeights(_ActorAndCriticsWeights):
    def layers(self) -> dict[str, Any]:
        return self._layers(self._widths("actor.latent_pi"))

    def place(self, policy: Policy, routes: Mapping[str, InputRoute]) -> None:
        network = cast(SACNetwork, policy.network)
        heads = ["actor.mu", "actor.log_std"]
        if network.log_std is not None:
            heads = ["actor.mu.0"]
            self._copy_log_std(network.log_std, "actor.log_std")
        for part in ("weight", "bias"):
            rows = [self._take(f"{head}.{part}") for head in heads]
            self.left[f"actor.latent_pi.{len(network.actor)}.{part}"] = torch.cat(rows)
        self._place_stacks(network, routes, "actor.latent_pi")


class TQCWeights(SACWeights):
    def layers(self) -> dict[str, Any]:
        return super().layers() | {"n_quantiles": (self._widths("critic.qf0") or [0])[-1]}
