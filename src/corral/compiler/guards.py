"""A trace holds what Python code did once. These tell when that may no longer be what the code would do."""

from typing import Any

from torch import nn

from corral.compiler.graph import UnsupportedError

_LONGEST_INTERVAL = 1000  # steps between two traces of a user's code
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def structure_of(network: nn.Module) -> list[Any]:
    """Changes when a module is added, replaced or hooked, or a parameter is frozen."""
    modules = [(module, [len(getattr(module, hooks)) for hooks in _HOOKS]) for module in network.modules()]
    return [*modules, *((id(parameter), parameter.requires_grad) for parameter in network.parameters())]


def _is_users(thing: object) -> bool:
    return not type(thing).__module__.startswith(("corral.", "torch."))


def _summary(value: Any) -> Any:
    if isinstance(value, int | float | str | None):
        return repr(value)
    return len(value) if isinstance(value, list | dict | set) else id(value)


class TraceGuard:
    """Watches the attributes of the user's objects among a network's modules and `others`.

    Make it before the trace, and call `check_trace` after it.
    """

    def __init__(self, network: nn.Module, *others: object) -> None:
        for module in network.modules():
            if any(getattr(module, hooks) for hooks in _HOOKS):
                raise UnsupportedError(f"its {type(module).__name__} has a hook")
        self.parameters = list(network.parameters())
        self.trainable = [parameter.requires_grad for parameter in self.parameters]
        self.owners = [thing for thing in (*network.modules(), *others) if _is_users(thing)]
        self.attributes = self._read_attributes()
        self.ignored: set[tuple[int, str]] = set()  # these have changed before, to no effect on the trace
        self.steps = self.traced_at = 0

    def _read_attributes(self) -> dict[tuple[int, str], Any]:
        return {
            (index, name): _summary(value)
            for index, owner in enumerate(self.owners)
            for name, value in (vars(owner) | vars(owner).get("_buffers", {})).items()
            if name != "training"
        }

    def _changed_attributes(self) -> set[tuple[int, str]]:
        before, self.attributes = self.attributes, self._read_attributes()
        return {key for key, value in self.attributes.items() if before.get(key) != value}

    def check_trace(self) -> None:
        """Refuse code that keeps state in Python, such as a count of its calls, which a program would not keep."""
        for index, name in sorted(self._changed_attributes()):
            raise UnsupportedError(f"its {type(self.owners[index]).__name__} changes {name} when it runs")

    def is_trace_due(self, steps: int) -> bool:
        """Whether to trace again, and compare, before that many more steps.

        A user's code may also read a global, so it is traced at intervals that double up to a limit.
        """
        due = self.trainable != [parameter.requires_grad for parameter in self.parameters]
        if self.owners:
            changed = self._changed_attributes() - self.ignored
            self.ignored |= changed
            due |= bool(changed) or self.steps - self.traced_at >= min(self.traced_at, _LONGEST_INTERVAL)
        if due:
            self.traced_at = self.steps
        self.steps += steps
        return due
