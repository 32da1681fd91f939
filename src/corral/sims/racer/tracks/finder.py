"""Finds the centreline of a map unaided.

A lap divides the walls into those inside it and those outside, and its centreline runs midway between
the two sets. So the work is to choose the division:

1. Triangulate points on the walls. An edge between two different walls is a *gate*, which a car might
   pass through. Joining the circumcentres on either side of each gate gives the lines midway between walls.
2. Link the walls by their narrowest gates, into a minimum spanning tree. That mends gaps, and ties each
   obstacle to the side on which there is less room.
3. Cutting any one link divides the walls, and so gives a loop. Take the one most like a race track.

Dead ends and side rooms have the same wall on both hands, so they hold no gates and are never entered.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial import Delaunay

from corral.sims.racer.tracks import curves
from corral.sims.racer.tracks.cleaning import count_labels, label_walls
from corral.sims.racer.tracks.curves import Floats
from corral.sims.racer.tracks.track import Frame, Mask

NARROWEST_GAP = 0.35  # metres; anything less is a flaw in a wall
SMALLEST_INFIELD = 1.0  # metres across; anything less is an obstacle
MAX_WALL_POINTS = 500_000

_POINT_SPACING = 0.1  # metres along a wall
_SMALLEST_REGION = 1.5  # square metres of free space that could hold a lap
_MAX_CANDIDATES = 200

Integers = NDArray[np.intp]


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
    """A smooth loop in world metres, with no particular start or direction. The grid's rim must be blocked."""
    points, walls = _wall_points(blocked, frame.resolution)
    if not walls.any():
        raise NoLoopError("no free space runs all the way round an inner wall")
    gates = _find_gates(points, walls, frame, blocked.shape)
    lap = _choose_lap(gates, _divisions(gates, points, walls), blocked, frame.resolution)
    return curves.resample(frame.to_world(_relax(_trace(gates, lap)) / frame.resolution))


def _wall_points(blocked: Mask, resolution: float) -> tuple[Floats, Integers]:
    """Points on the faces of the walls, in metres, and the wall that each belongs to."""
    regions, count = ndimage.label(~blocked)
    is_roomy = count_labels(regions, count) * resolution**2 >= _SMALLEST_REGION
    is_roomy[0] = False
    free = is_roomy[regions]
    del regions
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


def _divisions(gates: _Gates, points: Floats, walls: Integers) -> list[Mask]:
    """For each link of the tree that a car fits through, the gates on the loop that cutting it opens."""
    count = walls.max() + 1
    by_gap = np.argsort(gates.gaps)
    pairs, narrowest = np.unique(np.sort(gates.walls[by_gap], axis=1), axis=0, return_index=True)
    # One is added throughout because a sparse graph reads a weight of zero as no link.
    links = sparse.csr_matrix((gates.gaps[by_gap][narrowest] + 1, pairs.T), shape=(count, count))
    tree = csgraph.minimum_spanning_tree(links).tocoo()
    order, parents = csgraph.depth_first_order(tree, 0, directed=False)
    gap_to_parent = np.zeros(count)
    gap_to_parent[np.where(parents[tree.row] == tree.col, tree.row, tree.col)] = tree.data - 1

    low, high = np.full((count, 2), np.inf), np.full((count, 2), -np.inf)
    np.minimum.at(low, walls, points)
    np.maximum.at(high, walls, points)
    branch_size, amount = np.ones(count, int), np.bincount(walls)
    for wall in order[:0:-1]:
        parent = parents[wall]
        low[parent], high[parent] = np.minimum(low[parent], low[wall]), np.maximum(high[parent], high[wall])
        branch_size[parent] += branch_size[wall]
        amount[parent] += amount[wall]

    spans = np.linalg.norm(high - low, axis=1)
    cuts = np.flatnonzero((gap_to_parent >= NARROWEST_GAP) & (spans >= SMALLEST_INFIELD))
    rank = np.zeros(count, int)
    rank[order] = np.arange(len(order))
    gate_ranks = rank[gates.walls]
    divisions = []
    for wall in cuts[np.argsort(-amount[cuts])][:_MAX_CANDIDATES]:
        # A branch is one unbroken stretch of the depth-first order.
        inside = (gate_ranks >= rank[wall]) & (gate_ranks < rank[wall] + branch_size[wall])
        divisions.append(inside[:, 0] != inside[:, 1])
    return divisions


def _choose_lap(gates: _Gates, divisions: list[Mask], blocked: Mask, resolution: float) -> Mask:
    if not divisions:
        raise NoLoopError(f"no way round an inner wall is {NARROWEST_GAP} m wide throughout")
    return max(divisions, key=lambda lap: _likeness(gates, lap))


def _likeness(gates: _Gates, lap: Mask) -> float:
    """How much a loop is like a race track: long, of a steady and modest width, and between real walls."""
    lengths, widths = gates.lengths[lap], gates.radii[lap].sum(axis=1)
    by_width = np.argsort(widths)
    usual_width = widths[by_width][np.searchsorted(np.cumsum(lengths[by_width]), lengths.sum() / 2)]
    steadiness = np.exp(-((np.log(widths / usual_width) / 0.5) ** 2))
    fitness = np.minimum(widths, 1) ** 2 / np.maximum(widths, 3)
    walled = np.where(gates.at_image_edge[lap], 0.1, 1)
    # Mapping starts at the world's origin, so that is usually on the track.
    return float(np.sum(lengths * steadiness * fitness * walled)) * (1 + gates.at_world_origin[lap].any())


def _trace(gates: _Gates, lap: Mask) -> Floats:
    """The midway line through these gates, in order, as rows of x, y and distance to the walls."""
    _, first, nodes = np.unique(gates.triangles[lap], return_index=True, return_inverse=True)
    steps = nodes.reshape(-1, 2).T
    graph = sparse.csr_matrix((np.ones(steps.shape[1]), steps), shape=(len(first),) * 2)
    order = csgraph.depth_first_order(graph, 0, directed=False, return_predecessors=False)
    return np.column_stack([gates.ends[lap].reshape(-1, 2), gates.radii[lap].ravel()])[first[order]]


def _relax(midway: Floats) -> Floats:
    """Iron out the kinks that rough walls and side rooms leave, but give up little of the room at each point."""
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
