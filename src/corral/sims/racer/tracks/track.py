"""A track: a grid of walls, and the line to follow between them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from corral.sims.racer.tracks import curves
from corral.sims.racer.tracks.curves import Direction, Floats

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Frame:
    """Where a grid lies in the world. In grid coordinates, cell [r, c] spans [c, c+1) x [r, r+1)."""

    resolution: float  # metres per cell
    origin: tuple[float, float, float]  # world x, y and yaw of the lower-left corner of cell [0, 0]

    def to_grid(self, points: ArrayLike) -> Floats:
        """From world (x, y) in metres to continuous (column, row)."""
        return np.asarray((np.asarray(points, float) - self.origin[:2]) @ self._axes.T / self.resolution)

    def to_world(self, points: ArrayLike) -> Floats:
        """From continuous (column, row) to world (x, y) in metres."""
        return np.asarray(np.asarray(points, float) @ self._axes * self.resolution + self.origin[:2])

    def moved_to(self, column: int, row: int) -> "Frame":
        """The frame of a grid that starts at this cell."""
        x, y = self.to_world((column, row))
        return Frame(self.resolution, (float(x), float(y), self.origin[2]))

    @property
    def _axes(self) -> Floats:
        cos, sin = math.cos(self.origin[2]), math.sin(self.origin[2])
        return np.array([[cos, sin], [-sin, cos]])


@dataclass(frozen=True, eq=False, repr=False)
class Track:
    """Grids have row 0 at the bottom; `resolution` and `origin` place them as in `Frame`."""

    name: str
    resolution: float
    origin: tuple[float, float, float]
    blocked: Mask  # where lidar and car stop; always so on the outermost ring
    clearance: NDArray[np.float32]  # metres from each cell's centre to the nearest blocked cell's
    centerline: Floats  # (N, 2) world metres, evenly spaced, in driving order from the start line

    @classmethod
    def build(cls, name: str, frame: Frame, blocked: Mask, centerline: Floats) -> "Track":
        clearance = _clearance(blocked, frame.resolution)
        return cls(name, frame.resolution, frame.origin, blocked, clearance, np.ascontiguousarray(centerline))

    def __repr__(self) -> str:
        return f"<Track {self.name!r}: {self.length:.1f} m, {self.direction}>"

    def to_grid(self, points: ArrayLike) -> Floats:
        """From world (x, y) in metres to continuous (column, row)."""
        return Frame(self.resolution, self.origin).to_grid(points)

    def to_world(self, points: ArrayLike) -> Floats:
        """From continuous (column, row) to world (x, y) in metres."""
        return Frame(self.resolution, self.origin).to_world(points)

    @cached_property
    def length(self) -> float:
        return float(curves.segment_lengths(self.centerline).sum())

    @property
    def direction(self) -> Direction:
        return curves.direction_of(self.centerline)

    @property
    def narrowest_width(self) -> float:
        return float(self.room[self.narrowest_index].sum())

    @property
    def narrowest_index(self) -> int:
        """Where the track is narrowest, leaving out any point of a given line that is inside an obstacle."""
        widths = self.room.sum(axis=1)
        return int(np.where(widths > 0, widths, np.inf).argmin())

    @cached_property
    def room(self) -> Floats:
        """(N, 2): metres from each centreline point to the wall square on its left, and on its right."""
        points = self.to_grid(self.centerline)
        left = curves.tangents(points)[:, ::-1] * (-1, 1)
        starts, headings = np.concatenate([points, points]), np.concatenate([left, -left])
        reach = np.zeros(len(starts))
        moving = np.arange(len(starts))
        while len(moving):
            column, row = (starts[moving] + headings[moving] * reach[moving, None]).astype(int).T
            clear = self.clearance[row, column] / self.resolution
            moving, clear = moving[clear > 0], clear[clear > 0]
            reach[moving] += np.maximum(clear - 1.5, 0.1)  # clearance is between centres, not edges
        return reach.reshape(2, -1).T * self.resolution


def _clearance(blocked: Mask, resolution: float) -> NDArray[np.float32]:
    # SciPy's own step from nearest cells to distances takes over 30 bytes a cell; strips take none.
    rows, columns = ndimage.distance_transform_edt(~blocked, return_distances=False, return_indices=True)
    rows -= np.arange(blocked.shape[0], dtype=np.int32)[:, None]
    columns -= np.arange(blocked.shape[1], dtype=np.int32)
    clearance = np.empty(blocked.shape, np.float32)
    for start in range(0, len(blocked), 64):
        strip = slice(start, start + 64)
        clearance[strip] = np.sqrt(rows[strip] ** 2 + columns[strip] ** 2) * resolution
    return clearance
