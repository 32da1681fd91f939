"""The spaces of a served env, which the protocol's specs cannot express in full.

Specs have no order of keys, no tuples and no 16-bit types, and do not tell a Discrete from an integer Box. So
`corral serve` announces an extension in a header, and answers it with the spaces and the tensor name of each leaf.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from corral.core.errors import SimulatorError
from corral.core.space_json import space_from_json, space_to_json
from corral.core.spaces import Layout

SPACES_HEADER = "corral-spaces"
SPACES_EXTENSION = "corral/spaces.v1"  # the `type_url` of the request and of the reply


class ServedSpace(NamedTuple):
    layout: Layout
    names: Sequence[str]  # of the tensors, one for each leaf


def encode_spaces(served: Mapping[str, ServedSpace]) -> bytes:
    """`served` has the entries `action` and `observation`. A key that JSON cannot hold is sent as text."""
    data = {kind: {"space": space_to_json(layout.space), "names": names} for kind, (layout, names) in served.items()}
    return json.dumps(data, default=str).encode()


def decode_spaces(encoded: bytes) -> dict[str, ServedSpace]:
    def decode(entry: Any) -> ServedSpace:
        served = ServedSpace(Layout(space_from_json(entry["space"])), [str(name) for name in entry["names"]])
        if len(served.names) != len(served.layout.leaves):
            raise ValueError("the names do not match the space")
        return served

    try:
        return {kind: decode(entry) for kind, entry in json.loads(encoded).items()}
    except (AssertionError, AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise SimulatorError(f"The server describes its spaces wrongly: {error!s:.200}") from None
