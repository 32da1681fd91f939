"""Carries the options of `make`, and the files that they need, to a process on another machine.

The files are laid out there under a temporary folder, each at its old absolute path, so that relative paths
between them hold. Absolute paths in the options are pointed at the copies.
"""

import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec

from corral.core.errors import InputError
from corral.core.files import expand_home
from corral.envs.adapters.known import NAME_HOOKS
from corral.envs.adapters.remote_names import PROGRAM
from corral.envs.engine.envs import Envs
from corral.envs.locate import ORIGINALS
from corral.envs.registrations import Registrations, portable
from corral.envs.resolve import is_instance, name_of
from corral.integrations.ray.user_files import Finder, absolute

_CODE = ("env", "wrappers", "encoder", "algo")  # the options that may name a user's file or class
Opener = Callable[..., Envs]  # from the options of `make`, and `default_count`


@dataclass(frozen=True)
class Parcel:
    """The options and the files, as they travel."""

    options: bytes  # pickled, since their classes can be imported only once the files are there
    files: dict[str, tuple[bytes, int]]  # content and permissions, by absolute path
    folders: frozenset[str]
    working_folder: str
    import_roots: tuple[str, ...]

    @classmethod
    def pack(cls, options: Mapping[str, Any], files: Sequence[str] | Literal[False]) -> "Parcel":
        """`files` go along besides those that are found. With False the other side reads the originals."""
        env = options["env"]
        if any(map(is_instance, env if isinstance(env, list | tuple) else [env])):
            raise InputError(f"{name_of(env)} is a live env, which cannot move to Ray. Pass a function that builds it.")
        options, finder = {**options, "env": _self_contained(env)}, Finder()
        try:
            pickled = cloudpickle.dumps((options, Registrations()))
        except Exception as error:
            raise InputError(f"The factory or arguments of {name_of(env)} cannot be sent to Ray: {error}.") from None
        if files is False:
            return cls(pickled, {}, frozenset(), str(Path.cwd()), tuple(str(absolute(path)) for path in sys.path))

        finder.add_code([options.get(name) for name in _CODE])
        finder.add_data([options.get(name) for name in ("env_kwargs", "wrappers", "encoder_kwargs")])
        for name in files:
            if not absolute(name).exists():
                raise InputError(f"ray_files names {absolute(name)}, which does not exist.")
            finder.add_path(absolute(name))
        contents = {str(file): (file.read_bytes(), file.stat().st_mode & 0o777) for file in finder.files}
        folders, roots = frozenset(map(str, finder.folders)), tuple(map(str, finder.import_roots))
        return cls(pickled, contents, folders, str(Path.cwd()), roots)

    def unpack(self, root: Path) -> dict[str, Any]:
        """The options, for this process. It moves to the copy of the working folder, and may import from it."""

        def copy_of(path: str) -> Path:
            return root.joinpath(*Path(path).parts[1:]) if self.files else Path(path)

        for folder in (self.working_folder, *self.folders) if self.files else ():
            copy_of(folder).mkdir(parents=True, exist_ok=True)
        for name, (content, permissions) in self.files.items():
            (file := copy_of(name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            file.chmod(permissions)
            ORIGINALS[file.resolve()] = Path(name)
        if copy_of(self.working_folder).is_dir():
            os.chdir(copy_of(self.working_folder))
        roots = [str(copy_of(folder)) for folder in self.import_roots]
        sys.path[:] = dict.fromkeys([*roots, *sys.path] if self.files else [*sys.path, *roots])

        def moved(value: Any) -> Any:
            if type(value) is dict:
                return {moved(key): moved(item) for key, item in value.items()}
            if type(value) in (list, tuple):
                return type(value)(map(moved, value))
            if isinstance(value, EnvSpec):
                return replace(value, kwargs=moved(value.kwargs))
            if not isinstance(value, str | Path):
                return value
            before, path, after = _around_path(str(value))
            full = os.path.normpath(Path(self.working_folder, expand_home(path)))
            is_sent = full in self.files or full in self.folders
            if not is_sent or not (before or after or path.startswith(("/", "~"))):
                return value
            return f"{before}{copy_of(full)}{after}" if isinstance(value, str) else copy_of(full)

        try:
            options, registrations = pickle.loads(self.options)
        except ImportError as error:
            raise InputError(f"{error} on the node. Install it there, or name its file in ray_files.") from None
        registrations.install()
        return moved(options) if self.files else options  # type: ignore[no-any-return]


def _around_path(text: str) -> tuple[str, str, str]:
    """Splits `exec:path` and `file.py:Name` into the path and what stands before and after it."""
    if text.startswith(PROGRAM):
        return PROGRAM, text.removeprefix(PROGRAM), ""
    place, _, member = text.rpartition(":")
    return ("", place, f":{member}") if place.endswith(".py") else ("", text, "")


def _self_contained(env: Any) -> Any:
    """The env in a form that means the same in a process with another working folder and an empty registry."""
    if isinstance(env, list | tuple):
        return list(map(_self_contained, env))
    if isinstance(env, str):
        before, path, after = _around_path(env)
        if after:
            return f"{absolute(path).resolve()}{after}"
        if before:
            return f"{before}{absolute(path)}" if "/" in path or Path(path).is_file() else env
        is_known = env.startswith("corral/") or any(hook.claims(env) for hook in NAME_HOOKS)
        env = env if is_known else gymnasium.registry.get(env, env)
    return portable(env) if isinstance(env, EnvSpec) else env
