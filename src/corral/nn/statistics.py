"""Running mean and variance, merged from batches."""

import numpy as np
import torch
from torch import Tensor, nn

from corral.core.spaces import Array
from corral.envs.engine.values import as_array
from corral.kernels.sequences import Call, Job
from corral.kernels.statistics import column_moments, find_wide_columns, merge_moments, observe_unless_wide

EPSILON = 1e-8
OUTLIER_DEVIATIONS = 30  # well beyond `clip_obs`, so what the network can tell apart is counted exactly
_USUAL_CHANGE = 100  # no simulator's fault needs to be assumed behind a change of this size
_LEAST_SPREAD = 1e-14  # below this, a column holds only float64's rounding errors
_LEAST_RATIO = 4.0  # a batch whose mean squared distance is within this many variances is always ordinary
_REPEATS = 4  # batches with such a change, after which it belongs to the column
_VALUES_AT_ONCE = 2**24
FLOAT32_MAX = float(np.finfo(np.float32).max)


class RunningMoments(nn.Module):
    """The exact mean and variance of each column."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def observe(self, rows: Array, valid: Array) -> None:
        """Merge in the valid rows. They may be a tensor on any device, if all are valid."""
        added = int(np.count_nonzero(valid))
        if not added:
            return
        buffers = self.mean, self.variance, self.count
        mean, variance, count = arrays = [(buffer if buffer.is_cpu else buffer.cpu()).numpy() for buffer in buffers]
        batch = self._batch_moments(rows.reshape(valid.size, len(mean)), valid.ravel(), added, mean, variance)
        count[()] = total = float(count) + added
        merge_moments(mean, variance, batch, added / total)
        if not buffers[0].is_cpu:  # on the CPU, the arrays are the buffers' own memory
            for buffer, array in zip(buffers, arrays, strict=True):
                buffer.copy_(torch.from_numpy(array))

    def _batch_moments(self, rows: Array, valid: Array, added: int, mean: Array, variance: Array) -> Array:
        """The mean and the variance that `added` valid rows bring, given those so far."""
        if isinstance(rows, Tensor):
            return _moments_on_device(rows)
        moments = np.zeros((2, len(mean)))
        column_moments(moments[0], moments[1], rows, valid)
        return moments

    def scale(self) -> Tensor:
        return (self.variance + EPSILON).rsqrt()


class RobustMoments(RunningMoments):
    """Moments that a stray value cannot spoil, for observations of any magnitude.

    A value counts as at most `OUTLIER_DEVIATIONS` from the mean (winsorising). Such values still widen the
    statistics, so a lasting change of scale is followed within a few batches. A change of a usual size counts in
    full where it recurs, as for an object that is mostly at rest, or where the column was constant, as for a rare
    flag. The first batch is measured against its own median and quantiles, for which it needs a few dozen rows.
    """

    epsilon: Tensor
    jumps: Tensor  # for each column, the batches that held an outlier of a usual size

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("epsilon", torch.full((size,), EPSILON, dtype=torch.float64))
        self.register_buffer("jumps", torch.zeros(size, dtype=torch.int64))

    def observing(self, rows: Array, valid: Array) -> Job:
        """`observe` on the CPU, for contiguous arrays whose contents change."""
        size, limits = len(self.mean), np.array([_LEAST_RATIO, OUTLIER_DEVIATIONS**2, _LEAST_SPREAD**2])
        moments = self.mean.numpy(), self.variance.numpy(), self.count.numpy().reshape(1)
        arguments = moments, rows.reshape(-1, size), valid.ravel(), limits, np.zeros((2, size)), np.arange(size)
        return Call(observe_unless_wide, arguments, lambda _: self.observe(rows, valid), usual=True)

    def _batch_moments(self, rows: Array, valid: Array, added: int, mean: Array, variance: Array) -> Array:
        moments = super()._batch_moments(rows, valid, added, mean, variance)
        # Most batches are too narrow to hold an outlier, or to do harm with one. NaN, from an overflow, is not.
        columns, is_first = np.arange(len(mean)), not self.count.item()
        if not is_first:
            ratio = max(_LEAST_RATIO, OUTLIER_DEVIATIONS**2 / added)
            if not (count := find_wide_columns(columns, mean, variance, moments, ratio, _LEAST_SPREAD**2)):
                return moments
            columns = columns[:count]

        values = as_array(rows[:, columns])[valid].astype(np.float64).clip(-FLOAT32_MAX, FLOAT32_MAX)
        center, spread = median_and_spread(values) if is_first else (mean[columns], np.sqrt(variance[columns]))
        was_constant, distances = _is_rounding_noise(spread, center), np.abs(values - center)
        reach = OUTLIER_DEVIATIONS * np.where(was_constant, np.maximum(np.abs(center), 1), spread)
        is_far, is_usual = distances > reach, distances <= _USUAL_CHANGE
        jumps = self.jumps.cpu().numpy()[columns] + (is_far & is_usual).any(axis=0)
        jumps[was_constant & (is_usual & (distances > 0.1)).any(axis=0)] = _REPEATS  # a flag
        self.jumps[columns] = torch.from_numpy(jumps).to(self.jumps.device)
        is_outlier = is_far & ~(is_usual & (jumps >= _REPEATS))
        values = np.where(is_outlier, values.clip(center - reach, center + reach), values)
        has_outlier = is_outlier.any(axis=0)
        moments[:, columns[has_outlier]] = values[:, has_outlier].mean(axis=0), values[:, has_outlier].var(axis=0)

        # The usual epsilon would drown a tiny signal. A column gets its own when it first varies.
        change = np.sqrt(np.mean((values - center) ** 2, axis=0))
        is_tiny = (was_constant | is_first) & ~_is_rounding_noise(change, center) & (change**2 < 100 * EPSILON)
        if is_tiny.any():
            self.epsilon[columns[is_tiny]] = torch.from_numpy(change[is_tiny] ** 2 / 100).to(self.epsilon.device)
        return moments

    def scale(self) -> Tensor:
        return (self.variance + self.epsilon).rsqrt()


def _moments_on_device(rows: Tensor) -> Array:
    """In parts, since a rollout's images would not fit as float64."""
    parts = rows.split(max(_VALUES_AT_ONCE // rows.shape[1], 1))
    mean = torch.stack([part.double().sum(0) for part in parts]).sum(0) / len(rows)
    variance = torch.stack([(part - mean).square().sum(0) for part in parts]).sum(0) / len(rows)
    return torch.stack([mean, variance]).cpu().numpy()


def median_and_spread(values: Array) -> tuple[Array, Array]:
    """Each column's median, and the distance from it within which 90% of the rows lie."""
    median = np.quantile(values, 0.5, axis=0, method="lower")
    return median, np.quantile(np.abs(values - median), 0.9, axis=0, method="lower")


def _is_rounding_noise(spread: Array, center: Array) -> Array:
    """Whether a spread is no more than float32 leaves around the center, or float64 around 0."""
    return np.asarray(spread <= 1e-7 * np.abs(center) + _LEAST_SPREAD)
