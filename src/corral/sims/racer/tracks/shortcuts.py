"""Finds a gap in the walls through which a policy would learn to skip part of the lap, and closes it."""

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from corral.sims.racer.tracks.curves import Floats
from corral.sims.racer.tracks.track import Mask, Track

LEAST_SAVING = 8.0  # metres; less is only a corner cut

_LONGEST_CUT = 12.0  # metres
_HALF_CAR = 0.15  # metres
_MAX_POINTS = 2000


def find_shortcut(track: Track) -> tuple[Floats, float] | None:
    """The tightest place on the best straight cut between two parts of the lap, and the metres that it saves."""
    stride = max(5, len(track.centerline) // _MAX_POINTS)
    points = track.centerline[::stride]
    first, second = KDTree(points).query_pairs(_LONGEST_CUT, output_type="ndarray").T
    along = (second - first) * stride * track.length / len(track.centerline)
    starts, chords = points[first], points[second] - points[first]
    lengths = np.linalg.norm(chords, axis=1)
    savings = np.minimum(along, track.length - along) - lengths

    cuts = np.flatnonzero(savings > LEAST_SAVING)
    needed = _HALF_CAR + track.resolution / 2
    for share in sorted(np.linspace(0, 1, 129), key=lambda share: share.as_integer_ratio()[1]):  # coarse to fine
        cuts = cuts[_clearance(track, starts[cuts] + share * chords[cuts]) > needed]
    if not len(cuts):
        return None
    best = cuts[savings[cuts].argmax()]
    path = starts[best] + np.linspace(0, 1, 129)[:, None] * chords[best]
    return path[_clearance(track, path).argmin()], float(savings[best])


def walls_across_gaps(track: Track) -> Mask:
    """The free cells at which two far parts of the lap meet, but for where the lap crosses itself.

    Each free cell belongs to the centreline point whose stretch of track is nearest through free space.
    """
    free = ~track.blocked
    cells, points = int(free.sum()), len(track.centerline)
    numbers = np.full(free.shape, -1, np.int32)
    numbers[free] = np.arange(cells)
    sides = (numbers[:-1], numbers[1:]), (numbers[:, :-1], numbers[:, 1:])
    neighbours = np.hstack([np.stack(pair)[:, np.minimum(*pair) >= 0] for pair in sides])

    # A point starts earlier the more room it has, so that a wide lane and a narrow one meet at the wall between them.
    columns, rows = track.to_grid(track.centerline).astype(int).T
    on_free = np.flatnonzero(free[rows, columns])
    room = track.clearance[rows, columns][on_free]
    links = np.hstack([neighbours, neighbours[::-1], np.stack([cells + on_free, numbers[rows, columns][on_free]])])
    lengths = np.concatenate([np.full(neighbours.size, track.resolution), room.max() - room + track.resolution])
    graph = sparse.csr_matrix((lengths, links), shape=(cells + points,) * 2)
    distances, _, owners = csgraph.dijkstra(graph, indices=cells + on_free, return_predecessors=True, min_only=True)

    apart = np.abs(np.subtract(*owners[neighbours])) * track.length / points
    savings = np.minimum(apart, track.length - apart) - distances[neighbours].sum(axis=0)
    walls = np.zeros(free.shape, bool)
    walls[free] = np.isin(np.arange(cells), neighbours[:, savings > LEAST_SAVING / 4])
    pieces, _ = ndimage.label(walls, np.ones((3, 3)))
    near_line = KDTree(track.to_grid(track.centerline)).query(np.argwhere(walls)[:, ::-1] + 0.5)[0]
    crossings = pieces[walls][near_line * track.resolution < 2 * _HALF_CAR]
    return walls & ~np.isin(pieces, crossings)


def _clearance(track: Track, points: Floats) -> Floats:
    columns, rows = track.to_grid(points).astype(int).T
    return np.asarray(track.clearance[rows, columns])
