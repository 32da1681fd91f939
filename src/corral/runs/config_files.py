"""Reads the file behind `--config`."""

from pathlib import Path
from typing import Any

from corral.core.yaml_files import read_yaml
from corral.runs.stored_config import check_saved, without_version


def read_config_file(path: Path, env: str | None, algo: str | None) -> dict[str, Any]:
    """Settings for `Trainer`. `env` and `algo` are the ones named on the command line, if any."""
    settings = without_version(read_yaml(path), path)
    if env is not None:
        settings.pop("env", None)
    check_saved(settings)
    return settings
