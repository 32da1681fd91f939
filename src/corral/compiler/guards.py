"""A trace records what Python code did once. These tell when the code may no longer do the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from corral.compiler.graph import UnsupportedError
from corral.core.errors import CorralError

_LONGEST_INTERVAL = 1000  # steps between two traces of a user's code
_LARGEST_CONTAINER = 16  # of a longer list or dict, only the length is watched
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_CONTAINERS = ("_buffers", "_parameters", "_modules")  # where a module keeps those of its attributes
_UNWATCHED = vars(nn.Module()).keys() - set(_HOOKS)  # PyTorch's own bookkeeping


def structure_of(root: nn.Module) -> list[Any]:
    """Changes when a module is added, replaced or hooked, or a tensor is frozen, replaced or moved in memory.

    The buffers of a user's module are left to `TraceGuard`, since its code may replace them in every call.
    """
    found: list[Any] = []
    for module in root.modules():
        found.append((module, [len(getattr(module, hooks)) for hooks in _HOOKS]))
        for tensor in (*module._parameters.values(), *(() if is_users(module) else module._buffers.values())):
            if tensor is not None:
                found.append((id(tensor), tensor.requires_grad, tensor.layout == torch.strided and tensor.data_ptr()))
    return found


def is_users(thing: object) -> bool:
    return not type(thing).__module__.startswith(("corral.", "torch."))


def _summary(value: Any, is_nested: bool = False) -> Any:
    """Changes when the value does in a way that a compiled program would not follow."""
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, Tensor):  # a program reads float32 memory in each step, and holds other types as constants
        is_constant = value.dtype != torch.float32 and not value.is_inference()
        return id(value), value.is_sparse or value.data_ptr(), value._version if is_constant else None
    if not isinstance(value, list | dict | set):
        return id(value)
    if is_nested or len(value) > _LARGEST_CONTAINER:
        return len(value)
    return [_summary(item, is_nested=True) for item in (value.values() if isinstance(value, dict) else value)]


class TraceGuard:
    """Watches the attributes of the user's objects, on which a trace may depend.

    Args:
        network: Holds all the modules that the traced code may call.
        others: Further objects whose attributes it may read.
    """

    def __init__(self, network: nn.Module, *others: object) -> None:
        self.modules, self.parameters = list(network.modules()), list(network.parameters())
        self.trainable = [parameter.requires_grad for parameter in self.parameters]
        self.owners = [thing for thing in (*self.modules, *others) if is_users(thing)]
        self.namespaces = [(owner, vars(owner)) for owner in self.owners]
        for module in (owner for owner in self.owners if isinstance(owner, nn.Module)):
            self.namespaces += [(module, vars(module)[name]) for name in _CONTAINERS]
        self.attributes = self._read_attributes()
        self.ignored: set[tuple[int, str]] = set()  # these have changed before, to no effect on the trace
        self.steps = self.traced_at = 0

    def _read_attributes(self) -> dict[tuple[int, str], Any]:
        return {
            (index, name): _summary(value)
            for index, (_, namespace) in enumerate(self.namespaces)
            for name, value in namespace.items()
            if name not in _UNWATCHED
        }

    def _changed_attributes(self) -> set[tuple[int, str]]:
        before, self.attributes = self.attributes, self._read_attributes()
        return {key for key, value in self.attributes.items() if before.get(key) != value}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace and compile inside this. Whatever goes wrong there becomes an `UnsupportedError`, but for bad input.

        Code that keeps state in Python, such as a running mean, is refused, since a program would not keep it.
        Its attributes are put back, so that the example leaves no mark on them.
        """
        for module in self.modules:
            if any(getattr(module, hooks) for hooks in _HOOKS):
                raise UnsupportedError(f"its {type(module).__name__} has a hook")
        saved = [dict(namespace) for _, namespace in self.namespaces]
        self.attributes = self._read_attributes()
        try:
            yield
        except (UnsupportedError, CorralError):
            raise
        except Exception as error:  # if the fault is the traced code's, it is raised again when PyTorch runs that
            raise UnsupportedError(f"tracing it raised {type(error).__name__}: {error}".splitlines()[0]) from error
        finally:
            changed = sorted(self._changed_attributes())
            for index, name in changed:
                namespace = self.namespaces[index][1]
                if name in saved[index]:
                    namespace[name] = saved[index][name]
                else:
                    del namespace[name]
        for index, name in changed:
            raise UnsupportedError(f"its {type(self.namespaces[index][0]).__name__} changes {name} when it runs")

    def is_trace_due(self, steps: int) -> bool:
        """Whether to trace again, and compare, before that many more steps.

        A user's code may also read a global, so it is traced at intervals that double up to a limit.
        """
        if not self.owners:  # then only a callback can change anything, and after one the structure is compared
            return False
        trainable = [parameter.requires_grad for parameter in self.parameters]
        due, self.trainable = trainable != self.trainable, trainable
        changed = self._changed_attributes() - self.ignored
        self.ignored |= changed
        due |= bool(changed) or self.steps - self.traced_at >= min(self.traced_at, _LONGEST_INTERVAL)
        if due:
            self.traced_at = self.steps
        self.steps += steps
        return due
