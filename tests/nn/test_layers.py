import pytest
import torch

from corral.nn import cnn_layers as layers


@pytest.mark.parametrize("build", [layers.small, layers.impala])
def test_images_taken_a_few_at_a_time_give_the_plain_outputs_and_gradients(build, monkeypatch):
    monkeypatch.setattr(layers, "_CHUNK_VALUES", 0)
    torch.manual_seed(0)
    network, images = build((3, 16, 16))[0].to(memory_format=torch.channels_last), torch.rand(40, 3, 16, 16)
    found = []
    for outputs in (network(images), torch.nn.Sequential(*network)(images)):
        found.append([outputs, *torch.autograd.grad(outputs.square().mean(), list(network.parameters()))])
    torch.testing.assert_close(*found)
