"""Reads a ROS map: a YAML file, and the image that it names."""

import difflib
import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.yaml_files import read_yaml
from corral.sims.racer.tracks.track import Frame
from corral.sims.racer.tracks.unexplored import UNEXPLORED_OCCUPANCY, unexplored_greys

FREE, OCCUPIED, UNKNOWN = 0, 100, -1  # as in a ROS OccupancyGrid
MAX_PIXELS = 100_000_000
MAX_SIDE = 20_000
RESOLUTIONS = (0.001, 1.0)

Cells = NDArray[np.int8]

_FIELDS = ("image", "resolution", "origin", "negate", "occupied_thresh", "free_thresh", "mode")
_IMAGE_SUFFIXES = (".png", ".pgm", ".ppm", ".pbm", ".pnm", ".bmp", ".jpg", ".jpeg", ".tif", ".tiff", ".gif")
_IMAGE_FORMATS = ("PNG", "PPM", "BMP", "JPEG", "TIFF", "GIF")
_MODES = ("trinary", "scale", "raw")


@dataclass(frozen=True)
class MapFile:
    path: Path
    image: Path
    frame: Frame
    negate: bool
    occupied_thresh: float
    free_thresh: float
    mode: str
    frees_unexplored: bool  # only the user's own free_thresh can


def read_map_file(path: Path, free_thresh: float | None = None) -> MapFile:
    """The checked fields of a map's YAML. `free_thresh` takes the place of the file's."""
    if path.suffix.lower() in _IMAGE_SUFFIXES:
        raise InputError(f"{path} is an image. Give the map's YAML file, which holds its scale and origin.")
    fields = _read_fields(path)
    resolution = _number(fields["resolution"], f"{path}: resolution", *RESOLUTIONS)
    occupied = _number(fields.get("occupied_thresh", 0.65), f"{path}: occupied_thresh", 0, 1)
    if free_thresh is None:
        free = _number(fields.get("free_thresh", 0.196), f"{path}: free_thresh", 0, 1)
    else:
        free = _number(free_thresh, "free_thresh", 0, 1)
    if free > occupied:
        raise InputError(f"{path}: free_thresh ({free:g}) is above occupied_thresh ({occupied:g}).")
    negate = str(fields.get("negate", 0)).strip().lower()
    if negate not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise InputError(f"{path}: negate must be 0 or 1, not {fields['negate']!r:.60}.")
    mode = str(fields.get("mode", "trinary")).strip().lower()
    if mode not in _MODES:
        raise InputError(f"{path}: mode must be trinary, scale or raw, not {fields['mode']!r:.60}.")
    frame = Frame(resolution, _origin(fields["origin"], path))
    image, frees_unexplored = (
        _find_image(fields["image"], path),
        free_thresh is not None and free > UNEXPLORED_OCCUPANCY,
    )
    return MapFile(path, image, frame, negate[0] in "1t", occupied, free, mode, frees_unexplored)


def read_cells(file: MapFile) -> Cells:
    """FREE, OCCUPIED or UNKNOWN for each pixel, with row 0 at the bottom."""
    levels, white, opaque = _read_image(file.image)
    grey = np.arange(white + 1) * 255 / white
    if file.mode == "raw":
        occupancy = np.where(grey.round() <= 100, grey.round() / 100, np.nan)
    else:
        occupancy = (grey if file.negate else 255 - grey) / 255
    meaning = np.full(white + 1, UNKNOWN, np.int8)
    meaning[(occupancy < file.free_thresh) | (occupancy == 0)] = FREE
    if file.mode != "raw" and not file.frees_unexplored:
        counts = _count_levels(levels, white, opaque)
        meaning[unexplored_greys(255 * (1 - occupancy), counts, file.free_thresh > UNEXPLORED_OCCUPANCY)] = UNKNOWN
    meaning[(occupancy > file.occupied_thresh) | (occupancy == 1)] = OCCUPIED
    cells = meaning[levels]
    if opaque is not None:
        cells[~opaque] = UNKNOWN
    return np.asarray(cells[::-1])


def _count_levels(levels: NDArray[Any], white: int, opaque: NDArray[np.bool_] | None) -> NDArray[np.intp]:
    """How many opaque pixels have each brightness. Row by row, as `bincount` copies its input to 64 bits."""
    counts = np.zeros(white + 1, np.intp)
    for index, row in enumerate(levels):
        counts += np.bincount(row if opaque is None else row[opaque[index]], minlength=white + 1)
    return counts


def source_files(path: Path) -> list[Path]:
    """The YAML and every file that could be its image. It gives no notices, so a cache may ask often."""
    document = read_yaml(path)
    values = document.values() if isinstance(document, dict) else ()
    named = [_named_image(value, path) for value in values if isinstance(value, str)]
    beside = [other for other in path.parent.iterdir() if other.suffix.lower() in _IMAGE_SUFFIXES]
    return [file for file in (path, *named, *beside) if file.is_file()]


def _read_fields(path: Path) -> dict[str, Any]:
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a ROS map file: it should hold image, resolution and origin.")
    fields = {re.sub(r"[-\s]+", "_", str(key).strip().lower()): value for key, value in document.items()}
    if len(fields) < len(document):
        raise InputError(f"{path}: a field is given twice, in different spellings.")
    absent = [name for name in _FIELDS if name not in fields]
    for key in fields.keys() - set(_FIELDS):
        for name in difflib.get_close_matches(key, absent, n=1, cutoff=0.75):
            if name != "mode" or str(fields[key]).lower() in _MODES:  # a `model` is no misspelt `mode`
                raise InputError(f"{path}: {key!r:.60} is no field of a ROS map. Did you mean {name!r}?")
    for name in _FIELDS[:3]:
        if fields.get(name) is None:
            raise InputError(f"{path}: the field {name} is missing.")
    return {key: value for key, value in fields.items() if value is not None}


def _number(value: Any, name: str, low: float, high: float) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not low <= number <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.60}.")
    return number


def _origin(value: Any, path: Path) -> tuple[float, float, float]:
    if not isinstance(value, list) or len(value) != 3:
        raise InputError(f"{path}: origin must be three numbers, [x, y, yaw], not {value!r:.60}.")
    x, y, yaw = (
        _number(part, f"{path}: the {name} of origin", -1e8, 1e8)
        for part, name in zip(value, ("x", "y", "yaw"), strict=True)
    )
    return x, y, yaw


def _named_image(name: str, path: Path) -> Path:
    return path.parent / name.strip().replace("\\", "/")


def _find_image(value: Any, path: Path) -> Path:
    """The image as named; failing that, one of that name beside the YAML.

    Savers write the absolute path on the car, and maps move between systems that differ on letter case.
    """
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{path}: image must be a file name, not {value!r:.60}.")
    named = _named_image(value, path)
    try:
        if named.is_file():
            return named
        name = PureWindowsPath(value.strip()).name
        beside = sorted(other for other in path.parent.iterdir() if other.name.lower() == name.lower())
    except OSError as error:
        raise InputError(f"{path}: cannot look for its image: {error.strerror}.") from None
    if not beside:
        raise InputError(f"{path}: its image, {named}, does not exist.")
    found = path.parent / name if path.parent / name in beside else beside[0]
    notice(f"{path}: {named} does not exist; using {found}.")
    return found


def _read_image(path: Path) -> tuple[NDArray[Any], int, NDArray[np.bool_] | None]:
    """Whole-number brightness, the value that means white, and which pixels are opaque."""
    too_large = f"the limit is {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side. Crop it or scale it down."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit follows
            with Image.open(path, formats=_IMAGE_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                    raise InputError(f"{path} is {image.width} by {image.height} pixels; {too_large}")
                return _brightness(image)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{path} is too large; {too_large}") from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a PGM, PNG, BMP, JPEG, TIFF or GIF image.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # Pillow's ways to say "damaged"
        raise InputError(f"Cannot read the image {path}: {error}.") from None


def _brightness(image: Image.Image) -> tuple[NDArray[Any], int, NDArray[np.bool_] | None]:
    if image.mode.startswith("I"):  # Pillow scales a PGM of any maxval to 8 or 16 bits
        return np.asarray(image).clip(0, 65535), 65535, None
    if image.mode in ("1", "L") and not image.has_transparency_data:
        return np.asarray(image.convert("L")), 255, None
    pixels = np.asarray(image.convert("RGBA"))
    # ROS takes the plain mean of the channels, where Pillow's grey would weight them.
    return pixels[..., 0].astype(np.uint16) + pixels[..., 1] + pixels[..., 2], 3 * 255, pixels[..., 3] == 255
