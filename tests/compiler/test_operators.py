"""Compiled losses against autograd: values and gradients, operator by operator and in random compositions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from corral.backends.fused import FusedBackend
from corral.backends.optimizer import Optimizer
from corral.backends.steps import LossOutput, Objective
from corral.compiler.graph import UnsupportedError
from corral.compiler.rowwise import RowwiseProgram
from corral.data.minibatches import DataSource
from corral.kernels.interpreter import interpret

WIDTH = 6


class OneTable(DataSource):
    repeats_rows = False

    def __init__(self, table):
        self.table, self.batch_size = table, len(table)

    def minibatches(self):
        yield self.table

    def tables(self):
        return {"x": self.table}

    def fill_tables(self):
        return np.arange(self.batch_size)[None]

    def unpack(self, rows):
        return rows["x"]


def compare(function, rows=70, width=WIDTH):
    """`function` gets the output of a linear layer, the raw rows, and a vector of parameters."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        table, model = torch.randn(rows, width), nn.Linear(width, width)
        model.extra = nn.Parameter(torch.randn(width))

    def compute(x):
        return LossOutput(function(model(x), x, model.extra).float().mean(), torch.tensor(False), {})

    expected = compute(table).loss
    gradients = torch.autograd.grad(expected + 0 * model.extra.sum(), list(model.parameters()), materialize_grads=True)
    optimizer = Optimizer("optimizer", dict(model.named_parameters()), "rmsprop", 1e-8)  # its `mean` is the gradient
    backend = FusedBackend([Objective("loss", compute, [optimizer], 1)], OneTable(table), np.random.default_rng(0), 1)
    result = backend.train_minibatches(1, 0)
    assert result.totals["loss"][0] == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    for name, gradient in zip(optimizer.parameters, gradients, strict=True):
        scale = float(gradient.abs().max())
        np.testing.assert_allclose(optimizer.state()[f"mean.{name}"], gradient, rtol=1e-3, atol=1e-6 + 1e-4 * scale)


CASES = {
    "arithmetic": lambda y, x, p: (2 - y) * x / (3 + y.abs()) - torch.add(y, p, alpha=2) + 1 / (1 + y * y),
    "powers": lambda y, x, p: y**3 + (y * y + 1) ** -1.5 + (y.square() + 1).rsqrt() + (y.abs() + 1).sqrt(),
    "exp and log": lambda y, x, p: (3 * y).exp() + (y * y + 1e-3).log() + (y * y).log1p() + y.expm1() + y.erf(),
    "activations": lambda y, x, p: sum(
        module(3 * y) * (k + 1)
        for k, module in enumerate(
            [nn.Tanh(), nn.ReLU(True), nn.GELU(), nn.GELU("tanh"), nn.ELU(), nn.SiLU(), nn.Mish(), nn.Softplus(2, 3)]
        )
    ),
    "more activations": lambda y, x, p: nn.LeakyReLU(0.2)(y) + nn.ELU(0.5)(y) + nn.ReLU6()(9 * y) + (50 * y).sigmoid(),
    "clamps": lambda y, x, p: y.clamp(-0.3, 0.4) * y.clamp(min=p) + torch.minimum(y, x) * torch.max(y, p),
    "masks": lambda y, x, p: torch.where((y > 0) & ~(x <= 0.2) | (x == 1), y, -x).masked_fill(x >= 1, 3) * (y != x),
    "rounding": lambda y, x, p: y * ((3 * x).long() + x.floor() + x.sign() + x.bool()),
    "views": lambda y, x, p: y[:, ::2] * y[:, 3:] + y.view(-1, 2, 3).transpose(1, 2).reshape(-1, 3, 2)[..., 1],
    "split and join": lambda y, x, p: torch.cat([y.chunk(2, 1)[1], x, p.expand(len(y), -1)], 1).square(),
    "rows not first": lambda y, x, p: torch.stack([y, x * y]).min(0).values.t().square(),
    "constant indices": lambda y, x, p: y[:, [5, 0, 0]] * y[:, torch.tensor([[1, 2, 3]])][:, 0],
    "gather": lambda y, x, p: y.gather(1, x.argmax(1, keepdim=True)) * y.gather(1, x.sort(1).indices[:, :2]),
    "sort": lambda y, x, p: (y.sort(1).values + y.sort(1, descending=True).values.square()) * torch.arange(WIDTH),
    "extremes": lambda y, x, p: y.amax(1) * y.view(-1, 2, 3).amin(1).sum(1) + y.max(1).values + p.max(),
    "softmax": lambda y, x, p: y.softmax(1) * x + y.view(-1, 3, 2).log_softmax(1).flatten(1) * y.logsumexp(1, True),
    "moments": lambda y, x, p: y.var(1) + y.std(1, correction=0) * y.norm(dim=1) + y.mean(1) * y.norm(1, dim=1),
    "layer norm": lambda y, x, p: functional.layer_norm(y + 100, [WIDTH], p, p * 2) * x,
    "losses": lambda y, x, p: (
        functional.huber_loss(y, x, delta=0.5) + functional.smooth_l1_loss(y, x, beta=2) * functional.mse_loss(y, x)
    ),
    "statistics of the minibatch": lambda y, x, p: ((y - y.mean(0)) / y.std(0)) ** 3 + (y.mean() - 1) ** 2,
    "a computed weight": lambda y, x, p: (y @ (p[:, None] * p).tanh()).square(),
    "parameters alone": lambda y, x, p: p.square().sum() * p.exp().mean(),
    "no gradient": lambda y, x, p: y * y.detach() + y * torch.no_grad()(lambda: (y * p).tanh())(),
    "in place": lambda y, x, p: (y * 2).add_(x).mul_(p).relu_(),
    "normal": lambda y, x, p: (lambda d: d.log_prob(x) + d.entropy())(torch.distributions.Normal(y, p.exp())),
    "categorical": lambda y, x, p: (lambda d: d.log_prob(x.argmax(1)) + d.entropy())(
        torch.distributions.Categorical(logits=y)
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rows", [WIDTH, 70], ids=["as many rows as columns", "two chunks"])
def test_values_and_gradients_equal_autograds(case, rows):
    compare(CASES[case], rows)


STEPS = [
    lambda y, x, p: y.tanh() * x,
    lambda y, x, p: y + p,
    lambda y, x, p: y - y.mean(0),
    lambda y, x, p: y - y.mean(1, keepdim=True) * p,
    lambda y, x, p: functional.layer_norm(y + x, y.shape[1:], eps=0.1),
    lambda y, x, p: (y[:, :, None] * x[:, None, :]).mean(1),
    lambda y, x, p: y.softmax(1) + y.detach(),
    lambda y, x, p: torch.cat([y[:, 1:], y[:, :1] * y[:, -1:]], 1),
    lambda y, x, p: y @ torch.eye(len(p)) + y.sum() * 0.01,
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=6), st.integers(2, 140), st.integers(1, 40))
def test_compositions_equal_autograd_at_any_size(steps, rows, width):
    def function(y, x, p):
        for step in steps:
            y = step(y, x, p)
        return y * x

    compare(function, rows, width)


def test_shards_of_rows_add_up_to_the_same_gradient():
    compare(lambda y, x, p: functional.layer_norm(y, [200], p).tanh() * x * p.exp(), rows=150, width=200)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda y, x, p: y.sin(), "it uses sin"),
        (lambda y, x, p: y * y.sum().item(), "reads a tensor's value"),
        (lambda y, x, p: y if x.sum() > 0 else -y, "reads a tensor's value"),
        (lambda y, x, p: y[1:] - y[:-1], "mixes the rows"),
        (lambda y, x, p: y[0], "mixes the rows"),
        (lambda y, x, p: y[:, 0] * y[:, :1], "mixes the rows"),
        (lambda y, x, p: y.flatten().square(), "mixes the rows"),
        (lambda y, x, p: y.amax(0), "mixes the rows"),
        (lambda y, x, p: torch.cat([y, x]), "mixes the rows"),
        (lambda y, x, p: y[:, 0] * torch.arange(len(y)), "mixes the rows"),
        (lambda y, x, p: y @ y.T, "multiplies matrices"),
        (lambda y, x, p: y[x[:, 0] > 0], "it uses index"),
        (lambda y, x, p: y.double(), "float64"),
        (lambda y, x, p: (y * 1)[:, :2].mul_(2), "a part of a tensor"),
        (lambda y, x, p: functional.dropout(y, 0.5), "it uses"),
    ],
)
def test_what_cannot_be_compiled_is_refused(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        compare(function)


def run_rows(function, values):
    program = RowwiseProgram(function, *values.shape)
    program.inputs[:] = values
    blocks, instructions, order = program.arrays[:3]
    for start, stop, _, end, _ in blocks:
        interpret(instructions.ctypes.data, start, stop, max(end, 1), order.ctypes.data, len(order))
    return program.outputs


SPECIAL = [0, -0.0, 1, -1, 1e-30, 1e-7, 0.5, 20, -20, 88, -88, 100, -1e8, 3e38, -3e38, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sqrt", "relu", "sigmoid"])
def test_formulas_hold_over_all_floats(name):
    values = np.concatenate([SPECIAL, np.linspace(-90, 90, 2001), np.geomspace(1e-37, 1e38, 2001)]).astype(np.float32)
    function = getattr(torch, name)
    expected = function(torch.tensor(values, dtype=torch.float64)).float()
    slack = 5e-7 if name in ("erf", "log") else 1e-34
    np.testing.assert_allclose(run_rows(function, values[None])[0], expected, rtol=2e-6, atol=slack)


@pytest.mark.parametrize(
    "function", [lambda x: x.amax(1, True), lambda x: x.amin(1, True), lambda x: x.sort(1).values.sum(1, True)]
)
def test_a_nan_is_never_lost(function):
    assert np.isnan(run_rows(function, np.where(np.eye(3), np.nan, 1))).all()


def test_a_second_trace_shows_a_number_that_changes():
    generator = np.random.default_rng(0)
    RowwiseProgram(lambda x: x * 0.5, 1, 2).check_unchanged()
    with pytest.raises(UnsupportedError, match="the same in every step"):
        RowwiseProgram(lambda x: x * generator.random(), 1, 2).check_unchanged()


@pytest.mark.parametrize("function", [torch.log1p, torch.expm1, lambda x: functional.softplus(x.abs().log())])
def test_small_results_keep_their_precision(function):
    values = np.geomspace(1e-20, 1, 200).astype(np.float32)
    np.testing.assert_allclose(run_rows(function, values[None])[0], function(torch.tensor(values)), rtol=1e-4)
