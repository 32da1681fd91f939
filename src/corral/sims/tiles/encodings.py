"""A level's tiles as the Unity game's tensor and as its JSON files. Reading checks everything, and names the cell."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.core.errors import InputError, suggestion
from corral.core.spaces import Array
from corral.sims.tiles.tile_set import EAST, MAX_SIZE, MIN_SIZE, RULES, SIDE_NAMES, SOUTH, TABLES, TILES, Tile

VERSION = 1
_CANDIDATES = 52  # in each cell of a map that the original generator has not collapsed yet


def _decoder(table: str) -> Array:
    """The tile of each id and rotation. The published server turns clockwise, and fastwfc the other way."""
    sense = -1 if table == "published" else 1
    return np.array(
        [
            [TILES.index(Tile(shape, 0 if shape.kind == "cube" else sense * turn % 4)) for turn in range(4)]
            for shape in TABLES[table]
        ],
        np.uint8,
    )


def _encoder(decoder: Array) -> Array:
    """The id and rotation of each tile; the id is 0 where the table lacks it."""
    encoder = np.zeros((len(TILES), 2), np.int32)
    for (index, turn), tile in reversed(list(np.ndenumerate(decoder))):
        encoder[tile] = index + 1, turn
    return encoder


_DECODERS = {table: _decoder(table) for table in TABLES}
_ENCODERS = {table: _encoder(decoder) for table, decoder in _DECODERS.items()}


def table_index(table: str) -> int:
    if not isinstance(table, str) or table not in TABLES:
        raise InputError(f"The tile table is 'fastwfc' or 'published', not {table!r}.{suggestion(str(table), TABLES)}")
    return list(TABLES).index(table)


def name_cell(cell: int, size: int) -> str:
    return f"{cell} (row {cell // size}, column {cell % size})"


def side_length(cells: int) -> int:
    size = math.isqrt(cells)
    if size * size != cells or not MIN_SIZE <= size <= MAX_SIZE:
        raise InputError(f"A level is a square of {MIN_SIZE} to {MAX_SIZE} cells a side, but this has {cells} cells.")
    return size


def encode(tiles: Array, table: str) -> Array:
    table_index(table)
    pairs: Array = _ENCODERS[table][tiles]
    for cell in np.flatnonzero(pairs[:, 0] == 0)[:1]:
        where = name_cell(int(cell), math.isqrt(len(tiles)))
        raise InputError(f"Cell {where} is {TILES[tiles[cell]]}, which the {table} tile table lacks.")
    return pairs[:, None]


def decode(values: Any, table: str, first_id: int = 1) -> Array:
    """Tiles from ids and rotations in turn, in any shape."""
    table_index(table)
    try:
        flat = np.asarray(values).ravel()
    except ValueError:
        flat = np.array([None])
    if flat.dtype.kind not in "iuf" or len(flat) % 2:
        raise InputError(f"A level is two whole numbers for each cell: a tile id and a rotation.{_stray(values)}")
    size, decoder = side_length(len(flat) // 2), _DECODERS[table]
    ids, rotations = flat[0::2], flat[1::2]
    for name, given, least, count in (("tile id", ids, first_id, len(decoder)), ("rotation", rotations, 0, 4)):
        for cell in np.flatnonzero(given != given.round().clip(least, least + count - 1))[:1]:
            where, most = name_cell(int(cell), size), least + count - 1
            raise InputError(f"Cell {where} has {name} {given[cell]}; the {table} table's go from {least} to {most}.")
    tiles: Array = decoder[ids.astype(int) - first_id, rotations.astype(int)]
    _check_rules(tiles.reshape(size, size))
    return tiles


def _stray(values: Any) -> str:
    """A sentence on the first entry of a flat list that is no number."""
    for index, value in enumerate(values if isinstance(values, list) else ()):
        if value is None or isinstance(value, str):
            return f" Cell {index // 2} has {value!r:.40}."
    return ""


def _check_rules(grid: Array) -> None:
    for side, tiles, others in ((EAST, grid[:, :-1], grid[:, 1:]), (SOUTH, grid[:-1], grid[1:])):
        for row, column in np.argwhere(RULES[tiles, side, others] == 0)[:1]:
            where = name_cell(int(row * len(grid) + column), len(grid))
            tile, other = TILES[tiles[row, column]], TILES[others[row, column]]
            raise InputError(f"Cell {where} is {tile}, and may not have {other} on its {SIDE_NAMES[side]} side.")


def to_data(tiles: Array) -> dict[str, Any]:
    return {"version": VERSION, "data": (encode(tiles, "fastwfc") - [1, 0]).ravel().tolist()}


def from_data(data: Any) -> Array:
    """Later builds write `data` alone, with ids from 0. The original adds `width` and `height`, and counts from 1."""
    fields = {str(key).lower(): value for key, value in data.items()} if isinstance(data, Mapping) else {}
    if fields.get("version", VERSION) not in (VERSION, str(VERSION)):
        raise InputError(f"The level has format version {fields['version']!r}; this Corral reads version {VERSION}.")
    values = fields.get("data")
    if not isinstance(values, list | tuple | np.ndarray):
        raise InputError('A level needs "data": a list with a tile id and a rotation for each cell.')
    if "width" not in fields and "height" not in fields:
        return decode(values, "fastwfc", first_id=0)
    width, height = fields.get("width"), fields.get("height")
    if not isinstance(width, int) or width != height:
        raise InputError(f"A level is square, but this has width {width!r} and height {height!r}.")
    if len(values) == 2 * _CANDIDATES * width**2:
        raise InputError(f"The level is not collapsed: each cell still lists all {_CANDIDATES} tiles.")
    if len(values) != 2 * width**2:
        raise InputError(f"A level of width {width} needs {2 * width**2} numbers in its data, not {len(values)}.")
    return decode(values, "published")
