"""Corral's container for policies and checkpoints: safetensors, with a versioned JSON header and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from corral.core.errors import InputError
from corral.core.files import write_atomically
from corral.core.spaces import Array


class DamagedFileError(InputError):
    """The file is cut short, altered or of another kind."""


def _checksum(header: str, arrays: Mapping[str, Array]) -> str:
    checksum = zlib.crc32(header.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"


def write_tensors(path: Path, kind: str, version: int, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(header)
    metadata = {"format": f"corral-{kind}", "version": str(version), "header": text}
    write_atomically(path, safetensors.numpy.save(arrays, {**metadata, "crc32": _checksum(text, arrays)}))


def read_tensors(path: Path, kind: str, newest_version: int) -> tuple[dict[str, Any], dict[str, Array]]:
    """The header and the arrays. Runs nothing that the file holds or names."""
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
            if int(metadata["version"]) > newest_version:
                raise InputError(
                    f"{path} has {kind} format {metadata['version']}, and this Corral reads up to "
                    f"{newest_version}. Upgrade Corral."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["header"], arrays) != metadata["crc32"]:
            raise DamagedFileError(f"{path} is damaged: its checksum does not match.")
        return dict(json.loads(metadata["header"])), arrays
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged or is not a Corral {kind} file: {error}.") from None
