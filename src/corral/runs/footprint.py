"""Refuses settings that need more memory than the process can have, as early as that can be known.

Every figure is a lower bound, so a run that would fit is never refused.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from corral.core.memory import check_fits
from corral.data.rollout import frame_bytes
from corral.nn.policy import Policy
from corral.runs import presets
from corral.runs.config import Config

_BYTES_PER_WEIGHT = 4 * 3  # float32: itself, its gradient, and at least one moment in the optimiser
_SMALLER_NETWORK = "Lower net_arch or memory_size, or choose a smaller encoder."
# What each step holds beside its observation and action.
_ROLLOUT_STEP_BYTES, _REPLAY_STEP_BYTES, _TARGET_BYTES = 32, 21, 36
_EVALUATION_EPISODE_BYTES = 250


def _parts(config: Config, weights: int, observation: int, action: int, state: int) -> dict[tuple[str, str], int]:
    """Bytes by subject and advice. The last three arguments are the bytes of one step's."""
    steps = (config.n_envs or 1) * (config.steps_per_rollout if config.off_policy else config.n_steps)
    length = "train_freq" if config.off_policy else "n_steps, n_epochs"
    rollout = steps * (observation + action + _ROLLOUT_STEP_BYTES)
    rollout += (config.n_envs or 1) * (config.frame_stack * observation + state)
    others = {}
    if config.off_policy:
        replay = f"A replay of {config.buffer_size:,} steps", "Lower buffer_size, or resize the images."
        others[replay] = config.buffer_size * (observation + action + _REPLAY_STEP_BYTES)
        row = config.frame_stack * (2 * observation + 16) + action + 32  # two stacks, and their places in the replay
        others["A minibatch", "Lower batch_size or frame_stack."] = config.batch_size * row
    else:
        rollout += steps * (action + _TARGET_BYTES)
        if config.memory == "none":
            rollout += 8 * config.n_epochs * steps  # the order of the minibatches
    return others | {
        (f"A network of {weights:,} weights", _SMALLER_NETWORK): weights * _BYTES_PER_WEIGHT,
        ("A rollout", f"Lower {length} or n_envs, or resize the images."): rollout,
    }


def _check(parts: Mapping[tuple[str, str], int], caveat: str = "") -> None:
    subject, advice = largest = max(parts, key=parts.__getitem__)
    check_fits(subject, parts[largest], caveat + advice)
    check_fits(f"{subject}, with the rest of the run,", sum(parts.values()), caveat + advice)


def check_settings_fit(given: Config) -> None:
    """Before any env is built, so for the smallest spaces and the smallest defaults that there could be."""
    estimates = []
    for images in (False, True):
        config = presets.with_defaults(given, given.n_envs or 1, images, False)
        sides = (itertools.pairwise(config.hidden_widths(side)) for side in ("pi", "vf"))
        weights = max(sum(inputs * outputs for inputs, outputs in side) for side in sides)
        weights += 0 if config.memory == "none" else 3 * config.memory_size**2
        # A replay's size hinges on the observations, so it waits for them.
        estimates.append(_parts(config.model_copy(update={"buffer_size": 0}), weights, 1, 4, 0))
    _check(min(estimates, key=lambda parts: sum(parts.values())), "Any env would need that much. ")


def _parts_with(config: Config, policy: Policy, on_cpu: bool) -> dict[tuple[str, str], int]:
    weights = sum(parameter.numel() for parameter in policy.parameters()) if on_cpu else 0
    return _parts(config, weights, frame_bytes(policy), 4 * policy.coding.width, 4 * policy.network.state_size)


def check_run_fits(config: Config, policy: Policy, on_cpu: bool) -> None:
    """Once the network is known, and before the rest is allocated."""
    _check(_parts_with(config, policy, on_cpu))


def run_bytes(config: Config, policy: Policy) -> int:
    return sum(_parts_with(config, policy, policy.device.type == "cpu").values())


def check_experience_fits(policy: Policy, steps: int) -> None:
    each = 3 * frame_bytes(policy) + 8 * policy.coding.width + _ROLLOUT_STEP_BYTES
    check_fits(f"Experience of {steps:,} steps", steps * each, "Collect it in several calls.")


def check_evaluation_fits(episodes: int) -> None:
    check_fits(f"An evaluation of {episodes:,} episodes", episodes * _EVALUATION_EPISODE_BYTES, "Ask for fewer.")


class WeightBudget(TorchFunctionMode):
    """Counts the tensors that layers allocate while a network is built, a user's encoder included."""

    total = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty:
            self.total += function(*args, **{**kwargs, "device": "meta"}).numel()
            check_fits(f"A network of {self.total:,} weights or more", self.total * _BYTES_PER_WEIGHT, _SMALLER_NETWORK)
        return function(*args, **kwargs)
