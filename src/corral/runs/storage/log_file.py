"""A log that grows, even while a spreadsheet has it open, which on Windows keeps others from writing to it."""

import os
from contextlib import suppress
from pathlib import Path

from corral.core.files import FileInUseError, patiently, sync_file, write_atomically, writing
from corral.core.notices import notice

_SECONDS_FOR_A_READER = 0.5  # a virus scanner or an indexer lets go sooner than this, and a spreadsheet far later


def pending_path(path: Path) -> Path:
    """Where the whole log is while its own file cannot be written. No spreadsheet takes that suffix for its own."""
    return path.with_name(f"{path.name}.pending")


def current_path(path: Path) -> Path:
    return pending if (pending := pending_path(path)).exists() else path


class LogFile:
    """A copy takes the writes that the file refuses, and replaces the file at the first write that finds it free."""

    def __init__(self, path: Path) -> None:
        self.path, self._pending = path, pending_path(path)

    @property
    def current(self) -> Path:
        """Looked up each time, since the user may rename or delete the copy."""
        return current_path(self.path)

    def append(self, data: bytes) -> None:
        self._put_back()
        with writing(self.path):
            try:
                file = self.current.open("ab")
            except PermissionError:
                self._divert(patiently(self.current.read_bytes) + data)
            else:
                with file:
                    file.write(data)

    def rewrite(self, data: bytes) -> None:
        self._put_back()
        try:
            write_atomically(self.current, data, patience=_SECONDS_FOR_A_READER)
        except FileInUseError:
            self._divert(data)

    def cut_to(self, size: int) -> None:
        with writing(self.path):
            if self.current.stat().st_size > size:
                try:
                    os.truncate(self.current, size)
                except PermissionError:
                    self._divert(patiently(self.current.read_bytes)[:size])

    def sync(self) -> int:
        """Put it on disk, and return its size."""
        self._put_back()
        with writing(self.path):
            try:
                with self.current.open("ab") as file:
                    sync_file(file)
            except PermissionError:  # it was opened elsewhere after the latest write
                self._divert(patiently(self.current.read_bytes))
            return self.current.stat().st_size

    def _divert(self, content: bytes) -> None:
        is_news = not self._pending.exists()
        write_atomically(self._pending, content)
        if is_news:
            notice(f"Another program has {self.path} open. Until it lets go, the log is in {self._pending.name}.")

    def _put_back(self) -> None:
        if self._pending.exists():
            with writing(self.path), suppress(PermissionError):
                self._pending.replace(self.path)
