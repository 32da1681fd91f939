"""An update gives the same bits on any number of threads, and the gradient that autograd gives."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

from corral.backends import fused, sharding
from corral.backends.fused import FusedBackend
from corral.backends.optimizer import Optimizer
from corral.backends.steps import LossOutput, Objective
from corral.core import load
from corral.nn.mlp import dense
from tests.algorithms.test_paths import continuous
from tests.compiler.test_operators import OneTable
from tests.tasks import replaying, trainer_for, weights

COUNTS = 1, 2, 3, 8, 16


@pytest.fixture(autouse=True)
def share_small_steps(monkeypatch):
    monkeypatch.setattr(fused, "WORTH_A_THREAD", 1)
    monkeypatch.setattr(sharding, "WORTH_A_SHARD", 1000)
    monkeypatch.setattr(sharding, "WORTH_A_TASK", 1000)


def small_backend(rows, width, threads):
    """Both layouts of a weight, one that is used twice, and a parameter whose gradient is finished last."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        table, twice = torch.randn(rows, 5), nn.Linear(width, width)
        layers = dense(5, width), twice, dense(width, width + 9), dense(width + 9, width), twice
        model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())), dense(width, 2))
        model.log_scale = nn.Parameter(torch.randn(2))

    def compute(x):
        loss = (model(x) * model.log_scale.exp() - (x[:, :2] - x[:, :2].mean(0))).square().mean()
        return LossOutput(loss, torch.tensor(False), {})

    gradients = torch.autograd.grad(compute(table).loss, list(model.parameters()))
    optimizer = Optimizer("optimizer", dict(model.named_parameters()), "rmsprop", 1e-8)  # its `mean` is the gradient
    steps = [Objective("loss", compute, [optimizer], 1)]
    return FusedBackend(steps, OneTable(table), np.random.default_rng(0), threads), optimizer, gradients


@pytest.mark.parametrize(("rows", "width"), [(17, 7), (250, 140), (100, 300), (1200, 20), (1100, 170)])
def test_any_shards_give_autograds_gradient(rows, width):
    backend, optimizer, gradients = small_backend(rows, width, threads=3)
    norm = backend.train_minibatches(1, 0).totals["gradient_norm"][0]
    assert norm == pytest.approx(torch.cat([part.flatten() for part in gradients]).norm().item(), rel=1e-4)
    for name, gradient in zip(optimizer.parameters, gradients, strict=True):
        np.testing.assert_allclose(optimizer.state()[f"mean.{name}"], gradient, atol=1e-3 * gradient.abs().max())


WIDE = {"batch_size": 256, "net_arch": [130, 70]}
TRAINERS = {
    "sac": lambda: replaying(continuous, "sac", **WIDE, gradient_steps=3, learning_starts=20),
    "td3": lambda: replaying(continuous, "td3", **WIDE, gradient_steps=3, learning_starts=20),
    "ppo": lambda: trainer_for(continuous, **WIDE, n_steps=128, n_epochs=4, learning_rate=2e-3, target_kl=0.01),
    "lstm": lambda: trainer_for(continuous, batch_size=512, n_steps=128, memory="lstm", sequence_length=16),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_the_number_of_threads_changes_no_bit(name, monkeypatch):
    found = []
    for threads in COUNTS:
        monkeypatch.setattr("corral.runs.agent.available_cores", lambda threads=threads: threads)
        with TRAINERS[name]() as trainer:
            assert trainer._agent.algorithm.backend.fused.threads == threads
            found.append(weights(trainer.learn(600 if name == "ppo" else 26)))
    assert all(map(found[0].equal, found))


def test_helpers_may_come_and_go_with_the_load_and_then_end(monkeypatch):
    found = []
    for spare in ([1] * 40, [16, 2, 1, 5, 16, 16, 3, 8] * 5):
        backend, optimizer, _ = small_backend(250, 40, threads=16)
        optimizer.set_learning_rate(1e-3)
        for cores in spare:
            monkeypatch.setattr(load.meter, "spare", lambda must_be_recent, cores=cores: cores)
            backend.train_minibatches(1, 0)
        found.append(optimizer.values)
    assert torch.equal(*found)
    for thread in threading.enumerate():
        if thread.name == "corral-update":
            thread.join(60)
            assert not thread.is_alive()


def test_the_caller_does_the_work_of_helpers_that_cannot_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    alone, refused = (small_backend(250, 40, threads)[0].train_minibatches(1, 0) for threads in (1, 4))
    assert alone == refused
