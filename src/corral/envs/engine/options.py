"""The options of `make` that say how the envs are stepped, and their checks."""

from dataclasses import dataclass
from typing import Any

from corral.core.errors import InputError, suggestion

BACKENDS = ("auto", "inline", "process")


class DefaultCount(int):
    """A number of envs that gives way to the simulator's own, so that the simulator need not be built again."""


class EnvCountError(InputError):
    """The simulator comes with a count of its own, which is `own`."""

    def __init__(self, name: str, asked: int | None, own: int) -> None:
        super().__init__(
            f"n_envs is {asked}, but {name} comes with {own}. Set n_envs to {own}, or pass "
            "a function that builds one env, or one that takes num_envs."
        )
        self.own = own
        self._arguments = name, asked, own

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


@dataclass(frozen=True)
class EngineOptions:
    """The arguments of `make` that have the same names."""

    backend: str = "auto"
    workers: int | None = None
    step_timeout: float | None = None
    max_restarts: int = 0

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            hint = suggestion(str(self.backend), BACKENDS)
            raise InputError(f"backend must be 'auto', 'inline' or 'process', not {self.backend!r}.{hint}")
        if self.workers is not None:
            require_count("workers", self.workers, 1)
        require_count("max_restarts", self.max_restarts, 0)
        timeout = self.step_timeout
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"step_timeout must be a positive number of seconds, not {timeout!r}.")
        if self.backend == "inline" and (timeout or self.workers):
            setting = "step_timeout" if timeout else "workers"
            raise InputError(f"{setting} needs worker processes, so it cannot go with backend='inline'.")

    @property
    def isolate(self) -> bool:
        """Whether every simulator must be kept out of the parent."""
        guarded = self.step_timeout is not None or self.max_restarts > 0
        return self.backend == "process" or (self.backend == "auto" and guarded)

    @property
    def demands_workers(self) -> bool:
        return self.isolate or self.workers is not None


def require_count(setting: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{setting} must be a whole number of at least {least}, not {value!r}.")
