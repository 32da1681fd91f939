"""`corral.load`."""

from pathlib import Path
from typing import Any

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.policy.file import read_header, read_policy
from corral.policy.policy import Policy
from corral.policy.tensor_files import DamagedFileError
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.given_again import from_environment
from corral.runs.storage.plain_values import unknown_arguments
from corral.runs.storage.stored_config import without_credentials
from corral.runs.storage.trust import check_no_text, made_here


def load(path: str | Path, trust: bool = False, *, encoder: Any = None) -> Policy:
    """A policy file, or a run folder's best policy, else its latest.

    Code that the file names, such as an encoder class, runs only with `trust`, or from a run folder that
    this user made. Someone else's text reaches no encoder or env without it either.
    Pass `encoder` where the class cannot be imported, as from a script or a notebook.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"There is no run folder or policy file at {path}.")
        return _read(path, trust, encoder, in_run=False)

    folder = RunFolder(path)
    if folder.best.exists():
        try:
            return _read(folder.best, trust, encoder, in_run=True)
        except DamagedFileError as error:
            if not folder.policy.exists():
                raise
            notice(f"{error} Using the latest policy.")
    if not folder.policy.exists():
        inside = sorted(path.glob(f"*/{folder.policy.name}"))
        hint = f" Name one of the runs in it, such as {inside[0].parent}." if inside else ""
        raise InputError(f"{path} holds neither {folder.best.name} nor {folder.policy.name}.{hint}")
    return _read(folder.policy, trust, encoder, in_run=True)


def _read(file: Path, trust: bool, encoder: Any, in_run: bool) -> Policy:
    header, arguments = read_header(file), None
    settings, recipe = header.get("settings"), header.get("env")
    if isinstance(settings, dict) and isinstance(arguments := settings.get("encoder_kwargs"), dict):
        if not (trust or (isinstance(recipe, dict) and made_here(recipe | settings))):
            check_no_text(unknown_arguments(arguments), file)
        arguments = from_environment(arguments, "CORRAL_ENCODER_", file)
    policy = read_policy(file, lambda named: trust or (in_run and made_here(named)), encoder, arguments)
    policy.env = without_credentials(policy.env)  # the first release stored them, and a copy of its file must not
    return policy
