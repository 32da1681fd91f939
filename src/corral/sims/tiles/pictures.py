"""A level from above, and the frames of a video."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from corral.core.spaces import Array
from corral.sims.tiles.camera import AGENT_COLOUR, FOOD_COLOUR, LEVEL_COLOURS, render_view
from corral.sims.tiles.ground import BASE, DROP, SLOPE_U, SLOPE_V, SPLIT_U, SPLIT_V, SURFACES
from corral.sims.tiles.tile_set import IS_CORNER

PANEL = 432
_INK, _OWN_COLOUR = (24, 24, 32), (255, 255, 255)
_SMOOTHING = 2  # marks are drawn this much larger, and scaled down


def draw_level(tiles: Array, cell_pixels: int, route: Sequence[int]) -> Array:
    size = math.isqrt(len(tiles))
    image, scale = _terrain(tiles.tobytes(), size * cell_pixels * _SMOOTHING).copy(), cell_pixels * _SMOOTHING
    if route:
        pen, points = ImageDraw.Draw(image), _path(tiles, route)
        pen.line([(x * scale, y * scale) for x, y in points], _INK, max(1, scale // 14), joint="curve")
        _disc(pen, *points[0], scale, AGENT_COLOUR)
        _disc(pen, *points[-1], scale, FOOD_COLOUR)
    return np.array(image.reduce(_SMOOTHING))


def draw_frame(tiles: Array, worlds: Array, world: int, agents: Array, me: int) -> Array:
    """The world from above, beside what `agents[me]` sees."""
    image = _terrain(tiles.tobytes(), PANEL * _SMOOTHING).copy()
    pen, scale = ImageDraw.Draw(image), PANEL * _SMOOTHING / math.isqrt(len(tiles))
    _disc(pen, *_middle(tiles, int(worlds["food"][world])), scale, FOOD_COLOUR)
    for index, (x, y, heading) in enumerate(agents[["x", "y", "heading"]].tolist()):
        outline = ((0, 0.4), (2.4, 0.32), (math.pi, 0.08), (-2.4, 0.32))
        points = [(x + far * math.cos(heading + turn), y - far * math.sin(heading + turn)) for turn, far in outline]
        colour = _OWN_COLOUR if index == me else AGENT_COLOUR
        pen.polygon([(x * scale, y * scale) for x, y in points], colour)
        pen.line([(x * scale, y * scale) for x, y in [*points, points[0]]], _INK, max(1, int(scale / 24)), "curve")
    return np.hstack([np.asarray(image.reduce(_SMOOTHING)), render_view(PANEL, worlds, world, agents, me)])


def _middle(tiles: Array, cell: int) -> tuple[float, float]:
    row, column = divmod(cell, math.isqrt(len(tiles)))
    surface = SURFACES[tiles[cell]]
    return column + 0.5 + surface[SPLIT_U] / 5, row + 0.5 + surface[SPLIT_V] / 5


def _path(tiles: Array, route: Sequence[int]) -> list[tuple[float, float]]:
    """It cuts from side to side through a corner, and so keeps to the half that a walker would."""
    size, points = math.isqrt(len(tiles)), [_middle(tiles, route[0])]
    for cell, following in itertools.pairwise(route):
        points.append(((cell % size + following % size + 1) / 2, (cell // size + following // size + 1) / 2))
        if following == route[-1] or not IS_CORNER[tiles[following]]:
            points.append(_middle(tiles, following))
    return points


def _disc(pen: ImageDraw.ImageDraw, x: float, y: float, scale: float, colour: tuple[int, int, int]) -> None:
    box = [(x - 0.26) * scale, (y - 0.26) * scale, (x + 0.26) * scale, (y + 0.26) * scale]
    pen.ellipse(box, colour, _INK, max(1, int(scale / 24)))


@functools.lru_cache(maxsize=64)
def _terrain(tiles: bytes, pixels: int) -> Image.Image:
    """Ramps fade from one level's colour to the next, with arrows that point up. Ledges are inked, and cast shade."""
    size = math.isqrt(len(tiles))
    cells, within = np.divmod((np.arange(pixels, dtype=np.float32) + 0.5) * size / pixels, 1)
    rows, columns, v, u = cells.astype(int)[:, None], cells.astype(int), within[:, None] - 0.5, within - 0.5
    surface = SURFACES.T.astype(np.float32)[:, np.frombuffer(tiles, np.uint8)[rows * size + columns]]
    uphill, sideways = surface[SLOPE_U] * u + surface[SLOPE_V] * v, surface[SLOPE_U] * v + surface[SLOPE_V] * u
    heights = surface[BASE] + uphill - surface[DROP] * (surface[SPLIT_U] * u + surface[SPLIT_V] * v < -1e-4)

    light = 1 - 0.05 * ((rows + columns) & 1)
    on_ramp = (surface[SLOPE_U] != 0) | (surface[SLOPE_V] != 0)
    light[on_ramp & (abs(sideways) < 0.25) & (abs(abs(uphill + abs(sideways) - 0.12) - 0.16) < 0.04)] = 0.45
    shade, ink = max(1, pixels // size // 8), max(1, pixels // size // 32)
    light[shade:, shade:][heights[:-shade, :-shade] > heights[shade:, shade:] + 0.3] *= 0.75
    light[ink:][abs(heights[ink:] - heights[:-ink]) > 0.3] = 0.25
    light[:, ink:][abs(heights[:, ink:] - heights[:, :-ink]) > 0.3] = 0.25
    colours = np.stack([np.interp(heights, range(1, 7), channel) * light for channel in LEVEL_COLOURS.T], axis=-1)
    return Image.fromarray(colours.astype(np.uint8))
