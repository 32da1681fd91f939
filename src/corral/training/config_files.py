"""Reads the file behind `--config`: Corral's own YAML, or an RL Zoo file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.algorithms.registry import DEFAULT_ALGORITHM
from corral.core.credentials import revealed
from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.yaml_files import read_yaml
from corral.integrations.zoo.files import is_entry, zoo_settings
from corral.runs.config import Config, own_settings
from corral.runs.config_keys import tidy_name, with_tidy_names
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.given_again import give_again
from corral.runs.storage.plain_values import unknown_arguments
from corral.runs.storage.stored_config import check_saved, settings_in, without_arguments
from corral.runs.storage.trust import check_no_text, check_trusted


def read_config_file(
    path: str | Path,
    env: str | None = None,
    algo: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Read settings for `Trainer` from a file.

    Args:
        path: Corral's own YAML, a run folder or an RL Zoo file.
        env: The env to use in place of the file's. In a zoo file it selects the entry.
        algo: The algorithm to use in place of the file's. For a zoo file, the one that it is for.
        env_kwargs: Arguments for the env, including any credentials that a run's config lacks.
        trust: Accept the code, files and addresses that someone else's run names.
    """
    return read_with_arguments(path, env, algo, env_kwargs or {}, trust)[0]


def read_with_arguments(
    path: str | Path, env: str | None, algo: str | None, env_kwargs: Mapping[str, Any], trust: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, and those of `env_kwargs` that were not credentials which the file lacked."""
    path = Path(path).expanduser()
    if path.suffix.lower() == ".py":
        raise InputError(f"{path} is Python, which Corral does not run for settings. Write them as YAML.")
    folder = RunFolder(path if path.is_dir() else path.parent)
    traces = folder.policy, folder.best, folder.checkpoints, folder.progress, folder.monitor
    is_of_run = path.is_dir() or (path.name == folder.config.name and any(trace.exists() for trace in traces))
    path = path / folder.config.name if path.is_dir() else path
    data = read_yaml(path)
    if isinstance(data, dict) and not is_of_run:
        if is_entry(data):  # copied out of a zoo file
            data = {"default": data}
        if any(is_entry(value) and tidy_name(key) not in Config.model_fields for key, value in data.items()):
            return zoo_settings(data, path, env, algo, env_kwargs), dict(env_kwargs)
    settings = settings_in(with_tidy_names(data, path) if isinstance(data, dict) else data, path)
    search = path.parent.parent if path.parent.name == "front" else path.parent
    is_result = path.name in ("best.yaml", "winner.yaml") or path.match("front/trial-*.yaml")
    is_of_search = is_result and (search / "search.yaml").exists()
    filled, rest = give_again(settings, env_kwargs)
    replaced = {name: value for name, value in (("env", env), ("algo", algo)) if value}
    if (is_of_run or is_of_search) and not trust:
        kept = without_arguments(settings, rest) | dict.fromkeys(replaced)
        check_trusted(settings, kept, folder.path, replaced)
        _check_only_settings(settings, folder.path)
    if is_of_run and folder.levels.exists():
        notice(f"{path} lacks that run's curriculum and ranges. They are in {folder.levels.path}, for corral evolve.")
    filled |= replaced
    if "config_version" in data:  # Corral wrote it, as for a search of the default algorithm, which `auto` would undo
        filled.setdefault("algo", DEFAULT_ALGORITHM)
    if isinstance(filled.get("env_kwargs"), dict):  # those that they replace were not checked
        filled["env_kwargs"] = filled["env_kwargs"] | rest
    check_saved(filled)
    return revealed(filled), rest


def _check_only_settings(stored: Mapping[str, Any], origin: Path) -> None:
    """A run stores only settings. Other names would reach `Trainer` or `Evolver` as arguments, such as `out`."""
    known = *Config.model_fields, *own_settings(stored), "curriculum"
    others = {name: value for name, value in stored.items() if name not in known}
    switches = {name: "true" for name in ("trust", "move_old") if others.get(name)}
    check_no_text(unknown_arguments(others | switches), origin)
