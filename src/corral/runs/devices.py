"""Chooses the device that trains a policy, and describes the back end for the plan."""

import torch

from corral.core.errors import InputError
from corral.envs.adapters.tensors import tensor_device
from corral.envs.engine.envs import Envs
from corral.envs.engine.tensor_steps import why_no_tensor_steps
from corral.nn.cuda_graphs import why_no_graphs
from corral.nn.network import Network
from corral.nn.policy import Policy
from corral.runs.config import Config

# Parameters times a minibatch's rows, from which a GPU should beat the kernels. An estimate, not a measurement.
_WORTH_A_GPU = 20_000_000


def choose_device(name: str) -> torch.device:
    """The device for that setting. With `auto`, a small network may still stay on the CPU: see `leaves_gpu_idle`."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"Setting device={name!r}: should be auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"Setting device={name!r}: PyTorch finds {torch.cuda.device_count()} CUDA devices.")
    return torch.device(name.lower() if kind == "cuda" else kind)


def leaves_gpu_idle(offered: torch.device, config: Config, network: Network) -> bool:
    """Whether `auto` keeps this network, which is still on the CPU, there for speed."""
    is_mlp = not (network.encoder.labels or network.encoder.has_images) and config.memory == "none"
    if offered.type != "cuda" or config.device != "auto" or not config.kernels or not is_mlp:
        return False
    rows = config.batch_size if config.off_policy else min(config.batch_size, config.n_steps * (config.n_envs or 1))
    return rows * sum(parameter.numel() for parameter in network.parameters()) < _WORTH_A_GPU


def why_rollouts_use_host(config: Config, envs: Envs, policy: Policy) -> str | None:
    """Why a rollout does not stay on the device of a tensor simulator. None if it does."""
    preprocessor = policy.preprocessor
    reasons = {
        "the env gives arrays": not tensor_device(envs),
        f"the policy is on {policy.device}": tensor_device(envs) != str(policy.device),
        "the kernels work on arrays": policy.device.type == "cpu" and config.kernels,
        "replay and demonstrations are kept there": config.off_policy or not config.algorithm.learns_from_envs,
        "overlap is on": config.overlap is True,
        "it has an action mask": preprocessor.mask_leaf is not None,
        "an observation is discrete, or wider than float32": any(
            vector.one_hot or vector in preprocessor.wide_vectors for vector in preprocessor.vectors
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None) or why_no_tensor_steps(envs.engine)


def describe_rollouts(config: Config, envs: Envs, policy: Policy) -> list[str]:
    """A line for the plan, unless the simulator and the kernels share their memory anyway."""
    if not (reason := why_rollouts_use_host(config, envs, policy)):
        return ["rollouts stay on the simulator's device"]
    return [] if tensor_device(envs) in (None, "cpu") else [f"each step is copied through the host's memory: {reason}"]


def describe_path(policy: Policy, config: Config, threads: int, gpu_is_idle: bool, no_kernels: str | None) -> list[str]:
    """Lines for the plan, on what runs the updates.

    Args:
        policy: On its device.
        config: The run's settings.
        threads: How many CPU threads an update uses.
        gpu_is_idle: Whether `device=auto` chose the CPU although there is a GPU.
        no_kernels: Why the losses were not compiled for the CPU, if they were not.
    """
    on_gpu = policy.device.type == "cuda"
    if on_gpu:
        fast = "CUDA graphs"
        fallback_reason = why_no_graphs(policy.network) if config.cuda_graphs else "cuda_graphs=false"
    else:
        fast, fallback_reason = "Numba kernels", no_kernels
    path = (
        f"PyTorch autograd on {policy.device} ({fallback_reason})" if fallback_reason else f"{fast} on {policy.device}"
    )
    hardware = torch.cuda.get_device_name(policy.device) if on_gpu else f"{threads} thread{'s' if threads > 1 else ''}"
    why = "a network this small should be slower on the GPU; device=cuda insists"
    return [f"{path}, {hardware}", why] if gpu_is_idle else [f"{path}, {hardware}"]
