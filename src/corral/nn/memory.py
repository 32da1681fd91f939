"""LSTM and GRU layers that reset in mid-sequence and never step through time in Python.

`_step` defines the maths. A sequence runs through the kernels' scan on the CPU, as does a compiled step.
Elsewhere it runs through PyTorch's fused layer. Tests hold them all equal.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from corral.compiler.recurrence import trace_scan, trace_step
from corral.compiler.tracing import Tracer
from corral.kernels.recurrent import LSTM_GATES, Scan, scan_from_python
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
        if (tracer := Tracer.running()) and not torch.is_grad_enabled():
            parts = trace_step(tracer, self.input(inputs), self.hidden.weight, self.hidden.bias, state)
            return parts[0], torch.cat(parts, dim=1)
        return _step(self.input(inputs), self.hidden(state[:, : self.size]), state, self.size)

    def forward(self, inputs: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        """The outputs for (steps, sequences, features). `keep` is 0 where an episode starts, else 1."""
        if inputs.device.type != "cpu":
            return self.fused(inputs, state, keep)
        tracer = Tracer.running()
        scan: Any = functools.partial(trace_scan, tracer) if tracer else _Scan.apply
        with torch.autocast("cpu", enabled=False):
            fresh = self.input(inputs.flatten(0, 1).float())
            outputs: Tensor = scan(fresh, self.hidden.weight, self.hidden.bias, state, keep)
        return outputs.view(*keep.shape, self.size)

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


def _step(fresh: Tensor, recalled: Tensor, state: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The output and the new state, from the input's and the hidden state's parts of the gates."""
    if fresh.shape[1] == LSTM_GATES * size:
        gates = fresh + recalled
        write, forget, _, read = gates.sigmoid().chunk(4, dim=1)
        cell = forget * state[:, size:] + write * gates[:, 2 * size : 3 * size].tanh()
        hidden = read * cell.tanh()
        return hidden, torch.cat([hidden, cell], dim=1)
    reset, hold = (fresh[:, : 2 * size] + recalled[:, : 2 * size]).sigmoid().chunk(2, dim=1)
    candidate = (fresh[:, 2 * size :] + reset * recalled[:, 2 * size :]).tanh()
    hidden = candidate + hold * (state - candidate)
    return hidden, hidden


def _gradients_step_by_step(operands: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor | None, ...]:
    """What the kernels lack: the gradients of the first state and of `keep`, and gradients with a gradient."""
    creates_graph, outputs = torch.is_grad_enabled(), []
    with torch.enable_grad():
        # Views, so that where one operand was computed from another, that path is not counted twice.
        fresh, weight, bias, state, keep = operands = [operand.view_as(operand) for operand in operands]
        for own, kept in zip(fresh.unflatten(0, keep.shape), keep, strict=True):
            state, size = state * kept[:, None], weight.shape[1]
            output, state = _step(own, nn.functional.linear(state[:, :size], weight, bias), state, size)
            outputs.append(output)
        learned = [operand for operand in operands if operand.requires_grad]
        found = iter(torch.autograd.grad(torch.cat(outputs), learned, upstream, create_graph=creates_graph))
    return tuple(next(found) if operand.requires_grad else None for operand in operands)


class _Scan(torch.autograd.Function):
    """The recurrence for a loss that is not compiled. It takes the arguments of `trace_scan`."""

    @staticmethod
    def forward(context: Any, fresh: Tensor, weight: Tensor, bias: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        operands = fresh, weight, bias, state, keep
        fresh, flipped, bias, state, keep = (part.float().contiguous() for part in (fresh, weight.T, bias, state, keep))
        (steps, sequences), (width, size) = keep.shape, weight.shape
        if len(fresh) != keep.numel() or state.shape != (sequences, 2 * size if width == 4 * size else size):
            raise ValueError(
                f"A state of shape {tuple(state.shape)} and resets of shape {tuple(keep.shape)} do not fit."
            )
        gates, (before, saved, hidden) = torch.empty_like(fresh), (fresh.new_empty(len(fresh), size) for _ in range(3))
        context.sizes = width // size, size, steps, sequences, 1
        context.save_for_backward(*operands, gates, before, saved)
        scratch, cells = fresh.new_empty(sequences, width), fresh.new_empty(sequences, size)
        addresses = _addresses(flipped, keep, gates, before, saved, fresh, hidden, scratch, bias, state)
        scan = Scan(*context.sizes, *addresses)._replace(states_width=state.shape[1], cells=cells.data_ptr())
        scan_from_python(scan, sequences)
        return hidden

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        *operands, gates, before, saved = context.saved_tensors
        if torch.is_grad_enabled() or any(context.needs_input_grad[3:]):
            return _gradients_step_by_step(operands, upstream[0])
        weight, keep, d_hidden = (part.float().contiguous() for part in (operands[1], operands[4], upstream[0]))
        d_fresh = torch.empty_like(gates)
        d_recalled = d_fresh if context.sizes[0] == LSTM_GATES else torch.empty_like(gates)
        scratch = gates.new_empty(keep.shape[1], len(weight))
        addresses = _addresses(weight, keep, gates, before, saved, d_fresh, d_hidden, scratch)
        scan_from_python(Scan(*context.sizes, *addresses)._replace(recalled=d_recalled.data_ptr()), keep.shape[1])
        return d_fresh, (before.T @ d_recalled).T, d_recalled.sum(0), None, None


def _addresses(*tensors: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
