"""Judges the range of a series of values: outliers, offsets that float32 cannot hold, and blank images."""

import math
from collections.abc import Iterator

import numpy as np

from corral.core.spaces import Array
from corral.envs.checker.findings import CheckFinding

_SAMPLE_VALUES = 2_000_000
_LEAST_ROWS, _MOST_ROWS = 20, 4_000
_OUTLIER = 1e4  # times the usual spread, or times 1 where that is less
_LEAST_FLOAT32_STEPS = 100  # across the usual spread


class Series:
    """The extremes of each entry of an array over all steps, and a sample of the first steps."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.name, self.shape = name, shape
        self.sample: list[Array] = []
        self.lowest: Array | None = None
        self.highest: Array | None = None

    def add(self, values: Array, is_typical: bool = True) -> None:
        """`values` is one array, or one for each env. Unless they are typical, they count only for the extremes."""
        if not values.size:
            return
        rows = values.reshape(-1, math.prod(self.shape))
        if self.lowest is None or self.highest is None:
            self.lowest = self.highest = rows[0]
        for row in rows:
            self.lowest, self.highest = np.fmin(self.lowest, row), np.fmax(self.highest, row)
        if is_typical and len(self.sample) < min(_MOST_ROWS, _SAMPLE_VALUES // rows.shape[1]):
            self.sample.extend(rows)

    def judge(self) -> Iterator[CheckFinding]:
        if len(self.sample) < _LEAST_ROWS or self.lowest is None or self.highest is None:
            return
        sample, extremes = np.array(self.sample), np.array([self.lowest, self.highest], float)
        if len(self.shape) > 1 and self.lowest.size >= 256 and extremes.min() == extremes.max():
            yield CheckFinding(
                "blank-observation", f"{self.name} is an image of nothing but {extremes.min():g}.", False
            )
        if sample.dtype.itemsize == 1 or not np.isfinite(sample).all() or not np.isfinite(extremes).all():
            return
        if (largest := np.abs(extremes).max()) > np.finfo(np.float32).max:
            problem = f"{self.name} reached a size of {largest:g}, which float32 cannot hold."
            yield CheckFinding("outliers", problem, is_fault=False)
        low, middle, high = np.percentile(sample.astype(float), (5, 50, 95), axis=0)
        for side, entry in np.argwhere(np.abs(extremes - middle) > _OUTLIER * np.maximum(high - low, 1))[:1]:
            usual = f"between {low[entry]:.3g} and {high[entry]:.3g}"
            problem = f"{self.name} reached {extremes[side, entry]:g}{self._at(entry)}, where it is usually {usual}."
            yield CheckFinding("outliers", problem, is_fault=False)
        float32_step = np.abs(middle) * float(np.finfo(np.float32).eps)
        # Values that differ by less than a billionth of a unit are one constant, rounded in several ways.
        for entry in np.flatnonzero((high - low > 1e-9) & (high - low < _LEAST_FLOAT32_STEPS * float32_step))[:1]:
            if np.abs(middle[entry]) > 1000:
                spread = f"varies by only {high[entry] - low[entry]:.3g} around {middle[entry]:.6g}{self._at(entry)}"
                yield CheckFinding("precision", f"{self.name} {spread}, which float32 cannot resolve.", is_fault=False)

    def _at(self, entry: int) -> str:
        return f" at index {[int(index) for index in np.unravel_index(entry, self.shape)]}" if self.shape else ""
