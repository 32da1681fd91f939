"""A module's weights and buffers as NumPy arrays, by name."""

from collections.abc import Mapping

import torch

from corral.core.spaces import Array

# Buffers that format 1 and its checkpoints lack. As a module is built, they hold what those files meant.
_OPTIONAL = ("preprocessor.origins", "moments.epsilon", "moments.jumps", "largest_rewards")


def to_arrays(module: torch.nn.Module) -> dict[str, Array]:
    return {name: value.cpu().numpy() for name, value in module.state_dict().items()}


def from_arrays(module: torch.nn.Module, arrays: Mapping[str, Array]) -> None:
    defaults = {name: value for name, value in module.state_dict().items() if name.endswith(_OPTIONAL)}
    module.load_state_dict(defaults | {name: torch.tensor(array) for name, array in arrays.items()})


def shape_mismatch(module: torch.nn.Module, arrays: Mapping[str, Array]) -> str | None:
    """Why these arrays do not fit the module, or None."""
    expected = {name: tuple(value.shape) for name, value in module.state_dict().items()}
    for name in sorted(expected.keys() | arrays.keys()):
        found = arrays[name].shape if name in arrays else None
        if found != expected.get(name) and not (found is None and name.endswith(_OPTIONAL)):
            return f"{name} has shape {found}, and the network needs {expected.get(name)}"
    return None
