"""Finds what a name stands for: an object in a module or a file, or an entry in Gymnasium's registry."""

import difflib
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import re
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from corral.core.errors import CorralError, InputError, suggestion
from corral.envs.engine.faults import fault_from
from corral.envs.multi_agent.petting_zoo import factory_in, find_factory

_importing: set[tuple[int, str]] = set()  # the imports under way, as (thread id, module or file)
# The original path of each file that was sent from another machine, so that its classes keep their names.
ORIGINALS: dict[Path, Path] = {}
_loaded: dict[str, tuple[Path, bytes]] = {}  # each file that `_load_file` has run, and its text then, by module


def locate_env(name: str) -> Any:
    """The `EnvSpec`, factory or live env for a Gymnasium id, `module:Id`, `module:Name` or `file.py:Name`."""
    place, _, member = name.rpartition(":")
    if not place:
        if name.endswith(".py"):
            raise InputError(f"Say which class or function of {name} builds the env: {name}:MyEnv.")
        return _find_id(name, None)
    module = load_module(place)
    is_path = all(part.isidentifier() for part in member.split("."))
    if is_path and (hasattr(module, member.partition(".")[0]) or not _versions(member)):
        found = find_factory(member) if not hasattr(module, member.partition(".")[0]) else None
        found = found or _member(module, place, member)
        return (factory_in(found) or found) if isinstance(found, ModuleType) else found
    return _find_id(member, place)


def _find_id(name: str, place: str | None) -> Any:
    """In Gymnasium's registry, or else in PettingZoo's."""
    return (None if name in gymnasium.registry else find_factory(name)) or _find_spec(name, place)


def locate_object(path: str) -> Any:
    """The object that `package.module.Name`, `package.module:Name` or `file.py:Name` names."""
    place, _, member = path.rpartition(":" if ":" in path else ".")
    if not place:
        raise InputError(f"{path!r} needs its module, as in gymnasium.wrappers.{path}.")
    return _member(load_module(place), place, member)


def anchor(name: str) -> str:
    """The same name with an absolute path, so that it means the same in any working folder."""
    place, _, member = name.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{member}" if place.endswith(".py") else name


def load_module(place: str) -> ModuleType:
    """Import a module by its dotted name, or a `.py` file by its path."""
    if (entry := (threading.get_ident(), place)) in _importing:  # each worker would start more workers
        raise InputError(
            f"{place} names itself as an env, so it is imported and runs again. "
            'Pass the class or function itself, or add `if __name__ == "__main__":`.'
        )
    _importing.add(entry)
    try:
        return _load_file(Path(place).expanduser().resolve()) if place.endswith(".py") else _import(place)
    except CorralError:
        raise
    except BaseException as error:  # also sys.exit, as from argparse
        raise fault_from(error, place, range(0), "its import") from error
    finally:
        _importing.remove(entry)


def _import(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is neither a module nor a .py file.")
    # The command, unlike `python`, does not look in the working folder by itself.
    top, here = name.partition(".")[0], Path.cwd()
    if str(here) not in sys.path and ((here / top).is_dir() or (here / f"{top}.py").is_file()):
        sys.path.append(str(here))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"There is no module {error.name!r}. Is it installed?") from None


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        hint = suggestion(path.name, (other.name for other in path.parent.glob("*.py")))
        raise InputError(f"There is no file {path}.{hint}")
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(ORIGINALS.get(path, path))).hexdigest()[:8]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:  # so that it can import its neighbours
            sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        source = path.read_bytes()
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Python's cache of compiled files misses an edit that keeps the size and falls in the same second.
            exec(compile(source, path, "exec", dont_inherit=True), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
        _loaded[name] = path, source
    return sys.modules[name]


def forget_edited_files() -> None:
    """A `file.py:Name` that was edited loads anew from now on, as it would in a new worker."""
    for name, (path, source) in list(_loaded.items()):
        with suppress(OSError, KeyError):
            if path.read_bytes() != source:
                del _loaded[name], sys.modules[name]


def _member(module: ModuleType, place: str, member: str) -> Any:
    try:
        return functools.reduce(getattr, member.split("."), module)
    except AttributeError:
        raise InputError(f"{place} has no {member!r}.{suggestion(member, dir(module))}") from None


def _versions(name: str) -> list[EnvSpec]:
    specs = [spec for key, spec in gymnasium.registry.items() if key.rpartition("-v")[0] == name]
    return sorted(specs, key=lambda spec: spec.version or 0)


def _load_plugins(name: str, place: str | None) -> None:
    """Some packages, such as MinAtar, register their ids only in a plugin, which Gymnasium 1 does not load."""
    package = place.partition(".")[0] if place else re.split("[/-]", name)[0].lower()
    for plugin in importlib.metadata.entry_points(group="gymnasium.envs"):
        if plugin.module.partition(".")[0] == package:
            with warnings.catch_warnings(action="ignore"):  # about ids that its import has registered already
                if callable(register := plugin.load()):
                    register()


def _find_spec(name: str, place: str | None) -> EnvSpec:
    if name not in gymnasium.registry and not _versions(name):
        _load_plugins(name, place)
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    if versions := _versions(name):
        return versions[-1]
    if others := _versions(name.rpartition("-v")[0]):
        hint = f" Did you mean {others[-1].id!r}?"
    else:  # ids are compared without namespace and version, which would make any two short names look alike
        own_last = sorted(gymnasium.registry, key=lambda key: key.rpartition("/")[0] == name.rpartition("/")[0])
        ids = {_bare(key): key for key in own_last}
        near = difflib.get_close_matches(_bare(name), ids, 1, cutoff=0.7)
        hint = f" Did you mean {ids[near[0]]!r}?" if near else ""
    hint = hint or f" If a package registers it, write package:{name}. Atari ids look like ALE/Pong-v5."
    raise InputError(f"There is no env {name!r}.{hint}")


def _bare(env_id: str) -> str:
    return re.sub(r"^.*/|-v\d+$", "", env_id.lower())
