"""Checkpoints: one atomic, checksummed file each, of which only the newest few are kept."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.spaces import Array
from corral.policy.tensor_files import DamagedFileError, read_tensors, write_tensors

VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    header: dict[str, Any]
    groups: dict[str, dict[str, Array]]


def oldest_first(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("*.safetensors") if re.fullmatch(r"step-\d+", path.stem)]
    return sorted(found, key=lambda path: int(path.stem.removeprefix("step-")))


def write_checkpoint(folder: Path, steps: int, checkpoint: Checkpoint, keep: int) -> Path:
    path = folder / f"step-{steps:012d}.safetensors"
    arrays = {f"{group}/{name}": array for group, part in checkpoint.groups.items() for name, array in part.items()}
    write_tensors(path, "checkpoint", VERSION, checkpoint.header, arrays)
    for old in oldest_first(folder)[:-keep]:
        old.unlink()
    return path


def read_newest(folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint, or None if none was written. Damaged ones after it are set aside."""
    damaged: dict[Path, DamagedFileError] = {}
    for path in reversed(oldest_first(folder)):
        try:
            header, arrays = read_tensors(path, "checkpoint", VERSION)
        except DamagedFileError as error:
            damaged[path] = error
            continue
        for bad in damaged:
            notice(f"The checkpoint {bad.name} is damaged. Falling back to {path.name}.")
            bad.replace(bad.with_suffix(".damaged"))
        return Checkpoint(header, _grouped(arrays))
    if damaged:
        raise InputError(f"No checkpoint of this run can be read. {next(iter(damaged.values()))}")
    return None


def _grouped(arrays: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
    groups: dict[str, dict[str, Array]] = {}
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = array
    return groups
