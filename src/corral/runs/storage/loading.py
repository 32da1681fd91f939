"""`corral.load`."""

import math
from pathlib import Path
from typing import Any

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.nn.policy import Policy
from corral.nn.tensor_files import DamagedFileError
from corral.runs.config import own_settings
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.given_again import from_environment
from corral.runs.storage.plain_values import unknown_arguments
from corral.runs.storage.policy_file import read_header, read_policy
from corral.runs.storage.seed_group import SeedPlan, is_group
from corral.runs.storage.stored_config import without_credentials
from corral.runs.storage.trust import check_algorithm_settings, check_no_text, code_made_here, made_here


def load(
    path: str | Path, trust: bool = False, *, encoder: Any = None, algo: Any = None, agent: str | None = None
) -> Policy:
    """Load a policy, on the CPU.

    Args:
        path: A policy file or a run folder. From a folder it takes the best policy, or else the latest. From a
            group of seeds it takes the run with the best evaluation.
        trust: Import the code that the file names, and pass its text on to encoders, algorithms and envs.
            A run folder that this user made needs no trust.
        encoder: Your encoder class, where the stored name cannot be imported, as from a script or a notebook.
        algo: Likewise your algorithm, as a class or as `file.py:Class`.
        agent: Where the env has several, the one whose policy is wanted. By default the first.
    """
    policy = _load(
        Path(path).expanduser(), trust, {name: kind for name, kind in (("encoder", encoder), ("algo", algo)) if kind}
    )
    if agent is None:
        return policy
    if not policy.lineup:
        raise InputError(f"{path} was trained on an env with a single agent, so it has no agent {agent!r}.")
    found: Policy = policy.lineup.policy_for(str(agent))
    return found


def _load(path: Path, trust: bool, given: dict[str, Any]) -> Policy:
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"There is no run folder or policy file at {path}.")
        return _read(path, trust, given, in_run=False)

    if (run := run_at(path)) != path:
        notice(f"{path} is a group of seeds. Using {run.name}, which has the best evaluation.")
    path, folder = run, RunFolder(run)
    if folder.best.exists():
        try:
            return _read(folder.best, trust, given, in_run=True)
        except DamagedFileError as error:
            if not folder.policy.exists():
                raise
            notice(f"{error} Using the latest policy.")
    if not folder.policy.exists():
        inside = sorted(path.glob(f"*/{folder.policy.name}"))
        hint = f" Name one of the runs in it, such as {inside[0].parent}." if inside else ""
        raise InputError(f"{path} holds neither {folder.best.name} nor {folder.policy.name}.{hint}")
    return _read(folder.policy, trust, given, in_run=True)


def run_at(path: Path) -> Path:
    """The folder itself or, in a group of seeds, the run with the best evaluation."""
    if not is_group(path):
        return path
    runs = [run for run in SeedPlan.read(RunFolder(path)).runs_in(RunFolder(path)).values() if run.policy.exists()]
    scores = {
        run.path: score if isinstance(score := read_header(run.best).get("score"), float) else -math.inf for run in runs
    }
    return max(scores, key=scores.__getitem__, default=path)


def _read(file: Path, trust: bool, given: dict[str, Any], in_run: bool) -> Policy:
    header = read_header(file)
    settings, recipe = header.get("settings"), header.get("env")
    if isinstance(settings, dict) and isinstance(arguments := settings.get("encoder_kwargs"), dict):
        if not (trust or (isinstance(recipe, dict) and made_here(recipe | settings))):
            check_no_text(unknown_arguments(arguments), file)
        given = given | {"encoder_kwargs": from_environment(arguments, "CORRAL_ENCODER_", file)}
    if isinstance(settings, dict) and (own := own_settings(settings | given)):
        if not trust:
            check_algorithm_settings(settings | given, file)
        given = given | from_environment(own, "CORRAL_ALGO_", file)
    policy = read_policy(file, lambda named: trust or (in_run and code_made_here(named)), given)
    policy.env = without_credentials(policy.env)  # the first release stored them, and a copy of its file must not
    return policy
