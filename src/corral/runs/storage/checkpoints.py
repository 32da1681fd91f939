"""Checkpoints: one atomic, checksummed file each, of which only the newest few are kept.

Most of a replay is in files beside them, which they share: see `replay_files.py`.
"""

import io
import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.files import replace_file, writing
from corral.core.notices import notice
from corral.core.spaces import Array
from corral.nn.tensor_files import DamagedFileError, is_storable, read_tensors, write_tensors
from corral.runs.storage import replay_files

VERSION = 2
REPLAY_FOLDER = "replay"
# The suffix of a group with dtypes that safetensors lacks. Each of its arrays is stored as the bytes of a .npy file.
_AS_NPY = ".npy"


class _LostFramesError(DamagedFileError):
    """The checkpoint is sound, and one of its replay files is not."""


@dataclass(frozen=True)
class Checkpoint:
    header: dict[str, Any]
    groups: dict[str, dict[str, Array]]
    replay_files: list[str] = field(default_factory=list)  # that hold the older frames of its replay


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
    write_tensors(path, "checkpoint", VERSION, checkpoint.header | {"replay_files": checkpoint.replay_files}, arrays)


def _to_npy(array: Array) -> Array:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return np.frombuffer(file.getvalue(), np.uint8)


def write_checkpoint(folder: Path, steps: int, checkpoint: Checkpoint, keep: int) -> tuple[Path, list[str]]:
    """Returns its path, and the replay files that it needs. Those that `checkpoint` names are not written again."""
    path, groups, names = folder / f"step-{steps:012d}.safetensors", dict(checkpoint.groups), list[str]()
    needed = checkpoint.replay_files
    try:
        if "replay" in groups:
            names, groups["replay"] = replay_files.write_new(folder / REPLAY_FOLDER, groups["replay"], needed)
        write_file(path, Checkpoint(checkpoint.header, groups, names))
        needed = names
        for old in oldest_first(folder)[:-keep]:
            with suppress(PermissionError):  # on Windows, while it is being read; the next checkpoint tries again
                old.unlink()
    finally:  # or the files of a checkpoint that filled the disk would keep it full
        _remove_unused_replay_files(folder, set(needed))
    return path, names


def _remove_unused_replay_files(folder: Path, needed: set[str]) -> None:
    with suppress(InputError, OSError):  # if a checkpoint cannot be opened just now, the next one tries again
        if (folder / REPLAY_FOLDER).exists():
            for kept in oldest_first(folder):
                with suppress(DamagedFileError):  # a damaged checkpoint needs none
                    needed.update(_replay_files_of(read_tensors(kept, "checkpoint", VERSION, header_only=True)[0]))
            replay_files.remove_all_but(folder / REPLAY_FOLDER, needed)


def _replay_files_of(header: Mapping[str, Any]) -> list[str]:
    names = header.get("replay_files")
    return [str(name) for name in names] if isinstance(names, list) else []


def read_newest(folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint, or None if none was written. Damaged ones after it are set aside.

    If it needs a damaged replay file, and no older one has sound ones, it is used without the frames up to there.
    """
    paths, errors = oldest_first(folder)[::-1], []
    for may_lose_frames, (age, path) in itertools.product((False, True), enumerate(paths)):
        try:
            checkpoint = read_file(path, may_lose_frames)
        except DamagedFileError as error:
            errors.append(error)
            continue
        if not checkpoint.replay_files and any(isinstance(error, _LostFramesError) for error in errors):
            continue  # it is from the start of the run, and going back there would lose the training as well
        for bad in paths[:age]:
            notice(f"The checkpoint {bad.name} is damaged. Falling back to {path.name}.")
            with writing(bad):
                replace_file(bad, bad.with_suffix(".damaged"))
        return checkpoint
    if errors:
        raise InputError(f"No checkpoint of this run can be read. {errors[0]}")
    return None


def read_file(path: Path, may_lose_frames: bool = False) -> Checkpoint:
    header, arrays = read_tensors(path, "checkpoint", VERSION)
    groups, names = _grouped(arrays, path), _replay_files_of(header)
    if names and "replay" in groups:
        groups["replay"], error = replay_files.read(path.parent / REPLAY_FOLDER, groups["replay"], names)
        if error and not may_lose_frames:
            raise _LostFramesError(str(error))
        if error:
            notice(f"{error} The run goes on without the replay's steps up to there.")
    return Checkpoint(header, groups, names)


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
