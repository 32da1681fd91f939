"""Q networks for continuous actions."""

import torch
from torch import Tensor, nn

from corral.nn.network import NetworkSpec


class Critics(nn.Module):
    """`count` Q networks on one encoder of their own, which also sees the keys of `critic_obs_keys`."""

    def __init__(self, spec: NetworkSpec, count: int = 2, outputs: int = 1) -> None:
        super().__init__()
        self.encoder = spec.critic_encoder()
        self.names = ["first", "second", *(f"critic_{index}" for index in range(3, count + 1))][:count]  # as stored
        for name in self.names:
            hidden = spec.critic_mlp(self.encoder.width + spec.action_size)
            self.add_module(name, hidden.append(spec.output_layer(hidden.width, outputs)))

    def forward(self, observations: dict[str, Tensor], actions: Tensor, count: int | None = None) -> Tensor:
        """The outputs of each critic, or of the first `count`, side by side: (rows, critics * outputs)."""
        inputs = torch.cat([self.encoder(observations), actions], dim=1)
        return torch.cat([self.get_submodule(name)(inputs) for name in self.names[:count]], dim=1).float()
