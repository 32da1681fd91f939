"""From a map's cells to the walls that count: without speckle, and without space that no car can reach."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from corral.sims.racer.tracks.ros_map import FREE, OCCUPIED, Cells
from corral.sims.racer.tracks.track import Mask

SPECK_AREA = 0.01  # square metres; a speck may always be two cells
UNSEEN_AREA = 0.1  # square metres of unknown cells, where the lidar hit nothing
WALL_SPAN = 1.0  # metres; anything shorter is an obstacle

_TOUCHING = 0.1  # metres
_DOTTED = 0.25  # metres between the dots of a dotted wall
_FRAGMENT_SPECKS = 4  # the size of the largest piece of a dotted wall

Integers = NDArray[np.intp]
Labels = NDArray[np.int32]


def label_walls(blocked: Mask) -> tuple[Labels, int]:
    """Number the pieces from 1, counting a diagonal step as joined."""
    labels, count = ndimage.label(blocked, np.ones((3, 3), bool))
    return labels, count


def remove_speckle(cells: Cells, resolution: float) -> Mask:
    """The cells that are not free, less the specks that are no part of a wall."""
    blocked = np.asarray(cells != FREE)
    labels, count = label_walls(blocked)
    sizes = count_labels(labels, count)
    is_seen = sizes > UNSEEN_AREA / resolution**2
    is_seen[labels[cells == OCCUPIED]] = True
    blocked &= is_seen[labels]

    speck_size = max(2, int(SPECK_AREA / resolution**2 + 1e-6))
    rows, columns = np.nonzero((sizes <= _FRAGMENT_SPECKS * speck_size)[labels] & blocked)
    if not len(rows):
        return blocked
    fragments = np.column_stack([rows, columns])
    pieces, firsts, piece_of = np.unique(labels[rows, columns], return_index=True, return_inverse=True)
    del labels
    is_kept = (sizes[pieces] > speck_size)[piece_of] | _touches_wall(blocked, fragments, _TOUCHING, resolution)
    dot_spacing = max(_DOTTED, 5 * resolution)
    is_dot = _is_crowded(blocked, fragments, firsts, sizes[pieces], 1.6 * dot_spacing / resolution)[piece_of]
    blocked[rows, columns] = is_kept | is_dot
    blocked[rows, columns] = is_kept | is_dot & _touches_wall(blocked, fragments, dot_spacing, resolution)
    return blocked


def _touches_wall(blocked: Mask, cells: Integers, reach: float, resolution: float) -> Mask:
    """Whether each cell, seen on a grid as coarse as `reach`, is part of something as long as a wall."""
    block = max(2, round(reach / resolution))
    groups, _ = label_walls(_merge_rows(_merge_rows(blocked, block).T, block).T)
    spans = [max(side.stop - side.start for side in box) for box in ndimage.find_objects(groups)]
    is_wall = np.array([0, *spans]) * block * resolution >= WALL_SPAN
    return np.asarray(is_wall[groups[tuple(cells.T // block)]])


def _merge_rows(mask: Mask, block: int) -> Mask:
    merged = mask[::block].copy()
    for offset in range(1, block):
        rows = mask[offset::block]
        merged[: len(rows)] |= rows
    return merged


def _is_crowded(blocked: Mask, cells: Integers, firsts: Integers, sizes: Integers, radius: float) -> Mask:
    """Whether each fragment has more of the others within `radius` cells than the map's noise explains."""
    stride = max(1, max(blocked.shape) // 50)
    samples = np.argwhere(~blocked[::stride, ::stride]) * stride
    counts = KDTree(cells, balanced_tree=False).query_ball_point(
        np.vstack([cells[firsts], samples]), radius, return_length=True
    )
    usual = np.median(counts[len(firsts) :]) if len(samples) else 0
    spread = np.sqrt(usual * np.average(sizes, weights=sizes))
    return np.asarray(counts[: len(firsts)] - sizes >= max(0.4 * radius, usual + 4 * spread))


def keep_reachable(blocked: Mask, points: NDArray[np.float64]) -> tuple[Mask, int, int]:
    """Block all that cannot be reached from these grid points, and crop to the rest, with a ring of wall.

    Also returns the column and row at which the crop starts.
    """
    regions, count = ndimage.label(~blocked)
    is_reached = np.zeros(count + 1, bool)
    line = tuple(points.astype(int).T[::-1])
    is_reached[regions[line]] = True
    is_reached[0] = False
    free = is_reached[regions]
    rows, columns = (np.union1d(np.flatnonzero(free.any(axis=1 - axis)), line[axis]) for axis in (0, 1))
    margin = 4
    cropped = ~np.pad(free[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], margin)
    return cropped, int(columns[0]) - margin, int(rows[0]) - margin


def count_labels(labels: Labels, count: int) -> Integers:
    """The number of cells with each label. In strips, as `bincount` copies its input to 64 bits."""
    sizes = np.zeros(count + 1, np.intp)
    for start in range(0, len(labels), 512):
        sizes += np.bincount(labels[start : start + 512].ravel(), minlength=count + 1)
    return sizes
