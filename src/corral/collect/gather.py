"""From a rollout's stored frames to network inputs, for any rows of it."""

import numpy as np
import torch
from torch import Tensor

from corral.collect.rollout import Frames
from corral.kernels.acting import Encoding
from corral.kernels.pixels import Scaling, gather_pixels
from corral.policy.images import ImageInput
from corral.policy.preprocessing import Preprocessor


def kernel_encoding(preprocessor: Preprocessor) -> Encoding:
    """The preprocessor's second stage as the MLP kernels take it, with today's statistics."""
    mean, scale, limit = preprocessor.normalization_arrays()
    edges = np.array([0, *(vector.columns.stop for vector in preprocessor.vectors)], np.int64)
    return Encoding(mean, scale, limit, edges, preprocessor.stack)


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
        self.frames = [torch.from_numpy(frames).flatten(0, 1).to(self.device) for frames in rollout.frames]
        self.ages = torch.from_numpy(rollout.ages).flatten().to(self.device)
        self.slots = torch.arange(rollout.stack, device=self.device) * rollout.envs
        self.normalization = preprocessor.normalization()
        self.pixels: dict[int, Tensor] = {}
        self.scalings = [_scaling(image) for image in preprocessor.images if self.device.type == "cpu"]

    def __call__(self, rows: Tensor) -> dict[str, Tensor]:
        """The inputs, which stay valid until the next call."""
        preprocessor, slots = self.preprocessor, rows[:, None] + self.slots
        present = preprocessor.recency <= self.ages[rows, None] if preprocessor.stack > 1 else None
        inputs = {}
        if preprocessor.vectors:
            inputs = preprocessor.vector_inputs(self.frames[0][slots], present, self.normalization)
        for index, image in enumerate(preprocessor.images, start=1):
            if self.device.type != "cpu":
                inputs[image.leaf.name] = image.to_input(self.frames[index][slots], present)
                continue
            # One pass into a reused buffer, where PyTorch would take four and fault in fresh pages for each.
            if len(self.pixels.get(index, ())) < len(rows):
                self.pixels[index] = torch.empty(len(rows), *image.size, preprocessor.stack * image.shape[2])
            pixels, stored = self.pixels[index][: len(rows)], self.rollout.frames[index]
            gather_pixels(pixels.numpy(), stored, self.rollout.ages, rows.numpy(), self.scalings[index - 1])
            inputs[image.leaf.name] = pixels.permute(0, 3, 1, 2)
        return inputs
