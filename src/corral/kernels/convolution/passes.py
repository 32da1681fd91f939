"""A whole CNN, forwards and backwards. The sums are in one order for any number of threads."""

import math
from collections.abc import Sequence
from itertools import pairwise

from corral.core.spaces import Array
from corral.kernels.convolution.layers import Convolution, Linear
from corral.kernels.convolution.memory import empty
from corral.kernels.convolution.products import transpose_each
from corral.kernels.convolution.threads import share
from corral.kernels.update import MOST_THREADS

_SHARD_VALUES = 16 * 84 * 84 * 4  # at most, of the images that pass the convolutions together


class Pass:
    """A batch's way through the convolutions, shard by shard, and then through the linear layers as a whole."""

    def __init__(self, convolutions: list[Convolution], linears: list[Linear], images: Array, threads: int) -> None:
        self.convolutions, self.linears, self.threads = convolutions, linears, threads
        height, width, filters = convolutions[-1].geometry.output_shape
        self.area, self.shards = height * width, shards(images)
        flat = empty(len(images), self.area * filters)

        def convolve(rows: slice) -> list[Array]:
            maps = _forward(convolutions, images[rows])
            transpose_each(flat[rows], maps[-1], filters)  # PyTorch flattens channel by channel
            return maps

        self.maps = share(convolve, self.shards, threads)
        self.vectors = _forward(linears, flat)

    def backward(self, gradient: Array) -> list[Array]:
        """The gradient of each weight and each bias in turn. That of the output is overwritten."""
        of_linears, flat = _backward(self.linears, self.vectors, gradient)

        def retrace(shard: int) -> list[Array]:
            (first, *others), maps = self.convolutions, self.maps[shard]
            last = empty(*maps[-1].shape)
            transpose_each(last, flat[self.shards[shard]], self.area)
            found, slopes = _backward(others, maps[1:], last)
            return first.parameter_gradients(slopes, *maps[:2]) + found  # the images need none

        totals, *others = share(retrace, range(len(self.shards)), self.threads)
        for parts in others:
            for total, part in zip(totals, parts, strict=True):
                total += part
        return totals + of_linears


def shards(images: Array) -> list[slice]:
    """All of a small batch, or else a multiple of four parts. They are halved where that gives more threads work."""
    count = math.ceil(images.size / _SHARD_VALUES)
    if count > 1:
        count = max(count, min(2 * count, MOST_THREADS))
        count = min(count + -count % 4, len(images))
    return [slice(*ends) for ends in pairwise(len(images) * index // count for index in range(count + 1))]


def _forward(layers: Sequence[Convolution | Linear], inputs: Array) -> list[Array]:
    """The inputs, then each layer's outputs."""
    values = [inputs]
    for layer in layers:
        values.append(layer.forward(values[-1]))
    return values


def _backward(
    layers: Sequence[Convolution | Linear], values: list[Array], gradient: Array
) -> tuple[list[Array], Array]:
    """The gradients of the parameters, and that of the inputs."""
    found: list[Array] = []
    for index in reversed(range(len(layers))):
        found[:0] = layers[index].parameter_gradients(gradient, values[index], values[index + 1])
        gradient = layers[index].input_gradient(gradient)
    return found, gradient
