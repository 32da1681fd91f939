"""Circuits from a seed, in two steps: seed to control points, and control points to a track.

Control points are a (K, 3) array of x, y and track width in metres, for a closed cubic B-spline.
Moving one changes the circuit only nearby, which makes them the thing to mutate.
"""

import numbers

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist

from corral.core.errors import InputError
from corral.sims.racer.tracks import curves
from corral.sims.racer.tracks.curves import Direction, Floats
from corral.sims.racer.tracks.track import Frame, Mask, Track

RESOLUTION = 0.05
LENGTHS = (40.0, 150.0)
WIDTHS = (1.4, 5.0)
TIGHTEST_RADIUS = 0.8  # of the centreline; the default car turns in 0.56 m
THINNEST_WALL = 0.25

# A uniform cubic B-spline: from four control points to the coefficients of t^3, t^2, t and 1.
_BASIS = np.array([[-1, 3, -3, 1], [3, -6, 3, 0], [-3, 0, 3, 0], [1, 4, 1, 0]]) / 6


def generate_track(seed: int, *, direction: Direction | None = None) -> Track:
    """A drivable circuit. The seed also picks the direction, unless one is given."""
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"A circuit's seed must be a whole number, 0 or more, not {seed!r}.")
    return build_circuit(random_control_points(int(seed)), f"circuit-{seed}", direction=direction)


def random_control_points(seed: int) -> Floats:
    generator = np.random.default_rng(seed)
    while True:
        control_points = _propose(generator)
        if find_flaw(control_points) is None:
            return control_points


def find_flaw(control_points: Floats) -> str | None:
    """Why these control points make no good circuit, or None if they do."""
    line = _spline(control_points)
    if not LENGTHS[0] + 0.1 <= curves.segment_lengths(line).sum() <= LENGTHS[1]:
        return f"it is not between {LENGTHS[0]:g} and {LENGTHS[1]:g} m long"
    if np.abs(curves.curvature(line)).max() > 1 / TIGHTEST_RADIUS:
        return f"a corner's radius is under {TIGHTEST_RADIUS} m"
    if _fit_widths(line)[:, 2].min() < WIDTHS[0]:
        return f"somewhere there is no room for a width of {WIDTHS[0]} m"
    return None


def build_circuit(control_points: Floats, name: str, *, direction: Direction | None = None) -> Track:
    if flaw := find_flaw(control_points):
        raise InputError(f"These control points make no circuit: {flaw}.")
    spline = _spline(control_points)
    discs = curves.resample(_fit_widths(spline), 0.1)
    margin = discs[:, 2:] / 2 + 0.5
    low, high = (discs[:, :2] - margin).min(axis=0), (discs[:, :2] + margin).max(axis=0)
    frame = Frame(RESOLUTION, (float(low[0]), float(low[1]), 0.0))
    columns, rows = np.ceil((high - low) / RESOLUTION).astype(int)
    blocked = np.ones((rows, columns), bool)
    for (x, y), radius in zip(frame.to_grid(discs[:, :2]), discs[:, 2] / 2 / RESOLUTION, strict=True):
        across, up = (np.arange(int(middle - radius), int(middle + radius) + 1) for middle in (x, y))
        outside = (up[:, None] + 0.5 - y) ** 2 > radius**2 - (across + 0.5 - x) ** 2
        blocked[up[0] : up[-1] + 1, across[0] : across[-1] + 1] &= outside
    centerline = curves.resample(spline[:, :2])
    straightest = np.argmin(curves.smooth(np.abs(curves.curvature(centerline)), 2 / curves.SPACING))
    centerline = np.roll(centerline, -straightest, axis=0)
    return Track.build(name, frame, blocked, curves.orient(centerline, curves.parse_direction(direction)))


def _spline(control_points: Floats) -> Floats:
    neighbours = np.stack([np.roll(control_points, -shift, axis=0) for shift in range(4)], axis=1)
    weights = np.vander(np.linspace(0, 1, 200, endpoint=False), 4) @ _BASIS
    return np.asarray((weights @ neighbours).reshape(-1, 3))


def _fit_widths(line: Floats) -> Floats:
    """The line, narrowed wherever it passes another part of itself, so that a wall stays between them."""
    line = curves.resample(line, 0.3)
    apart = cdist(line[:, :2], line[:, :2])
    steps = np.abs(np.subtract.outer(*[np.arange(len(line))] * 2))
    along = np.minimum(steps, len(line) - steps) * 0.3
    # The two ends of a half circle are pi/2 times further apart along it: beyond that, it has turned back.
    room = np.where(along > 1.7 * apart, apart, np.inf).min(axis=1) - THINNEST_WALL
    widths = ndimage.minimum_filter1d(np.minimum(line[:, 2], room), 9, mode="wrap")
    line[:, 2] = ndimage.uniform_filter1d(widths, 9, mode="wrap")
    return line


def _propose(generator: np.random.Generator) -> Floats:
    """The outline of a random patch of grid squares has straights and hairpins, and never crosses itself.

    Cutting corners, shaking and bending then hide the grid.
    """
    width = generator.uniform(1.7, 4.2)
    points = _outline(_grow_patch(generator, generator.integers(3, 13)))
    for axis in range(2):
        lines = np.cumsum(generator.uniform(width + 0.9, width + 3.5, int(points.max()) + 1))
        points[:, axis] = lines[points[:, axis].astype(int)]
    is_corner = np.abs(curves.curvature(points)) > 0
    points = points[generator.random(len(points)) > generator.uniform(0, 0.45) * is_corner]
    shaken = generator.random((len(points), 1)) < 0.4
    points += shaken * generator.normal(0, generator.uniform(0.2, 1.0), points.shape)
    for _ in range(2):
        phase = points @ generator.normal(0, 0.1, 2) + generator.uniform(0, 2 * np.pi)
        points += np.sin(phase)[:, None] * generator.normal(0, 1.8, 2)
    turned = (points - points.mean(axis=0)) @ np.array([1, 1j]) * np.exp(2j * np.pi * generator.random())
    widths = width * np.exp(generator.normal(0, generator.uniform(0.05, 0.3), len(points)))
    control_points = np.column_stack([turned.real, turned.imag, np.clip(widths, WIDTHS[0] + 0.1, WIDTHS[1])])
    return control_points if generator.random() < 0.5 else control_points[::-1].copy()


def _grow_patch(generator: np.random.Generator, squares: np.integer | int) -> Mask:
    patch = np.zeros((8, 7), bool)
    patch[3, 3] = True
    while patch.sum() < squares:
        row, column = generator.integers(1, 7), generator.integers(1, 6)
        ring = patch[
            row + np.array([-1, -1, -1, 0, 1, 1, 1, 0]), column + np.array([-1, 0, 1, 1, 1, 0, -1, -1])
        ]
        sides = ring[1::2].sum()
        # One unbroken run of neighbours leaves no hole and no pinch. Thin arms make hairpins.
        if sides and np.sum(ring != np.roll(ring, 1)) == 2 and (sides == 1 or generator.random() < 0.15):
            patch[row, column] = True
    return patch


def _outline(patch: Mask) -> Floats:
    """The grid points round a patch, in order."""
    edges: set[tuple[tuple[int, int], tuple[int, int]]] = set()
    for x, y in np.argwhere(patch).tolist():
        corners = [(x, y), (x + 1, y), (x + 1, y + 1), (x, y + 1)]
        edges.update(zip(corners, corners[1:] + corners[:1], strict=True))
    following = {start: end for start, end in edges if (end, start) not in edges}
    points = [min(following)]
    while following[points[-1]] != points[0]:
        points.append(following[points[-1]])
    return np.array(points, float)
