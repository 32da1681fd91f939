"""A config as plain data, for `config.yaml` and for a policy's recipe: the settings that build its env."""

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from corral.algorithms.registry import stored_name
from corral.core.credentials import Hidden, hidden, is_marker, revealed
from corral.core.errors import InputError
from corral.core.files import expand_home
from corral.core.yaml_files import format_yaml, without_version
from corral.envs.adapters.remote_names import anchor_program, is_program
from corral.nn.encoders import named
from corral.runs.config import Config, own_settings
from corral.runs.storage.given_again import check_given

VERSION = 2
_UNSAVED = "<not saved: "
# The names of objects that could stand for any env. The last three are the wrappers that `gymnasium.make` adds.
_ANONYMOUS = ("<lambda>", "partial", "EnvSpec", "Envs", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker")
_MAX_TEXT = 30_000
_TUPLE = "<tuple>"  # the one key of a mapping that stands for a tuple, on which some envs and wrappers insist
TRAINING_RECIPE = ("env", "env_kwargs", "wrappers", "source_autoreset", "vector_entry_point")
# What a policy file keeps, so that its env can be rebuilt as it was in training.
RECIPE = (*TRAINING_RECIPE, "eval_env", "eval_env_kwargs")
_MAY_HOLD_CREDENTIALS = (*RECIPE, "encoder_kwargs", "wandb_kwargs", "ray_address")


def _absolute_env(env: Any) -> Any:
    """`file.py:Factory` or `exec:path` with an absolute path, so that it opens from any folder."""
    if is_program(env):
        return anchor_program(env)
    if isinstance(env, str) and ".py:" in env:
        file, _, name = env.rpartition(":")
        return f"{Path(file).expanduser().resolve()}:{name}"
    return env


def _is_relative_file(text: str) -> bool:
    try:
        path = Path(text)
        return not path.is_absolute() and bool(path.suffix or len(path.parts) > 1) and path.exists()
    except (OSError, ValueError):
        return False


def _plain(value: Any, paths: bool = False, tuples: bool = False) -> Any:
    """JSON data. Whatever has no such form becomes a marker, which `check_saved` refuses later."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item, paths, tuples) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, paths, tuples) for item in value]
        return {_TUPLE: items} if tuples and isinstance(value, tuple) else items
    if isinstance(value, np.generic | Path):
        value = str(value) if isinstance(value, Path) else value.item()
    if type(value) is str and paths and _is_relative_file(value):
        return str(Path(value).resolve())
    if value is None or type(value) in (bool, int, float, str):
        return value
    return f"{_UNSAVED}{getattr(value, '__name__', type(value).__name__)}>"


def with_tuples(value: Any) -> Any:
    """Stored arguments with their tuples again. Whatever holds none stays the same object."""
    if type(value) not in (dict, list):
        return value
    before = list(value.values()) if isinstance(value, dict) else value
    after = [with_tuples(item) for item in before]
    if isinstance(value, dict) and list(value) == [_TUPLE] and isinstance(after[0], list):
        return tuple(after[0])
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    return dict(zip(value, after, strict=True)) if isinstance(value, dict) else after


def _code(value: Any, separator: str) -> Any:
    """A class or function by its import path, where another process could follow that."""
    module, name = getattr(value, "__module__", "__main__"), getattr(value, "__qualname__", "")
    if name and module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}{separator}{name}"
    return _plain(_absolute_env(value))


def _wrapper_as_data(wrapper: Any) -> Any:
    if not (isinstance(wrapper, Mapping) and len(wrapper) == 1):
        return _code(wrapper, ".")
    ((target, arguments),) = wrapper.items()
    name = _code(target, ".")
    return {name: _plain(arguments, tuples=True)} if is_saved(name) else name


def env_as_data(env: Any) -> Any:
    return [_code(one, ":") for one in env] if isinstance(env, list | tuple) else _code(env, ":")


def without_credentials(data: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with a marker for each credential. `revealed` gives them back, in this process only."""
    result = {name: hidden(value) if name in _MAY_HOLD_CREDENTIALS else value for name, value in data.items()}
    result |= {name: hidden(value, name) for name, value in own_settings(data).items()}
    if isinstance(wrappers := data.get("wrappers"), list | tuple):  # a wrapper's name is no argument's name
        result["wrappers"] = [
            {name: hidden(arguments) for name, arguments in one.items()} if isinstance(one, Mapping) else one
            for one in wrappers
        ]
    return result


def own_settings_as_data(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a user's algorithm as JSON data. Its pydantic model gives them their types again."""

    def as_data(value: Any) -> Any:
        if isinstance(value, BaseModel | Mapping):
            return {key: as_data(item) for key, item in dict(value).items()}
        if isinstance(value, list | tuple | set | frozenset):
            return list(map(as_data, value))
        return value.value if isinstance(value, Enum) else value

    return {name: _plain(as_data(value), paths=True) for name, value in own_settings(values).items()}


def to_data(config: Config, with_unused: bool = False) -> dict[str, Any]:
    """A complete config as JSON data, with markers in place of credentials and of other Python objects.

    `with_unused` keeps the settings of other algorithms, one of which `algo=auto` may yet choose.
    """
    unused = set() if with_unused else config.of_other_algorithms()
    data = {name: _plain(value, paths=name == "init_from") for name, value in config if name not in unused}
    data |= own_settings_as_data(dict(config))
    data["demonstrations"] = config.demonstrations and str(expand_home(config.demonstrations).resolve())
    data["env"], data["eval_env"] = env_as_data(config.env), env_as_data(config.eval_env)
    for name in ("env_kwargs", "eval_env_kwargs"):
        arguments = _plain(getattr(config, name), paths=True, tuples=True)
        data[name] = {  # the file must stay within the limits of its reader
            key: item if len(repr(item)) < _MAX_TEXT else f"{_UNSAVED}too large>" for key, item in arguments.items()
        }
    data["wrappers"] = [_wrapper_as_data(wrapper) for wrapper in config.wrappers]
    data["algo"], data["encoder"] = stored_name(config.algo), _plain(named(config.encoder))
    data["source_autoreset"] = getattr(config.source_autoreset, "value", config.source_autoreset)
    return without_credentials(data)


def to_yaml(data: Mapping[str, Any]) -> str:
    return format_yaml({"config_version": VERSION, **markers_only(data)})


def markers_only(value: Any) -> Any:
    """With each `Hidden` as the plain text of its marker, since YAML takes no subclass of `str`."""
    if isinstance(value, Mapping):
        return {key: markers_only(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(markers_only, value))
    return str(value) if isinstance(value, Hidden) else value


def settings_in(data: Any, origin: Path) -> dict[str, Any]:
    """The settings of a config file that has been read."""
    return without_version(data, origin, "config", VERSION)


def without_arguments(data: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The settings, less those `env_kwargs` that the user gives anew."""
    if not isinstance(arguments := data.get("env_kwargs"), dict):
        return dict(data)
    return {**data, "env_kwargs": {name: value for name, value in arguments.items() if name not in names}}


def is_saved(value: Any) -> bool:
    """Whether it holds no Python object that a file cannot. A credential's marker is no such object."""
    if isinstance(value, dict | list | tuple):
        return all(map(is_saved, value.values() if isinstance(value, dict) else value))
    return not (isinstance(value, str) and value.startswith(_UNSAVED)) or is_marker(value)


def same_recipe(first: Mapping[str, Any], second: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Whether those settings could name the same env. Python objects are known only by their names."""
    first, second = without_credentials(first), without_credentials(second)
    return all(_may_be_same(first.get(name), second.get(name)) for name in names)


def _may_be_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_may_be_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_may_be_same, one, other))
    if any(isinstance(value, str) and not is_saved(value) for value in (one, other)):
        names = _object_name(one), _object_name(other)
        return None in names or names[0] == names[1]
    return bool(one == other) or repr(one) == repr(other)  # the second is for NaN


def _object_name(value: Any) -> str | None:
    """The name of a class or function, from its import path or its marker. None if it says nothing about the env."""
    if not isinstance(value, str):
        return None
    name = re.split("[:.]", value.removeprefix(_UNSAVED).removesuffix(">"))[-1]
    return None if name in _ANONYMOUS else name


def check_saved(data: Mapping[str, Any]) -> None:
    """Refuse settings that lack a Python object or a credential."""
    check_given(data)
    for name, value in revealed(dict(data)).items():
        if not is_saved(value):
            raise InputError(
                f"The run's {name} was a Python object that no file can hold: {value}. Pass {name}= again, from Python."
            )
