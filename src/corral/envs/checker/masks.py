"""Finds a simulator's action mask, judges it, and draws actions that it allows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.spaces import Array, Layout, Leaf
from corral.envs.checker.findings import CheckFinding
from corral.envs.engine.block import Info
from corral.envs.engine.wrapper_chains import owner_of

_KEY = "action_mask"


def find_mask(env: Any, observation: Any, info: Info) -> Any:
    """From the three places where training looks. None where there is none."""
    if isinstance(observation, dict) and _KEY in observation:
        return observation[_KEY]
    ask = getattr(owner_of(env, "action_masks"), "action_masks", None)
    return ask() if callable(ask) else info.get(_KEY)


class ActionMasks:
    """A mask has one entry for each option of each choice in an action. A bit is a choice of two."""

    def __init__(self, layout: Layout, count: int) -> None:
        self.layout, self.count = layout, count
        sizes = np.concatenate([_option_counts(leaf) for leaf in layout.leaves])
        self.choices = [slice(end - size, end) for size, end in zip(sizes, sizes.cumsum(), strict=True)]
        self.width = int(sizes.sum())

    def as_rows(self, mask: Any) -> Array | None:
        """One row for each env. None if the mask has another size, or is not made of numbers."""
        try:
            parts = mask if isinstance(mask, tuple | list) and len(mask) else [mask]
            flat = np.concatenate([np.ravel(part) for part in parts])
        except (TypeError, ValueError):
            return None
        fits = flat.dtype.kind in "biuf" and flat.size == self.count * self.width
        return flat.reshape(self.count, self.width) if fits else None

    def judge(self, rows: Array | None, acting: Array, when: str) -> Iterator[CheckFinding]:
        """`acting` says which envs must choose. An episode's last observation needs no legal action."""
        if rows is None:
            yield CheckFinding("action-mask", f"The action mask is not {self.width} numbers for each env, {when}.")
        elif not np.isin(rows, (0, 1)).all():
            value = rows[~np.isin(rows, (0, 1))][0]
            yield CheckFinding("action-mask", f"The action mask holds {value:g} {when}, which counts as allowed.")
        elif not all(rows[acting, choice].any(axis=1).all() for choice in self.choices):
            yield CheckFinding("action-mask", f"The action mask allows no action {when}, though the episode goes on.")

    def draw(self, rows: Array, random_action: Any, generator: np.random.Generator) -> Any:
        """`random_action`, with each choice drawn again from among those that are allowed."""
        scores = generator.random(rows.shape) + (rows != 0)
        picks = np.column_stack([scores[:, choice].argmax(axis=1) for choice in self.choices])
        parts = self.layout.flatten(random_action)
        for index, leaf in enumerate(self.layout.leaves):
            if not isinstance(leaf.space, spaces.Box):
                own, picks = picks[:, : leaf.size], picks[:, leaf.size :]
                options = own + np.ravel(getattr(leaf.space, "start", 0))
                parts[index] = options.reshape(np.shape(parts[index])).astype(leaf.dtype)[()]
        return self.layout.unflatten(parts)


def _option_counts(leaf: Leaf) -> Array:
    if isinstance(leaf.space, spaces.Box):
        return np.zeros(0, int)
    if isinstance(leaf.space, spaces.MultiBinary):
        return np.full(leaf.size, 2)
    return np.ravel(leaf.space.n if isinstance(leaf.space, spaces.Discrete) else leaf.space.nvec).astype(int)
