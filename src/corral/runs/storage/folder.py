"""A run folder: its file names, and the lock that keeps a second trainer out."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from corral.core.credentials import scrubbed
from corral.core.errors import InputError
from corral.core.files import PARTIAL_SUFFIX, remove_file, write_atomically, writing
from corral.core.yaml_files import read_yaml
from corral.runs.storage.checkpoints import REPLAY_FOLDER
from corral.runs.storage.level_folder import LevelFolder
from corral.runs.storage.log_file import pending_path
from corral.runs.storage.stored_config import settings_in, to_yaml


class OccupiedError(InputError):
    """The folder holds a run. The message has advice for Python, which the command replaces with its own."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.policy = self.path / "policy.safetensors"
        self.best = self.path / "best.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.replay = self.checkpoints / REPLAY_FOLDER
        self.monitor = self.path / "monitor.csv"
        self.progress = self.path / "progress.csv"
        self.pending_logs = pending_path(self.monitor), pending_path(self.progress)
        self.videos = self.path / "videos"
        self.report = self.path / "report.html"
        self.verdict = self.path / "verdict.json"
        self.provenance = self.path / "provenance.json"
        self.seeds = self.path / "seeds.yaml"  # in the folder of a group of runs
        self.levels = LevelFolder(self.path)
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False, thread_local=False)

    @property
    def main_files(self) -> tuple[Path, ...]:
        logs = self.monitor, self.progress, *self.pending_logs
        return self.report, *logs, self.best, self.policy, self.checkpoints, self.config

    def holds_a_run(self) -> bool:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and a run needs a folder.")
        return any(path.exists() for path in (*self.main_files, self.seeds, *self.levels.files))

    def check_vacant(self) -> None:
        if self.holds_a_run():
            raise InputError(
                f"{self.path} already holds a run. Continue it with corral resume, or choose another folder."
            )

    def written_in_place(self) -> list[Path]:
        """The files that a trainer appends to or truncates, so that it would follow a link. It replaces the others."""
        events = self.path.glob("events.out.tfevents.*")
        named = self.path / "wandb", self.path / ".lock", *self.pending_logs
        return [self.monitor, self.progress, self.checkpoints, self.replay, self.videos, *named, *events]

    def check_no_links(self, *paths: Path, advice: str = "If you trust it, pass trust=True or --trust.") -> None:
        """In a folder from elsewhere, a link may lead to any file of this user's."""
        for path in paths:
            if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.path)):
                raise InputError(f"{path} is a link that leaves the run folder. {advice}")

    def lock(self) -> None:
        """Keep other trainers out. The system releases the lock when the process ends, even if it is killed."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise InputError(f"Another trainer is using {self.path}.") from None
        for folder in (self.path, self.checkpoints, self.replay):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                remove_file(leftover)

    def unlock(self) -> None:
        self._lock.release()

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is no run folder: it has no config.yaml.")
        return settings_in(read_yaml(self.config), self.config)

    def write_config(self, data: dict[str, Any]) -> None:
        write_atomically(self.config, to_yaml(data).encode())


@contextmanager
def unused_folder(env: str, parent: Path = Path("runs")) -> Iterator[Path]:
    """runs/CartPole-v1, then runs/CartPole-v1-2 and so on.

    It is made at once, so that commands started together get one each, and removed if it stays empty.
    """
    name = re.sub(r"[^\w.-]+", "-", re.split(r"[:/\\]", scrubbed(env))[-1]).strip(".-")[:100] or "run"
    had_parent = parent.exists()
    with writing(parent):
        for number in itertools.count(1):
            path = parent / (f"{name}-{number}" if number > 1 else name)
            parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
    try:
        yield path
    finally:
        with suppress(OSError):
            path.rmdir()
            if not had_parent:
                parent.rmdir()
