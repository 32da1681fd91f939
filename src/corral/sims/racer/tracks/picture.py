"""Draws a track as the racer sees it: walls, centreline, start line and narrowest place."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from matplotlib.transforms import Affine2D
from PIL import Image

from corral.core.errors import InputError
from corral.sims.racer.tracks import curves
from corral.sims.racer.tracks.curves import Floats
from corral.sims.racer.tracks.track import Track

_BACKGROUND, _TARMAC, _WALL = "#0f141b", "#2b3442", "#dfe6ee"
_LINE, _NARROWEST, _FAINT = "#3fd0c9", "#ffb14a", "#8390a2"
_MAX_CELLS_DRAWN = 2000  # along a side
_SIGNATURE = "corral track"


def save_picture(track: Track, path: Path) -> None:
    """Write a PNG. It replaces only an earlier picture of ours, and so never a map's own image."""
    if path.suffix.lower() != ".png":
        raise InputError(f"The picture is a PNG, so its name must end in .png, unlike {path}.")
    try:
        if path.exists() and path.stat().st_size and not _is_ours(path):
            raise InputError(f"{path} exists and is not a picture that Corral drew. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_track(track).savefig(path, format="png", metadata={"Software": _SIGNATURE})
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return f"Software\0{_SIGNATURE}".encode() in file.read(200)


def draw_track(track: Track) -> Figure:
    """A figure in world metres. It belongs to no window, so it needs no display."""
    rows, columns = track.blocked.shape
    corners = track.to_world([(0, 0), (columns, 0), (0, rows), (columns, rows)])
    margin = 0.04 * np.ptp(corners, axis=0).max()
    low, high = corners.min(axis=0) - margin, corners.max(axis=0) + margin
    width, height = np.maximum((high - low) * 9 / (high - low).max(), (6.5, 3))  # inches

    figure = Figure(figsize=(width + 1.1, height + 2), dpi=150, facecolor=_BACKGROUND)
    total_width, total_height = figure.get_size_inches()
    left, top = 0.75 / total_width, 1 - 0.55 / total_height
    axes = figure.add_axes((left, 0.75 / total_height, width / total_width, height / total_height))
    metres_per_inch = float(((high - low) / (width, height)).max())
    _draw_walls(axes, track)
    _draw_centerline(axes, track, metres_per_inch)
    _draw_start(axes, track, metres_per_inch)
    narrowest = _across(track, track.narrowest_index)
    axes.plot(*narrowest.T, "o-", color=_NARROWEST, linewidth=1.6, markersize=3.5, label="narrowest")

    middle, reach = (low + high) / 2, np.array([width, height]) * metres_per_inch / 2
    axes.set(xlim=middle[0] + (-reach[0], reach[0]), ylim=middle[1] + (-reach[1], reach[1]))
    axes.set(facecolor=_BACKGROUND, axisbelow=True)
    axes.set_xlabel("x (m)", color=_FAINT)
    axes.set_ylabel("y (m)", color=_FAINT)
    axes.tick_params(colors=_FAINT, length=0, labelsize=9)
    axes.grid(color="#1b2330", linewidth=0.8)
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, labelcolor=_FAINT, fontsize=9)
    figure.text(left, top, track.name, color="white", size=20, weight="bold", parse_math=False)
    facts = f"{track.length:.1f} m  ·  {track.direction}  ·  {track.narrowest_width:.2f} m at its narrowest"
    figure.text(left, top - 0.3 / total_height, facts, color=_WALL, size=11)
    return figure


def _draw_walls(axes: Axes, track: Track) -> None:
    factor = math.ceil(max(track.blocked.shape) / _MAX_CELLS_DRAWN)
    free = np.pad(np.asarray(Image.fromarray(~track.blocked).convert("L").reduce(factor)) / 255, 1)
    x, y, yaw = track.origin
    to_world = Affine2D().translate(-0.5, -0.5).scale(factor * track.resolution).rotate(yaw).translate(x, y)
    level = 1 - 0.5 / factor  # so that a wall one cell thick survives the reduction
    axes.contourf(free, [level, 2], colors=_TARMAC, transform=to_world + axes.transData)
    axes.contour(free, [level], colors=_WALL, linewidths=1.1, transform=to_world + axes.transData)


def _draw_centerline(axes: Axes, track: Track, metres_per_inch: float) -> None:
    line = track.centerline
    axes.plot(*np.vstack([line, line[0]]).T, color=_LINE, linewidth=1.3, label="centreline")
    count = max(4, round(track.length / metres_per_inch / 1.6))
    chosen = ((np.arange(count) + 0.5) * len(line) / count).astype(int)
    arrow = np.array([0.7, -0.5 + 0.5j, -0.2, -0.5 - 0.5j]) * 0.11 * metres_per_inch
    for point, tangent in zip(line[chosen], curves.tangents(line)[chosen], strict=True):
        outline = complex(*point) + arrow * complex(*tangent)
        axes.fill(outline.real, outline.imag, color=_LINE, linewidth=0, zorder=3)


def _draw_start(axes: Axes, track: Track, metres_per_inch: float) -> None:
    left, right = _across(track, 0)
    squares = max(3, round(float(np.linalg.norm(right - left)) / metres_per_inch / 0.07))
    sideways = (right - left) / squares
    forward = np.array([-sideways[1], sideways[0]])
    for row, column in np.ndindex(2, squares):
        corner = left + column * sideways + (row - 1) * forward
        outline = [corner, corner + sideways, corner + sideways + forward, corner + forward]
        axes.add_patch(Polygon(outline, facecolor="black" if (row + column) % 2 else "white", zorder=4))
    axes.plot([], [], "s", color="white", markerfacecoloralt="black", fillstyle="left", label="start")


def _across(track: Track, index: int) -> Floats:
    """The points on the left and right walls beside a centreline point."""
    left = curves.tangents(track.centerline)[index, ::-1] * (-1, 1)
    return np.asarray(track.centerline[index] + np.outer(track.room[index] * (1, -1), left))
