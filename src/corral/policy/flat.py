"""All of a network's parameters as one vector, which PyTorch and the kernels share."""

import copy
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from corral.kernels import mlp
from corral.kernels.distributions import Head
from corral.policy.actor_critic import ActorCritic
from corral.policy.network import Network


class FlatParameters:
    """Moves each trainable parameter, and its `.grad`, into a flat vector. They keep their strides."""

    def __init__(self, network: nn.Module) -> None:
        self.named = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self.device = next(iter(self.named.values())).device
        self.offsets: dict[Tensor, int] = {}
        self.size = 0
        for parameter in self.named.values():
            self.offsets[parameter] = self.size
            self.size += mlp.padded(parameter.numel())
        self.values, self.gradients = self.zeros(), self.zeros()
        for name, view in self.split(self.values).items():
            self.named[name].data = view.copy_(self.named[name].data)
        self.attach_gradients()

    def attach_gradients(self) -> None:
        """Make autograd write to the flat vector. A user's `zero_grad()` undoes that."""
        for name, view in self.split(self.gradients).items():
            self.named[name].grad = view

    def zeros(self) -> Tensor:
        return torch.zeros(self.size, device=self.device)  # PyTorch aligns it to a cache line

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of such a vector, by parameter name."""
        return {
            name: vector.as_strided(
                parameter.shape, parameter.stride(), vector.storage_offset() + self.offsets[parameter]
            )
            for name, parameter in self.named.items()
        }

    def cut_before(self, module: nn.Module) -> tuple[Self, Self]:
        """The two stretches on either side of a module's first parameter. They share this vector's memory."""
        cut = min(self.offsets[parameter] for parameter in module.parameters() if parameter.requires_grad)
        return self._stretch(0, cut), self._stretch(cut, self.size)

    def _stretch(self, start: int, stop: int) -> Self:
        part = copy.copy(self)
        part.named = {name: value for name, value in self.named.items() if start <= self.offsets[value] < stop}
        part.offsets = {value: self.offsets[value] - start for value in part.named.values()}
        part.size, part.values, part.gradients = stop - start, self.values[start:stop], self.gradients[start:stop]
        return part


def why_no_kernels(network: Network) -> str | None:
    """What keeps this network off the MLP kernels, or None."""
    settings = network.settings
    obstacles = {
        "it is not on the CPU": next(network.parameters()).device.type != "cpu",
        "it has an encoder": bool(network.encoder.labels),
        "it sees images": network.encoder.has_images,
        "it has memory": settings.memory != "none",
        "it uses gSDE": settings.use_sde,
        f"it uses {settings.activation}": settings.activation not in ("tanh", "relu"),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def kernel_mlp(modules: Iterable[nn.Module], flat: FlatParameters) -> mlp.Mlp:
    """These layers as the kernels take them, with working memory of their own."""
    layers = list(modules)
    table = [
        (layer.in_features, layer.out_features, flat.offsets[layer.weight], flat.offsets[layer.bias])
        for layer in layers
        if isinstance(layer, nn.Linear)
    ]
    return mlp.lay_out(table, relu=any(isinstance(layer, nn.ReLU) for layer in layers))


class KernelView:
    """An MLP actor-critic as the kernels take it. It reads and writes the module's own memory."""

    def __init__(self, network: ActorCritic, flat: FlatParameters, choice_sizes: list[int]) -> None:
        head = network.head
        self.nets = kernel_mlp(network.acting_layers(), flat), kernel_mlp([*network.critic, network.value], flat)
        self.split = int(self.nets[1].layers[0, mlp.WEIGHT])
        edges = np.cumsum([head.gaussians, *choice_sizes], dtype=np.int64)
        self.head = Head(head.gaussians, flat.offsets[head.log_std], edges)
        self.parameters = flat.values.numpy()
