"""Whether stored settings may run the code that they name, or send a run to the W&B project that they name.

Making a run leaves a digest of those settings in the user's home folder. A folder from elsewhere, or one
that was edited, has no such digest, wherever it lies and whoever owns its files.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.core.errors import InputError
from corral.core.files import data_folder
from corral.policy.encoders import code_named_by
from corral.runs.storage.stored_config import is_saved

_CODE = ("env", "env_kwargs", "eval_env", "eval_env_kwargs", "wrappers", "encoder", "encoder_kwargs")
_UPLOADS = ("wandb", "wandb_kwargs")
_PARENT = ("init_from",)
_CLUSTER = ("ray_address", "ray_files")  # a cluster gets the files, and what it sends back is unpickled
_IMPORTING_IDS = ("GymV21Environment", "GymV26Environment")  # Shimmy's, which import what env_kwargs names


def named_code(data: Mapping[str, Any]) -> list[str]:
    """The modules, files, programs and servers that these settings would run or call. A registered id is none."""
    envs = [env for env in (data.get("env"), data.get("eval_env")) if isinstance(env, str)]
    code = [env for env in envs if env.startswith(_IMPORTING_IDS) or (":" in env and not env.startswith("envpool:"))]
    # A game's flags can make it run anything, even where the user names the program.
    arguments = [data.get(name) for name in ("env_kwargs", "eval_env_kwargs")]
    code += [
        given["flags"] for given in arguments if isinstance(given, Mapping) and "{port}" in str(given.get("flags"))
    ]
    wrappers = data.get("wrappers") or []
    code += wrappers if isinstance(wrappers, list) else [wrappers]
    return [str(name) for name in code if is_saved(name)] + code_named_by(data.get("encoder"))


def _marker(data: Mapping[str, Any], names: tuple[str, ...]) -> Path:
    text = json.dumps([data.get(name) for name in names], sort_keys=True, default=str)
    return data_folder() / "trusted" / hashlib.sha256(text.encode()).hexdigest()


def remember(data: Mapping[str, Any]) -> None:
    for names in (_CODE, _UPLOADS, _PARENT, _CLUSTER):
        if named_code(data) if names is _CODE else data.get(names[0]):
            with suppress(OSError):  # with a read-only home, the user passes --trust
                _marker(data, names).parent.mkdir(parents=True, exist_ok=True)
                _marker(data, names).touch()


def made_here(data: Mapping[str, Any], names: tuple[str, ...] = _CODE) -> bool:
    try:
        return _marker(data, names).exists()
    except (OSError, TypeError):  # no home to read, or keys that we would never have written
        return False


def check_trusted(stored: Mapping[str, Any], kept: Mapping[str, Any], origin: Path) -> None:
    """`kept` holds the stored settings that the user has not replaced."""
    if (code := named_code(kept)) and not made_here(stored):
        raise untrusted(origin, code)
    if kept.get("wandb") and not made_here(stored, _UPLOADS):
        raise InputError(
            f"{origin} logs to the W&B project {kept['wandb']!r}. "
            "If you trust it, pass trust=True or --trust; otherwise set wandb to null."
        )
    if kept.get("ray_address") and not made_here(stored, _CLUSTER):
        raise InputError(
            f"{origin} joins the Ray cluster at {kept['ray_address']}. "
            "If you trust it, pass trust=True or --trust; otherwise set ray_address yourself."
        )
    if kept.get("init_from") and not made_here(stored, _PARENT):
        raise InputError(f"{origin} starts from {kept['init_from']}. If you trust it, pass trust=True or --trust.")


def untrusted(origin: object, code: list[str]) -> InputError:
    return InputError(f"{origin} names code to run: {', '.join(code)}. If you trust it, pass trust=True or --trust.")
