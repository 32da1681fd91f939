"""Reads the names of dm_env_rpc envs: `rpc://host:port` for a server, and `exec:path` for a game to start."""

import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.core.errors import InputError, suggestion
from corral.core.files import expand_home

TILE_GAME = "unity-tiles"  # a value of the option `profile`
_SERVER, PROGRAM = "rpc://", "exec:"
_DEFAULT_GAMES = 4


def is_server(env: Any) -> bool:
    return isinstance(env, str) and env.startswith(_SERVER)


def is_program(env: Any) -> bool:
    return isinstance(env, str) and env.startswith(PROGRAM)


def is_remote(env: Any) -> bool:
    return is_server(env) or is_program(env)


def asks_for_tile_game(env_kwargs: Mapping[str, Any]) -> bool:
    """Whether a remote env's options show, before it is opened, that it is the Unity tile game."""
    profile, join = str(env_kwargs.get("profile", "auto")).strip().lower(), env_kwargs.get("join")
    has_cells = isinstance(join, Mapping) and "agent_pos_space" in join
    return profile == TILE_GAME or (profile == "auto" and (env_kwargs.get("level") is not None or has_cells))


def default_count(env: Any, usual: int) -> int:
    """How many envs to open where the user has not said. A server may hold one world, and a game is heavy."""
    return 1 if is_server(env) else min(usual, _DEFAULT_GAMES) if is_program(env) else usual


def address_of(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-fA-F:.]+)\]):([0-9]{1,5})/?", name.removeprefix(_SERVER).strip())
    if not match or not 0 < int(match[3]) < 2**16:
        raise InputError(f"{name!r} should name a host and a port, as in rpc://localhost:30051.")
    return match[1] or match[2], int(match[3])


def anchor_program(name: str) -> str:
    """The name with an absolute path. Symbolic links are kept, since a program may look for its data beside one."""
    text = name.removeprefix(PROGRAM)
    path = expand_home(text)
    if "/" not in text and not path.is_file():
        # A virtual environment's commands lie beside its Python, also when it is not active.
        path = Path(shutil.which(text) or shutil.which(text, path=Path(sys.executable).parent) or text)
    return f"{PROGRAM}{path.absolute()}"


def program_of(name: str) -> Path:
    """The program that an `exec:` name stands for: a file, or else a command on the PATH."""
    path = Path(anchor_program(name).removeprefix(PROGRAM))
    if path.is_dir():
        raise InputError(f"{name} names a folder. Name the program itself, as in exec:build/Game.x86_64.")
    if not path.exists():
        hint = " Its arguments belong in flags." if " " in name else ""
        raise InputError(f"There is no program {path}.{hint or suggestion(path.name, _names_beside(path))}")
    return path


def _names_beside(path: Path) -> list[str]:
    return [other.name for other in path.parent.glob("*")]
