"""A bonus for rarely seen observations, by counting their hashes (Tang et al. 2017, arXiv:1611.04717)."""

import numpy as np
import torch

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.data.rollout import Rollout
from corral.nn.preprocessing import Preprocessor

_DIRECTIONS = 6  # with more, nearly every observation of a large space would be new
_SLOTS = 65_521  # a prime, so that all of a hash's digits matter


class Novelty:
    """Counts visits to the cells of a grid on random projections of the normalised vector observations.

    A cell is about one standard deviation wide. `counts` is all its state.
    """

    def __init__(self, preprocessor: Preprocessor) -> None:
        if not preprocessor.vectors:
            raise InputError("novelty needs an observation that is no image. For a small grid, set image_layout=flat.")
        self.preprocessor, generator = preprocessor, np.random.default_rng(0)
        active = sum(vector.leaf.size for vector in preprocessor.vectors)  # a one-hot value counts once
        self.directions = generator.standard_normal((preprocessor.columns, _DIRECTIONS), np.float32) / active**0.5
        self.offsets = generator.random(_DIRECTIONS)
        self.multipliers = generator.integers(1, _SLOTS, _DIRECTIONS)
        self.counts = np.zeros(_SLOTS, np.float32)

    def bonus(self, rollout: Rollout) -> Array:
        """Count the observation after each step, and return 1 / sqrt(count) for it, as (steps, envs).

        It is shifted to a mean of 0, so that it pays neither for staying alive nor for dying, and scaled to a deviation
        of at most 1, so that it does not fade as the counts grow.
        """
        if not rollout.valid.any():
            return np.zeros(rollout.valid.shape)
        places = self._projections(rollout.frames[0][rollout.stack :]) + self.offsets
        slots = (np.floor(places) % _SLOTS).astype(np.int64) @ self.multipliers % _SLOTS
        np.add.at(self.counts, slots[rollout.valid], np.float32(1))
        rarity = np.maximum(self.counts[slots], 1) ** -0.5
        usual, spread = rarity.mean(where=rollout.valid), rarity.std(where=rollout.valid)
        bonus: Array = (rarity - usual) / max(usual, spread)
        return bonus

    def _projections(self, frames: Array) -> Array:
        device = self.preprocessor.origins.device
        if device.type != "cpu" or isinstance(frames, torch.Tensor):
            center, factor, bound = self.preprocessor.normalization()
            scaled = ((torch.as_tensor(frames, device=device) - center) * factor).clamp(-bound, bound)
            return (scaled @ torch.from_numpy(self.directions).to(device)).cpu().numpy()
        mean, scale, limit = self.preprocessor.normalization_arrays()
        # Not a matrix product, which would wake BLAS's threads on the cores that the envs need.
        seen = ((frames - mean) * scale).clip(-limit, limit)
        return np.asarray(np.einsum("sec,dc->sed", seen, self.directions.T.copy()))
