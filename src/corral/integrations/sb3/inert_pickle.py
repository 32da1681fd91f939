"""Reads a pickle as data. It has no step that imports or calls, so nothing that the pickle names can run."""

import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from corral.core.spaces import Array

MAX_OPERATIONS = 200_000
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False, repr=False)
class StandIn:
    """A class or function by its name, or the object that calling it would have built."""

    name: str
    arguments: Any = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    def __repr__(self) -> str:
        return self.name[:100]


def read_pickle(data: bytes) -> Any:
    """Plain values and `StandIn`s; sets come as lists. Raises ValueError where the data is no such pickle."""
    machine = _Machine()
    try:
        for count, (operation, argument, _) in enumerate(pickletools.genops(data)):
            if count > MAX_OPERATIONS:
                raise ValueError(f"its pickle has more than the limit of {MAX_OPERATIONS:,} steps")
            machine.step(operation.name, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("its pickle is malformed") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def pop(self, count: int | None = None) -> list[Any]:
        """The top `count` values, or those above the latest mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        values, self.stack[start:] = self.stack[start:], []
        return values

    def step(self, operation: str, argument: Any) -> None:
        stack = self.stack
        match operation:
            case _ if operation in _LITERALS:
                stack.append(argument)
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "NEWTRUE" | "NEWFALSE":
                stack.append(operation == "NEWTRUE")
            case "MARK":
                self.marks.append(len(stack))
            case "POP" | "POP_MARK":
                self.pop(1 if operation == "POP" else None)
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE" | "FROZENSET" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self.pop(_TUPLE_SIZES.get(operation))))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self.pop(1 if operation == "APPEND" else None)
                (stack[-1].elements if isinstance(stack[-1], StandIn) else stack[-1]).extend(values)
            case "SETITEM" | "SETITEMS":
                values = self.pop(2 if operation == "SETITEM" else None)
                # Hashing a nested key can take any time, and no other key than text is ever looked up.
                keys = [key if isinstance(key, str) else StandIn("a key") for key in values[::2]]
                target = stack[-1].items if isinstance(stack[-1], StandIn) else stack[-1]
                target.update(zip(keys, values[1::2], strict=True))
            case "GLOBAL":
                stack.append(StandIn(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(StandIn(".".join(part[:200] for part in self.pop(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, arguments, *_ = self.pop(3 if operation == "NEWOBJ_EX" else 2)
                stack.append(StandIn(callee.name, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                raise ValueError(f"its pickle uses {operation}, which SB3 does not write")


def to_dtype(value: Any) -> np.dtype[Any]:
    match value:
        case StandIn(name="numpy.dtype", arguments=(str(code), *_), state=(_, "<" | ">" | "|" as order, *_)):
            if re.fullmatch(r"b1|[iu][1248]|f[248]", code):
                return np.dtype(f"{order}{code}")
    raise ValueError("an array holds something other than numbers")


def to_array(value: Any) -> Array:
    """A read-only view of a pickled NumPy array or scalar, or a plain number as an array."""
    match value:
        case int() | float():
            return np.asarray(value, np.int64 if isinstance(value, int) else np.float64)
        case StandIn(short_name="scalar", arguments=(dtype, data)):
            shape, order = (), "C"
        case StandIn(short_name="_frombuffer", arguments=(data, dtype, shape, "C" | "F" as order)):
            pass
        case StandIn(short_name="_frombuffer", arguments=(data, dtype, shape, "K", axes)):
            return np.frombuffer(data, to_dtype(dtype)).reshape(shape).transpose(axes)
        case StandIn(short_name="_reconstruct", state=(_, shape, dtype, fortran, data)):
            order = "F" if fortran else "C"
        case _:
            raise ValueError("an array is missing")
    return np.frombuffer(data, to_dtype(dtype)).reshape(shape, order="F" if order == "F" else "C")
