"""Generated circuits for curricula: `{"version": 1, "points": [[x, y, width], ...]}`, in metres."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.sims.racer.tracks import Track, curves
from corral.sims.racer.tracks.generator import WIDTHS, build_circuit, find_flaw, random_control_points

Data = Mapping[str, Any]

VERSION = 1
RESOLUTION = 0.1  # twice that of other circuits: a curriculum builds hundreds, and pays for each cell
TIGHTEST_RADIUS = 0.45  # less than the car turns in, so it must swing wide
_MAX_POINTS, _MAX_COORDINATE, _MAX_WIDTH = 200, 1000, 8
MAX_CIRCUITS = 256
_EDIT_TRIES = 20
_PICTURE_PIXELS = 216


class Circuits:
    # A circuit takes as long to build as thousands of steps, so a round lasts. With few in it, a policy overfits.
    defaults = {"levels_at_once": 16, "round_steps": 2048, "past_levels": 32, "threshold": 60}

    def simplest(self) -> Data:
        """A wide ring."""
        angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
        return _to_data(np.column_stack([12 * np.cos(angles), 12 * np.sin(angles), np.full(16, 4.0)]))

    def generate(self, seed: int) -> Data:
        """Most are shrunk, and half are widened. That makes open floors and hairpins round thin walls, as in a hall."""
        points, generator = random_control_points(seed), np.random.default_rng([seed, 1])
        if generator.random() < 0.5:
            factors = generator.uniform(1, 2.5) * generator.uniform(1, 1.5, len(points))
            points[:, 2] = np.minimum(points[:, 2] * factors, _MAX_WIDTH)
        for scale in np.arange(generator.uniform(0.4, 0.9), 1, 0.1):
            if find_flaw(shrunk := points * (scale, scale, 1), TIGHTEST_RADIUS) is None:
                return _to_data(shrunk)
        return _to_data(points)

    def mutate(self, level: Data, seed: int) -> Data:
        """Move one control point, and widen or narrow the track there. Now and then, turn the circuit round."""
        generator, parent = np.random.default_rng(seed), _to_points(level)
        for _ in range(_EDIT_TRIES):
            points = parent[:: -1 if generator.random() < 0.1 else 1].copy()
            chosen = generator.integers(len(points))
            near = np.arange(chosen - 1, chosen + 2) % len(points)
            points[chosen, :2] += generator.normal(0, 2.0, 2)
            points[near, 2] = (points[near, 2] * generator.lognormal(-0.05, 0.2)).clip(WIDTHS[0] + 0.1, _MAX_WIDTH)
            if find_flaw(points, TIGHTEST_RADIUS) is None:
                return _to_data(points)
        return level

    def measure(self, level: Data) -> dict[str, float]:
        track = track_of(level)
        turning = np.abs(curves.curvature(track.centerline)).mean()
        return {"degrees_per_metre": float(np.degrees(turning)), "mean_width": float(_to_points(level)[:, 2].mean())}

    def draw(self, level: Data) -> Array:
        """From above, with a dot that leads the way from the start."""
        track = track_of(level)
        rows, columns = track.blocked.shape
        road = np.where(track.blocked[::-1, :, None], (13, 16, 23), (150, 160, 180)).astype(np.uint8)
        pen = ImageDraw.Draw(ground := Image.fromarray(road))
        ahead = [(x, rows - y) for x, y in track.to_grid(track.centerline[:100:10]).tolist()]
        pen.line(ahead, (255, 70, 80), 4)
        pen.ellipse([ahead[-1][0] - 6, ahead[-1][1] - 6, ahead[-1][0] + 6, ahead[-1][1] + 6], (255, 70, 80))
        side = max(rows, columns) + 20
        square = Image.new("RGB", (side, side), (13, 16, 23))
        square.paste(ground, ((side - columns) // 2, (side - rows) // 2))
        return np.array(square.resize((_PICTURE_PIXELS, _PICTURE_PIXELS), Image.Resampling.BOX))


def track_of(level: Data) -> Track:
    return _build(_to_points(level).tobytes())


@functools.lru_cache(maxsize=MAX_CIRCUITS)
def varied_circuit(seed: int) -> Track:
    return dataclasses.replace(track_of(Circuits().generate(seed)), name=f"varied-{seed}")


@functools.lru_cache(maxsize=256)
def _build(points: bytes) -> Track:
    return build_circuit(np.frombuffer(points).reshape(-1, 3), "level", resolution=RESOLUTION, tightest=TIGHTEST_RADIUS)


def _to_data(points: Array) -> Data:
    return {"version": VERSION, "points": points.tolist()}


def _to_points(level: Any) -> Array:
    if isinstance(level, Mapping) and level.get("version", VERSION) != VERSION:
        raise InputError(f"The circuit has format version {level['version']!r}; this Corral reads version {VERSION}.")
    try:
        points = np.array(level["points"], float)
    except (LookupError, TypeError, ValueError, OverflowError):
        points = np.empty(0)
    if points.ndim != 2 or points.shape[1] != 3 or not 4 <= len(points) <= _MAX_POINTS:
        raise InputError(f'A circuit needs "points": 4 to {_MAX_POINTS} rows of x, y and width, not {level!r:.60}.')
    if not ((np.abs(points) <= _MAX_COORDINATE).all() and (points[:, 2] <= _MAX_WIDTH).all()):
        raise InputError(f"A circuit lies within {_MAX_COORDINATE:,} m of 0, and is at most {_MAX_WIDTH} m wide.")
    return points
