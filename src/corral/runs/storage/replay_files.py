"""The part of a replay that no longer changes, in files that are written once and shared by a run's checkpoints."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from corral.core.errors import InputError
from corral.core.spaces import Array
from corral.data.replay_state import frames_between, joined, settled_frames
from corral.nn.tensor_files import DamagedFileError, read_tensors, write_tensors

VERSION = 1
# The first serial number and the end. The rest tells apart what a run gathered anew after it fell back.
_NAME = re.compile(r"(\d{1,18})-(\d{1,18})-[0-9a-f]{8}\.safetensors")
_LEAST_BYTES, _MOST_BYTES = 2**16, 2**26  # fewer new frames stay in the checkpoint itself


def _frames_in(name: str) -> range:
    if not (match := _NAME.fullmatch(str(name))):
        raise DamagedFileError(f"A checkpoint names {name!r:.60} as a part of its replay.")
    return range(int(match[1]), int(match[2]))


def write_new(folder: Path, state: dict[str, Array], names: Sequence[str]) -> tuple[list[str], dict[str, Array]]:
    """Write the settled frames that no file has yet.

    Args:
        folder: Where the files are.
        state: The whole replay.
        names: The files that were written from this replay, oldest first.

    Returns:
        The files that it needs now, and the rest of its state.
    """
    settled, frame_bytes = settled_frames(state)
    needed, first = [], settled.start
    for name in names:
        if first in (frames := _frames_in(name)) and frames.stop <= settled.stop and (folder / name).exists():
            needed.append(name)
            first = frames.stop
    while (settled.stop - first) * frame_bytes >= _LEAST_BYTES:
        end = min(settled.stop, first + max(1, _MOST_BYTES // frame_bytes))
        needed.append(f"{first:012d}-{end:012d}-{os.urandom(4).hex()}.safetensors")
        write_tensors(folder / needed[-1], "replay", VERSION, {}, frames_between(state, first, end))
        first = end
    return needed, {"counters": state["counters"], **frames_between(state, first)}


def read(folder: Path, rest: dict[str, Array], names: Sequence[str]) -> tuple[dict[str, Array], InputError | None]:
    """The replay's state. If a file is lost or damaged, only the frames after it, and what is wrong with it."""
    parts: list[dict[str, Array]] = []
    for name in reversed(names):
        end = _frames_in(name).stop
        try:
            if not (folder / name).exists():
                raise DamagedFileError(f"{folder / name} is missing.")
            parts.append(read_tensors(folder / name, "replay", VERSION)[1])
        except DamagedFileError as error:
            return joined(rest, parts, end), error
    return joined(rest, parts, 0), None


def remove_all_but(folder: Path, needed: Collection[str]) -> None:
    for path in folder.glob("*.safetensors"):
        if _NAME.fullmatch(path.name) and path.name not in needed:
            with suppress(OSError):  # the next checkpoint tries again
                path.unlink()
