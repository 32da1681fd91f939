import itertools

import numpy as np
import pytest
import torch

from corral.backends.fused import FusedBackend
from corral.backends.optimizer import Optimizer
from corral.backends.steps import LossOutput, Objective
from corral.data.minibatches import DataSource
from corral.nn.memory import Memory


def step_by_step(memory, inputs, state, keep):
    """Through PyTorch's own cells."""
    cell = torch.lstm_cell if memory.kind == "lstm" else torch.gru_cell
    parameters = memory.input.weight, memory.hidden.weight, memory.input.bias, memory.hidden.bias
    outputs = []
    for step, kept in zip(inputs, keep, strict=True):
        state = state * kept[:, None]
        if memory.kind == "lstm":
            state = torch.cat(cell(step, state.chunk(2, dim=1), *parameters), dim=1)
        else:
            state = cell(step, state, *parameters)
        outputs.append(state[:, : memory.size])
    return torch.stack(outputs)


def own_steps(memory, inputs, state, keep):
    outputs = []
    for step, kept in zip(inputs, keep, strict=True):
        output, state = memory.step(step, state * kept[:, None])
        outputs.append(output)
    return torch.stack(outputs)


@pytest.mark.parametrize("path", [Memory.forward, Memory.fused, own_steps])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("reset_rate", [0.1, 1])
def test_every_path_equals_a_loop_over_pytorchs_cells(path, kind, reset_rate):
    torch.manual_seed(0)
    memory = Memory(kind, 5, 21)
    inputs, state = torch.randn(128, 8, 5, requires_grad=True), torch.randn(8, memory.state_size)
    keep, upstream = (torch.rand(128, 8) > reset_rate).float(), torch.randn(128, 8, 21) / 30
    results = []
    for run in (path, step_by_step):
        outputs = run(memory, inputs, state, keep)
        results.append([outputs, *torch.autograd.grad(outputs, [inputs, *memory.parameters()], upstream)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("use", ["a learned first state", "learned resets", "a penalty on the gradient"])
def test_unusual_gradients_equal_those_of_pytorchs_cells(kind, use):
    torch.manual_seed(0)
    memory, inputs = Memory(kind, 5, 7), torch.randn(6, 3, 5, requires_grad=True)
    state = torch.randn(3, memory.state_size, requires_grad=use == "a learned first state")
    keep = (torch.rand(6, 3) > 0.2).float().requires_grad_(use == "learned resets")
    learned = [tensor for tensor in (inputs, state, keep, *memory.parameters()) if tensor.requires_grad]
    results = []
    for run in (Memory.forward, step_by_step):
        loss = run(memory, inputs, state, keep).square().sum()
        if use == "a penalty on the gradient":
            loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
        results.append(torch.autograd.grad(loss, learned, materialize_grads=True))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


class Sequences(DataSource):
    """One minibatch of tensors of (steps, sequences, columns)."""

    repeats_rows = True

    def __init__(self, **tensors):
        self.tensors, (self.sequence_length, self.count) = tensors, tensors["keep"].shape
        self.batch_size = self.sequence_length * self.count

    def minibatches(self):
        raise NotImplementedError

    def tables(self):
        return {name: tensor.flatten(0, 1) for name, tensor in self.tensors.items()}

    def fill_tables(self):
        return np.arange(self.batch_size).reshape(-1, self.count).T.reshape(1, -1)

    def unpack(self, rows):
        return rows | {"states": rows["states"][: self.count], "keep": rows["keep"].view(-1, self.count)}


@pytest.mark.parametrize(("kind", "layer"), [("lstm", torch.nn.LSTM), ("gru", torch.nn.GRU)], ids=["lstm", "gru"])
def test_two_layers_in_a_compiled_loss_have_the_gradients_of_pytorchs_own(kind, layer):
    torch.manual_seed(0)
    steps, sequences, size = 12, 19, 21
    ours, theirs = torch.nn.ModuleList([Memory(kind, 5, size), Memory(kind, size, size)]), layer(5, size, 2)
    twins = {
        f"{depth}.{part}.{name}": getattr(theirs, f"{name}_{part[0]}h_l{depth}")
        for depth, part, name in itertools.product((0, 1), ("input", "hidden"), ("weight", "bias"))
    }
    ours.load_state_dict(twins)
    inputs, targets, states = (torch.randn(steps, sequences, n) for n in (5, size, 2 * ours[0].state_size))
    keep = (torch.rand(steps, sequences) > 0.2).float()

    def compute(batch):
        features = batch["inputs"].unflatten(0, batch["keep"].shape)
        for memory, state in zip(ours, batch["states"].chunk(2, dim=1), strict=True):
            features = memory(features, state, batch["keep"])
        return LossOutput((features.flatten(0, 1) * batch["targets"]).sum(), torch.tensor(False), {})

    optimizer = Optimizer("optimizer", dict(ours.named_parameters()), "rmsprop", 1e-8)  # its `mean` is the gradient
    source = Sequences(inputs=inputs, targets=targets, states=states, keep=keep)
    backend = FusedBackend([Objective("loss", compute, [optimizer], 1)], source, np.random.default_rng(0), 1)
    result = backend.train_minibatches(1, 0)

    loss, state = 0, torch.stack(states[0].chunk(2, dim=1))
    for step, target, kept in zip(inputs, targets, keep, strict=True):
        parts = [part.contiguous() for part in (state * kept[:, None]).split(size, dim=2)]
        outputs, state = theirs(step[None], tuple(parts) if kind == "lstm" else parts[0])
        loss, state = loss + (outputs * target).sum(), torch.cat(state, dim=2) if kind == "lstm" else state
    loss.backward()
    assert result.totals["loss"][0] == pytest.approx(loss.item(), rel=1e-4)
    for name, twin in twins.items():
        np.testing.assert_allclose(optimizer.state()[f"mean.{name}"], twin.grad, rtol=1e-4, atol=1e-4)
