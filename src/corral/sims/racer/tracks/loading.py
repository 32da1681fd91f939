"""From the files of a ROS map to a track."""

import os
from pathlib import Path

import numpy as np
from scipy import ndimage

from corral.core.errors import InputError
from corral.core.files import expand_home
from corral.core.notices import notice
from corral.sims.racer.tracks import curves
from corral.sims.racer.tracks.cleaning import keep_reachable, remove_speckle
from corral.sims.racer.tracks.curves import Direction, Floats
from corral.sims.racer.tracks.finder import NoLoopError, find_centerline
from corral.sims.racer.tracks.line_file import read_line_file
from corral.sims.racer.tracks.ros_map import read_cells, read_map_file
from corral.sims.racer.tracks.shortcuts import find_shortcut, walls_across_gaps
from corral.sims.racer.tracks.track import Frame, Mask, Track

_NEAR_THE_LINE = 2.5  # metres
_THICKEST_BAR = 1.0  # metres
_SMALLEST_INFIELD = 2.0  # metres across; anything less is an obstacle
_UNEXPLORED = "Unexplored grey counts as wall, unless you pass free_thresh=0.25."


def load_track(
    path: str | os.PathLike[str],
    *,
    centerline: str | os.PathLike[str] | None = None,
    direction: Direction | None = None,
    free_thresh: float | None = None,
) -> Track:
    """The track in the ROS map whose YAML file is at `path`.

    Args:
        path: The map's YAML file, which names its image.
        centerline: A centreline or raceline CSV to follow, in place of the line that would be found.
        direction: Clockwise or anticlockwise. By default that of the CSV, or else the way that the mapping car set off.
        free_thresh: Replaces the YAML's value. Unlike that one, it can make unexplored space free.
    """
    direction = curves.parse_direction(direction)
    file = read_map_file(_as_path(path, "map"), free_thresh)
    line = None if centerline is None else read_line_file(_as_path(centerline, "centerline"))
    blocked = np.pad(remove_speckle(read_cells(file), file.frame.resolution), 1, constant_values=True)
    frame = file.frame.moved_to(-1, -1)
    if blocked.all():
        raise InputError(f"{file.path} has no free space, and so no loop. Check negate and transparency. {_UNEXPLORED}")
    if line is not None:
        _check_fit(line, blocked, frame, str(centerline))
    else:
        try:
            line = _choose_start(find_centerline(blocked, frame))
        except NoLoopError as reason:
            raise InputError(
                f"{file.path}: found no loop to drive: {reason}. "
                f"Check negate, resolution and the image, or give a centerline CSV. {_UNEXPLORED}"
            ) from None
    blocked, column, row = keep_reachable(blocked, frame.to_grid(line))
    track = Track.build(file.path.stem, frame.moved_to(column, row), blocked, curves.orient(line, direction))
    if centerline is None and _is_barred(track):
        x, y = track.centerline.mean(axis=0)
        raise InputError(
            f"{file.path}: the track seems to be barred, as its only loop is a short one round ({x:z.1f}, {y:z.1f}). "
            f"Erase what lies across the track, or give a centerline CSV. {_UNEXPLORED}"
        )
    return _without_shortcuts(track, file.path)


def _is_barred(track: Track) -> bool:
    """Whether the loop covers little of the map, and either rounds a mere obstacle or a far larger one is cut."""
    extent = np.ptp(track.centerline, axis=0).max()
    if extent >= 0.3 * max(track.blocked.shape) * track.resolution:
        return False
    if extent - 2 * track.room.min(axis=1).max() < _SMALLEST_INFIELD:
        return True
    reach = 2 * round(_THICKEST_BAR / 2 / track.resolution) + 1
    walls, _ = ndimage.label(ndimage.minimum_filter(np.pad(track.blocked, reach, constant_values=True), reach))
    infields = ndimage.find_objects(walls)[1:]  # the first piece is the outside
    return any((side.stop - side.start) * track.resolution > 2 * extent for box in infields for side in box)


def _without_shortcuts(track: Track, path: Path) -> Track:
    if not (shortcut := find_shortcut(track)):
        return track
    blocked = track.blocked | walls_across_gaps(track)
    track = Track.build(track.name, Frame(track.resolution, track.origin), blocked, track.centerline)
    remaining = find_shortcut(track)
    (x, y), saving = remaining or shortcut
    outcome = (
        "No wall fits there, as the line passes close to itself" if remaining else "Such gaps are closed with walls"
    )
    notice(f"{path}: a car could cut {saving:.0f} m off the lap near ({x:z.1f}, {y:z.1f}). {outcome}.")
    return track


def _as_path(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be the path of a file, not {value!r:.60}.")
    return expand_home(value)


def _choose_start(line: Floats) -> Floats:
    """SLAM puts the origin where the car stood when mapping began, and the x axis the way that it faced."""
    distances = np.linalg.norm(line, axis=1)
    if distances.min() > _NEAR_THE_LINE:
        return curves.orient(curves.start_on_straight(line), "anticlockwise")
    line = np.roll(line, -np.argmin(distances), axis=0)
    return line if curves.tangents(line)[0, 0] >= 0 else curves.reverse(line)


def _check_fit(line: Floats, blocked: Mask, frame: Frame, name: str) -> None:
    """A line may clip an obstacle that was added later, but one that is much in walls is another map's."""
    cells = np.floor(frame.to_grid(line)).astype(int)
    on_image = cells.clip(0, np.array(blocked.shape[::-1]) - 1)
    in_wall = blocked[on_image[:, 1], on_image[:, 0]]
    if not in_wall.any():
        return
    x, y = line[np.argmax(in_wall)]
    extent = f"{in_wall.sum() * curves.SPACING:.2f} m of it is in walls, first at ({x:.2f}, {y:.2f})"
    if in_wall.mean() > 0.05 or (cells != on_image).any():
        raise InputError(f"{name} does not fit the map: {extent}. It must be in metres, in the map's frame.")
    notice(f"{name}: {extent}.")
