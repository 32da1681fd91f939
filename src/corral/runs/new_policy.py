"""The settings and the policy with which a run starts, once its envs are open."""

from typing import Any

import torch
from gymnasium import spaces

from corral.algorithms.registry import build_policy, stored_name
from corral.core.cores import torch_threads
from corral.core.errors import InputError
from corral.core.seeding import Stream, derive_generator, derive_seeds
from corral.core.spaces import Space
from corral.envs.adapters.tensors import tensor_device
from corral.envs.engine.envs import Envs
from corral.envs.normalizers import Replaced
from corral.nn.observations import check_spaces
from corral.nn.policy import Policy
from corral.nn.preprocessing import MASK_KEY, Preprocessor
from corral.nn.torch_rng import seeded_torch
from corral.nn.weights import from_arrays, shape_mismatch, to_arrays
from corral.runs import devices, footprint, presets
from corral.runs.config import Config
from corral.runs.opening import borrows_envs
from corral.runs.storage.env_changes import check_key_order

CRITIC_KEY = "critic"
_ACTOR_GROUPS = ("policy", "actor")  # Isaac Lab's name, and mjlab's


def complete_config(given: Config, envs: Envs, device: torch.device) -> Config:
    """The user's settings, with the defaults that suit these envs and the available device."""
    if tensor_device(envs):
        given = _scoring_whole_batch(_choosing_actor_group(given, envs.single_observation_space), envs)
    given = _hiding_critic_key(given, envs.single_observation_space)
    images = bool(Preprocessor(envs.single_observation_space, given).images)
    config = presets.with_defaults(given, envs.num_envs, images, images and device.type == "cuda", tensor_device(envs))
    return presets.with_replaced_normalizers(config, Replaced.of(envs), images)


def _choosing_actor_group(given: Config, space: Space) -> Config:
    """A tensor simulator's other groups are for a critic, a teacher or a discriminator, and are absent on a robot."""
    keys = list(space.spaces) if isinstance(space, spaces.Dict) else []
    group = next((key for key in _ACTOR_GROUPS if key in keys), None)
    if group is None or given.obs_keys is not None or set(keys) <= {group, MASK_KEY}:
        return given
    return given.with_algorithm(given.given() | {"obs_keys": [group]})


def _scoring_whole_batch(given: Config, envs: Envs) -> Config:
    """All its envs play anyway, and the first few are no fair sample: Isaac Lab assigns terrains by index."""
    if not borrows_envs(given, envs):
        return given
    return given.with_algorithm({"eval_episodes": max(envs.num_envs, given.eval_episodes)} | given.given())


def _hiding_critic_key(given: Config, space: Space) -> Config:
    """A key of that name holds what a deployed actor will not have."""
    keys = list(space.spaces) if isinstance(space, spaces.Dict) else []
    others = [key for key in keys if key != CRITIC_KEY]
    if given.critic_obs_keys is not None or CRITIC_KEY not in keys or not others:
        return given
    if CRITIC_KEY in (given.obs_keys or ()):
        return given
    if given.algorithm.uses("critic_obs_keys", [CRITIC_KEY]):
        return given.with_algorithm(given.given() | {"critic_obs_keys": [CRITIC_KEY]})
    return given.with_algorithm(given.given() | {"obs_keys": given.obs_keys or others})


def new_policy(config: Config, envs: Envs, device: torch.device, parent: Policy | None) -> Policy:
    """A policy on the device that will train it.

    Args:
        config: The settings, with the defaults filled in.
        envs: The envs that it will act in.
        device: The one that is available. With `device=auto`, a small MLP stays on the CPU.
        parent: A policy whose weights and statistics it starts from, if any.
    """
    with seeded_torch(derive_seeds(config.seed, Stream.WEIGHTS, 1)[0]), torch_threads(1):
        with footprint.WeightBudget():
            policy = build_policy(envs.single_observation_space, envs.single_action_space, dict(config))
        footprint.check_run_fits(config, policy, device.type == "cpu")
        if config.ortho_init:
            policy.network.initialize_orthogonally()
    if parent:
        _inherit(policy, parent)
    policy.generator, policy.trusted = derive_generator(config.seed, Stream.WEIGHTS), True
    simulators = tensor_device(envs) if config.collector == "local" else None
    if config.device == "auto" and simulators and simulators.startswith("cuda"):
        return policy.to(simulators)
    return policy.to("cpu" if devices.leaves_gpu_idle(device, config, policy.network) else device)


def _inherit(policy: Policy, parent: Policy) -> None:
    if type(policy.network).__qualname__ != type(parent.network).__qualname__:
        theirs, ours = stored_name(parent.settings.algo), stored_name(policy.settings.algo)
        raise InputError(f"init_from has a network for algo={theirs}, not {ours}.")
    check_spaces(parent.preprocessor, parent.coding.layout, policy.observation_space, policy.action_space)
    check_key_order(parent.observation_space, parent.action_space, policy)
    check_shapes(policy, arrays := to_arrays(parent), "init_from")
    from_arrays(policy, arrays)


def check_shapes(policy: Policy, arrays: dict[str, Any], origin: str) -> None:
    if mismatch := shape_mismatch(policy, arrays):
        raise InputError(f"{origin} does not fit the network of these settings and this env: {mismatch}.")
