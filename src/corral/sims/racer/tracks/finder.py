"""Finds the centreline of a map unaided.

A lap divides the walls into those inside it and those outside, and its centreline runs midway between
the two sets. So the work is to choose the division:

1. Triangulate points on the walls. An edge between two different walls is a *gate*, which a car might
   pass through. Joining the circumcentres on either side of each gate gives the lines midway between walls.
2. Link the walls by their narrowest gates, into a minimum spanning tree. That mends gaps, and ties each
   obstacle to the side on which there is less room.
   A second tree keeps obstacles from bridging the track, so that it can mend wider gaps.
3. Cutting any one link divides the walls, and so gives a loop. Take the one most like a race track.

Dead ends and side rooms have the same wall on both hands, so they hold no gates and are never entered.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial import Delaunay

from corral.sims.racer.tracks import curves
from corral.sims.racer.tracks.cleaning import WALL_SPAN, Integers, count_labels, label_walls
from corral.sims.racer.tracks.curves import Floats
from corral.sims.racer.tracks.track import Frame, Mask

NARROWEST_GAP = 0.35  # metres; anything less is a flaw in a wall
MAX_WALL_POINTS = 500_000

_POINT_SPACING = 0.1  # metres along a wall
_SMALLEST_REGION = 1.5  # square metres of free space that could hold a lap
_LARGEST_OBSTACLE = 2.0  # metres across
_MAX_CANDIDATES = 200  # from each tree


class NoLoopError(Exception):
    """The message says why."""


@dataclass(frozen=True)
class _Gates:
    """One row for each gate. Lengths are in metres, in the grid's own axes."""

    walls: Integers  # (G, 2): the walls that it joins; 0 is the one that includes the image's edge
    triangles: Integers  # (G, 2): the triangles before and after it
    ends: Floats  # (G, 2, 2): their circumcentres, between which the midway line runs
    radii: Floats  # (G, 2): the distance from each end to the walls
    gaps: Floats  # from wall to wall
    lengths: Floats  # of the midway line
    at_image_edge: Mask  # the outer wall here is only where the image stops
    at_world_origin: Mask


def find_centerline(blocked: Mask, frame: Frame) -> Floats:
    """A smooth loop in world metres, with any start and direction. The grid's rim must be blocked."""
    free, region_count = _roomy_space(blocked, frame.resolution)
    points, walls = _wall_points(free, frame.resolution)
    if not walls.any():
        raise NoLoopError("no free space runs all the way round an inner wall")
    gates = _find_gates(points, walls, frame, blocked.shape)
    lap = _choose_lap(gates, _candidates(gates, points, walls))
    # With thin walls, a barred track still leaves a way round its outside, which is no lap.
    if region_count > 1 and np.average(gates.at_image_edge[lap], weights=gates.lengths[lap]) > 0.8:
        raise NoLoopError("the only one runs round the outside of the walls, along the image's edge")
    if gates.lengths[lap].sum() > curves.MAX_LENGTH:
        raise NoLoopError(f"the best one is longer than the limit of {curves.MAX_LENGTH:,} m")
    return curves.resample(frame.to_world(_relax(_trace(gates, lap)) / frame.resolution))


def _roomy_space(blocked: Mask, resolution: float) -> tuple[Mask, int]:
    """The free regions that are large enough to matter, and their number."""
    regions, count = ndimage.label(~blocked)
    is_roomy = count_labels(regions, count) * resolution**2 >= _SMALLEST_REGION
    is_roomy[0] = False
    return is_roomy[regions], int(is_roomy.sum())


def _wall_points(free: Mask, resolution: float) -> tuple[Floats, Integers]:
    """Points on the faces of the walls, in metres, and the wall that each belongs to."""
    is_face = np.zeros_like(free)
    is_face[1:] |= free[:-1]
    is_face[:-1] |= free[1:]
    is_face[:, 1:] |= free[:, :-1]
    is_face[:, :-1] |= free[:, 1:]
    rows, columns = np.nonzero(is_face & ~free)
    walls = label_walls(~free)[0][rows, columns].astype(np.intp) - 1

    block = max(1, round(_POINT_SPACING / resolution))
    keys = (walls * free.shape[0] + rows // block) * free.shape[1] + columns // block
    kept = np.unique(keys, return_index=True)[1]
    if len(kept) > MAX_WALL_POINTS:
        raise NoLoopError(f"its walls have more than the limit of {MAX_WALL_POINTS:,} points to search")
    # Points on a grid share circles, which leaves a triangulation undefined. A tiny shake settles it.
    shake = np.random.default_rng(0).uniform(-0.01, 0.01, (len(kept), 2))
    points = (np.column_stack([columns[kept], rows[kept]]) + 0.5 + shake) * resolution
    return points, walls[kept]


def _find_gates(points: Floats, walls: Integers, frame: Frame, shape: tuple[int, ...]) -> _Gates:
    mesh = Delaunay(points)
    triangle, corner = np.nonzero(mesh.neighbors > np.arange(len(mesh.simplices))[:, None])
    posts = mesh.simplices[triangle[:, None], (corner[:, None] + (1, 2)) % 3]
    is_gate = walls[posts[:, 0]] != walls[posts[:, 1]]
    posts = posts[is_gate]
    triangles = np.column_stack([triangle, mesh.neighbors[triangle, corner]])[is_gate]

    first, second, third = np.moveaxis((points @ np.array([1, 1j]))[mesh.simplices[triangles]], -1, 0)
    one, other = second - first, third - first
    to_centre = (abs(one) ** 2 * other - abs(other) ** 2 * one) / (2j * (one.conj() * other).imag)
    centres, radii = first + to_centre, abs(to_centre)

    to_edge = np.minimum(points, np.array(shape[::-1]) * frame.resolution - points).min(axis=1)
    world_origin = complex(*frame.to_grid((0, 0))) * frame.resolution
    return _Gates(
        walls=walls[posts],
        triangles=triangles,
        ends=np.stack([centres.real, centres.imag], axis=-1),
        radii=radii,
        gaps=np.linalg.norm(points[posts[:, 0]] - points[posts[:, 1]], axis=1) - frame.resolution,
        lengths=abs(centres[:, 0] - centres[:, 1]),
        at_image_edge=(to_edge[posts] < frame.resolution).any(axis=1),
        at_world_origin=(abs(centres - world_origin) < radii).any(axis=1),
    )


def _candidates(gates: _Gates, points: Floats, walls: Integers) -> list[Mask]:
    """Loops that a car fits round, each as a mask of the gates on it."""
    count = walls.max() + 1
    flaws = gates.walls[gates.gaps < NARROWEST_GAP].T
    graph = sparse.csr_matrix((np.ones(flaws.shape[1]), flaws), shape=(count, count))
    count, mended = csgraph.connected_components(graph, directed=False)
    pieces, sides = mended[walls], mended[gates.walls]
    boxes = np.full((count, 4), -np.inf)  # the greatest x, y, -x and -y of each piece
    np.maximum.at(boxes, pieces, np.hstack([points, -points]))

    real = np.flatnonzero(sides[:, 0] != sides[:, 1])
    if not len(real):
        return []
    real = real[np.argsort(gates.gaps[real])]
    pairs, narrowest = np.unique(np.sort(sides[real], axis=1), axis=0, return_index=True)
    gaps = gates.gaps[real[narrowest]]

    # An obstacle leans on its nearest neighbour. Any other link from it counts as the whole way across.
    nearest = np.full(count, np.inf)
    np.minimum.at(nearest, pairs, gaps[:, None])
    is_bridge = (_spans(boxes)[pairs] < _LARGEST_OBSTACLE) & (gaps[:, None] > nearest[pairs])
    unbridged = gaps + np.sum(is_bridge * (nearest + _spans(boxes))[pairs], axis=1)

    laps = []
    for weights in (gaps, unbridged) if is_bridge.any() else (gaps,):
        tree = csgraph.minimum_spanning_tree(sparse.csr_matrix((weights, pairs.T), shape=(count, count)))
        laps += _cuts(tree, mended[0], boxes.copy(), np.bincount(pieces), sides)
    return laps


def _spans(boxes: Floats) -> Floats:
    return np.asarray((boxes[:, :2] + boxes[:, 2:]).max(axis=1))


def _cuts(tree: Any, root: int, boxes: Floats, amounts: Integers, sides: Integers) -> list[Mask]:
    """The gates round each of the tree's largest branches. Boxes and amounts of wall are summed in place."""
    order, parents = csgraph.depth_first_order(tree, root, directed=False)
    sizes = np.ones(len(boxes), int)
    for piece in order[:0:-1]:
        parent = parents[piece]
        boxes[parent] = np.maximum(boxes[parent], boxes[piece])
        sizes[parent] += sizes[piece]
        amounts[parent] += amounts[piece]
    branches = order[1:][_spans(boxes)[order[1:]] >= WALL_SPAN]
    ranks = np.zeros(len(boxes), int)
    ranks[order] = np.arange(len(order))
    side_ranks = ranks[sides]
    laps = []
    for piece in branches[np.argsort(-amounts[branches])][:_MAX_CANDIDATES]:
        # A branch is one unbroken stretch of the depth-first order.
        inside = (side_ranks >= ranks[piece]) & (side_ranks < ranks[piece] + sizes[piece])
        laps.append(inside[:, 0] != inside[:, 1])
    return laps


def _choose_lap(gates: _Gates, laps: list[Mask]) -> Mask:
    if not laps:
        raise NoLoopError(f"no way round an inner wall is {NARROWEST_GAP} m wide throughout")
    laps = sorted(laps, key=lambda lap: -_likeness(gates, lap))
    return next((lap for lap in laps[1:] if _is_track_within(gates, lap, laps[0])), laps[0])


def _is_track_within(gates: _Gates, lap: Mask, outer: Mask) -> bool:
    """Whether `outer` is only the margin between this lap's outer wall and the walls of a room."""
    if (lap & outer).any() or gates.lengths[lap].sum() < 0.45 * gates.lengths[outer].sum():
        return False
    inside, outside = gates.ends[lap, 0], gates.ends[outer, 0]
    if (inside.min(axis=0) < outside.min(axis=0)).any() or (inside.max(axis=0) > outside.max(axis=0)).any():
        return False
    (width, steadiness), (_, outer_steadiness) = _widths(gates, lap), _widths(gates, outer)
    is_steadier = np.average(steadiness, weights=gates.lengths[lap]) > np.average(
        outer_steadiness, weights=gates.lengths[outer]
    )
    return bool(is_steadier and width >= 1 and _likeness(gates, lap) > 0.3 * _likeness(gates, outer))


def _widths(gates: _Gates, lap: Mask) -> tuple[float, Floats]:
    """A loop's median width, and how near to it each gate is, from 0 to 1."""
    lengths, widths = gates.lengths[lap], gates.radii[lap].sum(axis=1)
    by_width = np.argsort(widths)
    usual = widths[by_width][np.searchsorted(np.cumsum(lengths[by_width]), lengths.sum() / 2)]
    return float(usual), np.exp(-((np.log(widths / usual) / 0.5) ** 2))


def _likeness(gates: _Gates, lap: Mask) -> float:
    """How much a loop is like a race track: long, of a steady and modest width, and between real walls."""
    lengths, widths = gates.lengths[lap], gates.radii[lap].sum(axis=1)
    usual_width, steadiness = _widths(gates, lap)
    fitness = np.minimum(widths, 1) ** 2 / np.maximum(widths, 3)
    walled = ~gates.at_image_edge[lap]
    score = np.sum(lengths * steadiness * fitness) * (0.1 + np.average(walled, weights=lengths) ** 2)
    # A detour out through one hole in a wall and back through another is longer, but has to squeeze.
    score *= (gates.gaps[lap].min() / usual_width) ** 0.25
    # Mapping starts at the world's origin, so that is often on the track.
    return float(score * (1.25 if (gates.at_world_origin[lap] & walled).any() else 1))


def _trace(gates: _Gates, lap: Mask) -> Floats:
    """The midway line through these gates, in order, as rows of x, y and distance to the walls."""
    _, first, nodes = np.unique(gates.triangles[lap], return_index=True, return_inverse=True)
    steps = nodes.reshape(-1, 2).T
    graph = sparse.csr_matrix((np.ones(steps.shape[1]), steps), shape=(len(first),) * 2)
    order = csgraph.depth_first_order(graph, 0, directed=False, return_predecessors=False)
    ends = np.column_stack([gates.ends[lap].reshape(-1, 2), gates.radii[lap].ravel()])
    return np.asarray(ends[first[order]])


def _relax(midway: Floats) -> Floats:
    """Iron out the kinks from rough walls and side rooms, but give up little of the room at each point."""
    midway = curves.resample(midway)
    anchors, radii = midway[:, :2], midway[:, 2:]
    slack = 0.4 * np.maximum(radii - 0.3, 0.02)
    rounds = 20
    sigma = np.clip(0.4 * np.median(radii), 0.3, 0.8) / curves.SPACING / rounds**0.5
    line = anchors
    for _ in range(rounds):
        moves = curves.smooth(line, sigma) - anchors
        line = anchors + moves * slack / np.maximum(np.linalg.norm(moves, axis=1, keepdims=True), slack)
    return curves.smooth(curves.resample(line), 0.15 / curves.SPACING)
