"""Converts a server's specs to Gymnasium spaces."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1 import tensor_spec_utils, tensor_utils
from gymnasium import spaces

from corral.core.errors import InputError, SimulatorError, suggestion
from corral.core.spaces import Layout, LeafSpace, Space
from corral.integrations.dm_env_rpc.client.served_spaces import ServedSpace

_MOST_CHOICES = 4096  # an integer with a wider range is a Box, not a Discrete


class Slot(NamedTuple):
    """The tensor of one action or observation."""

    uid: int
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Specs:
    """The actions or the observations of a server. `served` is the env's own space, where the server tells it."""

    def __init__(self, by_uid: Mapping[int, Any], kind: str, served: ServedSpace | None = None) -> None:
        self._kind, self.served = kind, served
        self._served_leaves = dict(zip(served.names, served.layout.leaves, strict=True)) if served else {}
        self._by_name = {spec.name: (uid, spec) for uid, spec in sorted(by_uid.items())}
        self.usable = [
            name for name, (_, spec) in self._by_name.items() if _is_array(spec, name in self._served_leaves)
        ]
        self.unusable = [name for name in self._by_name if name not in self.usable]

    def slot(self, name: str) -> Slot:
        if name not in self._by_name:
            hint = suggestion(name, self._by_name) or f" It has {', '.join(self._by_name)}."
            raise InputError(f"The server has no {self._kind} {name!r}.{hint}")
        if name not in self.usable:
            raise InputError(f"The {self._kind} {name!r} is not an array of numbers with a fixed shape.")
        uid, spec = self._by_name[name]
        return Slot(uid, name, tuple(spec.shape), tensor_utils.data_type_to_np_type(spec.dtype))

    def as_served(self) -> tuple[Layout, list[Slot]]:
        """The env's own space, and the slot of each of its leaves."""
        assert self.served
        slots = [self.slot(name) for name in self.served.names]
        for slot, leaf in zip(slots, self.served.layout.leaves, strict=True):
            if slot.shape != leaf.shape:
                raise SimulatorError(f"The server gives its {self._kind} {slot.name!r} two different shapes.")
        return self.served.layout, slots

    def choose(self, chosen: Mapping[str, tuple[Any, Any] | None], in_order: bool = False) -> tuple[Layout, list[Slot]]:
        """The space of these names, with any bounds that the user gave, and the slot of each of its leaves.

        Keys are sorted, unless `in_order` keeps them in the server's order.
        """
        if not chosen:
            raise InputError(f"The server has no {self._kind} that is an array of numbers with a fixed shape.")
        leaves = {name: self._space(self.slot(name), bounds) for name, bounds in chosen.items()}
        if len(leaves) == 1:
            ((name, space),) = leaves.items()
            return Layout(space), [self.slot(name)]
        layout = Layout(_nest([(name, leaves[name]) for name in self._by_name if name in leaves], in_order))
        return layout, [self.slot(leaf.name) for leaf in layout.leaves]

    def _space(self, slot: Slot, given: tuple[Any, Any] | None) -> LeafSpace:
        shape, dtype, spec = slot.shape, slot.dtype, self._by_name[slot.name][1]
        if slot.name in self._served_leaves and not given:
            return self._served_leaves[slot.name].space
        if dtype.kind == "b":
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape) if shape else spaces.Discrete(2)
        try:
            if given:
                spec = pb.TensorSpec(name=spec.name, shape=shape, dtype=spec.dtype)
                kind = float if dtype.kind == "f" else None  # the package takes no -1 for a float
                tensor_spec_utils.set_bounds(spec, *(np.asarray(bound, kind) for bound in given))
            bounds = tensor_spec_utils.bounds(spec)
            if np.isnan(bounds.min).any() or np.isnan(bounds.max).any():
                raise ValueError("each must be a number.")
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"The bounds of the {self._kind} {slot.name!r} do not fit it: {error}") from None
        low, high = np.full(shape, bounds.min, dtype), np.full(shape, bounds.max, dtype)
        if dtype.kind == "f":
            most = np.finfo(dtype).max  # what a missing bound reads as
            low[low == -most], high[high == most] = -np.inf, np.inf
            return spaces.Box(low, high, shape, dtype.type)
        counts = high.astype(float) - low + 1
        are_choices = spec.HasField("min") and spec.HasField("max") and (counts <= _MOST_CHOICES).all()
        if are_choices and not shape:
            return spaces.Discrete(int(counts), start=int(low))
        if self._kind == "observation":
            return spaces.Box(low, high, shape, dtype.type)
        if not are_choices:
            raise InputError(
                f"The action {slot.name!r} is a whole number, so it needs bounds with at most {_MOST_CHOICES:,} "
                f"values. Give them, as in actions={{{slot.name}: [0, 6]}}."
            )
        return spaces.MultiDiscrete(counts.astype(np.int64), start=low.astype(np.int64))


def _is_array(spec: Any, may_be_empty: bool) -> bool:
    not_numbers = pb.DataType.INVALID_DATA_TYPE, pb.DataType.STRING, pb.DataType.PROTO
    return spec.dtype not in not_numbers and all(length >= (0 if may_be_empty else 1) for length in spec.shape)


def _nest(leaves: Iterable[tuple[str, Space]], in_order: bool) -> Space:
    """A Dict in which dotted names are nested. Where `a` is an array itself, `a.b` stays beside it."""
    flat = dict(leaves)
    children: dict[str, Any] = {}
    for name, space in flat.items():
        head, dot, rest = name.partition(".")
        if dot and head not in flat:
            children.setdefault(head, []).append((rest, space))
        else:
            children[name] = space
    nested = {key: _nest(child, in_order) if isinstance(child, list) else child for key, child in children.items()}
    return spaces.Dict([(key, nested[key]) for key in (nested if in_order else sorted(nested))])
