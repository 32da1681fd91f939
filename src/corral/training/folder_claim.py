"""Gives a trainer sole use of its run folder, and says what to do if the folder is taken."""

import weakref
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Protocol

from corral.core.errors import InputError
from corral.runs.storage.folder import OccupiedError, RunFolder
from corral.runs.storage.previous_runs import moving_old_run


class FolderUser(Protocol):
    """The part of a trainer that another one needs in order to take over its folder."""

    _is_busy: bool

    def close(self) -> None: ...


_users: "weakref.WeakValueDictionary[Path, FolderUser]" = weakref.WeakValueDictionary()  # in this process, by folder


def check_vacant(folder: RunFolder) -> None:
    if folder.holds_a_run():
        kind = "corral.curricula.Evolver" if folder.levels.exists() else "corral.Trainer"
        go_on = f"{kind}.resume({str(folder.path)!r})"
        if folder.path.resolve() in _users:
            go_on = "the `learn` of the trainer that is still open on it"
        raise OccupiedError(
            f"{folder.path} already holds a run. Add move_old=True to move it into a subfolder and start anew, "
            f"or continue it with {go_on}."
        )


def claim(folder: RunFolder, trainer: FolderUser, resources: ExitStack) -> None:
    """Lock the folder for the trainer, until its `resources` are closed."""
    path = folder.path.resolve()
    if path in _users:
        raise InputError(f"Another trainer of this program is using {folder.path}. Call its `close` first.")
    folder.lock()
    resources.callback(folder.unlock)
    _users[path] = trainer
    resources.callback(_users.pop, path, None)


def take_over(folder: RunFolder, trainer: FolderUser, resources: ExitStack) -> AbstractContextManager[None]:
    """Claim a folder that holds a run. The context that it returns moves that run aside, and back after a failure."""
    if (earlier := _users.get(folder.path.resolve())) and not earlier._is_busy:
        earlier.close()  # a notebook's cell leaves its trainer open
    claim(folder, trainer, resources)
    return moving_old_run(folder)
