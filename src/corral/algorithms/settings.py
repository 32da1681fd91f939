"""The settings that every algorithm has."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from corral.algorithms.schedules import Schedule, read_schedule
from corral.nn.settings import PolicySettings


def _read_entropy_weight(value: Any) -> Any:
    if not (isinstance(value, str) and value.lower().startswith("auto")):
        return read_schedule(value)
    start = re.fullmatch(r"auto(?:_(\d*\.?\d+(?:e-?\d{1,2})?))?", value.lower())
    if not start or not float(start[1] or 1):
        raise ValueError("should be auto, or auto_X to start from a positive X")
    return value.lower()


class AlgorithmSettings(PolicySettings):
    n_steps: int = Field(128, ge=1)
    """Steps that each env takes in a rollout. Off-policy, as in SB3, the rewards in an n-step return."""
    batch_size: int = Field(256, ge=1)
    """Steps in a minibatch."""
    learning_rate: Schedule = 3e-4
    """A number, `lin_X` for a fall from X to 0, or a list of values to pass through."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount."""
    ent_coef: Annotated[float | list[float] | str, BeforeValidator(_read_entropy_weight)] = 0.0
    """The weight of the entropy bonus. Takes a schedule. Off-policy, `auto` tunes it, and `auto_X` starts from X."""
    max_grad_norm: float | None = Field(0.5, gt=0)
    """Longer gradients are scaled down to this."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled, as in AdamW: a step shrinks each weight matrix by this times the learning rate."""
    clip_reward: Schedule = 10.0
    """The limit of a scaled reward. Any other value than the default also limits raw rewards. Takes a schedule."""
    optimizer: Literal["adam", "rmsprop", "rmsprop_tf"] = "adam"
    """`rmsprop_tf` is TensorFlow's variant, with epsilon under the root."""
    optimizer_eps: float = Field(1e-5, gt=0)
    """The optimiser's epsilon."""
    held_out: float = Field(0.1, ge=0, le=0.5)
    """The share of `demonstrations` on which cloning is judged and stopped, and does not train."""
    kernels: bool = True
    """On the CPU, run networks, losses and the optimiser through Numba kernels. Otherwise through plain PyTorch."""
    cuda_graphs: bool = False
    """On a GPU, record each step of acting and learning once, and replay it."""
