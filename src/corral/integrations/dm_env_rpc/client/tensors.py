"""Converts between arrays and the protocol's tensors, for the client and the server alike."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1 import tensor_utils

from corral.core.errors import InputError
from corral.core.spaces import Array

_DTYPES = ("bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64")
_RAW = ("floats", "doubles")  # on the wire these are a header and then the array's own bytes
_MANY = 64  # fewer numbers than this are as quick one by one
_PAYLOADS = {np.dtype(name): tensor_utils.get_packer(np.dtype(name)).name for name in _DTYPES}
_TYPES = {payload: dtype for dtype, payload in _PAYLOADS.items()}


class TensorError(ValueError):
    """Its message is the rest of a sentence that starts with the tensor's name."""


def write_tensor(tensor: Any, array: Array) -> None:
    """Fill a tensor that is already part of its message, which saves a copy."""
    name = _PAYLOADS[array.dtype]
    payload = getattr(tensor, name)
    if array.ndim:
        tensor.shape.extend(array.shape)
    if name in ("int8s", "uint8s"):
        payload.array = array.tobytes()
    elif name in _RAW and array.size > _MANY:
        payload.ParseFromString(_header(array.nbytes) + array.tobytes())
    else:
        payload.array.extend(array.ravel().tolist())


def _header(length: int) -> bytes:
    """Protobuf's opening of field 1: its tag, and its length in groups of seven bits."""
    header = bytearray(b"\x0a")
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])


def read_flat(tensor: Any) -> Array:
    """The numbers that a tensor holds, whatever shape it claims. The array may be read-only."""
    name = tensor.WhichOneof("payload")
    if name not in _TYPES:
        raise TensorError("holds no numbers")
    dtype, payload = _TYPES[name], getattr(tensor, name)
    if name in ("int8s", "uint8s"):
        return np.frombuffer(payload.array, dtype)
    count = len(payload.array)
    if name in _RAW and count > _MANY:
        return np.frombuffer(payload.SerializeToString(), dtype, count, len(_header(count * dtype.itemsize)))
    return np.fromiter(payload.array, dtype, count)


def read_tensor(tensor: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | None = None) -> Array:
    """An array of `shape`. The shape that the tensor claims is only compared, so a huge one allocates nothing."""
    flat, claimed = read_flat(tensor), tuple(tensor.shape)
    if dtype is not None and flat.dtype != dtype:
        raise TensorError(f"is {flat.dtype}, not {dtype}")
    if claimed != shape:
        open_axes = [axis for axis, length in enumerate(claimed) if length < 0]
        filled = tuple(want if own < 0 else own for own, want in zip(claimed, shape, strict=False))
        if len(claimed) != len(shape) or len(open_axes) > 1 or filled != shape:
            raise TensorError(f"has shape {claimed[:8]}, not {shape}")
    if flat.size == math.prod(shape):
        return flat.reshape(shape)
    if flat.size != 1:
        raise TensorError(f"has {flat.size} values, which do not fill the shape {shape}")
    return np.full(shape, flat[0])


def pack_settings(settings: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Tensors by name. Nested mappings give dotted names, except for `{value: ..., dtype: ...}`."""
    packed = {}
    for name, value, dtype in _flatten(settings, ""):
        try:
            packed[name] = _pack(value, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            reason = error if isinstance(error, TensorError) else "is not a number, a text or an even array of them"
            raise InputError(f"The {section} setting {name!r} {reason}.") from None
    return packed


def _flatten(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any, Any]]:
    for key, value in settings.items():
        if not isinstance(value, Mapping):
            yield f"{prefix}{key}", value, None
        elif set(value) == {"value", "dtype"}:
            yield f"{prefix}{key}", value["value"], value["dtype"]
        else:
            yield from _flatten(value, f"{prefix}{key}.")


def _pack(value: Any, dtype: Any) -> Any:
    array = np.asarray(value)
    if dtype is None and array.dtype.kind == "U":
        if not all(isinstance(item, str) for item in np.asarray(value, object).flat):
            raise TensorError("mixes text with numbers")
        return tensor_utils.pack_tensor(array)
    if array.dtype.kind not in "biuf":
        raise TypeError
    wanted = wire_type(array.dtype).name if dtype is None else str(getattr(dtype, "__name__", dtype)).lower()
    if wanted not in _DTYPES:
        raise TensorError(f"has the dtype {dtype!r}, which is none of {', '.join(_DTYPES)}")
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
    if not (np.isinf(cast) == np.isinf(array) if cast.dtype.kind == "f" else cast == array).all():
        raise TensorError(f"has values that {wanted} cannot hold")
    tensor = pb.Tensor()
    write_tensor(tensor, cast)
    return tensor


def wire_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The protocol has no 16-bit types."""
    return dtype if dtype in _PAYLOADS else np.dtype(np.float32 if dtype.kind == "f" else np.int32)
