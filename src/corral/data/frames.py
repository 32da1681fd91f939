"""Writes the engine's observations into a rollout as frames, and names the env behind a bad one."""

from collections.abc import Iterator

import numpy as np
import torch

from corral.core.errors import SimulatorError
from corral.core.spaces import Array, Leaf, describe
from corral.data.rollout import EVERY_ENV, Frames
from corral.nn.images import ImageInput
from corral.nn.origins import write_distances
from corral.nn.preprocessing import Preprocessor
from corral.nn.statistics import FLOAT32_MAX

_LARGE_IMAGE = 2**15  # values; from this size, resizing images one by one costs no more than resizing them together


class FrameWriter:
    """`Preprocessor.to_frames`, in place, for one list of the engine's buffers."""

    def __init__(self, preprocessor: Preprocessor, buffers: list[Array]) -> None:
        by_path = {leaf.path: buffer for leaf, buffer in zip(preprocessor.layout.leaves, buffers, strict=True)}

        def rows(leaf: Leaf) -> Array:
            return by_path[leaf.path].reshape(len(buffers[0]), -1)

        self.vectors = [(vector, rows(vector.leaf)) for vector in preprocessor.vectors]
        self.images = [(image, by_path[image.leaf.path]) for image in preprocessor.images]
        self.mask = rows(preprocessor.mask_leaf) if preprocessor.mask_leaf else None
        self.device = preprocessor.recency.device
        self.preprocessor, self.wide_vectors = preprocessor, preprocessor.wide_vectors
        # Floats in the vector frame are checked by a kernel; anything else that can be wrong, here.
        self.has_more_to_check = any(vector.one_hot for vector, _ in self.vectors) or any(
            buffer.dtype.kind == "f" for _, buffer in self.images
        )

    def write(self, rollout: Frames, slots: int | Array, envs: slice | Array = EVERY_ENV) -> None:
        """Write every env's observation to one slot, or those of some envs to a slot each."""
        for vector, values in self.vectors:
            if vector.one_hot:
                indices = np.clip(values[envs] + vector.hot_offsets, 0, vector.width - 1).astype(int)
                frames: Array = np.zeros((len(indices), vector.width), np.float32)
                np.put_along_axis(frames, indices, 1, 1)
            elif vector in self.wide_vectors:
                frames = np.empty(values[envs].shape, np.float32)
                write_distances(frames, values[envs], self.preprocessor.origins.cpu().numpy()[vector.columns])
            else:
                frames = values if envs is EVERY_ENV else values[envs]
            rollout.frames[0][slots, envs, vector.columns] = frames
        for index, (image, values) in enumerate(self.images, start=1):
            if image.only_moves_bytes:
                pictures = values.reshape(len(values), image.pictures, *image.picture)[envs]
                pictures = pictures.transpose((0, 3, 4, 1, 2) if image.channels_first else (0, 2, 3, 1, 4))
                rollout.frames[index].reshape(-1, len(values), *pictures.shape[1:])[slots, envs] = pictures
            else:
                rollout.frames[index][slots, envs] = self._converted(image, values, envs)
        if self.mask is not None:
            rollout.masks[slots, envs] = self.mask[envs]

    def _converted(self, image: ImageInput, values: Array, envs: slice | Array) -> Array:
        """A resize may round by the batch's size, so that size is fixed: one large image, or all of the small ones."""
        if image.leaf.size < _LARGE_IMAGE or self.device.type != "cpu":
            frames: Array = image(torch.from_numpy(values).to(self.device)).cpu().numpy()
            return frames[envs]
        return torch.cat([image(torch.from_numpy(values[env])) for env in np.arange(len(values))[envs]]).numpy()

    def check(self, steps: Array, envs: Array) -> None:
        """Raise if one of these envs gave a value that the policy cannot use. `steps` has every env's step count."""
        for env, leaf, problem in self._faults():
            if env in envs:
                where = f"observation key {leaf.name!r}" if leaf.name else "its observation"
                raise SimulatorError(f"Env {env} returned {problem} in {where} at step {steps[env]}.")

    def _faults(self) -> Iterator[tuple[int, Leaf, str]]:
        for vector, values in self.vectors:
            if vector.one_hot:
                for env in vector.outside(values):
                    yield env, vector.leaf, f"a value outside {describe(vector.leaf.space)}"
            else:
                yield from _not_finite(vector.leaf, values, np.inf if vector in self.wide_vectors else FLOAT32_MAX)
        for image, values in self.images:
            yield from _not_finite(image.leaf, values, FLOAT32_MAX)


def _not_finite(leaf: Leaf, values: Array, largest: float) -> Iterator[tuple[int, Leaf, str]]:
    """Also a value beyond `largest`."""
    if values.dtype.kind == "f":
        rows = values.reshape(len(values), -1)
        faulty = ~(np.abs(rows) <= np.float32(largest)) | np.isinf(rows)
        for env in np.flatnonzero(faulty.any(axis=1)).tolist():
            entry = faulty[env].argmax()
            yield env, leaf, f"{rows[env, entry]} (entry {entry})"
