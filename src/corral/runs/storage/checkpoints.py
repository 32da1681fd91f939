"""Checkpoints: one atomic, checksummed file each, of which only the newest few are kept."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.spaces import Array
from corral.nn.tensor_files import DamagedFileError, is_storable, read_tensors, write_tensors

VERSION = 2
# The suffix of a group with dtypes that safetensors lacks. Each of its arrays is stored as the bytes of a .npy file.
_AS_NPY = ".npy"


@dataclass(frozen=True)
class Checkpoint:
    header: dict[str, Any]
    groups: dict[str, dict[str, Array]]


def oldest_first(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("*.safetensors") if re.fullmatch(r"step-\d+", path.stem)]
    return sorted(found, key=lambda path: int(path.stem.removeprefix("step-")))


def write_file(path: Path, checkpoint: Checkpoint) -> None:
    arrays: dict[str, Array] = {}
    for group, part in checkpoint.groups.items():
        if all(is_storable(np.asarray(array)) for array in part.values()):
            arrays |= {f"{group}/{name}": array for name, array in part.items()}
        else:
            arrays |= {f"{group}{_AS_NPY}/{name}": _to_npy(array) for name, array in part.items()}
    write_tensors(path, "checkpoint", VERSION, checkpoint.header, arrays)


def _to_npy(array: Array) -> Array:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return np.frombuffer(file.getvalue(), np.uint8)


def write_checkpoint(folder: Path, steps: int, checkpoint: Checkpoint, keep: int) -> Path:
    path = folder / f"step-{steps:012d}.safetensors"
    write_file(path, checkpoint)
    for old in oldest_first(folder)[:-keep]:
        old.unlink()
    return path


def read_newest(folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint, or None if none was written. Damaged ones after it are set aside."""
    damaged: dict[Path, DamagedFileError] = {}
    for path in reversed(oldest_first(folder)):
        try:
            header, arrays = read_tensors(path, "checkpoint", VERSION)
            groups = _grouped(arrays, path)
        except DamagedFileError as error:
            damaged[path] = error
            continue
        for bad in damaged:
            notice(f"The checkpoint {bad.name} is damaged. Falling back to {path.name}.")
            bad.replace(bad.with_suffix(".damaged"))
        return Checkpoint(header, groups)
    if damaged:
        raise InputError(f"No checkpoint of this run can be read. {next(iter(damaged.values()))}")
    return None


def _grouped(arrays: Mapping[str, Array], path: Path) -> dict[str, dict[str, Array]]:
    groups: dict[str, dict[str, Array]] = {}
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups.setdefault(group.removesuffix(_AS_NPY), {})[name] = (
            _from_npy(array, path) if group.endswith(_AS_NPY) else array
        )
    return groups


def _from_npy(data: Array, path: Path) -> Array:
    try:
        return np.lib.format.read_array(io.BytesIO(data.tobytes()), allow_pickle=False)
    except Exception as error:
        raise DamagedFileError(f"{path} is damaged: {error}.") from None
