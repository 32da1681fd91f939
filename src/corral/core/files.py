"""Stored files: their versions, and writes that leave the old file or the new one, whatever happens."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from corral.core.errors import InputError, StorageError

PARTIAL_SUFFIX = ".partial"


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


def write_atomically(path: Path, *parts: bytes | memoryview) -> None:
    partial = partial_name(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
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
