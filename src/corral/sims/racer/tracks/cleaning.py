"""From a map's cells to the walls that count: without speckle, and without space that no car can reach."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from corral.sims.racer.tracks.ros_map import FREE, OCCUPIED, Cells
from corral.sims.racer.tracks.track import Mask

SPECK_AREA = 0.01  # square metres; a speck may always be two cells
UNSEEN_AREA = 0.1  # square metres of unknown cells, where the lidar hit nothing
DOT_SPACING = 0.1  # metres; specks about this close to each other may be a dotted wall
DOTTED_WALL_SPAN = 1.0  # metres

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
    is_speck = sizes <= max(2, SPECK_AREA / resolution**2 + 1e-6)
    is_unseen = sizes <= UNSEEN_AREA / resolution**2
    is_unseen[labels[cells == OCCUPIED]] = False
    is_speck[0] = is_unseen[0] = False
    blocked[is_unseen[labels]] = False

    rows, columns = np.nonzero(is_speck[labels])
    if len(rows):
        block = max(2, round(DOT_SPACING / resolution))
        groups, _ = label_walls(_any_in_blocks(blocked, block))
        spans = [max(side.stop - side.start for side in box) for box in ndimage.find_objects(groups)]
        is_wall = np.array([0, *spans]) * block * resolution >= DOTTED_WALL_SPAN
        blocked[rows, columns] &= is_wall[groups[rows // block, columns // block]]
    return blocked


def keep_reachable(blocked: Mask, points: NDArray[np.float64]) -> tuple[Mask, int, int]:
    """Block all that cannot be reached from these grid points, and crop to the rest, with a ring of wall.

    Also returns the column and row at which the crop starts.
    """
    regions, count = ndimage.label(~blocked)
    is_reached = np.zeros(count + 1, bool)
    is_reached[regions[points[:, 1].astype(int), points[:, 0].astype(int)]] = True
    is_reached[0] = False
    free = is_reached[regions]
    rows, columns = np.flatnonzero(free.any(axis=1)), np.flatnonzero(free.any(axis=0))
    margin = 4
    cropped = ~np.pad(free[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], margin)
    return cropped, int(columns[0]) - margin, int(rows[0]) - margin


def count_labels(labels: Labels, count: int) -> NDArray[np.int64]:
    """The number of cells with each label. In strips, as `bincount` copies its input to 64 bits."""
    sizes = np.zeros(count + 1, np.int64)
    for start in range(0, len(labels), 512):
        sizes += np.bincount(labels[start : start + 512].ravel(), minlength=count + 1)
    return sizes


def _any_in_blocks(mask: Mask, block: int) -> Mask:
    by_rows = np.logical_or.reduceat(mask, np.arange(0, mask.shape[0], block), axis=0)
    return np.asarray(np.logical_or.reduceat(by_rows, np.arange(0, mask.shape[1], block), axis=1))
