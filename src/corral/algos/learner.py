"""What every algorithm has in common: some settings, and the calls that a run makes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, Field

from corral.algos.optimizer import Optimizer
from corral.algos.rewards import RewardScaler
from corral.algos.schedules import Schedule, read_schedule
from corral.collect.rollout import Rollout
from corral.core.errors import TrainingError
from corral.core.settings import Settings
from corral.core.spaces import Array
from corral.policy.file import from_arrays, to_arrays
from corral.policy.flat import FlatParameters
from corral.policy.policy import Policy
from corral.policy.settings import STOCHASTIC
from corral.policy.torch_rng import seeded_torch

Groups = dict[str, dict[str, Array]]


def _read_entropy_weight(value: Any) -> Any:
    if not (isinstance(value, str) and value.lower().startswith("auto")):
        return read_schedule(value)
    start = re.fullmatch(r"auto(?:_(\d*\.?\d+(?:e-?\d{1,2})?))?", value.lower())
    if not start or not float(start[1] or 1):
        raise ValueError("should be auto, or auto_X to start from a positive X")
    return value.lower()


class LearnerSettings(Settings):
    n_steps: int = Field(128, ge=1)
    """Steps that each env takes in a rollout. For DQN and SAC, as in SB3, the rewards in an n-step return."""
    batch_size: int = Field(256, ge=1)
    """Steps in a minibatch."""
    learning_rate: Schedule = 3e-4
    """A number, `lin_X` for a fall from X to 0, or a list of values to pass through."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount."""
    ent_coef: Annotated[float | list[float] | str, BeforeValidator(_read_entropy_weight), STOCHASTIC] = 0.0
    """The weight of the entropy bonus. Takes a schedule. SAC tunes it with `auto`, or `auto_X` to start from X."""
    max_grad_norm: float | None = Field(0.5, gt=0)
    """Longer gradients are scaled down to this."""
    clip_reward: Schedule = 10.0
    """The limit of a scaled reward. DQN and SAC also hold raw rewards to any limit but this one. Takes a schedule."""
    optimizer: Literal["adam", "rmsprop", "rmsprop_tf"] = "adam"
    """`rmsprop_tf` is TensorFlow's variant, with epsilon under the root."""
    optimizer_eps: float = Field(1e-5, gt=0)
    """The optimiser's epsilon."""
    kernels: bool = True
    """On the CPU, run MLPs, CNNs and the optimiser through Numba. Otherwise through plain PyTorch."""
    cuda_graphs: bool = False
    """On a GPU, record each step of acting and learning once, and replay it."""


class Learner(ABC):
    threads = 1  # that its kernels may use
    starts_trained = False  # from another run's policy

    def __init__(self, policy: Policy, settings: LearnerSettings, envs: int, generator: np.random.Generator) -> None:
        self.policy, self.generator = policy, generator
        self.reward_scaler = RewardScaler(envs, settings.gamma)
        self.optimizers: dict[str, Optimizer] = {}
        self.updates = 0  # as SB3 counts them: PPO's epochs, the others' gradient steps
        self.clips_rewards = policy.settings.normalizes_rewards
        self._settings = settings

    def add_optimizer(self, name: str, flat: FlatParameters) -> Optimizer:
        settings = self._settings
        limit, fused = settings.max_grad_norm or np.inf, settings.kernels and flat.device.type == "cpu"
        self.optimizers[name] = Optimizer(flat, settings.optimizer, settings.optimizer_eps, limit, fused)
        return self.optimizers[name]

    @abstractmethod
    def update(self, rollout: Rollout, progress: float) -> dict[str, float]:
        """Learn from one rollout, `progress` of the way through the schedules. Returns what to log."""

    @abstractmethod
    def describe(self, rollout: Rollout) -> list[str]:
        """Lines for the plan."""

    def explore(self, progress: float) -> dict[str, float]:
        """Set how the policy explores from here on. Returns what to log."""
        return {}

    def hold_noise(self, generator: np.random.Generator) -> None:  # noqa: B027
        """Called with the exploration generator before each rollout, for noise that must last longer than one."""

    def idle_steps(self) -> int:
        """The env steps that may still pass without a gradient step."""
        return 0

    def break_episodes(self) -> None:  # noqa: B027
        """The envs have taken steps that this learner will not see."""

    def state(self) -> tuple[dict[str, Any], Groups]:
        """All that a checkpoint needs beside the policy, but for what belongs to the episodes under way."""
        groups = {name: optimizer.state() for name, optimizer in self.optimizers.items()}
        header = {"updates": self.updates, "minibatches": self.generator.bit_generator.state}
        return header, groups | {"rewards": to_arrays(self.reward_scaler.moments)}

    def restore(self, header: Mapping[str, Any], groups: Groups) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.restore(groups[name])
        from_arrays(self.reward_scaler.moments, groups["rewards"])
        self.updates, self.generator.bit_generator.state = header["updates"], header["minibatches"]

    def episode_state(self) -> dict[str, Array]:
        """One entry for each env, which a checkpoint holds only if the envs can save their state too."""
        return {"returns": self.reward_scaler.carry.numpy()}

    def restore_episodes(self, state: Mapping[str, Array]) -> None:
        for name, array in self.episode_state().items():
            array[:] = state[name]

    @contextmanager
    def training(self, seed: int) -> Iterator[None]:
        """Autograd and training mode, with a seed for dropout."""
        for optimizer in self.optimizers.values():
            optimizer.flat.attach_gradients()
        with seeded_torch(seed, self.policy.device), torch.enable_grad():
            self.policy.train()
            try:
                yield
            finally:
                self.policy.eval()


def not_finite(found: Mapping[str, float], rewards: Array, vector_frames: Array) -> TrainingError:
    """The error for a gradient step that gave these figures, on this data."""
    culprit = next((name for name, value in found.items() if not np.isfinite(value)), "loss")
    largest = f"rewards reach {np.abs(rewards).max():.3g}"
    if vector_frames.size:
        largest += f" and observations {np.abs(vector_frames).max():.3g}"
    return TrainingError(
        f"The {culprit} became NaN or infinite; {largest}. The saved files are from before that. "
        "Lower learning_rate, or set normalize=true."
    )
