"""What a run's `levels` folder holds: every kept level, the unseen ones, scores and pictures."""

import io
import json
import re
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from corral.core.errors import InputError
from corral.core.files import write_atomically
from corral.core.spaces import Array
from corral.core.yaml_files import read_text
from corral.curricula.space import to_text
from corral.runs.storage.level_folder import LevelFolder
from corral.runs.storage.log_file import LogFile, current_path

MAX_LEVEL_FILE_BYTES = 50_000_000
_NOT_BLANK = re.compile(r"\S")


def read_levels(path: Path, unwrap: bool = True) -> list[str]:
    """JSON values, one after another. With `unwrap`, one list of objects stands for those objects."""
    text = read_text(path, MAX_LEVEL_FILE_BYTES)
    levels, decoder, at = [], json.JSONDecoder(), 0
    try:
        while found := _NOT_BLANK.search(text, at):
            level, at = decoder.raw_decode(text, found.start())
            levels.append(level)
        is_one_list = len(levels) == 1 and isinstance(levels[0], list)
        if unwrap and is_one_list and all(isinstance(one, dict) for one in levels[0]):
            levels = levels[0]
        texts = [to_text(level) for level in levels]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} should hold a level on each line, as JSON: {str(error).rstrip('.')}.") from None
    if not texts:
        raise InputError(f"{path} holds no level.")
    return texts


def kept_levels(folder: LevelFolder) -> Iterator[Any]:
    with suppress(FileNotFoundError), current_path(folder.kept).open("rb") as file:
        for line in file:
            with suppress(ValueError, LookupError, TypeError):  # such as a line that a crash cut off
                yield json.loads(line)["level"]


def write_levels(path: Path, levels: list[str]) -> None:
    write_atomically(path, "".join(f"{level}\n" for level in levels).encode())


class Archive:
    """Its two logs only grow, and a resume truncates them to the checkpoint. Line n of `kept` is level n."""

    def __init__(self, folder: LevelFolder, sizes: Mapping[str, int], count: int) -> None:
        """`sizes` is from `sync`, when there were `count` levels."""
        self.folder, self._lines, self._offsets = folder, list[bytes](), array("q", [0])
        self._kept, self._scores = LogFile(folder.kept), LogFile(folder.scores)
        for log in (self._kept, self._scores):
            if log.sync() < (size := sizes.get(log.path.name, 0)):
                raise InputError(f"{log.path} is shorter than the checkpoint says. Start a new run, with init_from.")
            log.cut_to(size)
        with self._kept.current.open("rb") as file:
            for line in file:
                self._offsets.append(self._offsets[-1] + len(line))
        if len(self._offsets) != count + 1:
            raise InputError(f"{folder.kept} has been edited. Start a new run, with init_from.")
        for picture in folder.pictures.glob("*.png"):  # their ids will be given again
            if picture.stem.isdecimal() and int(picture.stem) >= count:
                picture.unlink()

    def add_level(self, facts: Mapping[str, Any], level: str) -> None:
        self._lines.append(f'{json.dumps(facts)[:-1]}, "level": {level}}}\n'.encode())
        self._offsets.append(self._offsets[-1] + len(self._lines[-1]))

    def add_scores(self, scores: Mapping[str, Any]) -> None:
        self.flush()
        self._scores.append(json.dumps(scores).encode() + b"\n")

    def add_picture(self, level_id: int, picture: Array) -> None:
        data = io.BytesIO()
        Image.fromarray(picture).save(data, "PNG")
        write_atomically(self.folder.picture(level_id), data.getvalue())

    def ancestry(self, level_id: int | None) -> Iterator[dict[str, Any]]:
        """That level's record, its parent's, and so on."""
        self.flush()
        with self._kept.current.open("rb") as file:
            while level_id is not None:
                file.seek(self._offsets[level_id])
                record = json.loads(file.readline())
                yield record
                level_id = record["parent"]

    def flush(self) -> None:
        if self._lines:
            self._kept.append(b"".join(self._lines))
            self._lines.clear()

    def sync(self) -> dict[str, int]:
        """Put everything on disk, and return the logs' sizes."""
        self.flush()
        return {log.path.name: log.sync() for log in (self._kept, self._scores)}
