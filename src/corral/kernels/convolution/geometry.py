"""Where a convolution's patches and outputs lie in a batch of channels-last maps, which has a row for each image."""

from dataclasses import dataclass
from functools import cached_property

from corral.core.spaces import Array
from corral.kernels.convolution.products import Matrix, offsets


@dataclass(frozen=True)
class Geometry:
    shape: tuple[int, int, int]  # of the input: height, width and channels, with the padding
    filters: int
    kernel: int
    stride: int
    margin: int  # of zeros around the output, which is the next layer's padding

    @cached_property
    def size(self) -> tuple[int, int]:
        """Of the output, without the margin."""
        height, width, _ = self.shape
        return (height - self.kernel) // self.stride + 1, (width - self.kernel) // self.stride + 1

    @cached_property
    def output_shape(self) -> tuple[int, int, int]:
        height, width = self.size
        return height + 2 * self.margin, width + 2 * self.margin, self.filters

    def patches(self, inputs: Array) -> Matrix:
        """A row for each position of the kernel on each map, and a column for each value under it."""
        (_, width, channels), (down, across) = self.shape, self.size
        line, step = width * channels, self.stride
        corners = offsets(inputs.shape, (down, step * line), (across, step * channels))
        return Matrix(inputs.ravel(), corners, offsets((self.kernel, line), (self.kernel * channels, 1)))

    def positions(self, outputs: Array) -> Matrix:
        """The same rows of the output, and a column for each filter."""
        (down, across), (_, width, filters) = self.size, self.output_shape
        places = offsets(outputs.shape, (down, width * filters), (across, filters))
        return Matrix(outputs.ravel()[self.margin * (width + 1) * filters :], places, offsets((filters, 1)))
