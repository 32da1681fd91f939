"""Stored files: their versions, and writes that leave the old file or the new one, whatever happens."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from corral.core.errors import InputError, StorageError

PARTIAL_SUFFIX = ".partial"
_PATIENCE_SECONDS = 5.0

Result = TypeVar("Result")


class FileInUseError(StorageError):
    """Windows does not replace a file that any program has open."""


def expand_home(path: str | os.PathLike[str]) -> Path:
    """`Path.expanduser` raises for an unknown user, and where there is no home. This leaves the name alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def data_folder() -> Path:
    """For what Corral keeps for this user, outside any run."""
    return Path(os.environ.get("XDG_DATA_HOME") or expand_home("~/.local/share"), "corral")


def check_version(origin: object, kind: str, version: object, newest: int) -> None:
    """Every stored format has a version. All up to the newest must open, for ever."""
    if not isinstance(version, int) or version > newest:
        advice = " Upgrade Corral." if isinstance(version, int) else ""
        raise InputError(f"{origin} has {kind} format {version!r:.40}, and this Corral reads up to {newest}.{advice}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in any failure to write it."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        reason = error.strerror or error
        raise StorageError(f"Cannot write {path}: {reason}. What was saved before is intact.") from None


def partial_name(path: Path) -> Path:
    """Where to write a file until it is whole. Nobody can have guessed the name and left a link there."""
    return path.with_name(f".{path.name}.{os.urandom(8).hex()}{PARTIAL_SUFFIX}")


def patiently(action: Callable[[], Result], seconds: float = _PATIENCE_SECONDS) -> Result:
    """Repeat it while Windows says that its file is in use. A reader or a virus scanner soon lets go."""
    deadline = time.monotonic() + (seconds if os.name == "nt" else 0)
    while True:
        try:
            return action()
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.02)


def replace_file(source: Path, target: Path, patience: float = _PATIENCE_SECONDS) -> Path:
    """`patience` is for a target that is in use. Where there is none, a virus scanner must be holding the source."""
    try:
        return patiently(lambda: source.replace(target), patience if target.exists() else _PATIENCE_SECONDS)
    except PermissionError:
        if os.name != "nt" or not target.is_file():
            raise
        raise FileInUseError(f"Cannot write {target}: another program has it open, or it is read-only.") from None


def remove_file(path: Path) -> None:
    with writing(path):
        patiently(lambda: path.unlink(missing_ok=True))


def sync_file(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        import fcntl

        with suppress(OSError):  # not every file system can
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)


def write_atomically(path: Path, *parts: bytes | memoryview, patience: float = _PATIENCE_SECONDS) -> None:
    partial = partial_name(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines(parts)
                sync_file(file)
            replace_file(partial, path, patience)
            _sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def _sync_folder(folder: Path) -> None:
    """A rename lasts through a power cut only once its folder is synced. Not every system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
