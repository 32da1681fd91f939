"""The maps that one batch drives on, loaded once and laid end to end in arrays that kernels can read."""

import dataclasses
import functools
import math
import numbers
import os
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.sims.racer.lidar import QUADRANTS, fill_free_squares
from corral.sims.racer.records import MAP
from corral.sims.racer.tracks import Track, curves, generate_track, load_track
from corral.sims.racer.tracks.curves import Direction
from corral.sims.racer.tracks.ros_map import source_files

FilePath: TypeAlias = str | os.PathLike[str]
OneMap: TypeAlias = FilePath | int | Track | None
Maps: TypeAlias = OneMap | list[OneMap] | tuple[OneMap, ...]
Centerlines: TypeAlias = FilePath | list[FilePath | None] | None

DEFAULT_CIRCUIT = 0


class PackedMaps(NamedTuple):
    areas: Array  # a MAP record for each track, which says where its part of the other arrays lies
    squares: Array  # the lidar's tables
    clearance: Array
    points: Array  # x, y and heading along the centrelines; each repeats its first point at its end
    starts: Array  # the centreline points with room for a car


def open_tracks(
    maps: Maps, centerline: Centerlines, direction: Direction | None, free_thresh: float | None
) -> tuple[Track, ...]:
    sources = list(maps) if isinstance(maps, list | tuple) else [maps]
    if not sources:
        raise InputError("map is an empty list. Give a map's YAML file, a circuit's seed, or several.")
    lines = centerline if isinstance(centerline, list | tuple) else [centerline]
    if centerline is None:
        lines = [None] * len(sources)
    if len(lines) != len(sources):
        raise InputError(f"There are {len(sources)} maps, so centerline must be a list of as many files.")
    for name, value in ("direction", direction), ("free_thresh", free_thresh):
        if not isinstance(value, str | numbers.Real | None):
            raise InputError(f"{name} takes one value for all maps, not {value!r:.60}.")
    return tuple(_open(*pair, direction, free_thresh) for pair in zip(sources, lines, strict=True))


def _open(source: OneMap, line: FilePath | None, direction: Direction | None, thresh: float | None) -> Track:
    if not isinstance(line, str | os.PathLike | None):
        raise InputError(f"centerline must be the path of a CSV file, not {line!r:.60}.")
    if isinstance(source, str | os.PathLike):
        line_file = None if line is None else os.fspath(line)
        return _load(os.fspath(source), line_file, direction, thresh, _versions(source, line))
    if line is not None:
        raise InputError("centerline goes with a map's YAML file; a generated circuit has its own.")
    if isinstance(source, Track):
        if curves.parse_direction(direction) in (None, source.direction):
            return source
        return dataclasses.replace(source, centerline=curves.reverse(source.centerline))
    if isinstance(source, bool) or not isinstance(source, numbers.Integral | None):
        raise InputError(f"map must be a YAML file, a circuit's seed, or a list of them, not {source!r:.60}.")
    return _generate(DEFAULT_CIRCUIT if source is None else int(source), direction=direction)


def _versions(map_file: FilePath, line: FilePath | None) -> object:
    """Changes when the map's files may have."""
    try:
        paths = source_files(Path(map_file).expanduser()) + ([] if line is None else [Path(line).expanduser()])
        return tuple((path.resolve(), path.stat().st_mtime_ns, path.stat().st_size) for path in paths)
    except (InputError, OSError, RuntimeError, ValueError):
        return object()  # never a hit, so the loader explains what is wrong


_generate = functools.lru_cache(maxsize=64)(generate_track)


@functools.lru_cache(maxsize=16)
def _load(path: str, line: str | None, direction: Direction | None, free_thresh: float | None, _: object) -> Track:
    return load_track(path, centerline=line, direction=direction, free_thresh=free_thresh)


@functools.lru_cache(maxsize=2)
def pack_maps(tracks: tuple[Track, ...], body_length: float, body_width: float) -> PackedMaps:
    areas = np.zeros(len(tracks), MAP)
    squares = np.zeros(QUADRANTS * sum(track.blocked.size for track in tracks) + 3, np.uint8)  # see gather
    points: list[Array] = []
    starts: list[Array] = []
    first_cell = 0
    for area, track in zip(areas, tracks, strict=True):
        area["first_cell"], area["first_point"] = first_cell, sum(map(len, points))
        area["first_start"] = sum(map(len, starts))
        points.append(_line_with_headings(track.centerline))
        starts.append(_roomy_points(track, points[-1][:-1], body_length, body_width))
        area["rows"], area["columns"] = track.blocked.shape
        area["points"], area["starts"] = len(track.centerline), len(starts[-1])
        area["resolution"], area["length"] = track.resolution, track.length
        area["spacing"] = track.length / len(track.centerline)
        area["origin_x"], area["origin_y"], area["yaw"] = track.origin
        area["cos_yaw"], area["sin_yaw"] = math.cos(area["yaw"]), math.sin(area["yaw"])
        fill_free_squares(track.blocked, squares[QUADRANTS * first_cell :][: QUADRANTS * track.blocked.size])
        first_cell += track.blocked.size
    clearance = np.concatenate([track.clearance.ravel() for track in tracks], dtype=np.float32)
    return PackedMaps(areas, squares, clearance, np.concatenate(points), np.concatenate(starts))


def _line_with_headings(line: Array) -> Array:
    east, north = (np.roll(line, -1, axis=0) - np.roll(line, 1, axis=0)).T
    points = np.column_stack([line, np.arctan2(north, east)])
    return np.concatenate([points, points[:1]])


def _roomy_points(track: Track, points: Array, length: float, width: float) -> Array:
    """Where a car that faces along the line is clear of the walls, judged by discs along its spine."""
    discs = 5
    spine = (np.arange(discs) - (discs - 1) / 2) * length / discs
    facing = np.column_stack([np.cos(points[:, 2]), np.sin(points[:, 2])])
    cells = track.to_grid(points[:, :2] + spine[:, None, None] * facing).astype(int)
    columns, rows = cells.clip(0, np.array(track.blocked.shape[::-1]) - 1).T
    needed = math.hypot(length / discs, width) / 2 + math.sqrt(2) * track.resolution
    roomy = np.flatnonzero(track.clearance[rows, columns].min(axis=1) > needed)
    if not len(roomy):
        raise InputError(
            f"A car of {length:g} by {width:g} m has no room to start anywhere on {track.name}. "
            "Check the map's resolution, body_length and body_width."
        )
    return roomy.astype(np.int64)
