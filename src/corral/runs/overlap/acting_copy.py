"""A copy of the policy, which acts with fixed weights and statistics while the original learns."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.compiler.guards import is_users
from corral.core.spaces import Array
from corral.nn.critics import Critics
from corral.nn.policy import Policy

_MODULES_OWN = frozenset(vars(nn.Module()))  # the attributes that PyTorch gives every module
_SCALARS = int, float, str, np.generic, type(None)


class ActingCopy:
    """Build a new one when a module of the original is added or replaced.

    Args:
        original: The policy that learns.
        device: Where the copy lives.
    """

    def __init__(self, original: Policy, device: torch.device) -> None:
        self.policy: Policy = copy.deepcopy(original, _stand_ins(original)).to(device).eval()
        self._device = device
        self._arrays: list[tuple[Array, Array]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._users_modules: list[tuple[nn.Module, nn.Module, dict[str, Any]]] = []
        unused = _unused_in_acting(original)
        for own, source in zip(self.policy.modules(), original.modules(), strict=True):
            if source in unused:
                continue
            if is_users(source):  # its code may replace a tensor, so those are looked up each time
                self._users_modules.append((own, source, copy.deepcopy(_plain_values(source))))
                continue
            for name, tensor in _tensors(source).items():
                pair = getattr(own, name).detach(), tensor.detach()
                if tensor.is_cpu and tensor.dtype != torch.bfloat16:  # NumPy copies faster, and starts no threads
                    self._arrays.append((pair[0].numpy(), pair[1].numpy()))
                else:
                    self._tensors.append(pair)

    def refresh(self) -> None:
        """Take the original's weights and statistics, and the attributes that a user's code has changed on it."""
        for array, source_array in self._arrays:
            array[...] = source_array
        for tensor, source_tensor in self._tensors:
            tensor.copy_(source_tensor)
        for own, source, known in self._users_modules:
            for name, value in _plain_values(source).items():
                if name not in known or not _are_equal(known[name], value):
                    known[name] = copy.copy(value)
                    _set_value(own, name, value)
            for name, tensor in _tensors(source).items():
                target = getattr(own, name, None)
                if isinstance(target, Tensor) and target.shape == tensor.shape and not target.is_inference():
                    target.detach().copy_(tensor.detach())
                elif not isinstance(target, nn.Parameter):
                    setattr(own, name, tensor.detach().to(self._device, copy=True))


def _stand_ins(policy: Policy) -> dict[int, Any]:
    """What the copy gets in place of the parts that cannot or must not be copied, as the memo of `deepcopy`."""
    modules = {id(module): module for module in policy.modules()}
    shared: list[Any] = [policy.settings, policy.observation_space, policy.action_space]
    results: dict[int, Any] = {}  # of a forward pass, which a module has kept with their history
    for module in policy.modules():
        results |= {id(tensor): tensor.detach().clone() for tensor in _tensors(module).values() if not tensor.is_leaf}
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        shared += [hook for hook in hooks if id(getattr(hook, "__self__", None)) not in modules]
    for module in filter(is_users, policy.modules()):
        for name, value in vars(module).items():
            if name not in _MODULES_OWN:
                try:
                    copy.deepcopy(value, modules | results)
                except Exception:  # it holds a lock or a file, say
                    shared.append(value)
    return results | {id(part): part for part in shared}


def _unused_in_acting(policy: Policy) -> set[nn.Module]:
    """A built-in network's Q critics. They hold most of its weights, and the envs wait while those are copied."""
    if is_users(policy.network):
        return set()
    return {part for module in policy.modules() if isinstance(module, Critics) for part in module.modules()}


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    members = vars(module) | module._parameters | module._buffers
    return {name: value for name, value in members.items() if isinstance(value, Tensor) and value.numel()}


def _plain_values(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MODULES_OWN and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    """Whether it is a number, a text, an array, or a container of numbers and texts."""
    if isinstance(value, list | tuple | dict):
        return all(isinstance(item, _SCALARS) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, _SCALARS) or (isinstance(value, np.ndarray) and value.dtype != object)


def _set_value(module: nn.Module, name: str, value: Any) -> None:
    """An array changes in place if it can, since a tensor or a compiled program may read its memory."""
    target: Any = vars(module).get(name)
    are_arrays = isinstance(target, np.ndarray) and isinstance(value, np.ndarray)
    if are_arrays and (target.shape, target.dtype) == (value.shape, value.dtype):
        target[...] = value
    else:
        vars(module)[name] = copy.copy(value)


def _are_equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)
