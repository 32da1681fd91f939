"""Reads the settings and the checkpoint from which a run is resumed."""

from collections.abc import Mapping
from typing import Any

from corral.algorithms.registry import names_code
from corral.core.credentials import revealed
from corral.core.errors import InputError
from corral.core.notices import notice
from corral.nn.settings import WHEN_NOT_STORED
from corral.runs.config import Config
from corral.runs.preset_arguments import keeping_env_kwargs
from corral.runs.ray_settings import RaySettings
from corral.runs.storage import checkpoints
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.given_again import AddedArguments, give_again
from corral.runs.storage.log_file import current_path
from corral.runs.storage.logs import read_progress
from corral.runs.storage.stored_config import check_saved, without_arguments, without_credentials
from corral.runs.storage.trust import check_trusted, leave_untrusted

# A resume cannot change these. The checkpoint would still load, and its numbers would mean something else.
_FIXED = (
    "algo",
    "optimizer",
    "activation",
    "scale_actions",
    "action_grid",
    "action_list",
    "use_expln",
    "noise_correlation",
    "noise_type",
    "obs_keys",
    "policies",
    "sides",
    *WHEN_NOT_STORED,
)


def read_settings(folder: RunFolder, changes: Mapping[str, Any], trust: bool) -> Config:
    """The settings with which a run continues.

    Args:
        folder: The run folder.
        changes: The user's values, which replace the stored ones. They may give credentials again.
        trust: Skip the check of what a folder from elsewhere names.
    """
    if not trust:
        folder.check_no_links(*folder.written_in_place())
    stored = folder.read_config()
    filled, changes, added = _with_credentials(stored, changes)
    kept = {name: value for name, value in without_arguments(stored, added).items() if name not in changes}
    if not trust:
        unused = {"init_from"} if checkpoints.oldest_first(folder.checkpoints) else set()
        if not {**kept, **changes}.get("wandb"):
            unused.add("wandb_kwargs")
        check_trusted(stored, kept | dict.fromkeys(unused), folder.path, changes)
        leave_untrusted({**kept, **changes}, unused & kept.keys())
    filled = {name: value for name, value in without_arguments(filled, added).items() if name not in changes}
    check_saved(filled)
    config = Config.parse({**WHEN_NOT_STORED, **revealed(filled), **changes})
    if added:
        config = Config.parse(config.given() | {"env_kwargs": config.env_kwargs | added})
    if added or changes.keys() & {"env_kwargs", "eval_env_kwargs"}:
        config = keeping_env_kwargs(config, stored)
    if config.collector != "ray":
        RaySettings.parse(
            {name: changes[name] for name in RaySettings.model_fields if name in changes}
        ).check_collector()
    switches = config.algorithm.defaults_with.keys() & config.algorithm.Settings.model_fields
    for name in (*_FIXED, *sorted(switches)):  # the latter chose defaults, which are stored by now
        is_given_again = name == "algo" and names_code(stored.get(name))  # as a class, or in a file that has moved
        if name in changes and name in stored and getattr(config, name) != stored[name] and not is_given_again:
            raise InputError(f"A resume cannot change {name} from {stored[name]!r}. Start a new run, with init_from.")
    before = Config.parse({"normalize": stored.get("normalize", config.normalize)})
    if before.normalizes_observations != config.normalizes_observations:
        raise InputError(
            f"A resume cannot change normalize from {before.normalize!r} to {config.normalize!r}: the network would "
            "see other observations than it learned from."
        )
    return config


def _with_credentials(
    stored: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The stored settings with the credentials that were given again, the other changes, and arguments to add.

    Arguments that are nothing but credentials change no setting, so the other stored arguments stay.
    """
    filled, changes, added = without_credentials(stored), dict(given), dict[str, Any]()
    for name in ("eval_env_kwargs", "encoder_kwargs"):
        if name in changes:
            filled, rest = give_again(filled, {name: changes.pop(name)})
            changes |= rest
    if isinstance(arguments := changes.get("env_kwargs"), Mapping) and arguments:
        filled, rest = give_again(filled, arguments)
        if isinstance(arguments, AddedArguments) or not rest:
            added = rest
            del changes["env_kwargs"]
        else:  # without the credentials that were meant for other settings
            own = filled.get("env_kwargs") or {}
            changes["env_kwargs"] = {name: value for name, value in arguments.items() if name in rest or name in own}
    return filled, changes, added


def read_checkpoint(folder: RunFolder) -> Checkpoint | None:
    checkpoint = checkpoints.read_newest(folder.checkpoints)
    if checkpoint and (auto := checkpoint.header["progress"].get("auto")) and not auto.get("learner"):
        return None  # it holds only the stand-in from before `algo=auto` had chosen
    if checkpoint is None:
        if folder.policy.exists() or read_progress(current_path(folder.progress)):
            raise InputError(f"{folder.path} has lost its checkpoints. Start a new run from it with init_from.")
        notice("The run ended before its first checkpoint, so it starts from the beginning.")
    return checkpoint
