"""From what a user says of a level to the plan that a world's episodes start from."""

import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from corral.core.errors import InputError, suggestion
from corral.core.spaces import Array
from corral.sims.arguments import whole
from corral.sims.tiles import routes
from corral.sims.tiles.level import Level, read_level_file
from corral.sims.tiles.level_space import terrain_of
from corral.sims.tiles.records import FOOD, NO_ID, PLAN, START
from corral.sims.tiles.scratch import new_scratch

LevelLike: TypeAlias = Level | int | str | os.PathLike[str] | Mapping[str, Any] | Array
Cells: TypeAlias = int | Iterable[int] | None

_FORMS = "'flat', 'random', a seed, a JSON file or a Level"


def make_plan(level: LevelLike, size: int, starts: Cells, foods: Cells, level_id: int | None) -> Array:
    """An array of one record. `size` is that of a level which has none of its own."""
    plan = np.zeros(1, PLAN)
    plan["level_id"] = NO_ID if level_id is None else whole(level_id, "level_id", 0, 2**53)
    opened = _open(level, size)
    if isinstance(opened, Mapping):
        if starts is None and foods is None:
            starts, foods = opened.get("start"), opened.get("food")
        opened = terrain_of(opened)
    if opened is None:
        if starts is not None or foods is not None:
            raise InputError("starts and foods name the cells of one level, so they cannot go with level='random'.")
        plan["size"], plan["is_random"] = size, True
    else:
        tiles = opened.tiles
        plan["size"], plan["tiles"][0, : len(tiles)] = opened.size, tiles
        plan["places"][0, : len(tiles)] = _places(opened, starts, foods)
    return plan


def _open(level: Any, size: int) -> Level | Mapping[str, Any] | None:
    """None stands for a new level in every episode."""
    if isinstance(level, Level | Mapping):
        return level
    if isinstance(level, numbers.Integral):
        return Level.generate(whole(level, "A level's seed", 0), size)
    if isinstance(level, np.ndarray):
        return Level.from_tensor(level)
    if isinstance(level, str):
        word = level.strip().lower()
        if word in ("flat", "random"):
            return Level.flat(size) if word == "flat" else None
        if word.isdecimal() and len(word) < 100:
            return Level.generate(int(word), size)
        if word.isalpha() and not os.path.exists(level):  # noqa: PTH110 (it takes names that are too long)
            raise InputError(f"A level is {_FORMS}, not {level!r:.60}.{suggestion(word, ['flat', 'random'])}")
    if isinstance(level, str | os.PathLike):
        return read_level_file(Path(level))
    raise InputError(f"A level is {_FORMS}, not {level!r:.60}.")


def _places(level: Level, starts: Cells, foods: Cells) -> Array:
    """With neither list, the largest region; with one, the other is every cell."""
    places = np.zeros(level.size**2, np.uint8)
    if starts is None and foods is None and len(region := level.largest_region()) > 1:
        places[region] = START | FOOD
        return places
    start_cells, food_cells = _cells(starts, "starts", len(places)), _cells(foods, "foods", len(places))
    places[start_cells] |= START
    places[food_cells] |= FOOD
    memory, tiles, costs = new_scratch(), level.tiles, np.empty((1, len(places)), np.int32)
    for food in food_cells[:, None]:
        routes.fill_costs(memory, tiles, level.size, food, costs)
        if ((costs[0, start_cells] < routes.UNREACHABLE) & (start_cells != food)).any():
            return places
    raise InputError("No cell of foods can be reached from another cell of starts on this level.")


def _cells(given: Any, name: str, count: int) -> Array:
    if given is None:
        return np.arange(count)
    given = given.ravel().tolist() if isinstance(given, np.ndarray) else given
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    cells = sorted({whole(cell, f"Each cell of {name}", 0, count - 1) for cell in listed})
    if not cells:
        raise InputError(f"{name} lists no cell.")
    return np.array(cells, np.int64)
