"""Runs a CNN of convolutions and linear layers through Numba kernels, as one node of the autograd graph.

The modules define the maths, and they are what runs outside `CnnThreads.using`: in `predict`, and in an export.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from corral.core.cores import torch_threads
from corral.core.openmp import spinning_only_if_spare
from corral.kernels.convolution.geometry import Geometry
from corral.kernels.convolution.layers import Convolution, Linear
from corral.kernels.convolution.memory import release_spares
from corral.kernels.convolution.passes import Pass
from corral.kernels.convolution.tile import STRIP
from corral.kernels.tile import LANES
from corral.kernels.update import MOST_THREADS

kernel_threads = ContextVar("kernel_threads", default=0)  # with none, PyTorch does the work
_MANY_PARAMETERS = 500_000  # outside the CNNs, from which PyTorch keeps its threads for them


def suit_kernels(modules: nn.Sequential) -> bool:
    """Whether the kernels can run what a layer list built. With narrower vectors than AVX's they do not try."""
    layers = [module for module in modules if not isinstance(module, nn.ReLU | nn.Flatten)]
    fit = all(isinstance(layer, nn.Conv2d | nn.Linear) and len(layer.weight) % STRIP == 0 for layer in layers)
    return fit and LANES >= 8 and any(isinstance(layer, nn.Conv2d) for layer in layers)


class KernelCnn:
    """Those modules as the kernels take them, for images of this (channels, height, width)."""

    def __init__(self, modules: nn.Sequential, shape: Sequence[int]) -> None:
        self.modules = list(modules)
        self.layers = [module for module in modules if isinstance(module, nn.Conv2d | nn.Linear)]
        convolutions = [layer for layer in self.layers if isinstance(layer, nn.Conv2d)]
        self.padding, *margins = (int(layer.padding[0]) for layer in convolutions)
        self.geometries: list[Geometry] = []
        seen = shape[1] + 2 * self.padding, shape[2] + 2 * self.padding, shape[0]
        for layer, margin in zip(convolutions, [*margins, 0], strict=True):
            self.geometries.append(Geometry(seen, layer.out_channels, layer.kernel_size[0], layer.stride[0], margin))
            seen = self.geometries[-1].output_shape

    def stands_for(self, modules: nn.Sequential) -> bool:
        """False once a module has been inserted, replaced or hooked, which the kernels would skip."""
        return self.modules == list(modules) and not any(
            one._forward_hooks or one._forward_pre_hooks for one in modules
        )

    def __call__(self, images: Tensor) -> Tensor:
        if self.padding:
            images = nn.functional.pad(images, [self.padding] * 4)
        parameters = [parameter for layer in self.layers for parameter in (layer.weight, layer.bias)]
        if not torch.is_grad_enabled():
            return torch.from_numpy(self.run(images, parameters).vectors[-1])
        node: Any = _KernelCnnFunction
        features: Tensor = node.apply(self, images, *parameters)
        return features

    def run(self, images: Tensor, parameters: Sequence[Any]) -> Pass:
        """On the parameters' own memory. Grad must be off."""
        arrays, threads = (parameter.numpy() for parameter in parameters), kernel_threads.get()
        pairs = zip(arrays, arrays, strict=True)
        convolutions = [
            Convolution(geometry, weight.transpose(2, 3, 1, 0).reshape(-1, geometry.filters), bias)
            for geometry, (weight, bias) in zip(self.geometries, pairs, strict=False)
        ]
        linears = [Linear(weight.T, bias, threads) for weight, bias in pairs]
        return Pass(convolutions, linears, images.numpy().transpose(0, 2, 3, 1).reshape(len(images), -1), threads)


class _KernelCnnFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, cnn: KernelCnn, images: Tensor, *parameters: Tensor) -> Tensor:
        context.cnn, context.run = cnn, cnn.run(images, parameters)
        return torch.from_numpy(context.run.vectors[-1])

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [torch.from_numpy(found).t() for found in context.run.backward(upstream[0].numpy().copy())]
        del context.run  # or its maps would last as long as the loss does
        for index, geometry in enumerate(context.cnn.geometries):
            by_place = gradients[2 * index].unflatten(1, (geometry.kernel, geometry.kernel, -1))
            gradients[2 * index] = by_place.permute(0, 3, 1, 2)
        return None, None, *gradients


class CnnThreads:
    """Gives a network's share of the cores to the kernels of its CNNs, or else to PyTorch."""

    def __init__(self, network: nn.Module, kernels: bool) -> None:
        cnns = [part for part in network.modules() if isinstance(getattr(part, "kernel_cnn", None), KernelCnn)]
        self.enabled = kernels and bool(cnns) and next(network.parameters()).is_cpu
        self.rest_is_large = _size(network) - sum(map(_size, cnns)) > _MANY_PARAMETERS
        weakref.finalize(self, release_spares)

    @contextmanager
    def using(self, threads: int) -> Iterator[None]:
        token = kernel_threads.set(min(threads, MOST_THREADS) if self.enabled else 0)
        try:
            # PyTorch's idle threads would spin on the cores that the kernels need.
            count = 1 if self.enabled and not self.rest_is_large else threads
            with torch_threads(count), spinning_only_if_spare(count):
                yield
        finally:
            kernel_threads.reset(token)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
