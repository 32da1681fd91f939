"""Frames that follow a car from above, with its lidar, its trail and a map of the whole track."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from corral.core.jit import kernel
from corral.core.spaces import Array
from corral.sims.racer.lidar import beam_directions
from corral.sims.racer.records import Record
from corral.sims.racer.settings import TICKS_PER_SECOND, RacerSettings
from corral.sims.racer.tracks import Track

FRAME_WIDTH, FRAME_HEIGHT = 864, 480
PIXELS_PER_METRE = 44
INSET_SIDE, MARGIN = 150, 20
TOP_SPEED = 10.0  # of the colour scale

OUTSIDE, ROAD, WALL = (13, 16, 23), (39, 44, 56), (226, 231, 240)
MUTED, BEAM, BODY = (140, 150, 170), (110, 205, 255), (250, 250, 252)
OBSTACLE = (255, 150, 60)  # and other cars
SPEED_COLOURS = np.array([(70, 110, 255), (30, 210, 215), (130, 235, 90), (255, 205, 50), (255, 70, 80)])
_PANEL = (FRAME_WIDTH - INSET_SIDE - 2 * MARGIN, 0, FRAME_WIDTH, FRAME_HEIGHT)
_VIEW_CENTRE = complex(_PANEL[0], FRAME_HEIGHT) / 2

# From solid wall at 0 to open road at 255, with a bright line where they meet.
_SHADES = np.array([OUTSIDE, OUTSIDE, WALL, WALL, ROAD, ROAD])
_PALETTE = np.array([np.interp(range(256), (0, 20, 75, 135, 200, 255), shade) for shade in _SHADES.T], np.uint8)


class _Scenery(NamedTuple):
    ground: Image.Image  # a pixel for each cell, top row first
    panel: Image.Image
    inset_corner: complex
    inset_scale: float


def draw_frame(track: Track, car: Record, ranges: Array, trail: Array, boxes: Array, settings: RacerSettings) -> Array:
    """`trail` has rows of x, y and speed. Points on a picture are complex: right, and down."""
    scenery, zoom = _scenery(track), PIXELS_PER_METRE * track.resolution
    here = complex(_on_ground(track, [(car["x"], car["y"])])[0])
    image = _view(scenery.ground, here - _VIEW_CENTRE / zoom, zoom)
    for corners in map(_corners, boxes[: settings.obstacles]):
        outline = (_on_ground(track, corners) - here) * zoom + _VIEW_CENTRE
        if np.abs(outline).max() < 2 * FRAME_WIDTH:
            ImageDraw.Draw(image).polygon([(point.real, point.imag) for point in outline], OBSTACLE)
    image.paste(scenery.panel, _PANEL)
    _write_readings(ImageDraw.Draw(image), car)
    frame = np.array(image)
    view = frame[:, : _PANEL[0]]

    line = (_on_ground(track, track.centerline[::5]) - here) * zoom + _VIEW_CENTRE
    _stroke(view, line[:-1:3], line[1::3], 0.6, MUTED, 0.4)

    forward = np.exp(-1j * (car["heading"] - track.origin[2])) * PIXELS_PER_METRE
    cos, sin = beam_directions(settings)[:, : settings.beams]
    lidar = _VIEW_CENTRE + forward * car["lidar_offset"]
    hits = lidar + forward * np.exp(-1j * car["lidar_angle"]) * (cos - 1j * sin) * ranges
    _stroke(view, lidar, hits, 0.5, BEAM, min(0.2, 22 / settings.beams))
    hits = hits[ranges < settings.max_range * 0.999]
    _stroke(view, hits, hits, 2.2, BEAM, 1.0)

    path, colours = _on_ground(track, trail[:, :2]), _speed_colours(trail[1:, 2])
    near, far = (path - here) * zoom + _VIEW_CENTRE, path * scenery.inset_scale + scenery.inset_corner
    _stroke(view, near[:-1], near[1:], 2.6, colours, 1.0)
    _stroke(frame, far[:-1], far[1:], 1.0, colours, 1.0)
    dots = _on_ground(track, boxes[:, :2]) * scenery.inset_scale + scenery.inset_corner
    _stroke(frame, dots, dots, 1.8, OBSTACLE, 1.0)
    _stroke(frame, far[-1], far[-1], 3.2, BODY, 1.0)
    for x, y, cos, sin in boxes[settings.obstacles :, :4]:
        centre = (complex(_on_ground(track, [(x, y)])[0]) - here) * zoom + _VIEW_CENTRE
        if abs(centre) < 2 * FRAME_WIDTH:
            ahead = complex(cos, -sin) * np.exp(1j * track.origin[2]) * PIXELS_PER_METRE
            _draw_car(view, car, centre, ahead, 0.0, OBSTACLE)
    _draw_car(view, car, _VIEW_CENTRE, forward, car["steering"], SPEED_COLOURS[-1] if car["crashed"] else BODY)
    return frame


def _corners(box: Array) -> Array:
    x, y, cos, sin, half_length, half_width = box[:6]
    own = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)]) * (half_length, half_width)
    return np.asarray(own @ [(cos, sin), (-sin, cos)] + (x, y))


def _on_ground(track: Track, points: ArrayLike) -> Array:
    columns, rows = track.to_grid(points).T
    return np.asarray(columns + 1j * (len(track.blocked) - rows))


def _speed_colours(speeds: Array) -> Array:
    stops = np.linspace(0, TOP_SPEED, len(SPEED_COLOURS))
    return np.column_stack([np.interp(np.abs(speeds), stops, channel) for channel in SPEED_COLOURS.T])


def _view(ground: Image.Image, corner: complex, zoom: float) -> Image.Image:
    left, top = math.floor(corner.real) - 2, math.floor(corner.imag) - 2
    width, height = FRAME_WIDTH / zoom, FRAME_HEIGHT / zoom
    part = ground.crop((left, top, left + int(width) + 6, top + int(height) + 6))
    x, y = corner.real - left, corner.imag - top
    image = part.resize((FRAME_WIDTH, FRAME_HEIGHT), Image.Resampling.BILINEAR, (x, y, x + width, y + height))
    image.putpalette(_PALETTE.T.tobytes())
    return image.convert("RGB")


@functools.lru_cache(maxsize=8)
def _scenery(track: Track) -> _Scenery:
    free = (~track.blocked[::-1]).astype(np.uint8) * np.uint8(255)
    smooth = ndimage.gaussian_filter(free, 1.0, mode="constant")
    ground = Image.fromarray(np.where(free, smooth, np.minimum(smooth, 125)))  # thin walls stay visible

    panel = Image.new("RGB", (_PANEL[2] - _PANEL[0], FRAME_HEIGHT), (21, 25, 35))
    scale = INSET_SIDE / max(ground.size)
    outline = ground.resize([max(1, round(side * scale)) for side in ground.size], Image.Resampling.BOX)
    x, y = (MARGIN + (INSET_SIDE - side) // 2 for side in outline.size)
    panel.paste((78, 87, 108), (x, y), outline)
    scale_bar = _speed_colours(np.linspace(0, TOP_SPEED, INSET_SIDE)).astype(np.uint8)
    panel.paste(Image.fromarray(np.tile(scale_bar, (5, 1, 1))), (MARGIN, 438))
    pen = ImageDraw.Draw(panel)
    pen.text((MARGIN, 448), "0", MUTED, _font(12))
    pen.text((MARGIN + INSET_SIDE, 448), f"{TOP_SPEED:g} m/s", MUTED, _font(12), anchor="ra")
    pen.text((MARGIN, 184), f"{track.name[:16]}, {track.length:.0f} m", MUTED, _font(13))
    for top, label in (226, "LAP"), (294, "BEST LAP"), (362, "SPEED"):
        pen.text((MARGIN, top), label, MUTED, _font(12))
    return _Scenery(ground, panel, complex(_PANEL[0] + x, y), scale)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _write_readings(pen: ImageDraw.ImageDraw, car: Record) -> None:
    left, seconds = _PANEL[0] + MARGIN, car["ticks"] / TICKS_PER_SECOND - car["lap_started"]
    pen.text((left + 27, 226), str(car["laps"] + 1), MUTED, _font(12))
    pen.text((left, 242), f"{seconds:.2f} s", BODY, _font(28))
    pen.text((left, 310), f"{car['best_lap_time']:.2f} s" if car["laps"] else "-", BODY, _font(28))
    pen.text((left, 378), f"{car['speed']:.1f} m/s", BODY, _font(28))


def _draw_car(view: Array, car: Record, centre: complex, forward: complex, steering: float, colour: ArrayLike) -> None:
    """One of that car's size."""
    length, width = car["body_length"], car["body_width"]
    wheels = centre + forward * (np.array([1, 1, -1, -1]) * 0.3 * length + np.array([1, -1] * 2) * 0.45j * width)
    tread = forward * 0.08 * length * np.exp(-1j * steering * np.array([1, 1, 0, 0]))
    radius, nose = 0.4 * width * PIXELS_PER_METRE, forward * max(length / 2 - 0.4 * width, 0)
    _stroke(view, centre - nose, centre + nose, radius + 1.2, OUTSIDE, 0.8)
    _stroke(view, wheels - tread, wheels + tread, 0.42 * radius, (0, 0, 0), 1.0)
    _stroke(view, centre - nose, centre + nose, radius, colour, 1.0)
    _stroke(view, centre, centre + 0.5 * nose, 0.55 * radius, ROAD, 1.0)


def _stroke(
    picture: Array, starts: ArrayLike, ends: ArrayLike, radius: float, colours: ArrayLike, opacity: float
) -> None:
    lines = np.empty((np.size(ends), 7))
    lines[:, 0], lines[:, 1], lines[:, 2], lines[:, 3] = (
        np.real(starts),
        np.imag(starts),
        np.real(ends),
        np.imag(ends),
    )
    lines[:, 4:] = colours
    # A strided view either way, so that one compiled version serves.
    _paint_lines(picture[:, :-1], lines[np.isfinite(lines).all(axis=1)], float(radius), opacity)


@kernel
def _paint_lines(picture: Array, lines: Array, radius: float, opacity: float) -> None:
    """Blend in round-ended lines, each a row of start, end and colour, by the share of a pixel they cover."""
    reach = radius + 0.5
    for index in range(len(lines)):
        x, y = lines[index, 0] - 0.5, lines[index, 1] - 0.5
        across, down = lines[index, 2] - lines[index, 0], lines[index, 3] - lines[index, 1]
        down = math.copysign(max(abs(down), 1e-6), down)
        per_length = 1 / (across * across + down * down)
        top, bottom = int(y + min(down, 0.0) - reach), int(y + max(down, 0.0) + reach)
        for row in range(max(top, 0), min(bottom + 1, picture.shape[0])):
            enters = x + across * min(max((row - reach - y) / down, 0.0), 1.0)
            leaves = x + across * min(max((row + reach - y) / down, 0.0), 1.0)
            left, right = int(min(enters, leaves) - reach), int(max(enters, leaves) + reach)
            for column in range(max(left, 0), min(right + 1, picture.shape[1])):
                along = min(max(((column - x) * across + (row - y) * down) * per_length, 0.0), 1.0)
                distance = math.sqrt((column - x - along * across) ** 2 + (row - y - along * down) ** 2)
                if distance < reach:
                    share = min(reach - distance, 1.0) * opacity
                    for channel in range(3):
                        behind = picture[row, column, channel]
                        picture[row, column, channel] = behind + (lines[index, 4 + channel] - behind) * share + 0.5
