"""A curriculum's state as JSON bytes for a checkpoint. An entry that is held in two places comes back as one."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.curricula.rounds import Entry

_REFERENCE = "<entry>"


def pack(state: dict[str, Any]) -> dict[str, Array]:
    numbers: dict[int, int] = {}
    entries: list[dict[str, Any]] = []

    def refer(entry: Entry) -> dict[str, int]:
        if id(entry) not in numbers:
            numbers[id(entry)] = len(entries)
            entries.append(vars(entry))
        return {_REFERENCE: numbers[id(entry)]}

    texts = {"state": json.dumps(state, default=refer), "entries": json.dumps(entries)}
    return {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}


def levels_in(arrays: dict[str, Array]) -> Iterator[Any]:
    for fields in json.loads(arrays["entries"].tobytes()):
        yield json.loads(fields["level"])


def unpack(arrays: dict[str, Array]) -> dict[str, Any]:
    entries = [Entry(**fields) for fields in json.loads(arrays["entries"].tobytes())]

    def follow(found: dict[str, Any]) -> Any:
        return entries[found[_REFERENCE]] if _REFERENCE in found else found

    return dict(json.loads(arrays["state"].tobytes(), object_hook=follow))
