"""Finds a gap in the walls through which a policy would learn to skip part of the lap."""

import numpy as np
from scipy.spatial import KDTree

from corral.sims.racer.tracks.curves import Floats
from corral.sims.racer.tracks.track import Track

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


def _clearance(track: Track, points: Floats) -> Floats:
    columns, rows = track.to_grid(points).astype(int).T
    return np.asarray(track.clearance[rows, columns])
