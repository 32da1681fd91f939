"""Closed curves, as (N, 2) arrays of points whose last joins the first."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from corral.core.errors import InputError

Floats = NDArray[np.float64]
Direction = Literal["clockwise", "anticlockwise"]

SPACING = 0.05  # metres between the points of a centreline
MAX_LENGTH = 20_000  # metres


def segment_lengths(loop: Floats) -> Floats:
    """From each point to the next. Columns after x and y are ignored."""
    steps = np.roll(loop, -1, axis=0) - loop
    return np.asarray(np.hypot(steps[:, 0], steps[:, 1]))


def resample(loop: Floats, spacing: float = SPACING) -> Floats:
    """Evenly spaced points from the same start. Columns after x and y are carried along."""
    along = np.concatenate([[0.0], np.cumsum(segment_lengths(loop))])
    wanted = np.linspace(0, along[-1], max(round(along[-1] / spacing), 8), endpoint=False)
    return np.column_stack([np.interp(wanted, along, np.append(column, column[0])) for column in loop.T])


def smooth(loop: Floats, sigma: float) -> Floats:
    """A Gaussian blur along the curve; `sigma` counts points."""
    return np.asarray(ndimage.gaussian_filter1d(loop, sigma, axis=0, mode="wrap"))


def tangents(loop: Floats) -> Floats:
    chords = np.roll(loop[:, :2], -1, axis=0) - np.roll(loop[:, :2], 1, axis=0)
    return np.asarray(chords / np.maximum(np.linalg.norm(chords, axis=1, keepdims=True), 1e-12))


def curvature(loop: Floats) -> Floats:
    """Radians of left turn per metre, at each point."""
    steps = (np.roll(loop[:, :2], -1, axis=0) - loop[:, :2]) @ np.array([1, 1j])
    return np.asarray(np.angle(steps * np.roll(steps, 1).conj()) / np.abs(steps))


def signed_area(loop: Floats) -> float:
    """Positive for an anticlockwise loop."""
    x, y = (loop[:, :2] - loop[0, :2]).T
    return float(np.sum(x * np.roll(y, -1) - y * np.roll(x, -1)) / 2)


def direction_of(loop: Floats) -> Direction:
    return "anticlockwise" if signed_area(loop) > 0 else "clockwise"


def reverse(loop: Floats) -> Floats:
    """The other way round, from the same start."""
    return np.roll(loop[::-1], 1, axis=0)


def orient(loop: Floats, direction: Direction | None) -> Floats:
    return loop if direction in (None, direction_of(loop)) else reverse(loop)


def start_on_straight(loop: Floats) -> Floats:
    """The same centreline, from the middle of its straightest stretch."""
    return np.roll(loop, -np.argmin(smooth(np.abs(curvature(loop)), 2 / SPACING)), axis=0)


def parse_direction(direction: object) -> Direction | None:
    """A direction in any of its usual spellings."""
    if direction is None:
        return None
    word = "".join(filter(str.isalpha, str(direction).lower()))
    if word in ("clockwise", "cw"):
        return "clockwise"
    if word in ("anticlockwise", "counterclockwise", "ccw", "acw"):
        return "anticlockwise"
    raise InputError(f"direction must be {' or '.join(get_args(Direction))}, not {direction!r}.")
