"""The folder of `corral train --seeds`: a run folder for each seed, and `seeds.yaml`, from which any of them starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from corral.core.errors import InputError
from corral.core.files import write_atomically
from corral.core.settings import Settings
from corral.core.yaml_files import format_yaml, read_yaml, without_version
from corral.runs.storage import trust
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.stored_config import markers_only, without_credentials

VERSION = 1
MAX_SEEDS = 1000


class SeedPlan(Settings):
    first_seed: int = Field(ge=0)
    seeds: int = Field(ge=1, le=MAX_SEEDS)
    settings: dict[str, Any]
    """Only those that the user gave, as in a config file."""
    curriculum: dict[str, Any] | None = None
    """Likewise, where the seeds evolve their levels."""

    @classmethod
    def read(cls, folder: RunFolder) -> "SeedPlan":
        data = without_version(read_yaml(folder.seeds), folder.seeds, "seeds", VERSION)
        try:
            return cls.parse(data)
        except InputError as error:
            raise InputError(f"{folder.seeds}: {error}") from None

    def write(self, folder: RunFolder) -> None:
        settings = without_credentials(self.settings)
        trust.remember(settings, always=bool(self.curriculum and self.curriculum.get("unseen")))
        data = {"seeds_version": VERSION, **SeedPlan.values_in(self), "settings": markers_only(settings)}
        write_atomically(folder.seeds, format_yaml(data).encode())

    def with_settings(self, settings: Mapping[str, Any]) -> "SeedPlan":
        return self.model_copy(update={"settings": dict(settings)})

    def runs_in(self, folder: RunFolder) -> dict[int, RunFolder]:
        seeds = range(self.first_seed, self.first_seed + self.seeds)
        return {seed: RunFolder(folder.path / f"seed-{seed}") for seed in seeds}


def is_group(path: str | Path) -> bool:
    return RunFolder(path).seeds.is_file()
