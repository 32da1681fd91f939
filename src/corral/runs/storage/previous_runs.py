"""Makes room in a folder that holds a run, by moving that run into a subfolder."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from corral.core.files import patiently, writing
from corral.core.notices import notice
from corral.runs.storage.folder import RunFolder

_OTHER_FILES = (
    "events.out.tfevents.*.corral",
    "best-at-*.safetensors",
    "replay-at-*.safetensors",
    "policy.onnx",
    "wandb-id.txt",
)


def _files_of_run(folder: RunFolder) -> list[Path]:
    """Only the files that Corral wrote. The folder may be the working directory, and hold the simulator too."""
    others = [path for pattern in _OTHER_FILES for path in folder.path.glob(pattern)]
    clips = [*folder.videos.glob("step-*"), *folder.videos.glob("policy-*")] if not folder.videos.is_symlink() else []
    seeds = [path for path in folder.path.glob("seed-*") if path.name[5:].isdecimal()] if folder.seeds.exists() else []
    records = [folder.verdict, folder.provenance, *seeds, folder.seeds]
    levels = [*folder.levels.files, folder.levels.pictures] if not folder.levels.path.is_symlink() else []
    return [path for path in (*others, *clips, *levels, *records, *folder.main_files) if path.exists()]


def _move(source: Path, target: Path) -> None:
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        patiently(lambda: source.rename(target))


@contextmanager
def moving_old_run(folder: RunFolder) -> Iterator[None]:
    """The folder must be locked. If the block fails before a new run is there, the old one is put back."""
    names = (folder.path / f"previous-{number}" for number in itertools.count(1))
    place = next(path for path in names if not path.exists())
    moves = [(path, place / path.relative_to(folder.path)) for path in _files_of_run(folder)]
    try:
        for source, target in moves:
            _move(source, target)
        yield
    except BaseException:
        is_new_group = folder.seeds.exists() and all(source != folder.seeds for source, _ in moves)
        if not (is_new_group or any(source.exists() and target.exists() for source, target in moves)):
            for source, target in moves:
                if target.exists():
                    _move(target, source)
            for emptied in (*place.glob("*"), place):
                with suppress(OSError):
                    emptied.rmdir()
        raise
    finally:
        if place.exists():
            notice(f"The earlier run is in {place}.")
