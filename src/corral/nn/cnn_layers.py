"""Encoders for images: convolution stacks from a plain list, and IMPALA's network."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from corral.core.errors import InputError
from corral.core.settings import Settings
from corral.nn.convolutions import KernelCnn, kernel_threads, suit_kernels
from corral.nn.mlp import dense

Shape = tuple[int, ...]
_CHUNK_VALUES = 64 * 4 * 84 * 84


class ImageNetwork(nn.Sequential):
    """A Sequential that, on the CPU, takes a batch of images up to its Flatten a few at a time.

    The temporaries then stay in cache, and are small enough for the allocator to reuse without page faults.
    In training, `kernel_cnn` takes its place where there is one.
    """

    kernel_cnn: KernelCnn | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        # An env may run a policy of its own, on another device.
        if self.kernel_cnn and kernel_threads.get() and inputs.is_cpu and self.kernel_cnn.stands_for(self):
            return self.kernel_cnn(inputs)
        layers = list(self)
        if inputs.ndim == 4 and inputs.is_cpu and torch.is_grad_enabled():
            first_flat = next(index for index, layer in enumerate(layers) if isinstance(layer, nn.Flatten))
            chunks = inputs.split(max(16, _CHUNK_VALUES // inputs[0].numel()))
            inputs = torch.cat([_through(layers[:first_flat], chunk) for chunk in chunks])
            if inputs.requires_grad:  # Flatten hands back the other memory order, which slows all that follows
                inputs.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
            layers = layers[first_flat:]
        return _through(layers, inputs)


def _through(layers: Iterable[nn.Module], values: Tensor) -> Tensor:
    for layer in layers:
        values = layer(values)
    return values


class Layer(Settings):
    """One entry of a layer list: `{conv: 32, kernel: 8, stride: 4}`, `{pool: 2}` or `{linear: 256}`."""

    conv: int | None = Field(None, ge=1, le=65_536)
    pool: int | None = Field(None, ge=1, le=1024)
    linear: int | None = Field(None, ge=1, le=65_536)
    kernel: int = Field(3, ge=1, le=1024)
    stride: int | None = Field(None, ge=1, le=1024)
    padding: int = Field(0, ge=0, le=64)


def from_layer_list(shape: Shape, entries: Sequence[Any]) -> tuple[nn.Sequential, int]:
    """The network and its output width. A ReLU follows each conv and linear; vectors get 1-D convolutions."""
    network, input_shape, flat = ImageNetwork(), shape, False
    for position, entry in enumerate(entries, start=1):
        if not isinstance(entry, Mapping) or len({"conv", "pool", "linear"} & entry.keys()) != 1:
            raise InputError(
                f"Encoder layer {position} is {entry!r}. "
                "Write {conv: 32, kernel: 3, stride: 2}, {pool: 2} or {linear: 256}."
            )
        layer = Layer.parse(entry)
        if layer.linear:
            network.extend([nn.Flatten(), dense(math.prod(shape), layer.linear), nn.ReLU(inplace=True)])
            shape, flat = (layer.linear,), True
            continue
        if flat or len(shape) > 3:
            raise InputError(f"Encoder layer {position} cannot slide over an input of shape {shape}.")
        if len(shape) == 1:
            network.append(nn.Unflatten(1, (1, shape[0])))
            shape = (1, *shape)
        kernel, stride = layer.pool or layer.kernel, layer.stride or layer.pool or 1
        sizes = [(size + 2 * layer.padding - kernel) // stride + 1 for size in shape[1:]]
        if min(sizes) < 1 or (layer.pool and 2 * layer.padding > kernel):
            seen = "x".join(map(str, shape[1:]))
            raise InputError(
                f"Encoder layer {position} has a kernel of {kernel}, which does not fit its {seen} input. "
                "Use encoder=small, resize the image, or change the layer."
            )
        if layer.conv:
            convolution = nn.Conv2d if len(sizes) == 2 else nn.Conv1d
            network.append(convolution(shape[0], layer.conv, kernel, stride, layer.padding))
            network.append(nn.ReLU(inplace=True))
        else:
            network.append((nn.MaxPool2d if len(sizes) == 2 else nn.MaxPool1d)(kernel, stride, layer.padding))
        shape = (layer.conv or shape[0], *sizes)
    network.append(nn.Flatten())
    if suit_kernels(network):
        network.kernel_cnn = KernelCnn(network, input_shape)
    return network, math.prod(shape)


def nature(shape: Shape, features_dim: int = 512) -> tuple[nn.Module, int]:
    """Mnih et al. 2015, "Human-level control through deep reinforcement learning"."""
    convolutions = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    layers = [{"conv": channels, "kernel": kernel, "stride": stride} for channels, kernel, stride in convolutions]
    return from_layer_list(shape, [*layers, {"linear": features_dim}])


def small(shape: Shape, features_dim: int = 256) -> tuple[nn.Module, int]:
    """The default on CPU: patches that do not overlap, then halving until the map is small. Fits any image."""
    side = min(shape[1:])
    patch = 4 if side >= 48 else 2 if side >= 24 else 1
    padding = patch - 1 if any(size % patch for size in shape[1:]) else 0  # or the far edges would go unseen
    patches = {"kernel": patch, "stride": patch, "padding": padding} if patch > 1 else {"padding": 1}
    layers = [{"conv": 16, **patches}]
    side //= patch
    while side > 6:
        layers.append({"conv": 32, "kernel": 3, "stride": 2, "padding": 1})
        side = (side + 1) // 2
    return from_layer_list(shape, [*layers, {"linear": features_dim}])


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + _through(self, maps)


def impala(shape: Shape, features_dim: int = 256) -> tuple[nn.Module, int]:
    """The large network of Espeholt et al. 2018, arXiv:1802.01561."""
    channels, height, width = shape
    network = ImageNetwork()
    for wider in (16, 32, 32):
        network.extend([nn.Conv2d(channels, wider, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)])
        network.extend([_Residual(wider), _Residual(wider)])
        channels, height, width = wider, (height + 1) // 2, (width + 1) // 2
    network.extend([nn.ReLU(), nn.Flatten(), nn.Linear(channels * height * width, features_dim), nn.ReLU()])
    return network, features_dim
