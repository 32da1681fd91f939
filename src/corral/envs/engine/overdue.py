"""Shows a run's watchdog a wait for envs that step on other machines."""

from collections.abc import Callable

from corral.envs.engine.base_engine import BaseEngine


class OverdueStep:
    """The watchdog knows a call to the envs by a frame from this package whose `self` has an `engine`."""

    def __init__(self, engine: BaseEngine) -> None:
        self.engine = engine

    def step(self, wait: Callable[[], None]) -> None:
        """Run `wait`. If it lasts too long, it is treated as a step that hangs."""
        wait()
