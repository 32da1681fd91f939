"""The policy file: weights, statistics, spaces, settings and the env's recipe."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from corral.algorithms.registry import build_policy, names_code, stored_name
from corral.core.errors import InputError
from corral.core.space_json import space_from_json, space_to_json
from corral.core.spaces import Array
from corral.core.text import printable
from corral.envs.fingerprint import Fingerprint
from corral.nn.encoders import code_named_by, named
from corral.nn.lineup import Lineup
from corral.nn.policy import Policy
from corral.nn.settings import WHEN_NOT_STORED
from corral.nn.tensor_files import DamagedFileError, read_tensors, write_tensors
from corral.nn.torch_rng import seeded_torch
from corral.nn.weights import from_arrays, shape_mismatch, to_arrays
from corral.runs.storage.stored_config import own_settings_as_data, without_credentials

VERSION = 2
_MALFORMED = (ValueError, TypeError, LookupError, AssertionError, OverflowError, RuntimeError, AttributeError)


def write_policy(path: Path, policy: Policy, score: float | None = None) -> None:
    """`score` is that of the evaluation that made it a run's best policy. The file holds all of a lineup."""
    first, *others = policy.lineup.policies.values() if policy.lineup else [policy]
    settings = dict(first.settings) | own_settings_as_data(dict(first.settings))
    settings |= {"algo": stored_name(first.settings.algo), "encoder": named(first.settings.encoder)}
    header = _spaces(first) | {
        "settings": without_credentials(settings),
        "env": first.env,
        "simulator": first.simulator.model_dump(),
    }
    header, arrays = header | {"steps": first.steps, "score": score}, to_arrays(first)
    if lineup := policy.lineup:
        names = {"agents": lineup.agents, "sides": lineup.sides, "policies": list(lineup.policies)}
        header["lineup"] = names | {"others": list(map(_spaces, others))}
        for number, other in enumerate(others, start=1):
            arrays |= {f"{number}/{name}": array for name, array in to_arrays(other).items()}
    write_tensors(path, "policy", VERSION, header, arrays)


def _spaces(policy: Policy) -> dict[str, Any]:
    return {
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
    }


def read_policy(path: Path, trusts: Callable[[dict[str, Any]], bool], given: Mapping[str, Any] | None = None) -> Policy:
    """The policy, on the CPU.

    Args:
        path: Its file.
        trusts: Says whether the code that these stored settings name may run.
        given: Settings from the user that replace the stored ones, such as the class of an encoder.
    """
    header, arrays = read_tensors(path, "policy", VERSION)
    first = _build(
        path, header, {name: array for name, array in arrays.items() if "/" not in name}, trusts, given or {}
    )
    if "lineup" not in header:
        return first
    try:
        stored, policies = header["lineup"], [first]
        for number, other in enumerate(stored["others"], start=1):
            own = {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"{number}/")}
            spaces = {name: other[name] for name in ("observation_space", "action_space")}
            policies.append(_build(path, header | spaces, own, trusts, given or {}))
        agents, sides = dict(stored["agents"]), [list(map(str, side)) for side in stored["sides"]]
        Lineup(agents, sides, dict(zip(stored["policies"], policies, strict=True)))
    except InputError:
        raise
    except _MALFORMED as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from None
    return first


def _build(
    path: Path,
    header: dict[str, Any],
    arrays: dict[str, Array],
    trusts: Callable[[dict[str, Any]], bool],
    given: Mapping[str, Any],
) -> Policy:
    try:
        kept = {name: value for name, value in {**WHEN_NOT_STORED, **header["settings"]}.items() if name not in given}
        spaces = space_from_json(header["observation_space"]), space_from_json(header["action_space"])
        env, steps = dict(header["env"]), int(header["steps"])
        trusted = trusts({**env, **header["settings"]})
    except _MALFORMED as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from None

    code = code_named_by(kept.get("encoder")) + ([kept["algo"]] if names_code(kept.get("algo")) else [])
    if code and not trusted:
        shown = printable(", ".join(code))
        raise InputError(f"{path} names code to import: {shown}. If you trust it, pass trust=True or --trust.")
    settings = kept | dict(given)
    with seeded_torch(0):
        if not (code or given.keys() & {"algo", "encoder"}):
            try:
                with torch.device("meta"):  # so that a header alone cannot make us allocate
                    outline = build_policy(*spaces, settings)
            except _MALFORMED as error:
                cause = error if isinstance(error, InputError) else "its settings describe no network."
                raise DamagedFileError(f"{path} is damaged: {cause}") from None
            _check_shapes(path, outline, arrays)
        policy = build_policy(*spaces, settings)
    _check_shapes(path, policy, arrays)
    from_arrays(policy, arrays)
    if not all(parameter.isfinite().all() for parameter in policy.parameters()):
        raise DamagedFileError(f"{path} is damaged: some weights are NaN or infinite.")
    policy.env, policy.steps, policy.trusted = env, steps, trusted
    policy.simulator = Fingerprint.in_header(header)
    return policy


def read_header(path: Path) -> dict[str, Any]:
    """What `write_policy` put beside the weights. Empty if the file is missing or damaged."""
    try:
        return read_tensors(path, "policy", VERSION)[0] if path.is_file() else {}
    except DamagedFileError:
        return {}


def _check_shapes(path: Path, policy: Policy, arrays: Mapping[str, Array]) -> None:
    if mismatch := shape_mismatch(policy, arrays):
        raise DamagedFileError(f"{path}: {mismatch}.")
