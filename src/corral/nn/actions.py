"""Any action space as one row of numbers: its continuous values, then the index of each discrete choice."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout, Leaf, Space
from corral.kernels.acting import to_env_units
from corral.nn.action_tables import UNBOUNDED, ActionKind, action_table, bounds, choice_sizes
from corral.nn.settings import PolicySettings

MAX_OUTPUTS = 2**22
_TORCH_TYPES = {
    "float32": torch.float32,
    "float64": torch.float64,
    "float16": torch.float16,
    "bool": torch.bool,
}


class ActionCoding(nn.Module):
    """A Box is continuous. A Discrete is one choice, and so is each entry of a MultiDiscrete or MultiBinary.

    With a table, the whole action is one choice among its rows.
    """

    units: Tensor

    def __init__(self, space: Space, settings: PolicySettings, kind: ActionKind = "any") -> None:
        super().__init__()
        self.layout = Layout(space)
        boxes = [leaf for leaf in self.layout.leaves if isinstance(leaf.space, spaces.Box)]
        choices = [leaf for leaf in self.layout.leaves if not isinstance(leaf.space, spaces.Box)]
        if sum(leaf.size for leaf in self.layout.leaves) > MAX_OUTPUTS:
            raise InputError(f"The action space has more than the limit of {MAX_OUTPUTS:,} entries.")
        self.table = action_table(self.layout, boxes + choices, settings, kind)
        self.gaussians = sum(leaf.size for leaf in boxes)
        self.choice_sizes = [int(size) for leaf in choices for size in choice_sizes(leaf)]
        if self.table is not None:
            self.gaussians, self.choice_sizes = 0, [len(self.table)]
        self.logits = sum(self.choice_sizes)
        self.width = self.gaussians + len(self.choice_sizes)
        if not 0 < self.gaussians + len(self.choice_sizes) * max(self.choice_sizes, default=0) <= MAX_OUTPUTS:
            raise InputError(f"The action space must need between 1 and {MAX_OUTPUTS:,} outputs.")

        starts = np.cumsum([0, *(leaf.size for leaf in boxes + choices)]).tolist()
        by_path = {leaf.path: slice(*starts[i : i + 2]) for i, leaf in enumerate(boxes + choices)}
        self.columns = [by_path[leaf.path] for leaf in self.layout.leaves]
        # Rows: scale, shift, lowest, highest, whether to round.
        scale = settings.scale_actions or kind == "continuous"
        self.scaling = np.concatenate([_scaling(leaf, scale) for leaf in boxes + choices], axis=1)
        self.register_buffer(
            "units", torch.tensor(self.scaling if self.table is None else self.table), persistent=False
        )

    def forward(self, actions: Tensor) -> list[Tensor]:
        """Each leaf's batch, inside its space. Whole numbers come as int64."""
        if self.table is None:
            scale, shift, lowest, highest, _ = self.units
            values = torch.clamp(actions.double() * scale + shift, lowest, highest)
        else:
            values = self.units[actions[:, 0].long()]
        parts = []
        for leaf, columns in zip(self.layout.leaves, self.columns, strict=True):
            part = values[:, columns].reshape(-1, *leaf.shape)
            part = part if leaf.dtype.kind == "f" else part.round()
            parts.append(part.to(_TORCH_TYPES.get(leaf.dtype.name, torch.int64)))
        return parts

    def write(self, target: Array, actions: Array, cursors: Array, envs: Array) -> bool:
        """`forward` for these envs at their cursors in a rollout, with the leaves side by side. False on a NaN."""
        if self.table is None:
            return to_env_units(target, actions, cursors, envs, self.scaling)
        target[envs] = self.table[actions[cursors[envs], envs, 0].astype(int)]
        return True

    def encode(self, actions: Mapping[str, Array]) -> Array:
        """The inverse of `forward`, from a batch of each leaf by name. With a table, each gets the nearest row."""
        scale, shift, lowest, highest, _ = self.scaling
        values = np.zeros((len(next(iter(actions.values()))), len(scale)))
        for leaf, columns in zip(self.layout.leaves, self.columns, strict=True):
            values[:, columns] = actions[leaf.name].reshape(len(values), -1)
        if self.table is None:
            return np.asarray((values.clip(lowest, highest) - shift) / np.where(scale, scale, 1), np.float32)
        from scipy.spatial import KDTree

        spans = np.ptp(self.table, axis=0).clip(1e-12)
        return np.asarray(KDTree(self.table / spans).query(values / spans)[1][:, None], np.float32)

    def forbidden(self, actions: Array, masks: Array) -> Array:
        """The rows of encoded actions that make a choice which their row of (rows, logits) does not allow."""
        chosen = actions[:, self.gaussians :].astype(int) + np.cumsum([0, *self.choice_sizes[:-1]])
        return np.flatnonzero(~np.take_along_axis(masks != 0, chosen, axis=1).all(axis=1))

    def without_a_choice(self, masks: Array) -> Array:
        """The rows of (rows, logits) in which some choice has nothing left to choose."""
        starts = np.cumsum([0, *self.choice_sizes[:-1]])
        return np.flatnonzero(~np.logical_or.reduceat(masks, starts, axis=1).all(axis=1))


def _scaling(leaf: Leaf, scale: bool) -> Array:
    low, high = bounds(leaf)
    if not isinstance(leaf.space, spaces.Box):
        return np.stack([np.ones(leaf.size), low, low, high, np.ones(leaf.size)])
    whole = leaf.dtype.kind != "f"
    near_low, near_high = np.clip(low, -1e300, 1e300), np.clip(high, -1e300, 1e300)
    scaled = scale & (near_high - near_low < UNBOUNDED)
    factor = np.where(scaled, (near_high - near_low + whole) / 2, 1.0)
    # With one bound only, start at it or at zero, whichever is inside.
    shift = np.where(scaled, (near_high + near_low) / 2, np.clip(0.0, low, high) * scale)
    return np.stack([factor, shift, low, high, np.full(leaf.size, float(whole))])
