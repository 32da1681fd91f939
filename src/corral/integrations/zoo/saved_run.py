"""What the zoo leaves out of the `config.yml` that it saves with a model: the algorithm, the env and the flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corral.core.errors import InputError
from corral.core.yaml_files import read_yaml

_PLAIN_ID = re.compile(r"(\w[\w-]*/)?\w[\w.-]*-v\d+")  # with no module before it, so it imports nothing


@dataclass(frozen=True)
class ZooRun:
    algo: str = ""
    env: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    n_timesteps: int = -1

    def apply_flags(self, entry: dict[str, Any], given: Mapping[str, Any], path: Path) -> None:
        """Add the zoo's `--env-kwargs` and `--n-timesteps` to the entry. `given` are the user's env arguments."""
        if self.n_timesteps > 0:
            entry["n_timesteps"] = self.n_timesteps
        if not self.env_kwargs or "env_kwargs" in entry:  # the zoo has then saved the flag there too
            return
        entry["env_kwargs"] = {name: value for name, value in self.env_kwargs.items() if name not in given}
        for name, value in entry["env_kwargs"].items():
            # Text could name a file or a program, and the user has chosen only config.yml to be read.
            if not _is_numeric(value):
                raise InputError(
                    f"{path.with_name('args.yml')} says that this model's env was given {name!r:.60}={value!r:.80}. "
                    "Pass a value for it with --env-arg."
                )


def read_zoo_run(path: Path, algorithms: list[str]) -> ZooRun:
    """From the `args.yml` beside `path`, or else from its folders, which are `ALGO/ENV_1/ENV` or `ALGO-ENV`."""
    if path.name.lower() != "config.yml":
        return ZooRun()
    if not (beside := path.with_name("args.yml")).is_file():
        folders = [folder.name for folder in path.absolute().parents][:3]
        prefix, _, rest = folders[0].partition("-")
        if prefix in algorithms:
            return ZooRun(prefix, _plain_id(rest))
        return ZooRun(folders[-1] if folders[-1] in algorithms else "", _plain_id(folders[0]))
    arguments = read_yaml(beside)
    if not isinstance(arguments, dict):
        raise InputError(f"{beside} should hold the zoo's arguments, such as algo and env.")
    kwargs, steps = arguments.get("env_kwargs"), arguments.get("n_timesteps")
    return ZooRun(
        str(arguments.get("algo", "")),
        _plain_id(arguments.get("env")),
        kwargs if isinstance(kwargs, dict) else {},
        steps if isinstance(steps, int) else -1,
    )


def _plain_id(name: Any) -> str | None:
    return name if isinstance(name, str) and _PLAIN_ID.fullmatch(name) else None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | None)
