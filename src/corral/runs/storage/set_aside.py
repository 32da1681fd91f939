"""Holds the state of a learner while another one trains: in memory, and beside the checkpoints that need it."""

from corral.core.errors import InputError
from corral.core.files import remove_file
from corral.runs.agent import Agent
from corral.runs.storage import agent_state, checkpoints
from corral.runs.storage.checkpoints import Checkpoint
from corral.runs.storage.folder import RunFolder


def _name(step: int | str) -> str:
    return f"leader-{step}.safetensors"


class SetAside:
    def __init__(self, folder: RunFolder | None) -> None:
        self._folder = folder.checkpoints if folder else None
        self._state: Checkpoint | None = None

    def keep(self, agent: Agent, step: int) -> None:
        """The agent must not train again, since the state shares its memory."""
        state = agent_state.checkpoint(agent)
        self._state = Checkpoint(state.header | {"fresh_starts": 0}, state.groups)  # no episodes are lost with it
        if self._folder:
            checkpoints.write_file(self._folder / _name(step), self._state)

    def read(self, step: int) -> Checkpoint | None:
        """On a resume. None unless the file is there and sound."""
        try:
            self._state = checkpoints.read_file(self._folder / _name(step)) if self._folder else None
        except (InputError, OSError):
            return None
        return self._state

    def restore(self, agent: Agent) -> None:
        assert self._state
        agent_state.restore(agent, self._state)

    def forget_all_but(self, step: int | None) -> None:
        if step is None:
            self._state = None
        for path in self._folder.glob(_name("*")) if self._folder else ():
            if step is None or path.name != _name(step):
                remove_file(path)
