"""The kernels hold the addresses of a policy's tensors, and the user may move those in the middle of a run."""

import functools
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.nn.utils import vector_to_parameters

from tests.tasks import Sign, replaying, trainer_for, weights

TRAINERS = {
    "ppo": lambda: trainer_for(functools.partial(Sign, "sac", np.float64, 1e8), net_arch=[8], n_steps=8, overlap=False),
    "sac": lambda: replaying(functools.partial(Sign, "sac"), "sac", overlap=False),
    "autograd": lambda: replaying(Sign, "dqn", overlap=False, kernels=False, train_freq=2),
}


def copied_state(policy):
    return {name: value.clone() for name, value in policy.state_dict().items()}


def give_new_data(policy):
    vector_to_parameters(torch.cat([part.detach().flatten() for part in policy.parameters()]), policy.parameters())


MOVES = {
    "new data": give_new_data,
    "new tensors": lambda policy: policy.load_state_dict(copied_state(policy), assign=True),
    "shared memory": lambda policy: policy.share_memory(),
}


@functools.cache
def weights_after(name, move=None):
    with TRAINERS[name]() as trainer:
        before = weights(trainer.learn(16))
        if move:
            MOVES[move](trainer.policy)
        trainer.collect(2)
        assert not weights(trainer.learn(16)).equal(before)
        return weights(trainer)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("name", TRAINERS)
def test_moving_the_tensors_changes_no_bit_of_the_run(name, move):
    assert weights_after(name, move).equal(weights_after(name))


def test_loading_earlier_weights_does_not_bring_back_the_warm_up():
    with TRAINERS["sac"]() as trainer:
        untrained = copied_state(trainer.policy)
        trainer.learn(16).policy.load_state_dict(untrained)
        assert trainer.policy.network.exploration_rate == 1
        assert trainer.learn(2).policy.network.exploration_rate == 0


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_another_process_gets_a_copy_and_the_original_stays_where_it_is(name):
    with TRAINERS[name]() as trainer:
        policy = trainer.learn(16).policy
        sent, expected = ForkingPickler.dumps(policy), policy.predict_in_torch([0.5])[0]
        assert not any(tensor.is_shared() for tensor in policy.state_dict().values())
        trainer.learn(16)
    received = pickle.loads(sent)
    assert received.settings == policy.settings
    np.testing.assert_array_equal(received.predict_in_torch([0.5])[0], expected)
