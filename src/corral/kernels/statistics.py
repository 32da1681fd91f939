"""Running statistics. Off-policy algorithms update and read them in every step, where NumPy's calls would dominate."""

import math

from corral.core.jit import lean_kernel
from corral.core.spaces import Array


@lean_kernel
def column_moments(mean: Array, variance: Array, rows: Array, valid: Array) -> None:
    """Fill zeroed float64 arrays with the mean and variance of the valid rows, of which there is one or more."""
    count = 0
    for i in range(len(rows)):
        if valid[i]:
            count += 1
            for j in range(len(mean)):
                mean[j] += rows[i, j]
    for j in range(len(mean)):
        mean[j] /= count
    for i in range(len(rows)):
        if valid[i]:
            for j in range(len(mean)):
                variance[j] += (rows[i, j] - mean[j]) * (rows[i, j] - mean[j]) * (1 / count)


@lean_kernel
def merge_moments(mean: Array, variance: Array, batch: Array, share: float) -> None:
    """Merge in a batch's mean and variance, `batch[0]` and `batch[1]`, whose rows are that share of all rows.

    This is the pairwise update of Chan, Golub and LeVeque (1979).
    """
    for j in range(len(mean)):
        shift = batch[0, j] - mean[j]
        variance[j] = (1 - share) * (variance[j] + share * shift * shift) + share * batch[1, j]
        mean[j] += share * shift


@lean_kernel
def find_wide_columns(
    columns: Array, mean: Array, variance: Array, batch: Array, ratio: float, tolerance: float
) -> int:
    """List in `columns`, and count, those in which a batch lies far from `mean`, or is NaN.

    Far is a mean squared distance of more than ratio * variance + tolerance.
    """
    count = 0
    for j in range(len(mean)):
        shift = batch[0, j] - mean[j]
        if not batch[1, j] + shift * shift <= ratio * variance[j] + tolerance:
            columns[count] = j
            count += 1
    return count


@lean_kernel
def observe_unless_wide(
    moments: tuple[Array, Array, Array], rows: Array, valid: Array, limits: Array, batch: Array, columns: Array
) -> bool:
    """Merge the valid rows into a mean, a variance and a count. False, with no change, if they need a closer look.

    They do if they are the first, or if a column is wide by `find_wide_columns`. For n rows its ratio is
    max(limits[0], limits[1] / n), and its tolerance limits[2]. `batch` and `columns` are working memory.
    """
    mean, variance, count = moments
    added = 0
    for i in range(len(valid)):
        added += valid[i]
    if not (added and count[0]):
        return not added
    for j in range(len(mean)):
        batch[0, j] = batch[1, j] = 0
    column_moments(batch[0], batch[1], rows, valid)
    if find_wide_columns(columns, mean, variance, batch, max(limits[0], limits[1] / added), limits[2]):
        return False
    count[0] += added
    merge_moments(mean, variance, batch, added / count[0])
    return True


@lean_kernel
def fill_normalization(
    shift: Array, scale: Array, mean: Array, variance: Array, epsilon: Array, normalized: Array
) -> None:
    """Give the columns that are normalised their mean, and one over their deviation."""
    for j in range(len(mean)):
        if normalized[j]:
            shift[j], scale[j] = mean[j], 1 / math.sqrt(variance[j] + epsilon[j])


@lean_kernel
def keep_largest(largest: Array, values: Array) -> None:
    """Add the sizes of a vector's values to `largest`, which is in rising order and drops its smallest."""
    for i in range(len(values)):
        size, place = abs(values[i]), 0
        if size > largest[0]:
            while place + 1 < len(largest) and largest[place + 1] < size:
                largest[place] = largest[place + 1]
                place += 1
            largest[place] = size
