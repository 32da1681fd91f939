"""Which actions each kind of algorithm can take, and the finite tables that offer the others as one choice."""

import itertools
import math
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout, Leaf, bounds_of, describe
from corral.nn.settings import MAX_TABLE, PolicySettings

UNBOUNDED = 1e6  # a range this wide only stands for "no limit"

ActionKind = Literal["any", "discrete", "continuous"]


class UnsuitedActionsError(InputError):
    """The message continues the algorithm's name. `remedy` is a way on, beside choosing another algorithm."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.remedy = remedy


def choice_sizes(leaf: Leaf) -> Array:
    if isinstance(leaf.space, spaces.Discrete):
        return np.ravel(leaf.space.n)
    return leaf.space.nvec.ravel() if isinstance(leaf.space, spaces.MultiDiscrete) else np.full(leaf.size, 2)


def bounds(leaf: Leaf) -> tuple[Array, Array]:
    """The lowest and the highest value of each entry."""
    low, high = (np.broadcast_to(bound, leaf.shape).ravel().astype(np.float64) for bound in bounds_of(leaf.space))
    return low, high


def _is_bounded(leaf: Leaf) -> bool:
    low, high = np.clip(bounds(leaf), -1e300, 1e300)
    return bool((high - low < UNBOUNDED).all())


def action_table(layout: Layout, leaves: list[Leaf], settings: PolicySettings, kind: ActionKind) -> Array | None:
    """A row for each action on offer, with the values of `leaves` side by side. None to take the space as it is."""
    shown, grid = describe(layout.space), settings.action_grid
    boxes = [leaf for leaf in leaves if isinstance(leaf.space, spaces.Box)]
    bounded = all(map(_is_bounded, boxes))
    if kind == "continuous":
        if len(boxes) < len(leaves) or not bounded:
            raise UnsuitedActionsError(f"takes only continuous actions with bounds, not {shown}")
        if grid or settings.action_list:
            raise InputError("action_grid and action_list make actions discrete, which this algorithm cannot take.")
    if settings.action_list:
        if grid:
            raise InputError("Give action_grid or action_list, not both.")
        return np.stack([_row(action, leaves, shown) for action in settings.action_list])
    if not grid:
        if kind != "discrete" or (not boxes and sum(leaf.size for leaf in leaves) == 1):
            return None
        if boxes:
            remedy = "offer it some with action_grid or action_list"
            raise UnsuitedActionsError(f"takes only discrete actions, not {shown}", remedy)
    elif not bounded:
        raise InputError(f"action_grid needs bounds, and the actions are {shown}. Give action_list.")
    return _every_combination(leaves, grid or 0, shown)


def check_mask_of_table(layout: Layout, table: Array, mask: Leaf) -> None:
    """Refuse a mask of the env's own choices. Where the sizes agree, it would be read as one of the table's rows."""
    choices = [leaf for leaf in layout.leaves if not isinstance(leaf.space, spaces.Box)]
    if mask.size != sum(int(choice_sizes(leaf).sum()) for leaf in choices):
        return
    if not np.array_equal(table, bounds(choices[0])[0][0] + np.arange(mask.size)[:, None]):
        raise InputError(
            f"The mask {mask.name!r} is for the actions {describe(layout.space)}, not for one choice among "
            f"{len(table):,} of them. Use an on-policy algorithm, without action_grid or action_list."
        )


def _every_combination(leaves: list[Leaf], grid: int, shown: str) -> Array:
    axes, count = [], 1
    for leaf in leaves:
        for low, high in zip(*bounds(leaf), strict=True):
            points = grid if isinstance(leaf.space, spaces.Box) else min(int(high - low) + 1, MAX_TABLE + 1)
            axis = np.linspace(low, high, points)
            axes.append(np.unique(axis if leaf.dtype.kind == "f" else axis.round()))
            if (count := count * len(axes[-1])) > MAX_TABLE:
                raise InputError(
                    f"The actions {shown} make more than the limit of {MAX_TABLE:,} combinations. "
                    f"Use an on-policy algorithm, or give {'a lower action_grid or ' if grid else ''}an action_list."
                )
    return np.array(list(itertools.product(*axes)))


def _row(action: Any, leaves: list[Leaf], shown: str) -> Array:
    parts = []
    for leaf in leaves:
        try:
            values = np.asarray(leaf.pick(action), np.float64).reshape(math.prod(leaf.shape))
        except (LookupError, TypeError, ValueError, OverflowError):
            raise InputError(f"action_list: {action!r:.80} does not have the form of {shown}.") from None
        low, high = bounds(leaf)
        slack = 1e-6 * np.abs(values)  # float32 bounds, written in decimals
        inside = np.isfinite(values).all() and ((low <= values + slack) & (values - slack <= high)).all()
        if not inside or (leaf.dtype.kind != "f" and (values % 1).any()):
            raise InputError(f"action_list: {action!r:.80} is outside {shown}.")
        parts.append(np.clip(values, low, high))
    return np.concatenate(parts)
