"""The records that the kernels work on. x runs east and y south, in cells; z is in levels.

A heading of 0 is east, and it grows to the left.
"""

import numpy as np

from corral.core.jit import inline
from corral.core.spaces import Array
from corral.sims.tiles.scratch import Record
from corral.sims.tiles.settings import TilesSettings
from corral.sims.tiles.tile_set import MAX_CELLS

POSE = ("x", "y", "z", "heading")
START, FOOD = 1, 2  # the bits of a cell in `places`
NO_ID = -1

AGENT = np.dtype(
    [
        *((name, np.float64) for name in (*POSE, "rising")),
        *((name, np.int64) for name in ("route_length", "route_ramps")),  # of the best way from its start
        ("will_jump", np.bool_),
        ("is_success", np.bool_),
    ],
    align=True,
)

# What a world's next episode is made from.
PLAN = np.dtype(
    [
        ("size", np.int64),
        ("level_id", np.int64),
        ("is_random", np.bool_),
        ("tiles", np.uint8, MAX_CELLS),
        ("places", np.uint8, MAX_CELLS),
    ],
    align=True,
)

WORLD = np.dtype(
    [
        ("random_state", np.uint64),
        *((name, np.int64) for name in ("size", "level_id", "food", "steps")),
        ("tiles", np.uint8, MAX_CELLS),
    ],
    align=True,
)

# An agent and its world as an episode ended.
ENDING = np.dtype([("agent", AGENT), ("food", np.int64), ("level_id", np.int64)], align=True)

RULES = np.dtype(
    [
        *((name, np.int64) for name in ("agents", "max_steps")),
        *((name, np.float64) for name in ("min_distance", "reach", "move", "turn", "jump_height")),
        ("autoreset", np.bool_),
    ],
    align=True,
)


def pack_rules(settings: TilesSettings, autoreset: bool) -> Array:
    """The settings as an array of one record."""
    values = {**settings.model_dump(), "autoreset": autoreset}
    return np.array([tuple(values[name] for name in RULES.names or ())], RULES)


@inline
def rows_of(world: int, count: int, rules: Record) -> tuple[int, int]:
    """The first row of a world's agents, and the one after its last. The last world may be short of agents."""
    return world * rules.agents, min((world + 1) * rules.agents, count)
