"""Finds the greys that stand for unexplored space in a map's image, whatever its thresholds make of them."""

import numpy as np
from numpy.typing import NDArray

UNEXPLORED_GREY = 205  # what every map saver writes
UNEXPLORED_OCCUPANCY = (255 - UNEXPLORED_GREY) / 255

_NOISE = 24  # half the way to white


def unexplored_greys(greys: NDArray[np.float64], counts: NDArray[np.intp], frees_it: bool) -> NDArray[np.bool_]:
    """Which of an image's greys are unexplored. An editor or JPEG may have moved them a little from 205.

    `greys` run from 0 for occupied to 255 for free, and `counts` are their numbers of pixels. `frees_it` says whether
    the file's threshold would make 205 free.
    """
    offsets = greys - UNEXPLORED_GREY
    near, darker = np.abs(offsets) <= _NOISE / 2, np.abs(offsets + _NOISE) < _NOISE / 2
    # Smoothed edges of walls have every grey about equally often. Unexplored space is a peak, below that of free space.
    is_peak = counts[near].sum() > 3 * counts[darker].sum() and counts[offsets > _NOISE].any()
    if is_peak and abs(np.average(offsets[near], weights=counts[near])) <= 4:
        return np.abs(offsets) <= _NOISE
    return np.abs(offsets) <= (2 if frees_it else -1)
