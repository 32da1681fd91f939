"""Tells, in a few microseconds, whether a compiled program still stands for the modules that it was traced from.

`TraceGuard` looks between rollouts. This is for `predict`, where the user may change anything between two calls.
"""

from collections.abc import Callable, Iterator
from operator import getitem
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

# What these compute depends only on their tensors and their children. The same holds for Corral's own modules.
_WITHOUT_SETTINGS = (nn.Linear, nn.Flatten, nn.Tanh, nn.ReLU, nn.ModuleList)
_address_of = Tensor.data_ptr


def _hooks_of(module: nn.Module) -> list[Any]:
    return [module._forward_hooks, module._forward_pre_hooks]


def _global_hooks() -> list[Any]:
    return [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]


def runs_users_code(root: nn.Module) -> bool:
    """Such code may depend on anything, such as a global variable, so no snapshot can vouch for it."""

    def is_users(module: nn.Module) -> bool:
        has_own_method = any(callable(getattr(type(module), name, None)) for name in vars(module))
        return has_own_method or any(_hooks_of(module)) or not type(module).__module__.startswith(("corral.", "torch."))

    return any(_global_hooks()) or any(map(is_users, root.modules()))


class ModuleSnapshot:
    """Notices a new module, setting or hook, and a tensor that has been replaced or moved.

    Values that change in place need no notice, since a program reads them where they lie.

    Args:
        root: Holds the modules, which run no code of a user. Its own attributes are not watched, so that it
            may own this snapshot.
        is_read: Whether the program reads a tensor. A module none of whose parameters it reads, such as a critic,
            is not watched.
    """

    def __init__(self, root: nn.Module, is_read: Callable[[Tensor], bool]) -> None:
        def watched(parent: nn.Module) -> Iterator[nn.Module]:
            for child in parent.children():
                parameters = list(child.parameters())
                if not parameters or any(map(is_read, parameters)):
                    yield child
                    yield from watched(child)

        self._compared: list[Any] = [root._modules]
        self._counted: list[Any] = []
        self._hooks = _hooks_of(root) + _global_hooks()
        self._owners: list[Any] = []
        self._names: list[str] = []
        for module in watched(root):
            has_settings = not (type(module) in _WITHOUT_SETTINGS or type(module).__module__.startswith("corral."))
            (self._compared if has_settings else self._counted).append(vars(module))
            if module._modules or isinstance(module, nn.Sequential):
                self._compared.append(module._modules)
            self._hooks += _hooks_of(module)
            for owner in (vars(module), module._parameters, module._buffers):
                names = [name for name, value in owner.items() if isinstance(value, Tensor) and is_read(value)]
                self._owners += [owner] * len(names)
                self._names += names
            if any(parameter is None for parameter in module._parameters.values()):
                self._compared.append(module._parameters)
        self._copies = [dict(namespace) for namespace in self._compared]
        self._count = sum(map(len, self._counted))
        self._addresses = list(map(_address_of, map(getitem, self._owners, self._names)))

    def is_current(self) -> bool:
        """It runs in every `predict`, so no loop here is written in Python."""
        try:
            return (
                list(map(_address_of, map(getitem, self._owners, self._names))) == self._addresses
                and self._compared == self._copies
                and sum(map(len, self._counted)) == self._count
                and not any(self._hooks)
            )
        except (KeyError, TypeError, ValueError, RuntimeError):  # a tensor has gone, or was compared with another
            return False
