"""Reads a centreline or raceline CSV, as the F1TENTH circuits publish them and as spreadsheets save them."""

import csv
import re
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from corral.core.errors import InputError
from corral.core.yaml_files import read_text
from corral.sims.racer.tracks import curves
from corral.sims.racer.tracks.curves import MAX_LENGTH, Floats

MAX_BYTES = 20_000_000

_RACELINE_COLUMNS = 7  # s, x, y, heading, curvature, speed, acceleration
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_COMMENT = re.compile(r'["\s]*#(?!N/A|[A-Z/0]+[!?])')  # but not a spreadsheet's error, such as #REF!
_AXIS_NAME = re.compile(r"(?:pos|position)?([xy])(?:ref)?(?:m|pos)?")


def read_line_file(path: Path) -> Floats:
    """The file's loop as a smooth, evenly spaced line, with its start and direction."""
    points = _read_points(path)
    if len(points):
        points = points[np.append(True, curves.segment_lengths(points)[:-1] > 1e-3)]
    if len(points) and np.linalg.norm(points[-1] - points[0]) <= 1e-3:
        points = points[:-1]
    if len(points) < 4:
        raise InputError(f"{path} has {len(points)} distinct points of x and y; a loop needs at least 4.")
    points = _without_overrun(points)
    steps = curves.segment_lengths(points)
    if not 1 <= steps.sum() <= MAX_LENGTH:
        raise InputError(f"{path}: the line is {steps.sum():.3g} m long; it must be 1 to {MAX_LENGTH:,} m.")
    if steps[-1] > max(3 * steps[:-1].max(), 0.05 * steps.sum()):
        raise InputError(f"{path} is not a loop: it ends {steps[-1]:.1f} m from where it starts.")
    from scipy.interpolate import CubicSpline  # slow to import, and few runs have a line file

    along = np.append(0, np.cumsum(steps))
    spline = CubicSpline(along, np.vstack([points, points[0]]), bc_type="periodic")
    line = curves.resample(spline(np.arange(0, along[-1], curves.SPACING / 2)))
    line = curves.resample(curves.smooth(line, 0.1 / curves.SPACING))  # recorded lines are noisy
    if _repeats(line):
        raise InputError(f"{path} goes round more than once. Keep the rows of one lap.")
    return line


def _repeats(line: Floats) -> bool:
    """Whether most of the line has a much earlier or later part beside it that runs the same way."""
    stride = 5
    points, headings = line[::stride], curves.tangents(line)[::stride]
    distances, nearest = KDTree(points).query(points, k=min(12, len(points)))
    apart = np.abs(nearest - np.arange(len(points))[:, None])
    is_far = np.minimum(apart, len(points) - apart) * stride * curves.SPACING > 3
    is_aligned = (headings[nearest] * headings[:, None]).sum(axis=2) > 0.5
    return bool(((distances < 0.6) & is_far & is_aligned).any(axis=1).mean() > 0.7)


def _without_overrun(points: Floats) -> Floats:
    """A recorded lap often runs a little past its start, and closing that would make the line double back."""
    along = np.cumsum(curves.segment_lengths(points))
    heading = points[np.searchsorted(along, 0.3).clip(1, len(points) - 1)] - points[0]
    offsets = points - points[0]
    is_overrun = (offsets @ heading >= 0) & (along > 0.75 * along[-1])
    first = len(points) - int(np.argmin(is_overrun[::-1]))
    if first < len(points):
        step = points[first] - points[first - 1]
        if step @ heading > 0 and np.linalg.norm(offsets[first]) < np.linalg.norm(step) + 0.3:
            return points[:first]
    return points


def _read_points(path: Path) -> Floats:
    columns: tuple[int, int] | None = None
    points: list[list[float]] = []
    for number, text in enumerate(read_text(path, MAX_BYTES).replace("\u2212", "-").split("\n"), 1):
        is_comment = _COMMENT.match(text)
        fields = _split(text[:10_000].replace("#", "", 1) if is_comment else text[:10_000])
        number_count = sum(bool(_NUMBER.fullmatch(field)) for field in fields)
        if named := _named_columns(fields):
            columns = named
        elif is_comment or not any(fields):
            continue
        elif points or number_count >= (1 if columns else 2):  # else it is a title
            filled = len(fields) - next(index for index, field in enumerate(fields[::-1]) if field)
            columns = columns or ((1, 2) if filled == _RACELINE_COLUMNS else (0, 1))
            pair = [fields[column] if column < len(fields) else "" for column in columns]
            if not all(map(_NUMBER.fullmatch, pair)):
                raise InputError(f"{path}, line {number}: expected numbers for x and y, not {text[:60]!r}.")
            points.append([float(field.replace(",", ".")) for field in pair])
            if max(map(abs, points[-1])) > 1e8:
                raise InputError(f"{path}, line {number}: x or y is too large to be in metres.")
    return np.array(points).reshape(-1, 2)


def _split(text: str) -> list[str]:
    """The comma comes last among separators, since beside any other it is a decimal mark."""
    separator = next((mark for mark in ";\t|," if mark in text.strip()), None)
    fields = next(csv.reader([text], delimiter=separator, skipinitialspace=True)) if separator else text.split()
    return [field.strip().strip("\"'") for field in fields]


def _named_columns(fields: list[str]) -> tuple[int, int] | None:
    """Where x and y are, if this is a header. It may be a comment, and say x, x_m or X (m)."""
    names = [re.sub(r"[^a-z]", "", field.lower()) for field in fields]
    axes = [match[1] if (match := _AXIS_NAME.fullmatch(name)) else "" for name in names]
    return (axes.index("x"), axes.index("y")) if "x" in axes and "y" in axes else None
