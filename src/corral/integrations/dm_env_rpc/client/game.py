"""One game process: its port, its log, and its end however this process ends."""

import contextlib
import errno
import os
import socket
import time
import weakref
from pathlib import Path

from corral.core.errors import InputError, how_it_ended
from corral.core.files import data_folder, expand_home, writing
from corral.core.processes.children import ChildProcess, start_process
from corral.core.processes.system import split_words
from corral.envs.adapters.remote_names import TILE_GAME
from corral.integrations.dm_env_rpc.client.options import RemoteOptions

HOST = "127.0.0.1"
_FLAGS = "--Port {port} --TimeScale {time_scale}"
_TILE_GAME_FLAGS = f"{_FLAGS} -force-gfx-direct -noaudio"
_GRACE_SECONDS = 1.0
_KEPT_LOGS = 200


class GameProcess:
    def __init__(self, program: Path, options: RemoteOptions) -> None:
        with contextlib.ExitStack() as resources:
            self.port = resources.enter_context(_claim_port()).getsockname()[1]
            command = [str(program.absolute()), *_fill_flags(options, self.port)]
            folder = expand_home(options.log_dir).absolute() if options.log_dir else _default_log_folder()
            self.log = folder / f"{program.stem}-{time.strftime('%Y%m%d-%H%M%S')}-{self.port}.log"
            with writing(self.log):
                folder.mkdir(parents=True, exist_ok=True)
                log = self.log.open("ab", buffering=0)
            with log:
                self._process = _start(command, log.fileno())
            resources.callback(self._process.close)
            resources.callback(self._process.terminate)
            self.close = weakref.finalize(self, resources.pop_all().close)

    def ending(self, patience: float = 0) -> str | None:
        """How the game ended, if it has within `patience` seconds."""
        status = self._process.wait(patience)
        return None if status is None else how_it_ended(status)

    def last_words(self) -> str:
        with contextlib.suppress(OSError), self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - 2000))
            if lines := file.read().decode(errors="replace").strip().splitlines():
                return f"Its log, {self.log}, ends: {lines[-1].strip()[:300]!r}"
        return f"Its log, {self.log}, is empty."


def _start(command: list[str], log: int) -> ChildProcess:
    try:
        return start_process(command, grace_seconds=_GRACE_SECONDS, needs_sigterm=True, stdout=log, stderr=log)
    except OSError as error:
        hint = " Is it a build for this system?" if error.errno == errno.ENOEXEC else ""
        if not os.access(command[0], os.X_OK):
            hint = " Allow it with chmod +x."
        reason = str(error.strerror).replace("%1", "it").rstrip(".")  # Windows leaves a place for the name
        raise InputError(f"Cannot run {command[0]}: {reason}.{hint}") from None


def _claim_port() -> socket.socket:
    """A UDP socket with the number of a free TCP port. It keeps a game that starts beside this one off the port."""
    while True:
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with socket.socket() as finder:
            finder.bind((HOST, 0))
            try:
                claim.bind(finder.getsockname())
            except OSError as error:
                claim.close()
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):  # Windows reserves ranges of UDP ports
                    raise
            else:
                return claim


def _fill_flags(options: RemoteOptions, port: int) -> list[str]:
    flags = options.flags
    if flags is None:
        flags = _TILE_GAME_FLAGS if options.profile == TILE_GAME else _FLAGS
        if options.profile == TILE_GAME and options.time_scale % 1:
            raise InputError(f"The tile game's time_scale is a whole number, not {options.time_scale:g}.")
    try:
        words = split_words(flags) if isinstance(flags, str) else list(map(str, flags))
    except ValueError as error:
        raise InputError(f"flags={flags!r} cannot be split into words: {str(error).lower()}.") from None
    if not any("{port}" in word for word in words):
        raise InputError(f"flags must tell the game its port, as in {_FLAGS!r}.")
    if not any("{time_scale}" in word for word in words):
        options.refuse(("time_scale",), "needs {time_scale} in flags, or the game never hears of it")
    return [word.replace("{port}", str(port)).replace("{time_scale}", f"{options.time_scale:g}") for word in words]


def _default_log_folder() -> Path:
    """Only here are old logs removed."""
    folder = data_folder() / "game-logs"
    with contextlib.suppress(OSError):  # another game may be doing the same
        for old in sorted(folder.glob("*.log"), key=lambda log: log.stat().st_mtime)[:-_KEPT_LOGS]:
            old.unlink()
    return folder
