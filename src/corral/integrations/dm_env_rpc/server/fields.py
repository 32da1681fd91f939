"""A served env's actions, observations and settings, as the protocol describes and checks them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1 import tensor_spec_utils, tensor_utils
from gymnasium import spaces

from corral.core.errors import InputError
from corral.core.spaces import Array, Layout, LeafSpace, bounds_of
from corral.integrations.dm_env_rpc.client.tensors import TensorError, read_flat, read_tensor, wire_type

_SMALL_BYTES, _MOST_SEEN = 32, 256


class Field:
    """One action or observation."""

    def __init__(self, name: str, space: LeafSpace) -> None:
        self.name, self.shape = name, tuple(space.shape or ())
        self.dtype = np.dtype(bool) if isinstance(space, spaces.MultiBinary) else wire_type(np.dtype(space.dtype))
        self._low, self._high = (np.asarray(bound, self.dtype) for bound in bounds_of(space))
        self.idle = np.zeros(self.shape, self.dtype).clip(self._low, self._high)  # for an action that is left out
        self._seen: dict[bytes, Array] = {}

    def spec(self) -> Any:
        spec = pb.TensorSpec(name=self.name, shape=self.shape, dtype=tensor_utils.np_type_to_data_type(self.dtype))
        if self.dtype.kind != "b":
            tensor_spec_utils.set_bounds(spec, _compact(self._low), _compact(self._high))
        return spec

    def read(self, tensor: Any) -> Array:
        """The checked action. Checking holds the GIL, so results for single discrete actions are cached."""
        if (
            self.dtype.kind == "f"
            or self.idle.size > 1
            or tensor.ByteSize() > _SMALL_BYTES
            or len(self._seen) > _MOST_SEEN
        ):
            return self._checked(tensor)
        if (key := tensor.SerializeToString()) not in self._seen:
            self._seen[key] = self._checked(tensor)
        return self._seen[key]

    def _checked(self, tensor: Any) -> Array:
        try:
            values = read_tensor(tensor, self.shape, self.dtype)
        except TensorError as error:
            raise InputError(f"The action {self.name!r} {error}.") from None
        if not ((self._low <= values) & (values <= self._high)).all():
            raise InputError(f"The action {self.name!r} is outside its bounds.")
        return values


def _compact(bound: Array) -> Any:
    if np.isinf(bound).all():
        return None
    return bound.flat[0] if (bound == bound.flat[0]).all() else bound


def fields_of(layout: Layout, kind: str, taken: Collection[str] = ()) -> list[Field]:
    """One for each leaf. All go under `kind` if one has a name that is `taken`."""
    names = [leaf.name or kind for leaf in layout.leaves]
    if any(name.partition(".")[0] in taken for name in names):
        names = [f"{kind}.{name}" for name in names]
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(
            f"Two parts of the {kind} would both be served as {name!r}, since a dot in a name means nesting."
        )
    return [Field(name, leaf.space) for name, leaf in zip(names, layout.leaves, strict=True)]


def specs_of(actions: Sequence[Field], observations: Sequence[Field]) -> Any:
    """A field's UID is its position, counted from 1."""
    return pb.ActionObservationSpecs(
        actions={uid: field.spec() for uid, field in enumerate(actions, 1)},
        observations={uid: field.spec() for uid, field in enumerate(observations, 1)},
    )


def read_settings(settings: Mapping[str, Any], known: Sequence[str]) -> dict[str, Array]:
    """Flat arrays of whole numbers. No setting is text, so none can name a module or a file."""
    values = {}
    for name, tensor in settings.items():
        if name not in known:
            raise InputError(f"There is no setting {name!r:.80} here. It takes {', '.join(known) or 'none'}.")
        if tensor.WhichOneof("payload") is None or "int" not in tensor.WhichOneof("payload"):
            raise InputError(f"The setting {name!r} must hold whole numbers.")
        values[name] = read_flat(tensor)
    return values


def one_number(values: Array, name: str, least: int) -> int:
    if values.size != 1 or values[0] < least:
        raise InputError(f"The setting {name!r} must be one whole number, {least} or more.")
    return int(values[0])
