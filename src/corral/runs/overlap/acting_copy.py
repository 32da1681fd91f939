"""A copy of the policy, which acts with fixed weights and statistics while the original learns."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from corral.compiler.guards import is_users
from corral.core.spaces import Array
from corral.nn.critics import Critics
from corral.nn.policy import Policy


class ActingCopy:
    """Build a new one when a module of the original is added or replaced.

    Args:
        original: The policy that learns.
        device: Where the copy lives.
    """

    def __init__(self, original: Policy, device: torch.device) -> None:
        shared = original.settings, original.observation_space, original.action_space
        self.policy: Policy = copy.deepcopy(original, {id(part): part for part in shared}).to(device).eval()
        self._arrays: list[tuple[Array, Array]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._users_modules: list[tuple[nn.Module, nn.Module, dict[str, Any]]] = []
        unused = _unused_in_acting(original)
        for own, source in zip(self.policy.modules(), original.modules(), strict=True):
            if source in unused:
                continue
            if is_users(source):  # its code may replace a tensor, so those are looked up each time
                self._users_modules.append((own, source, _plain_values(source)))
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
                if known.get(name) != value:
                    known[name] = vars(own)[name] = value
            for name, tensor in _tensors(source).items():
                if isinstance(target := getattr(own, name, None), Tensor) and target.shape == tensor.shape:
                    target.detach().copy_(tensor.detach())


def _unused_in_acting(policy: Policy) -> set[nn.Module]:
    """A built-in network's Q critics. They hold most of its weights, and the envs wait while those are copied."""
    if is_users(policy.network):
        return set()
    return {part for module in policy.modules() if isinstance(module, Critics) for part in module.modules()}


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    members = vars(module) | module._parameters | module._buffers
    return {name: value for name, value in members.items() if isinstance(value, Tensor) and value.numel()}


def _plain_values(module: nn.Module) -> dict[str, Any]:
    members = vars(module).items()
    return {
        name: value for name, value in members if isinstance(value, int | float | str | None) and name != "training"
    }
