"""Moves a worker's live envs into the parent and back, so that a busy machine need not pay for handing over each step.

Pickling is exact only for plain data, and an env's results must not depend on where it steps. So this refuses
whatever else it meets, and the envs then stay where they are.
"""

import collections
import enum
import io
import pickle
import types
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from corral.envs.engine.block import NextLevel, State
from corral.envs.engine.reach import GENERATOR_TYPES

_PROTOCOL = 4  # later ones give back arrays as views
_PLAIN = {type(None), bool, int, float, complex, str, bytes, bytearray, range, slice, tuple, list, dict}
_PLAIN |= {collections.deque, collections.OrderedDict, collections.defaultdict, *GENERATOR_TYPES}
# These customise their pickling, and are known to come back the same. Functions go by their names.
_EXACT = (np.generic, np.dtype, np.random.BitGenerator, np.random.SeedSequence, enum.Enum, Space)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type(np.random.default_rng), np.ufunc)
_CUSTOM = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__del__")


class PackedEnvs(NamedTuple):
    """The envs of one block, on their way to another process."""

    envs: list[bytes]
    elapsed: list[int]  # the steps of each episode so far
    totals: list[dict[str, list[float]]]  # of the numbers in its infos
    generators: State  # each env's own states of the global generators
    queued: dict[int, NextLevel]  # by row
    attributes: dict[int, dict[str, Any]]  # what `set_attr` has set, by row


class _ExactPickler(pickle.Pickler):
    """Classes are only named, since a worker's may be copies of those in the user's script."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.classes: dict[str, type] = {}
        self._arrays: dict[int, Any] = {}  # by the id of the array that owns their memory

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, type):
            name = f"{value.__module__}:{value.__name__}"  # a copy of a class has another `__qualname__`
            if self.classes.setdefault(name, value) is value:
                return name
        elif self._is_exact(value):
            return None
        raise pickle.PicklingError(f"a {type(value).__name__} might not come back the same")

    def _is_exact(self, value: Any) -> bool:
        kind = type(value)
        if kind is np.ndarray:  # views of one array would come apart
            owner = value.base if isinstance(value.base, np.ndarray) else value
            if not isinstance(owner.base, bytes | None):  # such as a bytearray's memory
                return False
            return bool(value.flags.forc) and self._arrays.setdefault(id(owner), value) is value
        if isinstance(value, np.void):  # a record is a view of its array
            return False
        if isinstance(value, set | frozenset):  # their order depends on all that they have ever held
            return False
        if kind in _PLAIN or isinstance(value, _EXACT + _FUNCTIONS):
            return True
        return kind is not object and all(getattr(kind, name, None) is getattr(object, name, None) for name in _CUSTOM)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: dict[str, type]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def persistent_load(self, name: str) -> Any:
        return self._classes.get(name) or self.find_class(*name.split(":", 1))


def pack_env(env: Any) -> bytes:
    """Raises where a copy might differ from the env."""
    _ExactPickler(file := io.BytesIO()).dump(env)
    return file.getvalue()


def unpack_envs(packed: list[bytes], sibling: Any) -> list[Any]:
    """`sibling` is an env of the same kind in this process. The copies get its classes."""
    pickler = _ExactPickler(io.BytesIO())
    pickler.dump(sibling)
    return [_Unpickler(data, pickler.classes).load() for data in packed]
