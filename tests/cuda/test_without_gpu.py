"""The parts of the GPU's path that any machine can check."""

import numpy as np
import pytest
import torch

from corral.collect.actors import GraphActor
from corral.policy.graphs import why_no_graphs
from corral.runs.devices import leaves_gpu_idle
from tests.cuda.cases import Capturable, trainer_of
from tests.tasks import Flatten, fill


@pytest.mark.parametrize("case", ["lstm", "masks", "dqn", "sac"])
def test_the_gpus_actor_fills_a_rollout_as_the_cpus_does(case):
    found = []
    for swapped in (True, False):
        with trainer_of(case, device="cpu", kernels=False) as trainer:
            if swapped:
                trainer._agent.collector.actor = GraphActor(trainer.policy, trainer.envs.num_envs, True)
            rollout = fill(trainer.learn(16))
        found.append([rollout.actions, rollout.log_probs, rollout.values, rollout.final_values, rollout.states])
    for first, second in zip(*found, strict=True):
        np.testing.assert_allclose(first, second, atol=1e-4)


@pytest.mark.parametrize(
    ("encoder", "recorded"), [("auto", True), (Capturable, True), (Flatten, False), ({"speed": Flatten}, False)]
)
def test_a_users_encoder_is_recorded_only_if_it_says_that_it_may_be(encoder, recorded):
    with trainer_of("dropout", device="cpu", encoder=encoder) as trainer:
        assert (why_no_graphs(trainer.policy.network) is None) == recorded


@pytest.mark.parametrize(
    ("case", "settings", "device", "idle"),
    [
        ("masks", {}, "auto", True),
        ("masks", {"batch_size": 10**6}, "auto", True),  # no minibatch is larger than the rollout
        ("masks", {}, "cuda", False),
        ("masks", {"kernels": False}, "auto", False),
        ("sac", {"net_arch": [512, 512], "batch_size": 256}, "auto", False),
        ("gru", {}, "auto", False),
    ],
)
def test_auto_turns_a_gpu_down_only_for_a_small_mlp(case, settings, device, idle):
    with trainer_of(case, device="cpu", **settings) as trainer:
        config = trainer.config.model_copy(update={"device": device})
    assert leaves_gpu_idle(torch.device("cuda"), config, trainer.policy.network) == idle
