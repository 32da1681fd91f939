"""Layers that end in a ReLU. With a weight W of (inputs, outputs), each has three products:

outputs = inputs @ W,  gradient of W = inputs.T @ slopes,  gradient of the inputs = slopes @ W.T
"""

import math

import numpy as np

from corral.core.spaces import Array
from corral.kernels.convolution.geometry import Geometry
from corral.kernels.convolution.memory import empty, zeros
from corral.kernels.convolution.products import Matrix, multiply, plain, through_relu
from corral.kernels.convolution.threads import share
from corral.kernels.convolution.tile import STRIP

# How deep a product goes at a time: through a convolution's weights, through its positions, and in a linear layer.
_WEIGHTS, _POSITIONS, _DENSE = 640, 96, 256
# So few rows do not repay a copy of the weights, which they pass through in thin slices.
_FEW_ROWS, _THIN = 32, 32
# A job takes neighbouring parts of the columns together where each thread still gets one. No sum crosses a part.
_COLUMNS_IN_A_PART, _PARTS_IN_A_JOB = 32, 4


class Convolution:
    def __init__(self, geometry: Geometry, weight: Array, bias: Array) -> None:
        self.geometry, self.weight, self.transposed, self.bias = geometry, plain(weight), weight.T, bias

    def forward(self, inputs: Array) -> Array:
        geometry = self.geometry
        outputs = (zeros if geometry.margin else empty)(len(inputs), math.prod(geometry.output_shape))
        factors, follows_relu = (geometry.patches(inputs), self.weight), geometry.shape[2] % STRIP == 0
        multiply(geometry.positions(outputs), *factors, _WEIGHTS, self.bias, floor=0.0, sifts=follows_relu)
        return outputs

    def parameter_gradients(self, gradient: Array, inputs: Array, outputs: Array) -> list[Array]:
        """Those of the weight and the bias. Takes `gradient` back through the ReLU, in place."""
        geometry = self.geometry
        slopes, patches = geometry.positions(gradient), geometry.patches(inputs)
        bias = through_relu(slopes, geometry.positions(outputs))
        if geometry.kernel * geometry.shape[2] % STRIP:
            weight = zeros(len(patches.columns), geometry.filters)
            multiply(plain(weight), patches.transposed(), slopes, _WEIGHTS, sifts=False)
            return [weight, bias]
        # Transposed, the zeros are in the first factor. Filters that seldom fire go side by side, to be skipped as one.
        order = np.count_nonzero(outputs[0].reshape(-1, geometry.filters), axis=0).argsort()
        weight = zeros(geometry.filters, len(patches.columns))
        by_filter = plain(weight).transposed().only(order).transposed()
        multiply(by_filter, slopes.only(order).transposed(), patches, _POSITIONS)
        return [weight.T, bias]

    def input_gradient(self, gradient: Array) -> Array:
        geometry = self.geometry
        inputs = zeros(len(gradient), math.prod(geometry.shape))
        multiply(geometry.patches(inputs), geometry.positions(gradient), plain(self.transposed), _WEIGHTS)
        return inputs


class Linear:
    def __init__(self, weight: Array, bias: Array, threads: int) -> None:
        self.weight, self.bias, self.threads = weight, bias, threads

    def forward(self, inputs: Array) -> Array:
        return self._product(plain(inputs), self.weight, self.bias, floor=0.0)

    def parameter_gradients(self, gradient: Array, inputs: Array, outputs: Array) -> list[Array]:
        bias = through_relu(plain(gradient), plain(outputs))
        return [self._product(plain(inputs).transposed(), gradient, np.zeros_like(bias)), bias]

    def input_gradient(self, gradient: Array) -> Array:
        return self._product(plain(gradient), self.weight.T, np.zeros(len(self.weight), np.float32))

    def _product(self, a: Matrix, b: Array, start: Array, floor: float = -math.inf) -> Array:
        result = empty(len(a.rows), len(start))
        out, parts = plain(result), len(start) // _COLUMNS_IN_A_PART
        width = _COLUMNS_IN_A_PART * min(max(parts // self.threads, 1), _PARTS_IN_A_JOB)

        def fill(left: int) -> None:
            columns = slice(left, left + width)
            multiply(out.only(columns), a, plain(b[:, columns]), _DENSE, start[columns], floor)

        if len(result) <= _FEW_ROWS and b.flags.c_contiguous:
            multiply(out, a, plain(b), _THIN, start, floor)
        else:
            share(fill, range(0, len(start), width), self.threads)
        return result
