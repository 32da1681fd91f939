"""Rollouts that stay on the GPU with their simulator."""

import pytest
import torch

from corral.data.on_device import DeviceCollector
from tests.cuda.cases import needs_gpu
from tests.tasks import trainer_for
from tests.tensor_sims import DEVICE_CASES, Clocks, device_trainer, outcome

pytestmark = needs_gpu


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("case", DEVICE_CASES)
def test_it_equals_the_path_through_the_host(case, graphs):
    (found, episodes), (expected, expected_episodes) = (
        outcome(case, "cuda", on_device, cuda_graphs=graphs) for on_device in (True, False)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert episodes == expected_episodes != []


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("case", DEVICE_CASES)
def test_no_step_waits_for_the_gpu(case, monkeypatch):
    take_steps, rollouts = DeviceCollector.take_steps, []

    def watched(collector, rollout, *arguments):
        rollouts.append(rollout)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return take_steps(collector, rollout, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with device_trainer(case, "cuda") as trainer:
        trainer.learn(32)
        monkeypatch.setattr(DeviceCollector, "take_steps", watched)
        trainer.learn(64)
    assert [rollout.frames[0].is_cuda for rollout in rollouts] == [True, True]


@pytest.mark.parametrize(("device", "line"), [("auto", "stay on the simulator's device"), ("cpu", "policy is on cpu")])
def test_even_a_small_policy_follows_the_simulator_unless_told_otherwise(device, line):
    with trainer_for(Clocks, env_kwargs={"device": "cuda"}, device=device) as trainer:
        assert line in trainer.plan
        assert trainer.learn(128).evaluate(2).returns == [15, 6]
