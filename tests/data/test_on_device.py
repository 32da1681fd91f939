"""Rollouts that stay on a simulator's device. With `kernels=false`, the CPU runs the same code as a GPU."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import corral
from corral.data.on_device import DeviceCollector
from corral.data.rollout_batches import ADVANTAGE
from tests.tasks import fill, trainer_for
from tests.tensor_sims import DEVICE_CASES, Clocks, device_trainer, outcome


class NoWaits(TorchDispatchMode):
    """Fails on an operation whose result, or whose result's shape, the host would have to wait for."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        indices = args[1] if operation.overloadpacket.__name__.rstrip("_") in ("index", "index_put") else None
        if indices is None:
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}, operation
        else:
            assert all(index is None or index.dtype != torch.bool for index in indices), operation
        return operation(*args, **(kwargs or {}))


class HostCopies(TorchFunctionMode):
    """Lists the sizes of the tensors that go to the host."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("numpy", "tolist", "__array__", "item", "__bool__", "__float__", "__int__"):
            self.sizes.append(args[0].numel())
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", DEVICE_CASES)
def test_it_equals_the_path_through_the_host(case):
    (found, episodes), (expected, expected_episodes) = (outcome(case, "cpu", on_device) for on_device in (True, False))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    assert episodes == expected_episodes != []


@pytest.mark.parametrize("case", DEVICE_CASES)
def test_no_step_reads_a_value_or_copies_to_the_host(case, monkeypatch):
    take_steps, copies = DeviceCollector.take_steps, []

    def watched(*arguments):
        with NoWaits(), HostCopies() as mode:
            copies.append(mode.sizes)
            return take_steps(*arguments)

    monkeypatch.setattr(DeviceCollector, "take_steps", watched)
    with device_trainer(case) as trainer:
        trainer.learn(64)
    assert copies == [[], []]


def test_the_watchers_catch_what_they_should():
    values = torch.ones(3)
    for wait in (values.nonzero, values.sum().item, lambda: values[values > 0]):
        with NoWaits(), pytest.raises(AssertionError):
            wait()
    with HostCopies() as copies:
        values.numpy(), np.asarray(values)
    assert copies.sizes == [3, 3]


def test_no_images_reach_the_host_in_a_whole_round():
    with device_trainer("camera") as trainer:
        trainer.learn(32)
        with HostCopies() as copies:
            trainer._agent.collect(), trainer._agent.update(0)
    assert max(copies.sizes) == 2 * 16 * 16 * 3  # their mean and variance


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("kwargs", "last_value"),
    [
        ({}, 4),
        ({"finals": True}, 5),
        ({"finals": "overwritten"}, 4),
        ({"finals": "none"}, 4),
        ({"finite_horizon": True}, 0),
    ],
)
def test_advantages_by_hand(kwargs, last_value, kernels):
    settings = {"normalize": False, "net_arch": [], "gamma": 0.5, "gae_lambda": 1, "n_steps": 5, "kernels": kernels}
    with trainer_for(Clocks, env_kwargs=kwargs, **settings) as trainer:
        agent, value = trainer._agent, trainer.policy.network.value
        with torch.no_grad():
            value.weight[:] = torch.tensor([0, 1.0, 0])  # of the critic's group, the age and the position
        agent.begin_episodes()
        agent.collector.reset()
        fill(trainer), agent.update(0)
        advantages = agent.algorithm.source.targets[..., ADVANTAGE]
    # The reward is the age plus 1. Env 0 runs out of time after five steps, and env 1 terminates after three.
    assert advantages[3:, 0].tolist() == [4 + 2.5 + last_value / 4 - 3, 5 + last_value / 2 - 4]
    assert advantages[:, 1].tolist() == [1 + 1 + 0.75 - 0, 2 + 1.5 - 1, 3 - 2, 1 + 1 + 2 / 4 - 0, 2 + 2 / 2 - 1]


@pytest.mark.parametrize("kernels", [True, False])
def test_a_nan_is_blamed_on_its_env_and_step(kernels):
    with trainer_for(Clocks, normalize=False, kernels=kernels) as trainer:
        trainer.envs.set_attr("nan_at", 20)
        with pytest.raises(corral.SimulatorError, match=r"Env 2 returned nan \(entry 1\) in .* 'policy' at step 20\."):
            trainer.learn(200)


def test_recorded_steps_go_on_from_where_the_device_stopped():
    with device_trainer("hidden finals") as trainer:
        trainer.learn(32)
        last = trainer._agent.rollout.frames[0][-1, :, 1:].clone()
        np.testing.assert_array_equal(trainer._agent.record(2).observations["policy"][0], last)


def test_threads_that_share_a_large_batch_act_as_one_does(monkeypatch):
    found = []
    for cores in (1, 2):
        monkeypatch.setattr("corral.data.actors.available_cores", lambda cores=cores: cores)
        monkeypatch.setattr("corral.kernels.convolution.threads.spare_cores", lambda wanted: wanted)
        with trainer_for(Clocks, env_kwargs={"finals": True}, n_envs=2051, n_steps=4, normalize=False) as trainer:
            found.append(fill(trainer).arrays())
            assert len(trainer._agent.collector.actor._helpers) == cores - 1
    np.testing.assert_equal(*found)
