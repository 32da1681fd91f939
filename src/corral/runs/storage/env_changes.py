"""What becomes of a run that is resumed on another env than it was trained on."""

from collections.abc import Mapping
from typing import Any

from corral.core.errors import InputError
from corral.core.notices import notice
from corral.core.space_json import space_from_json
from corral.core.spaces import Layout, Space
from corral.envs.fingerprint import OF_EVALUATION, Fingerprint
from corral.nn.policy import Policy
from corral.runs.storage import checkpoints
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.policy_file import read_header
from corral.runs.storage.stored_config import TRAINING_RECIPE, same_recipe, without_credentials


def has_other_env(checkpoint: Checkpoint, policy: Policy) -> bool:
    is_same = same_recipe(checkpoint.header.get("env", policy.env), policy.env, TRAINING_RECIPE)
    return not is_same or any(not name.startswith(OF_EVALUATION) for name in edited_since(checkpoint.header, policy))


def edited_since(header: Mapping[str, Any], policy: Policy) -> list[str]:
    """The parts of the simulator's source that differ from those in a checkpoint's or a policy file's header."""
    return Fingerprint.in_header(header).edited_in(policy.simulator)


def set_replay_aside(checkpoint: Checkpoint, folder: RunFolder) -> None:
    """Take the old env's replay out of the checkpoint. A copy of the whole checkpoint is kept, to go back to."""
    if "replay" in checkpoint.groups:
        path = folder.path / f"replay-at-{int(checkpoint.header['progress']['steps'])}.safetensors"
        recipe = without_credentials(checkpoint.header["env"])  # the first release stored them
        checkpoints.write_file(path, Checkpoint(checkpoint.header | {"env": recipe}, checkpoint.groups))
        del checkpoint.groups["replay"]
        notice(f"The env has changed, so the replay starts empty. The earlier one is in {path.name}.")


def check_key_order(observations: Space, actions: Space, policy: Policy) -> None:
    """Refuse weights for spaces whose keys come in another order. Their shapes would fit, and their meaning not."""
    used = {leaf.name for leaf in (*policy.preprocessor.used_leaves, *policy.preprocessor.critic_leaves)}
    _compare(
        "observation",
        *([name for name in _names(space) if name in used] for space in (observations, policy.observation_space)),
    )
    _compare("action", _names(actions), _names(policy.action_space))


def _names(space: Space) -> list[str]:
    return [leaf.name for leaf in Layout(space).leaves]


def _compare(kind: str, before: list[str], now: list[str]) -> None:
    if before != now and sorted(before) == sorted(now):
        raise InputError(f"The weights are for {kind} keys in the order {before}, and the env has {now}.")


def check_key_order_of_run(folder: RunFolder, policy: Policy) -> None:
    if header := read_header(folder.policy):
        try:
            spaces = space_from_json(header["observation_space"]), space_from_json(header["action_space"])
        except (LookupError, TypeError, ValueError, AssertionError):
            return  # the next checkpoint replaces the file
        check_key_order(*spaces, policy)
