"""LSTM and GRU layers that reset in mid-sequence and never step through time in Python.

`step` defines the maths. A sequence runs through a Numba scan on CPU and through PyTorch's fused layer
elsewhere; tests hold all three equal.
"""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from corral.kernels import recurrent
from corral.nn.mlp import dense

_SHUT = -1e4  # a gate with this input is exactly 0 in float32


class Memory(nn.Module):
    """The state is (sequences, `state_size`): the hidden vector, and for an LSTM the cell after it."""

    def __init__(self, kind: Literal["lstm", "gru"], inputs: int, size: int) -> None:
        super().__init__()
        self.kind, self.size = kind, size
        self.state_size = 2 * size if kind == "lstm" else size
        gates = size * (4 if kind == "lstm" else 3)
        self.input, self.hidden = dense(inputs, gates), dense(size, gates)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -1 / math.sqrt(size), 1 / math.sqrt(size))
        self.keeps_its_weights = True

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step for (sequences, features): the output and the new state."""
        hidden, size = state[:, : self.size], self.size
        fresh, recalled = self.input(inputs), self.hidden(hidden)
        if self.kind == "lstm":
            gates = fresh + recalled
            write, forget, _, read = gates.sigmoid().chunk(4, dim=1)
            cell = forget * state[:, size:] + write * gates[:, 2 * size : 3 * size].tanh()
            hidden = read * cell.tanh()
            return hidden, torch.cat([hidden, cell], dim=1)
        reset, hold = (fresh[:, : 2 * size] + recalled[:, : 2 * size]).sigmoid().chunk(2, dim=1)
        candidate = (fresh[:, 2 * size :] + reset * recalled[:, 2 * size :]).tanh()
        hidden = candidate + hold * (hidden - candidate)
        return hidden, hidden

    def forward(self, inputs: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        """The outputs for (steps, sequences, features). `keep` is 0 where an episode starts, else 1."""
        if inputs.device.type != "cpu":
            return self.fused(inputs, state, keep)
        scan: Any = _LstmScan if self.kind == "lstm" else _GruScan
        with torch.autocast("cpu", enabled=False):
            gates = self.input(inputs.float())
            outputs: Tensor = scan.apply(gates, self.hidden.weight, self.hidden.bias, state, keep)
        return outputs

    def fused(self, inputs: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        """The same through PyTorch's own layer, which knows no resets, with shapes that never change.

        Before each episode start goes an extra step, marked in an extra input, whose gates wipe the state.
        The sequence is padded to twice its length, which is room for a start at every step.
        """
        steps, sequences, features = inputs.shape
        slots = torch.arange(steps, device=inputs.device)[:, None] + (1 - keep).cumsum(0).long()
        marked = torch.cat([inputs, inputs.new_zeros(steps, sequences, 1)], dim=2)
        wipes = torch.cat([inputs.new_zeros(features), inputs.new_ones(1)]).expand(2 * steps, sequences, -1)
        spread = wipes.scatter(0, slots[:, :, None].expand_as(marked), marked)
        # Shutting the first two gates clears an LSTM. A GRU's candidate must also lose its bias.
        shut = inputs.new_full((2 * self.size,), _SHUT)
        wipe_weight = torch.cat([shut, -self.input.bias[2 * self.size :]])
        input_weight = torch.cat([self.input.weight, wipe_weight[:, None]], dim=1)
        parts = [input_weight, self.hidden.weight, self.input.bias, self.hidden.bias]
        # cuDNN warns unless they lie one after another in memory.
        pieces = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
        weights = [piece.view_as(part) for piece, part in zip(pieces, parts, strict=True)]
        first = [part[None].contiguous() for part in state.split(self.size, dim=1)]
        options = (True, 1, 0.0, torch.is_grad_enabled(), False, False)  # biases, one layer, one direction
        if self.kind == "lstm":
            outputs = torch.lstm(spread, first, weights, *options)[0]
        else:
            outputs = torch.gru(spread, first[0], weights, *options)[0]
        return outputs.gather(0, slots[:, :, None].expand(-1, -1, self.size))


def _array(tensor: Tensor) -> np.ndarray[Any, Any]:
    return tensor.detach().contiguous().numpy()


def _history(first: Tensor, steps: int) -> Tensor:
    history = first.new_empty(steps + 1, *first.shape)
    history[0] = first
    return history


def _parameter_gradients(recalled: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    return recalled.flatten(0, 1).T @ before.flatten(0, 1), recalled.sum((0, 1))


class _LstmScan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fresh: Tensor, weight: Tensor, bias: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        gates = (fresh + bias).contiguous()
        hidden, cell = (_history(part, len(gates)) for part in state.chunk(2, dim=1))
        before = torch.empty_like(hidden[1:])
        recurrent.lstm_forward(*map(_array, (gates, weight.T, keep, hidden, cell, before)))
        context.save_for_backward(gates, weight, keep, cell, before)
        return hidden[1:]

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gates, weight, keep, cell, before = context.saved_tensors
        gates, carried = gates.clone(), before.new_zeros(2, *before.shape[1:])
        recurrent.lstm_backward(*map(_array, (gates, weight, keep, cell, upstream[0], carried)))
        return gates, *_parameter_gradients(gates, before), None, None


class _GruScan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fresh: Tensor, weight: Tensor, bias: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        gates, hidden = fresh.clone(memory_format=torch.contiguous_format), _history(state, len(fresh))
        recalled, before = torch.empty_like(gates), torch.empty_like(hidden[1:])
        recurrent.gru_forward(*map(_array, (gates, weight.T, bias, keep, hidden, recalled, before)))
        context.save_for_backward(gates, weight, keep, recalled, before)
        return hidden[1:]

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gates, weight, keep, recalled, before = context.saved_tensors
        gates, recalled, carried = gates.clone(), recalled.clone(), before.new_zeros(1, *before.shape[1:])
        recurrent.gru_backward(*map(_array, (gates, weight, keep, recalled, before, upstream[0], carried)))
        return gates, *_parameter_gradients(recalled, before), None, None
