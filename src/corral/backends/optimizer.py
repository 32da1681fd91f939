"""Gradient clipping, weight decay and Adam or RMSprop on a flat parameter vector, with one state for every back end."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from corral.core.spaces import Array
from corral.kernels import optimizers
from corral.kernels.memory import padded
from corral.kernels.optimizers import ADAM_DECAYS, RMSPROP_DECAY

_KINDS = {"adam": optimizers.ADAM, "rmsprop": optimizers.RMSPROP, "rmsprop_tf": optimizers.RMSPROP_TF}


class Optimizer:
    """Moves some parameters, and their `.grad`, into flat vectors, so that a step is one pass over each.

    Args:
        name: Its group in a checkpoint.
        parameters: By the names under which a checkpoint holds their running means. They keep their strides.
        kind: `adam`, `rmsprop` or `rmsprop_tf`.
        epsilon: Added to the root of the mean square.
        max_grad_norm: Longer gradients are scaled down to this.
        weight_decay: The share of a weight that each step takes away, over the learning rate, as in AdamW.
        fused: Step in a kernel, in place of ten PyTorch operations. For the CPU.
    """

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, nn.Parameter],
        kind: str,
        epsilon: float,
        max_grad_norm: float = math.inf,
        weight_decay: float = 0.0,
        fused: bool = False,
    ) -> None:
        self.name, self.parameters, self.fused = name, dict(parameters), fused
        self.kind, self.epsilon, self.max_grad_norm = _KINDS[kind], epsilon, max_grad_norm
        self.weight_decay = weight_decay
        self.device = next(iter(parameters.values())).device
        self.spans: dict[str, range] = {}  # where each parameter lies in the vectors
        self.size = 0
        for key, parameter in parameters.items():
            parameter.data = parameter.data.clone()  # a slice of a larger tensor has gaps, which the copy closes
            self.spans[key] = range(self.size, self.size + padded(parameter.numel()))
            self.size = self.spans[key].stop
        self.values, self.gradients, self.mean, self.mean_square = (self._zeros() for _ in range(4))
        self.decay = self._zeros() if weight_decay else None
        if self.kind == optimizers.RMSPROP_TF:
            self.mean_square.fill_(1)
        self.scalars = torch.tensor(
            [self.kind, 0, 0, epsilon, max_grad_norm, 0], dtype=torch.float64, device=self.device
        )
        self.steps, self.learning_rate = self.scalars[optimizers.STEPS], self.scalars[optimizers.LEARNING_RATE]
        self._rate: float | None = None
        self._layouts = {key: (parameter.shape, parameter.stride()) for key, parameter in parameters.items()}
        self.claim(parameters)
        self.prepare()

    def claim(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Step these parameters under these names, where they fit, and move their values into the flat vector."""
        values = {key: parameter.detach().clone() for key, parameter in parameters.items()}  # some may lie in it now
        for key, parameter in parameters.items():
            view = self._view(self.values, key)
            if (parameter.shape, parameter.dtype, parameter.device) == (view.shape, view.dtype, view.device):
                parameter.data = view.copy_(values[key])
                self.parameters[key] = parameter

    def _zeros(self) -> Tensor:
        return torch.zeros(self.size, device=self.device)  # PyTorch aligns it to a cache line

    def _split(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of a flat vector, by parameter name."""
        return {key: self._view(vector, key) for key in self.parameters}

    def _view(self, vector: Tensor, key: str) -> Tensor:
        return vector.as_strided(*self._layouts[key], self.spans[key].start)

    def prepare(self) -> None:
        """Follow what the user may have done to the parameters: `zero_grad()` detaches them, and some may be frozen."""
        for key, view in self._split(self.gradients).items():
            self.parameters[key].grad = view
        for key, parameter in self.parameters.items():
            is_matrix = "weight" in key.rpartition(".")[2] and parameter.ndim > 1
            span, decays = self.spans[key], parameter.requires_grad and is_matrix
            if self.decay is not None:
                self.decay[span.start : span.stop] = self.weight_decay if decays else 0
            if not parameter.requires_grad:
                self.mean[span.start : span.stop] = 0  # or its momentum would carry it on

    def set_learning_rate(self, rate: float) -> None:
        if rate != self._rate:
            self._rate = rate
            self.learning_rate.fill_(rate)

    def addresses(self, start: int = 0) -> tuple[int, tuple[int, int, int, int], int]:
        """The arguments of `kernels.optimizers.optimizer_step`, for the parameters from this offset on."""
        values, gradients, mean, mean_square = (
            vector.data_ptr() + 4 * start for vector in (self.values, self.gradients, self.mean, self.mean_square)
        )
        decay = 0 if self.decay is None else self.decay.data_ptr() + 4 * start
        return self.scalars.data_ptr(), (values, gradients, mean, mean_square), decay

    def step(self, norm: Tensor, enabled: Tensor) -> None:
        """Take a step if `enabled`. That is decided on the device, so the host never waits for it."""
        if self.fused:
            if enabled:
                self.steps += 1
                self.scalars[optimizers.NORM] = norm
                optimizers.step_from_python(*self.addresses(), self.size)
            return
        clip = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        gradients, gate = torch.where(enabled, self.gradients * clip, 0.0), enabled.float()
        self.steps += enabled
        first, second = ADAM_DECAYS if self.kind == optimizers.ADAM else (0.0, RMSPROP_DECAY)
        self.mean.lerp_(gradients, gate * (1 - first))
        self.mean_square.lerp_(gradients.square(), gate * (1 - second))
        rate = self.learning_rate * gate
        if self.decay is not None:
            self.values.addcmul_(self.values, self.decay * -rate)
        if self.kind == optimizers.ADAM:
            steps = self.steps.clamp(min=1)
            deviation = (self.mean_square / (1 - second**steps)).sqrt_().add_(self.epsilon)
            rate = rate / (1 - first**steps)
        elif self.kind == optimizers.RMSPROP:
            deviation = self.mean_square.sqrt().add_(self.epsilon)
        else:
            deviation = (self.mean_square + self.epsilon).sqrt_()
        self.values.addcdiv_(self.mean * -rate, deviation)

    def _parts(self) -> dict[str, Tensor]:
        parts = {"steps": self.steps}
        for prefix, vector in (("mean", self.mean), ("mean_square", self.mean_square)):
            parts |= {f"{prefix}.{key}": view for key, view in self._split(vector).items()}
        return parts

    def state(self) -> dict[str, Array]:
        """By parameter name, so that it does not depend on the memory layout."""
        return {name: part.cpu().numpy() for name, part in self._parts().items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        for name, part in self._parts().items():
            part.copy_(torch.tensor(state[name]))
