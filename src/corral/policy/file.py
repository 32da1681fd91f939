"""The policy file: weights, statistics, spaces, settings and the env's recipe."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from corral.core.credentials import hidden
from corral.core.errors import InputError
from corral.core.space_json import space_from_json, space_to_json
from corral.core.spaces import Array
from corral.policy.encoders import code_named_by, named
from corral.policy.policy import Policy
from corral.policy.settings import WHEN_NOT_STORED, PolicySettings
from corral.policy.tensor_files import DamagedFileError, read_tensors, write_tensors
from corral.policy.torch_rng import seeded_torch

VERSION = 2
# Buffers that format 1 and its checkpoints lack. As a module is built, they hold what those files meant.
_OPTIONAL = ("preprocessor.origins", "moments.epsilon", "moments.jumps", "largest_rewards")
_MALFORMED = (ValueError, TypeError, LookupError, AssertionError, OverflowError, RuntimeError, AttributeError)


def to_arrays(module: torch.nn.Module) -> dict[str, Array]:
    return {name: value.cpu().numpy() for name, value in module.state_dict().items()}


def from_arrays(module: torch.nn.Module, arrays: Mapping[str, Array]) -> None:
    defaults = {name: value for name, value in module.state_dict().items() if name.endswith(_OPTIONAL)}
    module.load_state_dict(defaults | {name: torch.tensor(array) for name, array in arrays.items()})


def write_policy(path: Path, policy: Policy, score: float | None = None) -> None:
    header = {
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "settings": PolicySettings.values_in(policy.settings)
        | {"encoder": named(policy.settings.encoder), "encoder_kwargs": hidden(policy.settings.encoder_kwargs)},
        "env": policy.env,
        "steps": policy.steps,
        "score": score,
    }
    write_tensors(path, "policy", VERSION, header, to_arrays(policy))


def read_policy(
    path: Path,
    trusts: Callable[[dict[str, Any]], bool],
    encoder: Any = None,
    encoder_kwargs: dict[str, Any] | None = None,
) -> Policy:
    """The policy, on the CPU. Code that the file names may run only if `trusts` accepts its settings."""
    header, arrays = read_tensors(path, "policy", VERSION)
    try:
        settings = PolicySettings.parse(
            {**WHEN_NOT_STORED, **header["settings"], **({"encoder": encoder} if encoder else {})}
        )
        spaces = space_from_json(header["observation_space"]), space_from_json(header["action_space"])
        env, steps = dict(header["env"]), int(header["steps"])
        trusted = trusts({**env, **header["settings"]})
    except _MALFORMED as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from None

    if encoder_kwargs is not None:  # the stored ones, with the credentials that the file lacks
        settings = settings.model_copy(update={"encoder_kwargs": encoder_kwargs})
    if not encoder and (code := code_named_by(settings.encoder)) and not trusted:
        raise InputError(
            f"{path} names code to import: {', '.join(code)}. If you trust it, pass trust=True or --trust."
        )
    with seeded_torch(0):
        if not encoder and not code_named_by(settings.encoder):
            try:
                with torch.device("meta"):  # so that a header alone cannot make us allocate
                    outline = Policy(*spaces, settings)
            except InputError:
                raise
            except _MALFORMED:
                raise DamagedFileError(f"{path} is damaged: its settings describe no network.") from None
            _check_shapes(path, outline, arrays)
        policy = Policy(*spaces, settings)
    _check_shapes(path, policy, arrays)
    from_arrays(policy, arrays)
    if not all(parameter.isfinite().all() for parameter in policy.parameters()):
        raise DamagedFileError(f"{path} is damaged: some weights are NaN or infinite.")
    policy.env, policy.steps, policy.trusted = env, steps, trusted
    return policy


def read_header(path: Path) -> dict[str, Any]:
    """What `write_policy` put beside the weights. Empty if the file is missing or damaged."""
    try:
        return read_tensors(path, "policy", VERSION)[0] if path.is_file() else {}
    except DamagedFileError:
        return {}


def shape_mismatch(policy: Policy, arrays: Mapping[str, Array]) -> str | None:
    expected = {name: tuple(value.shape) for name, value in policy.state_dict().items()}
    for name in sorted(expected.keys() | arrays.keys()):
        found = arrays[name].shape if name in arrays else None
        if found != expected.get(name) and not (found is None and name.endswith(_OPTIONAL)):
            return f"{name} has shape {found}, and the network needs {expected.get(name)}"
    return None


def _check_shapes(path: Path, policy: Policy, arrays: Mapping[str, Array]) -> None:
    if mismatch := shape_mismatch(policy, arrays):
        raise DamagedFileError(f"{path}: {mismatch}.")
