"""Seeded maps that are hard to read, each with its true centreline."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import KDTree

from corral.sims.racer.tracks import curves, generate_track

BLACK, GREY, WHITE = 0, 205, 254
KINDS = ("solid", "cropped", "thin", "framed", "room", "gappy", "breached", "dotted", "slam", "cluttered")


def write_map(folder, pixels, image="map.png", **fields):
    """Save an image (an array has its top row first) and its YAML. A field set to None is left out."""
    (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(folder / image)
    return write_yaml(folder, image=image, **fields)


def write_yaml(folder, **fields):
    defaults = {"image": "map.png", "resolution": 0.05, "origin": [0, 0, 0], "negate": 0}
    fields = {**defaults, "occupied_thresh": 0.65, "free_thresh": 0.196, **fields}
    path = folder / "map.yaml"
    path.write_text("".join(f"{key}: {value}\n" for key, value in fields.items() if value is not None))
    return path


def ring(size=200, inner=45, outer=85):
    """A white ring on black. At 0.05 m a cell: 2 m wide, with a centreline of radius 3.25 m round (5, 5)."""
    radius = np.hypot(*(np.indices((size, size)) + 0.5 - size / 2))
    return np.where((radius > inner) & (radius < outer), WHITE, BLACK).astype(np.uint8)


@dataclass
class HardMap:
    path: Path
    centerline: np.ndarray
    half_widths: np.ndarray

    def errors(self, track):
        """The relative error in length, and the worst and median gap between the lines in half widths."""
        distances, nearest = KDTree(self.centerline).query(track.centerline)
        strayed = distances / self.half_widths[nearest]
        missed = KDTree(track.centerline).query(self.centerline)[0] / self.half_widths
        length_error = track.length / curves.segment_lengths(self.centerline).sum() - 1
        return length_error, max(strayed.max(), missed.max()), np.median(strayed)


def make_hard_map(folder, kind, seed):
    """Any kind may also be negated, turned and shifted, and have a coarser or finer grid."""
    generator = np.random.default_rng([seed, *kind.encode()])
    scene = _Scene(generator)
    pixels = getattr(scene, kind)()
    negate = kind not in ("slam", "cluttered") and generator.random() < 0.3
    x, y, yaw = (*generator.uniform(-40, 40, 2).tolist(), generator.choice([0, 1]) * generator.uniform(-3, 3))
    path = write_map(
        folder,
        (255 - pixels if negate else pixels)[::-1],
        image=generator.choice(["map.png", "map.pgm"]),
        resolution=scene.resolution,
        origin=[x, y, float(yaw)],
        negate=int(negate),
    )
    world = scene.line @ np.array([1, 1j]) * scene.resolution * np.exp(1j * yaw) + complex(x, y)
    return HardMap(path, np.column_stack([world.real, world.imag]), scene.half_widths * scene.resolution)


class _Scene:
    """A circuit in cells, with row 0 at the bottom. Each kind of map is a method that returns its pixels."""

    def __init__(self, generator):
        self.generator = generator
        track = generate_track(int(generator.integers(10_000)))
        self.resolution = float(generator.choice([0.04, 0.05, 0.05, 0.08]))
        self.metre = 1 / self.resolution
        size = np.round(np.array(track.blocked.shape[::-1]) * track.resolution * self.metre).astype(int)
        margin = int(generator.uniform(2, 5) * self.metre)
        self.free = np.pad(np.asarray(Image.fromarray(~track.blocked).resize(tuple(size))), margin)
        cells = track.to_grid(track.centerline)
        self.line = cells * size / track.blocked.shape[::-1] + margin
        self.half_widths = track.clearance[tuple(cells.astype(int).T[::-1])] * self.metre
        self.left = curves.tangents(self.line)[:, ::-1] * (-1, 1)

    def solid(self):
        return np.where(self.free, WHITE, BLACK).astype(np.uint8)

    def cropped(self):
        """The image's edge cuts into the track on all four sides."""
        rows, columns = ndimage.find_objects(self.free.astype(int))[0]
        self.line -= (columns.start + 3, rows.start + 3)
        pixels = self.solid() if self.generator.random() < 0.5 else self.thin()
        return pixels[rows, columns][3:-3, 3:-3]

    def thin(self):
        return np.where(self._walls(self.generator.integers(1, 3)), BLACK, WHITE).astype(np.uint8)

    def framed(self):
        pixels = self.thin()
        pixels[[2, -3], 2:-2] = pixels[2:-2, [2, -3]] = BLACK
        return pixels

    def room(self):
        """Thin walls in a furnished room that is barely larger than the track."""
        pixels = self.thin()
        clear = ndimage.distance_transform_edt(~self.free) / self.metre
        for point in self.generator.permutation(np.argwhere(clear > 1.2))[:12]:
            self._disc(pixels, point[::-1], self.generator.uniform(0.1, 0.8), BLACK)
        inside = np.zeros_like(self.free)
        inside[ndimage.find_objects((clear < self.generator.uniform(0.8, 1.9)).astype(int))[0]] = True
        pixels[~inside] = BLACK
        return pixels

    def gappy(self):
        """Thin walls with holes that a car would fit through, and obstacles on the track."""
        pixels = self.thin()
        for index in self._places(8):
            self._disc(pixels, self._beside(index), self.generator.uniform(0.1, 0.45), WHITE)
        self._add_obstacles(pixels, 5)
        return pixels

    def breached(self):
        """Holes in the walls that are wider than the way past some of the obstacles."""
        pixels = self.thin()
        for index in self._places(7):
            radius = self.generator.uniform(0.3, 0.55) * self.half_widths[index] / self.metre
            self._disc(pixels, self._beside(index), radius, WHITE)
        for index in self._places(4):
            self._disc(pixels, self.line[index], 0.3 * self.half_widths[index] / self.metre, BLACK)
        return pixels

    def dotted(self):
        pixels = self.thin()
        pixels[self.generator.random(pixels.shape) < 0.4] = WHITE
        pixels[self.generator.random(pixels.shape) < 0.001] = BLACK
        return pixels

    def slam(self, side_rooms=2, obstacles=0):
        self._add_side_rooms(side_rooms)
        roughness = ndimage.gaussian_filter(self.generator.normal(0, 1, self.free.shape), 1.5)
        self.free = ndimage.gaussian_filter(self.free.astype(float), 1.2) + 0.5 * roughness > 0.5
        pixels = np.where(self.free, WHITE, np.where(self._walls(2), BLACK, GREY)).astype(np.uint8)
        for index in self._places(10):
            pixels = self._leak(pixels, index)
        self._add_obstacles(pixels, obstacles)
        for colour in (BLACK, GREY, WHITE):
            pixels[self.generator.random(pixels.shape) < self.generator.uniform(0.0005, 0.004)] = colour
        return pixels

    def cluttered(self):
        return self.slam(side_rooms=5, obstacles=7)

    def _walls(self, thickness):
        return ndimage.binary_dilation(self.free, iterations=int(thickness)) & ~self.free

    def _places(self, count):
        """Indices along the line, well apart."""
        shares = (np.arange(count) + self.generator.uniform(0, 0.4, count)) / max(count, 1)
        return ((shares + self.generator.random()) % 1 * len(self.line)).astype(int)

    def _beside(self, index, share=1.0):
        side = self.generator.choice([-1, 1])
        return self.line[index] + side * share * self.left[index] * self.half_widths[index]

    def _disc(self, pixels, centre, radius, colour):
        rows, columns = np.ogrid[: pixels.shape[0], : pixels.shape[1]]
        pixels[(columns - centre[0]) ** 2 + (rows - centre[1]) ** 2 < (radius * self.metre) ** 2] = colour

    def _add_obstacles(self, pixels, count):
        for index in self._places(count):
            radius = self.generator.uniform(0.1, 0.27) * self.half_widths[index] / self.metre + 0.03
            centre = self._beside(index, self.generator.uniform(0, 0.8))
            self._disc(pixels, centre, radius, BLACK)
            self._disc(pixels, centre, max(radius - 0.1, 0), GREY)

    def _add_side_rooms(self, count):
        """Dead ends, some with a room at the end and a pillar in it. None joins two parts of the track."""
        for index in self._places(count):
            door = self._beside(index)
            outward = (door - self.line[index]) / self.half_widths[index]
            end = door + outward * self.generator.uniform(2, 4) * self.metre
            image = Image.new("1", self.free.shape[::-1])
            width = int(self.generator.uniform(0.6, 1.5) * self.metre)
            ImageDraw.Draw(image).line([*(door - outward * 0.4 * self.metre), *end], fill=1, width=width)
            extra = np.array(image)
            if self.generator.random() < 0.6:
                self._disc(extra, end, 1.5, True)
                self._disc(extra, end, 0.4, False)
            touched = ndimage.binary_dilation(extra, iterations=6) & self.free
            if ndimage.label(touched)[1] == 1:
                self.free = self.free | extra

    def _leak(self, pixels, index):
        """A gap in the wall, with a fan of rays that got through it."""
        gap = self._beside(index)
        heading = np.angle(complex(*(gap - self.line[index])))
        image = Image.new("1", pixels.shape[::-1])
        for angle in heading + self.generator.normal(0, 0.3, 14):
            end = gap + np.array([np.cos(angle), np.sin(angle)]) * self.generator.uniform(1, 6) * self.metre
            ImageDraw.Draw(image).line([*gap, *end], fill=1)
        pixels = np.where(np.asarray(image) & (pixels == GREY), WHITE, pixels).astype(np.uint8)
        self._disc(pixels, gap, self.generator.uniform(0.08, 0.2), WHITE)
        return pixels
