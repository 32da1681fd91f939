"""The CNN kernels against PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import assume, example, given
from hypothesis import strategies as st

from corral.core.errors import InputError
from corral.kernels.convolution import memory, passes
from corral.kernels.convolution.threads import share
from corral.kernels.tile import LANES
from corral.nn import cnn_layers as layers
from corral.nn.convolutions import CnnThreads
from tests.tasks import Sampler, replaying, trainer_for, weights

pytestmark = pytest.mark.skipif(LANES < 8, reason="the kernels need AVX")


def built(build, shape, count):
    torch.manual_seed(0)
    network = build(shape)[0].to(memory_format=torch.channels_last)
    return network, torch.randn(count, *shape).contiguous(memory_format=torch.channels_last)


def outputs_of(network, images, kernels=True, threads=1):
    with CnnThreads(network, kernels).using(threads):
        return network(images)


def with_gradients(network, outputs):
    slopes = torch.arange(outputs.numel()).sin().view_as(outputs).to(outputs.dtype)
    return [outputs.detach(), *torch.autograd.grad(outputs, list(network.parameters()), slopes)]


def ran_in_kernels(outputs):
    return "_KernelCnnFunction" in outputs.grad_fn.name()


def assert_like_pytorch(network, images):
    outputs = outputs_of(network, images)
    assert ran_in_kernels(outputs)
    with torch.inference_mode():
        assert torch.equal(outputs_of(network, images.contiguous()), outputs)
    found = with_gradients(network, outputs)
    expected = with_gradients(network.double(), outputs_of(network, images.double(), kernels=False))
    for ours, plain in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, plain.float(), rtol=0, atol=1e-4 * float(plain.abs().max()))


@pytest.mark.parametrize(
    ("build", "shape", "count"),
    [(layers.nature, (4, 84, 84), 35), (layers.nature, (3, 36, 50), 1), (layers.small, (3, 63, 66), 40)],
)
def test_built_in_networks_give_pytorchs_outputs_and_gradients(build, shape, count):
    network, images = built(build, shape, count)
    images[:, :, shape[1] // 3 :] = 0.5  # a background, over which whole tiles are zero
    assert_like_pytorch(network, images)


WIDTHS = st.sampled_from([16, 32, 48, 144])
CONVOLUTIONS = st.fixed_dictionaries(
    {"conv": WIDTHS, "kernel": st.integers(1, 5), "stride": st.integers(1, 3), "padding": st.integers(0, 2)}
)


@given(
    st.lists(CONVOLUTIONS, min_size=1, max_size=3),
    st.lists(WIDTHS, max_size=2),
    st.tuples(st.sampled_from([1, 3, 4, 16]), st.integers(1, 14), st.integers(1, 14)),
    st.sampled_from([1, 2, 7, 33]),
)
@example([{"conv": 16, "kernel": 1}], [16], (1, 1, 1), 1)
def test_any_layer_list_gives_pytorchs_outputs_and_gradients(convolutions, widths, shape, count):
    entries = [*convolutions, *({"linear": width} for width in widths)]
    try:
        network, images = built(lambda shape: layers.from_layer_list(shape, entries), shape, count)
    except InputError:
        assume(False)
    assert_like_pytorch(network, images)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    monkeypatch.setattr(passes, "_SHARD_VALUES", 5 * 3 * 24 * 24)
    network, images = built(layers.small, (3, 24, 24), 50)
    one, *more = (with_gradients(network, outputs_of(network, images, threads=count)) for count in (1, 2, 3, 8, 16))
    assert all(all(map(torch.equal, one, other)) for other in more)


def test_a_second_pass_does_not_disturb_the_first():
    network, images = built(layers.small, (3, 24, 24), 5)
    expected = with_gradients(network, outputs_of(network, images))
    outputs = outputs_of(network, images)
    with_gradients(network, outputs_of(network, -images))
    assert all(map(torch.equal, with_gradients(network, outputs), expected))


def test_a_nan_is_not_skipped():
    network, images = built(layers.small, (3, 24, 24), 2)
    images[1, 0, 0, 0] = torch.nan
    assert outputs_of(network, images).isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("entries", "options"),
    [
        ([{"conv": 16}], {"kernels": False}),
        ([{"conv": 16}, {"pool": 2}], {}),
        ([{"conv": 16}, {"linear": 10}], {}),
        ([{"linear": 16}], {}),
    ],
)
def test_pytorch_runs_the_rest(entries, options):
    network, images = built(lambda shape: layers.from_layer_list(shape, entries), (3, 8, 8), 2)
    assert not ran_in_kernels(outputs_of(network, images, **options))


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_a_run_learns_alike_with_and_without_the_kernels(algo, monkeypatch):
    retraced, backward = [], passes.Pass.backward
    monkeypatch.setattr(passes.Pass, "backward", lambda *arguments: retraced.append(1) or backward(*arguments))
    monkeypatch.setenv("CORRAL_CORES", "1")

    def env():
        actions = spaces.Box(-1, 1, (2,)) if algo == "sac" else spaces.Discrete(3)
        return Sampler(spaces.Box(0, 255, (12, 10, 3), np.uint8), actions)

    found = []
    for kernels in (False, True):
        settings = {"kernels": kernels, "frame_stack": 2, "encoder": "small", "learning_rate": 1e-4}
        with trainer_for(env, **settings) if algo == "ppo" else replaying(env, algo, **settings) as trainer:
            before = weights(trainer)
            found.append(weights(trainer.learn(60)) - before)
            assert ("Numba" in trainer.plan) == bool(retraced) == kernels
    assert (found[1] - found[0]).norm() < 0.01 * found[0].norm()


def test_memory_is_used_again_only_when_no_view_or_tensor_is_left():
    tensor = torch.from_numpy(memory.empty(3, 1001)[1:].T)
    address = tensor.data_ptr() - 4 * 1001
    other = memory.empty(3, 1001)
    assert address % 64 == 0
    assert not np.shares_memory(other, tensor.numpy())
    del tensor
    assert memory.empty(3, 1001).ctypes.data == address


def test_a_job_that_fails_on_any_thread_is_raised():
    assert share(abs, range(0, -9, -1), 3) == list(range(9))
    with pytest.raises(ZeroDivisionError):
        share(lambda job: 1 / job, [3, 2, 1, 0], 3)


def test_jobs_are_shared_on_a_thread_that_outlives_the_main_one():
    program = """
import threading
from corral.kernels.convolution.threads import share
threading.Thread(target=lambda: threading.main_thread().join() or print(share(abs, [-1, -2], 2))).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[1, 2]\n"


def test_a_network_on_another_device_stays_with_pytorch_while_the_kernels_train_this_one():
    (network, _), (opponent, images) = built(layers.small, (3, 8, 8), 2), built(layers.small, (3, 8, 8), 2)
    with CnnThreads(network, True).using(1):
        assert opponent.to("meta")(images.to("meta")).shape == (2, 256)
