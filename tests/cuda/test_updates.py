"""The GPU against the CPU, and its graphs against plain PyTorch."""

import numpy as np
import pytest
import torch

from corral.core.errors import TrainingError
from corral.nn.memory import Memory
from tests.cuda.cases import CASES, WITH_DROPOUT, Capturable, graphs_of, needs_gpu, trainer_of
from tests.envs import Counter
from tests.tasks import Flatten, fill, trainer_for, weights

pytestmark = needs_gpu


@pytest.fixture
def full_precision():
    """By default cuDNN rounds its inputs to TF32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("full_precision")
def test_rollouts_losses_gradients_and_weights_equal_the_cpus(case):
    found = []
    for device in ("cuda", "cpu"):
        # With its usual epsilon, Adam would blow the rounding error of a tiny gradient up to a whole step.
        with trainer_of(case, device=device, optimizer_eps=1e-2) as trainer:
            agent, before, updates = trainer._agent, weights(trainer), 12 if trainer.config.off_policy else 4
            for update in range(updates):
                rollout = fill(trainer)
                agent.algorithm.explore(update / updates)
                metrics = agent.update(update / updates)
            assert device == "cpu" or all(graph.recording for graph in graphs_of(trainer))
        gradients = torch.cat([parameter.grad.flatten() for parameter in trainer.policy.parameters()])
        arrays = [rollout.actions, rollout.log_probs, rollout.values, rollout.final_values, rollout.states]
        arrays += [(weights(trainer) - before).cpu()]
        arrays += [] if trainer.config.target_kl else [gradients.cpu()]  # the GPU idles on to the epoch's end
        found.append((metrics, arrays))
    assert found[0][0] == pytest.approx(found[1][0], rel=2e-3, abs=1e-4)
    for on_gpu, on_cpu in zip(found[0][1], found[1][1], strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, rtol=2e-3, atol=5e-5)


@pytest.mark.parametrize("case", CASES | WITH_DROPOUT)
@pytest.mark.filterwarnings("error")
def test_a_seed_fixes_every_bit_with_graphs_and_without(case):
    found = []
    for graphs in (True, False):
        with trainer_of(case, cuda_graphs=graphs) as trainer:
            found.append(weights(trainer.learn(192)))
        assert [bool(graph.recording) for graph in graphs_of(trainer)] == [graphs, graphs]
        assert ("CUDA graphs on cuda:0" in trainer.plan) == graphs
    assert torch.equal(*found)


def test_a_seed_fixes_a_large_cnn_and_the_hosts_settings_stay(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    found, random_state = [], torch.cuda.get_rng_state()
    for _ in range(2):
        with trainer_of("impala", resize=[64, 64], n_steps=64, batch_size=256, memory="lstm") as trainer:
            found.append(weights(trainer.learn(1024)))
    assert torch.equal(*found)
    assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic) == (True, False)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.parametrize("case", ["lstm", "masks", "dqn", "sac, keys"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_plain_gradient_step_never_waits_for_the_gpu(case):
    with trainer_of(case, cuda_graphs=False) as trainer:
        graphs = trainer.learn(64)._agent.algorithm.backend.autograd.graphs.values()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with trainer._agent.algorithm.training_mode():
            figures = torch.cat([graph(*graph.arguments) for graph in graphs])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures.isfinite().all()


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.usefixtures("full_precision")
def test_cudnns_memory_equals_the_scan_over_long_sequences_with_resets(kind):
    torch.manual_seed(0)
    memory, found = Memory(kind, 5, 21), []
    tensors = torch.randn(128, 8, 5), torch.randn(8, memory.state_size), (torch.rand(128, 8) > 0.1).float()
    for device in ("cpu", "cuda"):
        outputs = memory.to(device)(*(tensor.to(device) for tensor in tensors))
        found.append([outputs, *torch.autograd.grad(outputs.square().mean(), list(memory.parameters()))])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-3, check_device=False)


def test_a_loss_that_overflows_in_a_graph_is_named_and_spoils_no_weight():
    class Jackpot(Counter):
        reward = 1.0

        def step(self, action):
            return super().step(action)[0], Jackpot.reward, False, False, {}

    with trainer_for(Jackpot, normalize=False, device="cuda", cuda_graphs=True) as trainer:
        before, Jackpot.reward = weights(trainer.learn(64)), 1e30
        with pytest.raises(TrainingError, match=r"NaN or infinite; rewards reach 1e\+30"):
            trainer.learn(64)
    assert torch.equal(weights(trainer), before)


def test_a_part_that_is_frozen_later_leaves_the_graph():
    with trainer_of("nature") as trainer:
        encoder = trainer.learn(64).policy.network.encoder.requires_grad_(False)
        trainer.learn(64)
    assert not any(parameter.grad.any() for parameter in encoder.parameters())
    assert all(graph.recording for graph in graphs_of(trainer))


def test_a_users_encoder_runs_its_python_in_every_step():
    class Counting(Flatten):
        steps = 0

        def forward(self, inputs):
            self.steps += self.training
            return super().forward(inputs)

    with trainer_of("dropout", encoder=Counting) as trainer:
        assert "(Counting does not set capturable = True)" in trainer.plan
        assert trainer.learn(192).policy.network.encoder.parts[0].steps == 12


def test_an_encoder_that_cannot_be_captured_after_all_trains_without_graphs(caplog):
    class Peeking(Capturable):
        def forward(self, inputs):
            features = super().forward(inputs)
            return features if features.isfinite().all() else torch.zeros_like(features)

    found = []
    for encoder in (Peeking, Capturable):
        with trainer_of("dropout", encoder=encoder) as trainer:
            found.append(weights(trainer.learn(192)))
        assert bool(graphs_of(trainer)[0].recording) == (encoder is Capturable)
    assert "Going on without a CUDA graph" in caplog.text
    assert torch.equal(*found)
