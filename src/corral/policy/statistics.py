"""Running mean and variance, merged exactly from batches."""

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.spaces import Array
from corral.kernels.returns import column_moments


class RunningMoments(nn.Module):
    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def observe(self, rows: Array, valid: Array) -> None:
        """Merge in the valid rows (Chan, Golub and LeVeque's pairwise update)."""
        added = int(np.count_nonzero(valid))
        if not added:
            return
        mean, variance = np.zeros((2, len(self.mean)))
        column_moments(mean, variance, rows.reshape(valid.size, len(mean)), valid.ravel())
        share = added / (float(self.count) + added)
        shift = mean - self.mean.cpu().numpy()
        merged = (1 - share) * (self.variance.cpu().numpy() + share * shift**2) + share * variance
        self.mean += torch.from_numpy(share * shift).to(self.mean.device)
        self.variance.copy_(torch.from_numpy(merged))
        self.count += added

    def scale(self) -> Tensor:
        return (self.variance + 1e-8).rsqrt()
