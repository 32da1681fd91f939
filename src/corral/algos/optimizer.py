"""Gradient clipping and Adam or RMSprop on the flat parameter vector: one state for autograd and the kernels."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from corral.core.spaces import Array
from corral.kernels import optimizers
from corral.kernels.optimizers import ADAM_DECAYS, RMSPROP_DECAY, OptimizerState
from corral.policy.flat import FlatParameters

_KINDS = {"adam": optimizers.ADAM, "rmsprop": optimizers.RMSPROP, "rmsprop_tf": optimizers.RMSPROP_TF}


class Optimizer:
    def __init__(self, flat: FlatParameters, kind: str, epsilon: float, max_grad_norm: float, fused: bool) -> None:
        self.flat, self.kind, self.epsilon, self.max_grad_norm = flat, _KINDS[kind], epsilon, max_grad_norm
        self.fused = fused  # one pass in a kernel in place of ten in PyTorch; for the CPU
        self.mean, self.mean_square = flat.zeros(), flat.zeros()
        if self.kind == optimizers.RMSPROP_TF:
            self.mean_square.fill_(1)
        self.steps = torch.zeros((), dtype=torch.float64, device=flat.device)

    def minimize(self, loss: Tensor, learning_rate: Tensor) -> Tensor:
        """One step on these parameters alone, unless the gradient is not finite. Returns its norm."""
        self.flat.gradients.zero_()
        torch.autograd.backward(loss, inputs=[part for part in self.flat.named.values() if part.requires_grad])
        with torch.no_grad():
            norm: Tensor = torch.linalg.vector_norm(self.flat.gradients)
            self.step(learning_rate, norm, norm.isfinite())
        return norm

    def step(self, learning_rate: Tensor, norm: Tensor, enabled: Tensor) -> None:
        """Take a step if `enabled`. That is decided on the device, so the host never waits for it."""
        if self.fused:
            if enabled:
                optimizers.step_all(self.for_kernels(float(learning_rate)), float(norm))
                self.steps += 1
            return
        clip = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        gradients, gate = torch.where(enabled, self.flat.gradients * clip, 0.0), enabled.float()
        self.steps += enabled
        first, second = ADAM_DECAYS if self.kind == optimizers.ADAM else (0.0, RMSPROP_DECAY)
        self.mean.lerp_(gradients, gate * (1 - first))
        self.mean_square.lerp_(gradients.square(), gate * (1 - second))
        rate = learning_rate * gate
        if self.kind == optimizers.ADAM:
            steps = self.steps.clamp(min=1)
            deviation = (self.mean_square / (1 - second**steps)).sqrt_().add_(self.epsilon)
            rate = rate / (1 - first**steps)
        elif self.kind == optimizers.RMSPROP:
            deviation = self.mean_square.sqrt().add_(self.epsilon)
        else:
            deviation = (self.mean_square + self.epsilon).sqrt_()
        self.flat.values.addcdiv_(self.mean * -rate, deviation)

    @cached_property
    def _arrays(self) -> list[Array]:
        vectors = self.flat.values, self.flat.gradients, self.mean, self.mean_square, self.steps
        return [vector.numpy() for vector in vectors]

    def for_kernels(self, learning_rate: float) -> OptimizerState:
        values, gradients, mean, mean_square, steps = self._arrays
        settings = self.kind, int(steps), learning_rate, self.epsilon, self.max_grad_norm
        return OptimizerState(values, gradients, mean, mean_square, *settings)

    def count(self, steps: int) -> None:
        """Add the steps that a kernel took."""
        self._arrays[-1][()] += steps

    def _parts(self) -> dict[str, Tensor]:
        parts = {"steps": self.steps}
        for prefix, vector in (("mean", self.mean), ("mean_square", self.mean_square)):
            parts |= {f"{prefix}.{name}": view for name, view in self.flat.split(vector).items()}
        return parts

    def state(self) -> dict[str, Array]:
        """By parameter name, so that it does not depend on the memory layout."""
        return {name: part.cpu().numpy() for name, part in self._parts().items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        for name, part in self._parts().items():
            part.copy_(torch.tensor(state[name]))
