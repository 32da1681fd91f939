"""Writes that leave either the old file or the new one, whatever happens to the process or the disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from corral.core.errors import StorageError

PARTIAL_SUFFIX = ".partial"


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
