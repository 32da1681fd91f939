"""The base of every algorithm: it is given losses and optimisers, and leaves the gradient steps to a back end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from corral.algorithms.declaration import Declaration, Preset, Task
from corral.algorithms.rewards import RewardScaler
from corral.algorithms.schedules import ScheduledValues, value_at
from corral.algorithms.settings import AlgorithmSettings
from corral.backends.autograd import AutogradBackend
from corral.backends.fused import FusedBackend
from corral.backends.optimizer import Optimizer
from corral.backends.selection import BackendSelector
from corral.backends.steps import LossOutput, Objective, Step, TargetNetwork, UpdateResult
from corral.compiler.graph import UnsupportedError
from corral.core.errors import InputError, TrainingError
from corral.core.spaces import Array
from corral.data.demonstrations import Demonstrations
from corral.data.hindsight import RewardFunction
from corral.data.minibatches import DataSource
from corral.data.rollout import Rollout
from corral.envs.engine.values import as_array
from corral.nn.policy import Policy
from corral.nn.torch_rng import seeded_torch
from corral.nn.weights import from_arrays, to_arrays

__all__ = ["Algorithm", "Groups", "Metrics", "Preset", "RunContext", "Task"]

Groups = dict[str, dict[str, Array]]  # of a checkpoint: arrays by name, in groups by name
Metrics = Mapping[str, float]
Module = TypeVar("Module", bound=nn.Module)

_NEVER = torch.tensor(False)
_LEAST_NOISE = 0.25  # with which a clone explores


class RunContext(NamedTuple):
    """What an algorithm gets from its run. It never sees an env."""

    n_envs: int
    generator: np.random.Generator  # for minibatches and their noise; checkpoints hold its state
    compute_reward: RewardFunction  # the env's, for hindsight
    release_envs: Callable[[], None]  # says that no call of `compute_reward` will come before the next gradient step
    starts_trained: bool  # from another run's policy
    threads: int
    demonstrations: Demonstrations | None = None
    stays_on_device: bool = False  # whether rollouts stay on the device of a tensor simulator


class Algorithm(Declaration, ABC):
    """Subclass `OnPolicy` or `OffPolicy`, and declare the losses in `setup`.

    A loss is a method from a minibatch to one number, in plain PyTorch. On the CPU it is traced and compiled for the
    kernels; where that is not possible it runs through autograd, and the plan says why.
    """

    rollout: Rollout  # what the collector fills for `update`
    source: DataSource
    calls_envs = False  # whether an update calls `compute_reward`
    suits_overlap = True  # whether `overlap=auto` may let the envs step during an update

    def __init__(self, policy: Policy, settings: AlgorithmSettings, run: RunContext) -> None:
        self.policy, self.network, self.settings, self.run = policy, policy.network, settings, run
        self.generator = run.generator
        self.reward_scaler = RewardScaler(run.n_envs, settings.gamma)
        self.scales_rewards = settings.normalizes_rewards
        usual_limit = AlgorithmSettings.model_fields["clip_reward"].default
        self.clips_rewards = self.scales_rewards or settings.clip_reward != usual_limit
        self.updates = 0  # as SB3 counts them: epochs on-policy, gradient steps off-policy
        self.gradient_steps = 0
        self.has_cloned = False
        self.optimizers: dict[str, Optimizer] = {}
        self.targets: dict[str, TargetNetwork[Any]] = {}
        self.objectives: list[Objective] = []
        self._modules: dict[str, nn.Module] = {"rewards": self.reward_scaler.moments}
        self._schedules = ScheduledValues(settings, policy.device)
        self._never = _NEVER.to(policy.device)
        self._step: dict[str, Any] = {}  # what the loss that is running has logged, and whether it asks to stop
        self.prepare_data()
        self.setup()
        if not self.objectives:
            raise InputError(f"{type(self).__name__}.setup must call add_loss.")
        self._check_modules()
        self.select_backend()

    @abstractmethod
    def setup(self) -> None:
        """Declare the optimisers, target networks and losses, with the `add_` methods."""

    def add_optimizer(self, name: str = "", *modules: nn.Module, clipped: bool = True) -> Optimizer:
        """An optimiser with the run's settings and learning rate.

        Args:
            name: Tells it from the others, in checkpoints and in the log of its gradient's norm.
            modules: Whose parameters it steps. By default all that no earlier optimiser has, of the network and of
                the modules that have been added so far.
            clipped: Whether `max_grad_norm` applies.
        """
        settings, name = self.settings, f"{name}_optimizer".lstrip("_")
        taken = {parameter for one in self.optimizers.values() for parameter in one.parameters.values()}
        names = {parameter: key for key, parameter in self.network.named_parameters()}
        chosen = {
            names.get(parameter, key if len(modules) == 1 else f"{index}.{key}"): parameter
            for index, module in enumerate(modules)
            for key, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        if not modules:
            chosen = {names.get(one, key): one for key, one in self._trainable().items() if one not in taken}
        if name in self.optimizers or not chosen or taken.intersection(chosen.values()):
            raise InputError(f"{type(self).__name__}: each optimiser needs a name and some parameters of its own.")
        limit = settings.max_grad_norm if clipped and settings.max_grad_norm else math.inf
        fused = settings.kernels and self.policy.device.type == "cpu"
        options = settings.optimizer, settings.optimizer_eps, limit, settings.weight_decay, fused
        self.optimizers[name] = Optimizer(name, chosen, *options)
        return self.optimizers[name]

    def add_loss(self, loss: Callable[[Any], Tensor], *optimizers: Optimizer, every: int = 1) -> None:
        """Minimise a loss in every `every`-th gradient step. Losses run in the order in which they were added.

        Args:
            loss: From a minibatch to one number. It is logged under the function's name.
            optimizers: Those that take a step on it. No other parameter gets its gradient.
            every: 2 runs it in the second gradient step, the fourth, and so on.
        """
        name = getattr(loss, "__name__", "loss").strip("<>")
        if not optimizers or every < 1 or any(objective.name == name for objective in self.objectives):
            raise InputError(f"{type(self).__name__}: add_loss needs a function with a new name, and an optimiser.")

        parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters.values()]

        def compute(batch: Any) -> LossOutput:
            self._step.clear()
            value = self._as_number(name, loss(batch))
            if not value.requires_grad and all(part.requires_grad for part in parameters):
                raise InputError(
                    f"{type(self).__name__}: {name} has no gradient, so nothing would learn from it. "
                    "Compute it from the network's output, outside torch.no_grad()."
                )
            metrics, stop = dict(self._step), self._step.get("", self._never)
            self._step.clear()
            return LossOutput(value, stop, {key: metric.detach() for key, metric in metrics.items() if key})

        self.objectives.append(Objective(name, compute, optimizers, every))

    def add_module(self, name: str, module: Module) -> Module:
        """Keep a module that is not part of the policy on the policy's device, and in checkpoints."""
        self._modules[name] = module.to(self.policy.device)
        return module

    def scheduled(self, name: str) -> Tensor:
        """In a loss: the present value of a setting that is a number or a schedule."""
        return self._schedules.tensor(name)

    def log(self, **metrics: Tensor) -> None:
        """In a loss: log the mean of these numbers over the update, under `train/`."""
        self._step |= {name: self._as_number(name, value) for name, value in metrics.items()}

    def stop_update_if(self, condition: Tensor) -> None:
        """In a loss: where this one boolean holds, skip this gradient step and the rest of the update."""
        self._step[""] = self._as_number("the condition to stop", condition)

    def _all_modules(self) -> nn.Module:
        """The network and the added modules, as one."""
        return nn.ModuleList([self.network, *self._modules.values()])

    def _trainable(self) -> dict[str, nn.Parameter]:
        """The parameters of the network and of the added modules that are not frozen, by name."""
        found: dict[nn.Parameter, str] = {}
        for name, module in (("network", self.network), *self._modules.items()):
            for key, parameter in module.named_parameters(name):
                found.setdefault(parameter, key)
        return {key: parameter for parameter, key in found.items() if parameter.requires_grad}

    def _check_modules(self) -> None:
        """Refuse a module that checkpoints would lose, and a parameter that would never learn."""
        kept = {id(tensor) for tensor in self._all_modules().state_dict(keep_vars=True).values()}
        for name, value in vars(self).items():
            is_module = isinstance(value, nn.Module) and value is not self.policy
            tensors = value.parameters() if is_module else [value] if isinstance(value, nn.Parameter) else []
            if any(id(tensor) not in kept and tensor.requires_grad for tensor in tensors):
                raise InputError(
                    f"{type(self).__name__}: checkpoints would lose the weights of self.{name}. "
                    "Put them in a module, and pass that to add_module."
                )
        trained = {part for loss in self.objectives for one in loss.optimizers for part in one.parameters.values()}
        for name in (name for name, parameter in self._trainable().items() if parameter not in trained):
            raise InputError(
                f"{type(self).__name__}: no loss trains {name}. Add its module before the optimiser that should step "
                "it, and pass that optimiser to add_loss; or freeze it with requires_grad_(False)."
            )

    def _as_number(self, name: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"{type(self).__name__}: {name} must be a tensor that holds one number, not {found}.")
        return value.reshape(())

    # The rest is for the run, and for the two families of algorithms.

    @abstractmethod
    def prepare_data(self) -> None:
        """Make `rollout` and `source`."""

    @abstractmethod
    def update(self, progress: float) -> Metrics:
        """Learn from `rollout`, `progress` of the way through the schedules. Returns what to log."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Lines for the plan."""

    @property
    def wants_cloning(self) -> bool:
        """Whether its policy should first learn the demonstrations' actions. One that is trained already should not."""
        is_untrained = not (self.has_cloned or self.gradient_steps or self.run.starts_trained)
        return self.run.demonstrations is not None and is_untrained and self.network.can_imitate

    def start_from_clone(self, error: float) -> None:
        """The policy has learned those actions, up to about this error in each value."""
        self.network.limit_noise(max(error, _LEAST_NOISE))
        for target in self.targets.values():
            target.polyak_update(1.0)

    def correct_for_lag(self) -> None:
        """On-policy, called before `update` where older weights and statistics collected the rollout."""

    def explore(self, progress: float) -> dict[str, float]:
        """Set how the policy explores from here on. Returns what to log."""
        return {}

    def keep_exploration(self) -> None:
        """Set again what `explore` set last, which weights that the user has loaded may have overwritten."""

    def hold_noise(self, generator: np.random.Generator) -> None:
        """Called with the exploration generator before each rollout, for noise that must last longer than one."""

    def idle_steps(self) -> int:
        """The env steps that may still pass without a gradient step."""
        return 0

    def break_episodes(self) -> None:
        """The envs have taken steps that this algorithm will not see."""

    def reclaim_parameters(self) -> None:
        """Go on training parameters that got new data, and those of the network that took the place of another."""
        in_use = set(self._all_modules().parameters())
        taken = {parameter for one in self.optimizers.values() for parameter in one.parameters.values()}
        new = {key: parameter for key, parameter in self.network.named_parameters() if parameter not in taken}
        for optimizer in self.optimizers.values():
            own = optimizer.parameters.items()
            optimizer.claim({key: old if old in in_use else new.get(key, old) for key, old in own})

    def select_backend(self) -> None:
        """Compile the losses for the network as it is now, or find out why that cannot be done."""
        settings = self.settings
        steps: list[Step] = [*self.objectives, *self.targets.values()]

        def compile_losses() -> FusedBackend:
            if not settings.kernels or self.policy.device.type != "cpu":
                raise UnsupportedError("it is not on the CPU" if settings.kernels else "kernels=false")
            return FusedBackend(steps, self.source, self.generator, self.run.threads)

        for optimizer in self.optimizers.values():
            optimizer.prepare()
        autograd = AutogradBackend(steps, self.source, self.network, settings.cuda_graphs, self.training_mode)
        self.backend = BackendSelector(autograd, compile_losses, self._all_modules(), self, self.training_mode)

    def observe_rewards(self) -> None:
        """Add the rollout's rewards to the statistics that scale and limit them."""
        if self.scales_rewards:
            self.reward_scaler.observe(self.rollout)
        else:
            self.reward_scaler.observe_sizes(self.rollout.rewards)

    def reward_scale_and_limit(self, progress: float) -> tuple[float, float]:
        scaler, settings = self.reward_scaler, self.settings
        limit = value_at(settings.clip_reward, progress) if self.clips_rewards else scaler.raw_limit()
        return scaler.scale() if self.scales_rewards else 1.0, limit

    def follow_schedules(self, progress: float) -> float:
        """Set the scheduled values and the learning rate, and return that."""
        self._schedules.move_to(progress)
        rate = value_at(self.settings.learning_rate, progress)
        for optimizer in self.optimizers.values():
            optimizer.set_learning_rate(rate)
        return rate

    def train_minibatches(self, count: int, rewards: Array, vector_frames: Array) -> UpdateResult:
        """Take that many gradient steps. The rewards and frames that they learn from are quoted if a loss is NaN."""
        if self.calls_envs:
            self.run.release_envs()
        result = self.backend.train_minibatches(count, self.gradient_steps)
        if not result.finite:
            raise _not_finite(result, rewards, as_array(vector_frames))
        self.gradient_steps += result.steps
        return result

    @contextmanager
    def training_mode(self) -> Iterator[None]:
        """Autograd and training mode, with a seed for dropout."""
        seed = hash((self.generator.bit_generator.state["state"]["state"], self.gradient_steps))
        with seeded_torch(seed, self.policy.device), torch.enable_grad():
            self.policy.train()
            try:
                yield
            finally:
                self.policy.eval()

    def state(self) -> tuple[dict[str, Any], Groups]:
        """All that a checkpoint needs beside the policy, but for what belongs to the episodes under way."""
        groups = {name: optimizer.state() for name, optimizer in self.optimizers.items()}
        groups |= {name: to_arrays(module) for name, module in self._modules.items()}
        counts = {"updates": self.updates, "gradient_steps": self.gradient_steps, "has_cloned": self.has_cloned}
        return counts | {"minibatches": self.generator.bit_generator.state}, groups

    def restore(self, header: Mapping[str, Any], groups: Groups) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.restore(groups[name])
        for name, module in self._modules.items():
            from_arrays(module, groups.get(name, {}))
        self.updates, self.generator.bit_generator.state = header["updates"], header["minibatches"]
        self.gradient_steps = header.get("gradient_steps", self.updates)  # format 1 counted them only off-policy
        self.has_cloned = header.get("has_cloned", False)

    def episode_state(self) -> dict[str, Array]:
        """One entry for each env, which a checkpoint holds only if the envs can save their state too."""
        return {"returns": self.reward_scaler.carry}

    def restore_episodes(self, state: Mapping[str, Array]) -> None:
        for name, array in self.episode_state().items():
            array[:] = state[name]


def _not_finite(result: UpdateResult, rewards: Array, vector_frames: Array) -> TrainingError:
    names = [name for name, (total, _) in result.totals.items() if not math.isfinite(total)]
    culprit = next((name for name in names if name.endswith("_loss")), names[0] if names else "loss")
    largest = f"rewards reach {np.abs(rewards).max():.3g}"
    if vector_frames.size:
        largest += f" and observations {np.abs(vector_frames).max():.3g}"
    return TrainingError(
        f"The {culprit.replace('_', ' ')} became NaN or infinite; {largest}. The saved files are from before that. "
        "Lower learning_rate, or set normalize=true."
    )
