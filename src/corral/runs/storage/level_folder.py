"""The names and the format of a run's `levels` folder, which `corral evolve` writes and reports read."""

from pathlib import Path
from typing import Any

import yaml

from corral.core.errors import InputError
from corral.core.files import write_atomically
from corral.core.yaml_files import read_yaml

VERSION = 1
_VERSION_KEY = "levels_version"


class LevelFolder:
    def __init__(self, run: Path) -> None:
        self.path = run / "levels"
        self.settings = self.path / "curriculum.yaml"
        self.kept = self.path / "kept.jsonl"
        self.unseen = self.path / "unseen.jsonl"
        self.scores = self.path / "scores.jsonl"
        self.files = self.settings, self.kept, self.unseen, self.scores
        self.pictures = self.path / "pictures"

    def exists(self) -> bool:
        return self.settings.is_file()

    def picture(self, level_id: int) -> Path:
        return self.pictures / f"{level_id:d}.png"

    def read_settings(self) -> dict[str, Any]:
        data = read_yaml(self.settings)
        if not isinstance(data, dict):
            raise InputError(f"{self.settings} should hold settings, one `name: value` on each line.")
        if (version := data.pop(_VERSION_KEY, VERSION)) != VERSION:
            raise InputError(f"{self.path} has format {version}, and this Corral reads up to {VERSION}.")
        return {str(name): value for name, value in data.items()}

    def write_settings(self, settings: dict[str, Any]) -> None:
        write_atomically(self.settings, yaml.safe_dump({_VERSION_KEY: VERSION, **settings}, sort_keys=False).encode())
