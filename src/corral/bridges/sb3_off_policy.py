"""The tensors of SB3's DQN and SAC. Their target networks are left out: training starts those as copies."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from corral.bridges.sb3_inputs import Route
from corral.bridges.sb3_weights import Weights
from corral.core.notices import notice
from corral.policy.policy import Policy
from corral.policy.soft_actor_critic import SoftActorCritic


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

    def place(self, policy: Policy, routes: Mapping[str, Route]) -> None:
        columns = self._fill_encoder(policy.network.encoder, routes, self.prefix)
        self._copy_stack(policy.network.acting_layers(), "q_net.q_net", columns)


class SACWeights(_StackedWeights):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.prefix = "actor.features_extractor."
        kept = ("actor.", "critic.features_extractor.", "critic.qf0.", "critic.qf1.")
        self.left = {name: value for name, value in weights.items() if name.startswith(kept)}
        if "critic.qf1.0.bias" not in weights:
            self.left |= {name.replace(".qf0.", ".qf1."): value for name, value in self.left.items()}
        if ("critic.qf1.0.bias" in weights) == ("critic.qf2.0.bias" in weights):
            notice("Corral's SAC has two critics, and the model has another number. The actions are the same.")

    def layers(self) -> dict[str, Any]:
        return {"net_arch": {"pi": self._widths("actor.latent_pi"), "qf": self._widths("critic.qf0")[:-1]}}

    def place(self, policy: Policy, routes: Mapping[str, Route]) -> None:
        network = cast(SoftActorCritic, policy.network)
        heads = ["actor.mu", "actor.log_std"]
        if network.log_std is not None:
            heads = ["actor.mu.0"]
            self._copy_log_std(network.log_std, "actor.log_std")
        for part in ("weight", "bias"):
            rows = [self._take(f"{head}.{part}") for head in heads]
            self.left[f"actor.latent_pi.{len(network.actor)}.{part}"] = torch.cat(rows)
        columns = self._fill_encoder(network.encoder, routes, self.prefix)
        self._copy_stack(network.acting_layers(), "actor.latent_pi", columns)
        columns = self._fill_encoder(network.critic.encoder, routes, "critic.features_extractor.")
        self._copy_stack(network.critic.first, "critic.qf0", columns)
        self._copy_stack(network.critic.second, "critic.qf1", columns)
