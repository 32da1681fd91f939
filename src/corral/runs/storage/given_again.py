"""Puts the credentials that the user gives again into the places where a stored run lacks them."""

import os
import re
from collections.abc import Mapping
from typing import Any

from corral.core.credentials import Hidden, markers_in, revealed
from corral.core.errors import InputError
from corral.core.processes.system import quote
from corral.core.text import printable

Place = tuple[Any, ...]  # the keys and indices that lead from the settings to a credential
_TUPLE = "<tuple>"


class AddedArguments(dict[str, Any]):
    """`env_kwargs` for a resume that add to the stored ones, where a plain dict replaces them."""


def _dotted(place: Place) -> str:
    return ".".join(str(key) for key in place if key != _TUPLE)


def _find(name: str, places: list[Place]) -> Place | None:
    """A name is that of an env's argument, or else the end of only one credential's dotted path."""
    exact = [place for place in places if _dotted(place) in (f"env_kwargs.{name}", name)]
    found = exact or [place for place in places if _dotted(place).endswith(f".{name}")]
    return found[0] if len(found) == 1 else None


def _assignments(name: str, value: Any, places: list[Place]) -> dict[Place, Any] | None:
    """None unless the value is a credential, or a mapping of nothing else."""
    if place := _find(name, places):
        return {place: value}
    if not (isinstance(value, Mapping) and value):
        return None
    parts = [_assignments(f"{name}.{key}", item, places) for key, item in value.items()]
    return {place: item for part in parts for place, item in (part or {}).items()} if all(parts) else None


def _replaced(data: Any, place: Place, value: Any) -> Any:
    key, *rest = place
    copy: Any = dict(data) if isinstance(data, Mapping) else list(data)
    if rest:
        copy[key] = _replaced(data[key], tuple(rest), value)
    else:
        marker = Hidden(data[key])
        marker.value = list(value) if key == _TUPLE and isinstance(value, tuple) else value
        copy[key] = marker
    return tuple(copy) if isinstance(data, tuple) else copy


def give_again(settings: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings with those credentials behind their markers, and the rest of `given`.

    Args:
        settings: Stored settings, with a marker for each credential.
        given: Values by name, as from `--env-arg`. A dotted name reaches into a mapping, a wrapper or another setting.
    """
    filled, rest, places = dict(settings), {}, [place for place, _ in markers_in(settings)]
    for name, value in given.items():
        assignments = _assignments(str(name), value, places)
        if assignments is None:
            rest[name] = value
        for place, credential in (assignments or {}).items():
            filled = _replaced(filled, place, credential)
    return filled, rest


def from_environment(arguments: dict[str, Any], prefix: str, origin: object) -> dict[str, Any]:
    """The arguments with each missing credential from the environment variable of its name, after `prefix`."""
    for place, _ in list(markers_in(arguments)):
        variable = prefix + re.sub(r"\W", "_", _dotted(place), flags=re.ASCII).upper()
        if variable not in os.environ:
            raise InputError(f"Credentials are not stored, and {origin} needs one. Set the variable {variable}.")
        arguments = _replaced(arguments, place, os.environ[variable])
    return dict(revealed(arguments))


def _names(settings: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """For each marker in `wanted`, the shortest name that finds it among those of `settings`."""
    places, names = [place for place, _ in markers_in(settings)], []
    for place, _ in markers_in(wanted):
        if place[0] != "wandb_kwargs":  # W&B would only show them
            parts = _dotted(place).split(".")
            endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
            fitting = (name for name in endings if not name[:1].isdigit() and _find(name, places) == place)
            names.append(printable(next(fitting, _dotted(place))))
    return names


def _flags(names: list[str]) -> str:
    return "".join(f" --env-arg {quote(name)}=..." for name in names)


def flags_for(settings: Mapping[str, Any]) -> str:
    """What a suggested command needs to give these settings their credentials, with a leading space."""
    return _flags(_names(settings, settings))


def check_given(settings: Mapping[str, Any]) -> None:
    if names := _names(settings, revealed(dict(settings))):
        raise InputError(
            f"Credentials are not stored, so give {', '.join(names)} again. Add{_flags(names)} to the command, "
            "or from Python pass them as env_kwargs. The other arguments stay as they are."
        )
