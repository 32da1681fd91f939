"""Whether stored settings may run the code that they name.

Making a run leaves a digest of those settings in the user's home folder. A folder from elsewhere, or one
that was edited, has no such digest, wherever it lies and whoever owns its files.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.core.errors import InputError
from corral.policy.encoders import code_named_by
from corral.runs.stored_config import is_saved

_DECISIVE = ("env", "env_kwargs", "eval_env", "eval_env_kwargs", "wrappers", "encoder", "encoder_kwargs")


def named_code(data: Mapping[str, Any]) -> list[str]:
    """The modules, files and programs that these settings would run. A registered id is none."""
    envs = [data.get("env"), data.get("eval_env")]
    code = [env for env in envs if isinstance(env, str) and ":" in env and not env.startswith("envpool:")]
    code += [str(wrapper) for wrapper in data.get("wrappers") or [] if is_saved(wrapper)]
    return [name for name in code if is_saved(name)] + code_named_by(data.get("encoder"))


def _marker(data: Mapping[str, Any]) -> Path:
    text = json.dumps([data.get(name) for name in _DECISIVE], sort_keys=True, default=str)
    root = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")  # noqa: PTH111
    return Path(root, "corral", "trusted", hashlib.sha256(text.encode()).hexdigest())


def remember(data: Mapping[str, Any]) -> None:
    if named_code(data):
        with suppress(OSError):  # with a read-only home, the user passes --trust
            _marker(data).parent.mkdir(parents=True, exist_ok=True)
            _marker(data).touch()


def made_here(data: Mapping[str, Any]) -> bool:
    return os.path.exists(_marker(data))  # noqa: PTH110


def untrusted(origin: object, code: list[str]) -> InputError:
    return InputError(
        f"{origin} names code to run: {', '.join(code)}. If you trust it, pass trust=True or --trust."
    )
