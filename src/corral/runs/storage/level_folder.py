"""The names and the format of a run's `levels` folder, which `corral evolve` writes and reports read."""

from pathlib import Path
from typing import Any

import yaml

from corral.core.files import write_atomically
from corral.core.yaml_files import read_yaml, without_version
from corral.runs.storage.log_file import pending_path

VERSION = 2  # version 1 lacks some settings, and its checkpoints hold one round for all envs


class LevelFolder:
    def __init__(self, run: Path) -> None:
        self.path = run / "levels"
        self.settings = self.path / "curriculum.yaml"
        self.kept = self.path / "kept.jsonl"
        self.unseen = self.path / "unseen.jsonl"
        self.scores = self.path / "scores.jsonl"
        self.files = self.settings, self.kept, self.unseen, self.scores, *map(pending_path, (self.kept, self.scores))
        self.pictures = self.path / "pictures"

    def exists(self) -> bool:
        return self.settings.is_file()

    def picture(self, level_id: int) -> Path:
        return self.pictures / f"{level_id:d}.png"

    def read_settings(self) -> dict[str, Any]:
        return without_version(read_yaml(self.settings), self.settings, "levels", VERSION)

    def write_settings(self, settings: dict[str, Any]) -> None:
        write_atomically(
            self.settings, yaml.safe_dump({"levels_version": VERSION, **settings}, sort_keys=False).encode()
        )
