"""Plain Python data and NumPy arrays of any dtype as one array of bytes, with no pickle."""

import base64
import collections
import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.spaces import Array

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def pack(value: Any) -> Array | None:
    """None where `unpack` could not give back an equal value of the same types."""
    try:
        return np.frombuffer(json.dumps(_encode(value)).encode(), np.uint8).copy()
    except (TypeError, ValueError, RecursionError):
        return None


def unpack(packed: Array) -> Any:
    try:
        return _decode(json.loads(packed.tobytes()))
    except (TypeError, ValueError, LookupError, EOFError, RecursionError) as error:
        raise InputError(f"A saved value of the envs is damaged: {error}.") from None


def _encode(value: Any) -> Any:
    """JSON's own scalars stay as they are. Anything else becomes a list that starts with the name of its type."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, list(map(_encode, value))]
    if kind is dict:
        return ["dict", list(map(_encode, value.items()))]
    if kind is collections.deque:
        return ["deque", _encode((list(value), value.maxlen))]
    if kind is range:
        return ["range", _encode((value.start, value.stop, value.step))]
    if kind is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Path):
        return ["path", str(value)]
    if kind is np.ndarray and value.dtype == object:
        return ["objects", _encode((list(value.flat), value.shape))]
    if kind is np.ndarray or isinstance(value, np.generic):
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return ["array" if kind is np.ndarray else "scalar", _encode(file.getvalue())]
    raise TypeError(f"{kind.__name__} is not plain data")


def _decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(_decode, content))
    if kind == "dict":
        return dict(map(_decode, content))
    content = _decode(content)
    match kind:
        case "deque":
            return collections.deque(*content)
        case "range":
            return range(*content)
        case "bytes":
            return base64.b64decode(content)
        case "path":
            return Path(content)
        case "objects":
            items, shape = content
            return np.fromiter(items, object, len(items)).reshape(shape)
        case "array" | "scalar":
            array = np.load(io.BytesIO(content), allow_pickle=False)
            return array if kind == "array" else array[()]
    raise ValueError(f"unknown type {kind!r}")
