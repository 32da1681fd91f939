"""Whole runs on envs that reach outside their own object."""

import functools

import torch

import corral
from tests.engine import worlds
from tests.engine.test_sharing import free_ports
from tests.tasks import trainer_for, weights


def test_a_class_with_one_instance_is_trained_and_evaluated():
    with trainer_for(worlds.OnlyOne, n_envs=1) as trainer:
        assert trainer.learn(32).evaluate(2).returns == [3, 3]
        assert trainer.learn(32).envs.get_attr("exists") == (True,)


def test_a_list_of_factories_is_trained_and_evaluated():
    ports = free_ports(2)
    with corral.Trainer([functools.partial(worlds.Listens, port) for port in ports], n_steps=8, verbose=False) as run:
        assert run.learn(16).evaluate(3).returns == [3, 3, 3]
        assert run.envs.get_attr("port") == ports


def test_global_generators_survive_evaluation_and_a_resume(tmp_path):
    settings = {"env_kwargs": {"reseeds": True}, "backend": "inline", "total_steps": 128}
    with trainer_for(worlds.Draws, **settings) as whole:
        expected = weights(whole.learn(64).learn(64))
    with trainer_for(worlds.Draws, out=tmp_path / "run", **settings) as first:
        first.learn(64).evaluate(2)
        first.save()
    with corral.Trainer.resume(tmp_path / "run", verbose=False) as resumed:
        assert torch.equal(weights(resumed.learn(64)), expected)
