"""Gets and sets the simulators' own state. A failure loses the unfinished episodes, and does not end the run."""

from corral.core.errors import CorralError
from corral.core.notices import notice
from corral.core.spaces import Array
from corral.envs.engine.envs import Envs


class EnvState:
    def __init__(self, envs: Envs) -> None:
        self._envs, self._has_reported = envs, False

    def get(self) -> dict[str, Array] | None:
        try:
            return self._envs.get_state()
        except Exception as error:
            self.report(error)
            return None

    def set(self, state: dict[str, Array]) -> bool:
        """Whether the simulators took it. If not, they must be reset."""
        try:
            self._envs.set_state(state)
        except (CorralError, LookupError) as error:
            self.report(error)
            return False
        return True

    def report(self, error: Exception) -> None:
        if not self._has_reported:
            self._has_reported = True
            cause = str(error).partition("\n")[0]
            notice(f"Going on without the simulators' state: {cause}")
