import gymnasium
import numba
import numpy as np
import pytest
import torch

import corral
from corral.core.errors import SimulatorError
from corral.data import local
from corral.kernels import array_jobs, sequences
from corral.kernels.array_jobs import assignment, random_fill
from corral.kernels.sequences import CallSequence
from tests.envs import RandomWalk
from tests.tasks import FewLegal, weights


@pytest.mark.parametrize("is_exported", [True, False])
def test_random_numbers_are_numpys_own(is_exported, monkeypatch):
    if not is_exported:
        monkeypatch.setattr(array_jobs, "_sampler_address", lambda _: None)
    ours, theirs, noise = np.random.default_rng(1), np.random.default_rng(1), np.zeros((3, 5), np.float32)
    normal, exponential = noise[:, :3], noise[:, 3:]
    draw = CallSequence(
        [*random_fill(normal, ours, "standard_normal"), *random_fill(exponential, ours, "standard_exponential")]
    )
    for _ in range(3):
        draw()
        np.testing.assert_array_equal(normal, theirs.standard_normal((3, 3), np.float32))
        np.testing.assert_array_equal(exponential, theirs.standard_exponential((3, 2), np.float32))
        ours.bit_generator.state = theirs.bit_generator.state = np.random.default_rng(2).bit_generator.state


def test_kernels_and_python_take_turns_in_order_and_neighbouring_kernels_share_a_call():
    first, second, third = np.array([[1.5, 2.5]]), np.zeros((1, 2), np.float32), np.zeros((1, 2), np.float16)
    last = np.zeros_like(third)
    jobs = [*assignment(second, first), *assignment(first, first * 2), *assignment(third, second)]
    sequence = CallSequence([*jobs, *assignment(last, third)])
    sequence()
    assert (last.tolist(), first.tolist(), len(sequence._parts)) == ([[1.5, 2.5]], [[3, 5]], 3)


class Spiky(gymnasium.ObservationWrapper):
    """Short episodes, and now and then an outlier, which the statistics hand to Python."""

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=7))

    def observation(self, observation):
        return observation * np.float32(1e4 if self.np_random.random() < 0.02 else 1)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Spiky, {"algo": "sac"}),
        (Spiky, {"algo": "td3", "noise_type": "ornstein-uhlenbeck", "frame_stack": 3, "normalize": True, "n_envs": 2}),
        (RandomWalk, {"algo": "dqn", "n_envs": 3, "target_update_interval": 20}),
        (FewLegal, {"algo": "dqn"}),
    ],
    ids=["sac", "td3", "dqn", "masked"],
)
def test_a_prepared_run_equals_one_of_plain_calls_bit_for_bit(env, settings, monkeypatch):
    def run():
        small = {"net_arch": [8], "batch_size": 8, "learning_starts": 10, "buffer_size": 64, "backend": "inline"}
        with corral.Trainer(env, verbose=False, **small, **settings) as trainer:
            trainer.learn(60).collect(3)
            return weights(trainer.learn(120)), trainer.progress.recent_return, trainer._agent.collector._prepared

    *fast, prepared = run()
    monkeypatch.setattr(local, "can_prepare", lambda *_: False)
    monkeypatch.setattr(sequences, "_words_of", lambda _: None)
    *plain, not_prepared = run()
    assert (bool(prepared), bool(not_prepared)) == (True, False)
    assert torch.equal(fast[0], plain[0])
    assert fast[1] == plain[1]


def test_a_bad_observation_is_named_with_its_step():
    class Breaking(RandomWalk):
        steps = 0

        def step(self, action):
            self.steps += 1
            observation, *rest = super().step(action)
            return observation * (np.nan if self.steps == 14 else 1), 0.0, False, False, rest[-1]

    named = pytest.raises(SimulatorError, match=r"Env 0 returned nan \(entry 0\) in its observation at step 14")
    with corral.Trainer(Breaking, "dqn", normalize=False, verbose=False) as trainer, named:
        trainer.learn(100)


@numba.njit
def add_flags(total, first, second):
    total[0] += first + 2 * second


@pytest.mark.parametrize("packs", [False, True])
def test_neighbouring_booleans_are_passed_by_python_where_the_stack_packs_them(packs, monkeypatch):
    monkeypatch.setattr(sequences, "_PACKS_NARROW_ARGUMENTS", packs or sequences._PACKS_NARROW_ARGUMENTS)
    monkeypatch.setattr(sequences, "_compiled", sequences._compiled.__wrapped__)
    call = sequences.Call(add_flags, (total := np.zeros(1), False, True))
    (sequence := CallSequence([call]))()
    assert (total[0], sequence._parts == [call]) == (2, sequences._PACKS_NARROW_ARGUMENTS)
