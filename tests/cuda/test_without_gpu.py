"""The parts of the GPU's path that any machine can check."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from corral.data.actors import GraphActor
from corral.nn.cuda_graphs import why_no_graphs
from corral.nn.memory import Memory
from corral.runs.devices import leaves_gpu_idle
from tests.cuda.cases import CASES, Capturable, trainer_of
from tests.tasks import Flatten, fill, weights


class Tape(TorchDispatchMode):
    """Like a CUDA graph, repeats the first call's operations on the same memory, and none of its Python."""

    def __init__(self, function):
        super().__init__()
        self.function, self.operations = function, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if torch.Tag.inplace_view not in operation.tags:
            self.operations.append((operation, args, kwargs or {}, result))
        return result

    def __call__(self, *arguments):
        if not self.operations:
            self.arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
            with self:
                self.output = self.function(*self.arguments)
            return self.output.clone()
        with torch.inference_mode():
            overwrite(self.arguments, arguments)
            for operation, args, kwargs, result in self.operations:
                overwrite(result, operation(*args, **kwargs))
        return self.output.clone()


def overwrite(targets, sources):
    for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
        if isinstance(target, torch.Tensor) and target.data_ptr() != source.data_ptr():
            target.data.copy_(source.view_as(target))


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("impala", "gru")])
def test_a_run_whose_steps_are_replayed_equals_a_plain_one(case, monkeypatch):
    monkeypatch.setattr(Memory, "forward", Memory.fused)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    found = []
    for taped in (True, False):
        with trainer_of(case, device="cpu", kernels=False) as trainer:
            actor = trainer._agent.collector.actor = GraphActor(trainer.policy, trainer.envs.num_envs, True)
            if taped:
                backend, actor.graph = trainer._agent.algorithm.backend.autograd, Tape(actor.graph)
                backend.graphs = {name: Tape(graph) for name, graph in backend.graphs.items()}
            found.append(weights(trainer.learn(32 if trainer.config.off_policy else 128)))
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)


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
