"""Whether stored settings may reach the code, files, programs and servers that they name.

Making a run leaves a digest of those settings in the user's home folder. A folder from elsewhere, or one
that was edited, has no such digest, wherever it lies and whoever owns its files.
"""

import hashlib
import json
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.algorithms.registry import names_code
from corral.core.credentials import scrubbed
from corral.core.errors import InputError
from corral.core.files import data_folder
from corral.core.text import printable
from corral.nn.encoders import code_named_by
from corral.runs.config import own_settings
from corral.runs.storage.plain_values import is_plain_id, texts_in, unknown_arguments
from corral.runs.storage.stored_config import is_saved, without_credentials

# Each group has one digest. Users have these on disk, so a group's names and their order must stay as they are.
_CODE = ("env", "env_kwargs", "eval_env", "eval_env_kwargs", "wrappers", "encoder", "encoder_kwargs")
_ALGORITHM = ("algo",)
_UPLOADS = ("wandb", "wandb_kwargs")
_PARENT = ("init_from",)
_DEMONSTRATIONS = ("demonstrations",)
_CLUSTER = ("ray_address", "ray_files")  # a cluster gets the files, and what it sends back is unpickled
_OUTSIDE = _UPLOADS, _CLUSTER, _PARENT, _DEMONSTRATIONS
_EFFECTS = {
    "wandb": "logs to the W&B project",
    "wandb_kwargs": "gives W&B the arguments",
    "init_from": "starts from",
    "demonstrations": "reads the dataset",
    "ray_address": "joins the Ray cluster at",
    "ray_files": "sends Ray the files",
}
_ADVICE = "If you trust it, pass trust=True or --trust"
_MOST_SHOWN = 5
_unchecked: set[Path] = set()  # see `leave_untrusted`


def named_code(data: Mapping[str, Any]) -> list[str]:
    """The modules, files, programs and servers that these settings would run or call. A registered id is none."""
    envs = texts_in([data.get("env"), data.get("eval_env")])
    code: list[Any] = [env for env in envs if not is_plain_id(env)]
    # A game's flags can make it run anything, even where the user names the program.
    arguments = [data.get(name) for name in ("env_kwargs", "eval_env_kwargs")]
    code += [
        given["flags"] for given in arguments if isinstance(given, Mapping) and "{port}" in str(given.get("flags"))
    ]
    wrappers = data.get("wrappers") or []
    code += wrappers if isinstance(wrappers, list) else [wrappers]
    return [str(name) for name in code if is_saved(name)] + code_named_by(data.get("encoder"))


def unknown_text(data: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> list[str]:
    """The arguments whose text could name a file, an address or a program. `given` may name other envs for them."""
    settings = {**data, **(given or {})}
    env, eval_env = settings.get("env"), settings.get("eval_env")
    return [
        *unknown_arguments(data.get("env_kwargs"), env),
        *unknown_arguments(data.get("eval_env_kwargs"), env if eval_env in (None, "shared") else eval_env),
        *unknown_arguments(data.get("encoder_kwargs")),
    ]


def _marker(data: Mapping[str, Any], names: tuple[str, ...]) -> Path:
    text = json.dumps([data.get(name) for name in names], sort_keys=True, default=str)
    return data_folder() / "trusted" / hashlib.sha256(text.encode()).hexdigest()


def _texts_of_algorithm(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each setting of a user's algorithm that holds text, shaped for a digest. A policy file has only some of them."""
    settings = ({name: value} for name, value in own_settings(data).items())
    return [{"algo": setting} for setting in settings if unknown_arguments(setting)]


def remember(data: Mapping[str, Any], always: bool = False) -> None:
    """Record that this user chose these settings, so that they need no trust later.

    Args:
        data: The settings as they are stored.
        always: Record the env even if its settings are harmless, because other files of the run hold text for it.
    """
    data = without_credentials(data)  # or a guess could be tried against the digest
    groups: list[tuple[str, ...]] = [names for names in _OUTSIDE if any(map(data.get, names))]
    groups += [_ALGORITHM, _CODE] if names_code(data.get("algo")) else []
    groups += [_CODE] if always or named_code(data) or unknown_text(data) else []
    markers = [_marker(data, names) for names in groups]
    markers += [_marker(setting, _ALGORITHM) for setting in _texts_of_algorithm(data)]
    for marker in markers:
        if marker not in _unchecked:
            with suppress(OSError):  # with a read-only home, the user passes --trust
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()


def leave_untrusted(data: Mapping[str, Any], unused: Set[str]) -> None:
    """A resume carries along settings that it neither uses nor checks. `remember` must not vouch for those."""
    with suppress(TypeError):  # keys that we would never have written
        data = without_credentials(data)
        _unchecked.update(_marker(data, names) for names in (_UPLOADS, _PARENT) if unused & set(names))


def made_here(data: Mapping[str, Any], names: tuple[str, ...] = _CODE) -> bool:
    """Whether `remember` has recorded these values for that group of settings."""
    try:
        return _marker(data, names).exists()
    except (OSError, TypeError):  # no home to read, or keys that we would never have written
        return False


def code_made_here(data: Mapping[str, Any]) -> bool:
    """Whether this user chose all the code that a policy's settings and its env's recipe name."""
    return made_here(data) and (not names_code(data.get("algo")) or made_here(data, _ALGORITHM))


def check_trusted(
    stored: Mapping[str, Any], kept: Mapping[str, Any], origin: object, given: Mapping[str, Any] | None = None
) -> None:
    """Refuse settings from elsewhere that reach outside their run.

    Args:
        stored: The settings as they were read, which is how a digest knows them.
        kept: Those of them that will be used.
        origin: The folder or file, for the error.
        given: The settings that the user gives in place of the others.
    """
    if not made_here(stored):
        check_no_code(kept, origin)
        check_no_text(unknown_text(kept, given), origin)
    if names_code(kept.get("algo")) and not made_here(stored, _ALGORITHM):
        raise InputError(f"{origin} names code to run: {_listed([kept['algo']])}. {_ADVICE}.")
    check_algorithm_settings({**kept, "algo": (given or {}).get("algo", kept.get("algo"))}, origin)
    for names in _OUTSIDE:
        for name in names:
            if kept.get(name) and not made_here(stored, names):
                effect = f"{_EFFECTS[name]} {_listed([str(kept[name])])}"
                raise InputError(f"{origin} {effect}. {_ADVICE}; otherwise set {name} yourself.")


def check_algorithm_settings(data: Mapping[str, Any], origin: object) -> None:
    """Refuse someone else's text in the settings of a user's algorithm, even where the code itself is trusted."""
    foreign = (one["algo"] for one in _texts_of_algorithm(data) if not made_here(one, _ALGORITHM))
    check_no_text([text for setting in foreign for text in unknown_arguments(setting)], origin)


def check_no_code(data: Mapping[str, Any], origin: object) -> None:
    if code := named_code(data):
        raise InputError(f"{origin} names code to run: {_listed(code)}. {_ADVICE}.")


def check_no_text(texts: list[str], origin: object) -> None:
    if texts:
        raise InputError(
            f"{origin} holds text that could name a file, an address or a program: {_listed(texts)}. {_ADVICE}."
        )


def _listed(texts: list[str]) -> str:
    """On one short line, and with no escape code that could hide a part of it."""
    shown = [printable(scrubbed(text)) for text in texts[:_MOST_SHOWN]]
    more = f" and {len(texts) - _MOST_SHOWN} more" if len(texts) > _MOST_SHOWN else ""
    return ", ".join(text if len(text) <= 300 else f"{text[:300]}..." for text in shown) + more
