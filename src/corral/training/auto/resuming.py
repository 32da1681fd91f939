"""Which of its learners a run of `algo=auto` is resumed with."""

from collections.abc import Collection
from dataclasses import replace

from corral.algorithms.registry import LEARNER_SETTINGS
from corral.core.notices import notice
from corral.runs.config import Config
from corral.runs.progress import Progress
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.set_aside import SetAside
from corral.runs.storage.stored_config import RECIPE, same_recipe, to_data
from corral.training.auto.candidates import config_of


def resumed_learner(
    stored: Config, checkpoint: Checkpoint, changed: Collection[str], folder: RunFolder
) -> tuple[Config, Checkpoint]:
    """The config and the state to go on with.

    Args:
        stored: From `config.yaml`, with the user's changes. After a kill it may already be that of the next learner.
        checkpoint: The newest.
        changed: The names of those changes.
        folder: The run folder.
    """
    progress = Progress.from_data(checkpoint.header)
    if not ((state := progress.auto) and state.learner and state.survey):  # there is only the one learner
        return stored, checkpoint
    state.given = sorted({*state.given, *changed})
    data = to_data(stored)
    differing = [name for name, own in state.learner.settings.items() if data.get(name, own) != own]
    if names := ", ".join(name for name in differing if name not in state.given):
        notice(f"The checkpoint's values replace those in config.yaml for {names}. To change one, use --set.")

    # A change would make the comparison unfair, and is meant for the policy that the run has so far.
    is_same_env = same_recipe(checkpoint.header["env"], data, RECIPE)
    ends_trial = not (is_same_env and LEARNER_SETTINGS.isdisjoint(changed))
    logs = checkpoint.header["logs"]
    if ends_trial and state.leader and (saved := SetAside(folder).read(state.leader_step)):
        notice(f"The change ends the trial of {state.learner.name}, so the run goes on with {state.leader.name}.")
        progress.switch_learner(state.leader)
        state.leader, checkpoint = None, saved
    header = checkpoint.header | progress.to_data() | {"logs": logs}
    return config_of(state.learner, stored, state.given), replace(checkpoint, header=header)
