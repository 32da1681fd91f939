"""From a rollout's stored frames to network inputs, for any rows of it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from corral.core.spaces import Array
from corral.data.rollout import Frames
from corral.kernels.acting import Encoding
from corral.kernels.convolution.memory import empty
from corral.kernels.convolution.passes import shards
from corral.kernels.convolution.threads import share
from corral.kernels.pixels import Scaling, gather_pixels
from corral.nn.convolutions import kernel_threads
from corral.nn.images import ImageInput
from corral.nn.preprocessing import Preprocessor


def kernel_encoder(preprocessor: Preprocessor) -> Callable[[], Encoding]:
    """A function that gives the preprocessor's second stage as the kernels take it, with current statistics."""
    edges = np.array([0, *(vector.columns.stop for vector in preprocessor.vectors)], np.int64)

    def encoding() -> Encoding:
        mean, scale, limit = preprocessor.normalization_arrays()
        return Encoding(mean, scale, limit, edges, preprocessor.stack)

    return encoding


def _scaling(image: ImageInput) -> Scaling:
    shift, scale = image.normalization()
    return shift.flatten().numpy(), scale.flatten().numpy(), image.limit


class InputGatherer:
    """Row `step * envs + env` is that env's observation at that step.

    On the CPU it reads the rollout's own memory, so it may be built before the rollout is filled.
    """

    def __init__(self, preprocessor: Preprocessor, rollout: Frames) -> None:
        self.preprocessor, self.rollout = preprocessor, rollout
        self.device = preprocessor.recency.device
        self.reads_arrays = self.device.type == "cpu" and isinstance(rollout.frames[0], np.ndarray)
        self.frames = [torch.as_tensor(frames).flatten(0, 1).to(self.device) for frames in rollout.frames]
        self.ages = torch.from_numpy(rollout.ages).flatten().to(self.device)
        self.slots = torch.arange(rollout.stack, device=self.device) * rollout.envs
        self.normalization = preprocessor.normalization()
        self.scalings = [_scaling(image) for image in preprocessor.images if self.reads_arrays]

    def __call__(self, rows: Tensor) -> dict[str, Tensor]:
        preprocessor, inputs = self.preprocessor, {}
        if preprocessor.vectors or not self.reads_arrays:
            slots = rows[:, None] + self.slots
            present = preprocessor.recency <= self.ages[rows, None] if preprocessor.stack > 1 else None
        if preprocessor.vectors:
            inputs = preprocessor.vector_inputs(self.frames[0][slots], present, self.normalization)
        for index, image in enumerate(preprocessor.images, start=1):
            if self.reads_arrays:
                inputs[image.leaf.name] = self._pixels(index, rows.numpy())
            else:
                inputs[image.leaf.name] = image.to_input(self.frames[index][slots], present)
        return inputs

    def _pixels(self, index: int, rows: Array) -> Tensor:
        """One pass into reused memory, where PyTorch would take four and fault in fresh pages for each."""
        rollout, stored, scaling = self.rollout, self.rollout.frames[index], self.scalings[index - 1]
        *_, height, width, channels = stored.shape
        pixels = empty(len(rows), height, width, rollout.stack * channels)

        def fill(part: slice) -> None:
            gather_pixels(pixels[part], stored, rollout.ages, rows[part], scaling)

        share(fill, shards(pixels), kernel_threads.get())
        return torch.from_numpy(pixels.transpose(0, 3, 1, 2))
