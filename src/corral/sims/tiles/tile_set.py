"""The 26 shapes, their 86 orientations ("tiles"), and which may lie beside which.

Cell `size * row + column` has row 0 in the north and column 0 in the west. Heights are in levels, 1 to 6.
"""

from typing import Literal, NamedTuple

import numpy as np

from corral.core.jit import inline

MIN_SIZE, MAX_SIZE = 5, 32
MAX_CELLS = MAX_SIZE**2
NORTH, WEST, SOUTH, EAST = range(4)  # anticlockwise, so that a ramp's rotation is the side that it rises toward
SIDE_NAMES = ("north", "west", "south", "east")

Table = Literal["fastwfc", "published"]


class Shape(NamedTuple):
    kind: str
    low: int
    high: int
    weight: float


class Tile(NamedTuple):
    shape: Shape
    rotation: int

    def __str__(self) -> str:
        kind, low, high, _ = self.shape
        if kind == "cube":
            return f"a cube of level {high}"
        if kind == "ramp":
            return f"a ramp from level {low} to {high} that rises to the {SIDE_NAMES[self.rotation]}"
        corner = ("south-west", "south-east", "north-east", "north-west")[self.rotation]
        return f"a corner of levels {high} and {low} that is high in the {corner}"

    def edge_height(self, side: int) -> float:
        """The height of the ground at the middle of one side."""
        kind, low, high, _ = self.shape
        turn = (side - self.rotation) % 4
        if kind == "ramp":
            return (high, low + 0.5, low, low + 0.5)[turn]
        return high if turn in (1, 2) else low


SHAPES = (
    *(Shape("cube", level, level, 1 if level <= 2 else 0.5) for level in range(1, 7)),
    *(
        Shape("corner", low, low + rise, 1 if low == 1 else 0.8 if rise == 1 else 0.5)
        for rise in range(1, 6)
        for low in range(1, 7 - rise)
    ),
    *(Shape("ramp", low, low + 1, 1) for low in range(1, 6)),
)
TILES = tuple(Tile(shape, turn) for shape in SHAPES for turn in range(1 if shape.kind == "cube" else 4))

# The shapes of each build of the Unity game, in the order of their wire ids, which start at 1.
TABLES: dict[str, tuple[Shape, ...]] = {
    "fastwfc": SHAPES,
    "published": tuple(shape for shape in SHAPES if shape.high <= 5 and shape.high - shape.low <= 1),
}


def rule_weight(tile: Tile, side: int, other: Tile) -> float:
    """How much `tile` favours `other` on that side of it; 0 where the pair is not allowed."""
    kind, low, high, _ = tile.shape
    if kind == "cube" and other.shape.kind != "cube":
        return rule_weight(other, (side + 2) % 4, tile)
    cube = other.shape.high if other.shape.kind == "cube" else None
    if kind == "cube":
        levels = {high, other.shape.high}
        gap = 2 if levels == {3, 6} else max(levels) - min(levels)
        return {0: high + 1, 1: 0.4, 2: 0.2}.get(gap, 0.1)
    if kind == "corner":
        mirrored = Tile(tile.shape, 3 - tile.rotation if side in (NORTH, SOUTH) else tile.rotation ^ 1)
        return 0.5 if other == mirrored or cube == tile.edge_height(side) else 0
    in_line = other.shape.kind == "ramp" and other.rotation == tile.rotation
    if side == tile.rotation:
        return 2 if cube == high else int(in_line and other.shape.low == high)
    if side == (tile.rotation + 2) % 4:
        return (1 if high == 3 else 2) if cube == low else int(in_line and other.shape.high == low)
    return int(other == tile or (cube is not None and cube <= max(high, 3)))


RULES = np.array([[[rule_weight(tile, side, other) for other in TILES] for side in range(4)] for tile in TILES], float)
WEIGHTS = np.array([tile.shape.weight / (1 if tile.shape.kind == "cube" else 4) for tile in TILES])
EDGE_HEIGHTS = np.array([[tile.edge_height(side) for side in range(4)] for tile in TILES], float)
LOWS = np.array([tile.shape.low for tile in TILES])
HIGHS = np.array([tile.shape.high for tile in TILES])
ROTATIONS = np.array([tile.rotation for tile in TILES])
IS_CORNER = np.array([tile.shape.kind == "corner" for tile in TILES])
IS_RAMP = np.array([tile.shape.kind == "ramp" for tile in TILES])


@inline
def beside(size: int, cell: int, side: int) -> int:
    """The neighbouring cell, or -1 past the border."""
    if side == NORTH:
        return cell - size if cell >= size else -1
    if side == SOUTH:
        return cell + size if cell + size < size * size else -1
    column = int(np.uint32(cell) % np.uint32(size))
    if side == WEST:
        return cell - 1 if column > 0 else -1
    return cell + 1 if column + 1 < size else -1
