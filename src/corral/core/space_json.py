"""Spaces as JSON data, for files that must not hold a pickle."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.core.spaces import Array, Space

MAX_ELEMENTS = 2**25  # in a whole space; a 4K RGBA frame just fits


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[key, space_to_json(child)] for key, child in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_json(child) for child in space.spaces]}
    data: dict[str, Any] = {"shape": list(map(int, space.shape or ())), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **data, "low": _pack(space.low), "high": _pack(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **data, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **data, "n": _pack(space.nvec), "start": _pack(space.start)}
    is_sequence = isinstance(getattr(space, "n", 0), tuple)  # Gymnasium tells MultiBinary([3]) from MultiBinary(3)
    return {"type": "MultiBinary", **data, **({"n": data["shape"]} if is_sequence else {})}


def _pack(array: Array) -> list[Any]:
    """One value where all are equal. JSON has no infinity, so that is text."""
    values = array.ravel()
    values = values[:1] if (values == values[:1]).all() else values
    return [value if math.isfinite(value) else str(value) for value in values.tolist()]


def _key(stored: Any) -> Any:
    return tuple(stored) if isinstance(stored, list) else stored


def space_from_json(data: Any) -> Space:
    """Raises ValueError, TypeError, KeyError or AssertionError where the data is no space."""
    remaining = MAX_ELEMENTS

    def build(node: Any) -> Space:
        nonlocal remaining
        if node["type"] == "Dict":
            return spaces.Dict([(_key(key), build(child)) for key, child in node["items"]])
        if node["type"] == "Tuple":
            return spaces.Tuple([build(child) for child in node["items"]])
        shape, dtype = tuple(map(int, node["shape"])), np.dtype(node["dtype"]).type
        remaining -= abs(math.prod(shape))
        if remaining < 0:
            raise ValueError(f"a space has more than the limit of {MAX_ELEMENTS:,} elements")

        def unpack(key: str) -> Array:
            values = np.array([float(item) if isinstance(item, str) else item for item in node[key]], dtype)
            return np.full(shape, values[0]) if len(values) == 1 else values.reshape(shape)

        if node["type"] == "Box":
            return spaces.Box(unpack("low"), unpack("high"), shape, dtype)
        if node["type"] == "Discrete":
            options = {} if dtype is np.int64 else {"dtype": dtype}
            return spaces.Discrete(node["n"], start=node["start"], **options)
        if node["type"] == "MultiDiscrete":
            return spaces.MultiDiscrete(unpack("n"), dtype, start=unpack("start"))
        if node["type"] == "MultiBinary":
            return spaces.MultiBinary(shape[0] if len(shape) == 1 and "n" not in node else shape)
        raise ValueError(f"unknown space type {node['type']!r}")

    return build(data)
