"""Writes the engine's observations into a rollout as frames, and names the env behind a bad one."""

import numpy as np
import torch

from corral.collect.rollout import Rollout
from corral.core.errors import SimulatorError
from corral.core.spaces import Array, Leaf, describe
from corral.policy.preprocessing import Preprocessor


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
        # Floats in the vector frame are checked by a kernel; anything else that can be wrong, here.
        self.has_more_to_check = any(vector.one_hot for vector, _ in self.vectors) or any(
            buffer.dtype.kind == "f" for _, buffer in self.images
        )

    def write(self, rollout: Rollout, slot: int) -> None:
        for vector, values in self.vectors:
            if vector.one_hot:
                hot = rollout.frames[0][slot, :, vector.columns]
                hot.fill(0)
                np.put_along_axis(hot, np.clip(values + vector.hot_offsets, 0, vector.width - 1).astype(int), 1, 1)
            else:
                rollout.frames[0][slot, :, vector.columns] = values
        for index, (image, values) in enumerate(self.images, start=1):
            if image.only_moves_bytes:
                pictures = values.reshape(len(values), image.pictures, *image.picture)
                pictures = pictures.transpose((0, 3, 4, 1, 2) if image.channels_first else (0, 2, 3, 1, 4))
                rollout.frames[index][slot].reshape(pictures.shape)[...] = pictures
            else:
                rollout.frames[index][slot] = image(torch.from_numpy(values).to(self.device)).cpu().numpy()
        if self.mask is not None:
            rollout.masks[slot] = self.mask

    def check(self, step: int, envs: Array | None = None) -> None:
        """Raise if one of these envs (by default any) gave a value that the policy cannot use."""
        for part, values in (*self.vectors, *self.images):
            if getattr(part, "one_hot", False):
                faulty, problem = part.outside(values), f"a value outside {describe(part.leaf.space)}"  # type: ignore[operator]
            elif values.dtype.kind == "f":
                with np.errstate(over="ignore"):
                    stored = values.reshape(len(values), -1).astype(np.float32)
                faulty, problem = np.flatnonzero(~np.isfinite(stored).all(axis=1)), ""
            else:
                continue
            for env in faulty if envs is None else np.intersect1d(faulty, envs):
                if not problem:
                    position = int(np.flatnonzero(~np.isfinite(stored[env]))[0])
                    problem = f"{values[env].flat[position]} (entry {position})"
                where = f"observation key {part.leaf.name!r}" if part.leaf.name else "its observation"
                raise SimulatorError(f"Env {env} returned {problem} in {where} at step {step}.")
