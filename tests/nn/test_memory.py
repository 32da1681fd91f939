import pytest
import torch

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
