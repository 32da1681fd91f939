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
_AROUND = [(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)]


def generate_track(seed: int, *, direction: Direction | None = None) -> Track:
    """A drivable circuit. The seed also picks the direction, unless one is given."""
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"A circuit's seed must be a whole number, 0 or more, not {seed!r}.")
    return build_circuit(random_control_points(int(seed)), f"circuit-{seed}", direction=direction)


def random_control_points(seed: int) -> Floats:
    generator = np.random.default_rng(seed)
    width = generator.uniform(1.6, 4.4)  # drawn once, or the widths that fail least would be commonest
    while True:
        control_points = _propose(generator, width)
        if find_flaw(control_points) is None:
            return control_points


def find_flaw(control_points: Floats, tightest: float = TIGHTEST_RADIUS) -> str | None:
    """Why these control points make no good circuit, or None if they do."""
    line = _spline(control_points, 30)
    if not LENGTHS[0] + 0.1 <= curves.segment_lengths(line).sum() <= LENGTHS[1]:
        return f"it is not between {LENGTHS[0]:g} and {LENGTHS[1]:g} m long"
    if np.abs(curves.curvature(line)).max() > 1 / tightest:
        return f"a corner's radius is under {tightest} m"
    if _fit_widths(line)[:, 2].min() < WIDTHS[0]:
        return f"somewhere there is no room for a width of {WIDTHS[0]} m"
    return None


def build_circuit(
    control_points: Floats,
    name: str,
    *,
    direction: Direction | None = None,
    resolution: float = RESOLUTION,
    tightest: float = TIGHTEST_RADIUS,
) -> Track:
    if flaw := find_flaw(control_points, tightest):
        raise InputError(f"These control points make no circuit: {flaw}.")
    spline = _spline(control_points, 300)
    discs = curves.resample(_fit_widths(spline), 2 * resolution)
    margin = discs[:, 2:] / 2 + 0.5
    low, high = (discs[:, :2] - margin).min(axis=0), (discs[:, :2] + margin).max(axis=0)
    frame = Frame(resolution, (float(low[0]), float(low[1]), 0.0))
    columns, rows = np.ceil((high - low) / resolution).astype(int)
    blocked = np.ones((rows, columns), bool)
    _carve(blocked, frame.to_grid(discs[:, :2]), discs[:, 2] / 2 / resolution)
    centerline = curves.start_on_straight(curves.resample(spline[:, :2]))
    return Track.build(name, frame, blocked, curves.orient(centerline, curves.parse_direction(direction)))


def _carve(blocked: Mask, centres: Floats, radii: Floats) -> None:
    """Free each cell whose centre is in one of the discs."""
    middles = np.arange(max(blocked.shape), dtype=np.float32) + 0.5
    for (x, y), radius in zip(centres.tolist(), radii.tolist(), strict=True):
        columns, rows = (
            slice(int(x - radius), int(x + radius) + 1),
            slice(int(y - radius), int(y + radius) + 1),
        )
        blocked[rows, columns] &= (middles[rows, None] - y) ** 2 > radius**2 - (middles[columns] - x) ** 2


def _spline(control_points: Floats, samples_each: int) -> Floats:
    neighbours = np.stack([np.roll(control_points, -shift, axis=0) for shift in range(4)], axis=1)
    weights = np.vander(np.linspace(0, 1, samples_each, endpoint=False), 4) @ _BASIS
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


def _propose(generator: np.random.Generator, width: float) -> Floats:
    """The outline of a random patch of grid squares has straights and hairpins, and never crosses itself.

    Cutting corners, shaking and bending then hide the grid.
    """
    points = _outline(_grow_patch(generator, int(generator.integers(4, 15))))
    for axis in range(2):
        pitches = width + 0.6 + generator.exponential(1.0, int(points.max()) + 1)
        pitches += (generator.random(len(pitches)) < 0.25) * generator.uniform(2, 12)  # long straights
        points[:, axis] = np.cumsum(pitches)[points[:, axis].astype(int)]
    is_corner = np.abs(curves.curvature(points)) > 0
    points = points[generator.random(len(points)) > generator.uniform(0, 0.35) * is_corner]
    points = _split_long_sides(points, generator.uniform(1.8, 3.5) * width)
    shaken = generator.random((len(points), 1)) < 0.4
    points += shaken * generator.normal(0, generator.uniform(0.1, 0.25) * width, points.shape)
    for _ in range(2):
        phase = points @ generator.normal(0, 0.08, 2) + generator.uniform(0, 2 * np.pi)
        points += np.sin(phase)[:, None] * generator.normal(0, 1.8, 2)
    turned = (points - points.mean(axis=0)) @ np.array([1, 1j]) * np.exp(2j * np.pi * generator.random())
    widths = width * np.exp(generator.normal(0, generator.uniform(0.05, 0.3), len(points)))
    control_points = np.column_stack([turned.real, turned.imag, np.clip(widths, WIDTHS[0] + 0.1, WIDTHS[1])])
    return control_points if generator.random() < 0.5 else control_points[::-1].copy()


def _split_long_sides(points: Floats, longest: float) -> Floats:
    """A spline rounds a corner as far as the next control points, so a straight needs more of them."""
    pieces = np.ceil(curves.segment_lengths(points) / longest).astype(int)
    sides = zip(points, np.roll(points, -1, axis=0), pieces, strict=True)
    return np.concatenate([np.linspace(start, end, count, endpoint=False) for start, end, count in sides])


def _grow_patch(generator: np.random.Generator, squares: int) -> set[tuple[int, int]]:
    patch = {(0, 0)}
    while len(patch) < squares:
        x, y = sorted(patch)[generator.integers(len(patch))]
        across, up = _AROUND[2 * generator.integers(4)]
        x, y = x + across, y + up
        ring = [(x + across, y + up) in patch for across, up in _AROUND]
        # One unbroken run of neighbours leaves no hole and no pinch. Thin arms make hairpins.
        is_one_run = sum(ring[index] != ring[index - 1] for index in range(8)) == 2
        if is_one_run and (sum(ring[::2]) == 1 or generator.random() < 0.15):
            patch.add((x, y))
    return patch


def _outline(patch: set[tuple[int, int]]) -> Floats:
    """The grid points round a patch, in order."""
    edges: set[tuple[tuple[int, int], tuple[int, int]]] = set()
    for x, y in patch:
        corners = [(x, y), (x + 1, y), (x + 1, y + 1), (x, y + 1)]
        edges.update(zip(corners, corners[1:] + corners[:1], strict=True))
    following = {start: end for start, end in edges if (end, start) not in edges}
    points = [min(following)]
    while following[points[-1]] != points[0]:
        points.append(following[points[-1]])
    return np.asarray(np.array(points, float) - np.min(points, axis=0))
