"""Corral's container for policies and checkpoints: safetensors, with a versioned JSON header and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from corral.core.errors import InputError
from corral.core.files import check_version, write_atomically
from corral.core.spaces import Array

_TYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind in "iuf"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}


class DamagedFileError(InputError):
    """The file is cut short, altered or of another kind."""


def is_storable(array: Array) -> bool:
    """Whether safetensors has its type. Text, dates, complex numbers and records are among those that it lacks."""
    return array.dtype in _TYPES.values()


def _bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(header: str, arrays: Mapping[str, Array]) -> str:
    checksum = zlib.crc32(header.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(_bytes(arrays[name]), zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"


def write_tensors(path: Path, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Straight from the arrays' memory. The library's writer would first copy them all, and a replay is large."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text, names = json.dumps(header), {dtype: name for name, dtype in _TYPES.items()}
    metadata = {"format": f"corral-{kind}", "version": str(version), "header": text, "crc32": _checksum(text, arrays)}
    index: dict[str, Any] = {"__metadata__": metadata}
    order, end = sorted(arrays, key=lambda name: -arrays[name].itemsize), 0  # which keeps each one aligned
    for name in order:
        start, end = end, end + arrays[name].nbytes
        index[name] = {"dtype": names[arrays[name].dtype], "shape": arrays[name].shape, "data_offsets": [start, end]}
    listing = json.dumps(index).encode()
    listing += b" " * (-len(listing) % 8)
    write_atomically(path, len(listing).to_bytes(8, "little"), listing, *(_bytes(arrays[name]) for name in order))


def _read_arrays(path: Path) -> dict[str, Array]:
    """Of a file that the library has checked. Its own reader would hold the mapped file beside the copies."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        index, arrays = json.loads(file.read(length)), {}
        for name in index.keys() - {"__metadata__"}:
            arrays[name] = np.zeros(index[name]["shape"], _TYPES[index[name]["dtype"]])
            file.seek(8 + length + index[name]["data_offsets"][0])
            file.readinto(_bytes(arrays[name]))
    return arrays


def read_tensors(
    path: Path, kind: str, newest_version: int, header_only: bool = False
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The header and the arrays. Runs nothing that the file holds or names. `header_only` skips the checksum too."""
    try:
        with path.open("rb") as raw:
            start = raw.read(9)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if start[8:] != b"{" and start.startswith((b"\x80", b"PK")):
        raise DamagedFileError(
            f"{path} is a pickle or a zip, which Corral never loads as a {kind}. For an SB3 model, use corral import."
        )
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"corral-{kind}":
                raise DamagedFileError(f"{path} is not a Corral {kind} file.")
            check_version(path, kind, int(metadata["version"]), newest_version)
        arrays = {} if header_only else _read_arrays(path)
        if not header_only and _checksum(metadata["header"], arrays) != metadata["crc32"]:
            raise DamagedFileError(f"{path} is damaged: its checksum does not match.")
        return dict(json.loads(metadata["header"])), arrays
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged or is not a Corral {kind} file: {error}.") from None
