import numpy as np
import pytest
import torch
from gymnasium import spaces

from corral.algorithms.schedules import value_at
from corral.core.errors import TrainingError
from corral.data.rollout_batches import RolloutBatch
from corral.runs.config import Config
from tests.envs import Counter
from tests.tasks import (
    FewLegal,
    Mixed,
    Remembering,
    Sampler,
    Seeing,
    SeeingAndRemembering,
    figures_without_values,
    fill,
    trainer_for,
    weights,
)

EVERYTHING = spaces.Dict(
    view=spaces.Box(0, 255, (12, 12, 3), np.uint8), x=spaces.Box(-1, 1, (3,)), kind=spaces.Discrete(4)
)


def minibatches(trainer):
    algorithm = trainer._agent.algorithm
    algorithm.source.shuffle(algorithm.advantages(0), 1, algorithm.generator)
    return list(algorithm.source.minibatches())


def test_padded_slots_do_not_dilute_the_mean():
    batch = RolloutBatch(*[None] * 7, torch.tensor([1.0, 1, 0, 0]), None, None)
    assert batch.mean(torch.tensor([2.0, 4, 9, 9])) == 3


def test_the_reward_scaler_sees_returns_that_restart_with_each_episode():
    with trainer_for(lambda: Counter(2), n_envs=1, n_steps=3, gamma=0.5) as trainer:
        moments = trainer.learn(6)._agent.algorithm.reward_scaler.moments
    seen = np.array([1, 1.5, 1, 1.5, 1, 1.5])
    assert (moments.count, moments.mean, moments.variance) == pytest.approx((6, seen.mean(), seen.var()))


@pytest.mark.parametrize(
    "settings",
    [
        {"memory": "lstm"},
        {"memory": "gru", "critic_memory": "shared", "sequence_length": 4},
        {"memory": "lstm", "critic_memory": "none", "frame_stack": 3, "use_sde": True},
        {"frame_stack": 4, "grayscale": True},
    ],
)
def test_ratios_are_one_before_the_first_gradient_step(settings):
    with trainer_for(lambda: Sampler(EVERYTHING, Mixed.action_space, 7), memory_size=12, **settings) as trainer:
        fill(trainer.learn(64))
        for batch in minibatches(trainer):
            with torch.no_grad():
                distribution, values = trainer._agent.algorithm.evaluate(batch)
                ratios = (distribution.log_prob(batch.actions) - batch.log_probs).exp()
            np.testing.assert_allclose(ratios, 1, atol=1e-5)
            np.testing.assert_allclose(values, batch.values, atol=1e-5)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: Sampler(EVERYTHING, Mixed.action_space), {"memory": "lstm", "frame_stack": 2, "use_sde": True}),
        (lambda: FewLegal(5), {"memory": "gru", "target_kl": 0.01}),
    ],
)
def test_a_gradient_step_never_reads_a_tensors_value_on_the_host(env, settings):
    with trainer_for(env, n_steps=4, **settings) as trainer:
        fill(trainer)
        assert figures_without_values(trainer, minibatches(trainer)[0]).is_meta


@pytest.mark.parametrize("kernels", [True, False])
def test_a_loss_that_overflows_is_named_and_spoils_no_weight(kernels):
    class Jackpot(Counter):
        reward = 1.0

        def step(self, action):
            return super().step(action)[0], Jackpot.reward, False, False, {}

    with trainer_for(Jackpot, normalize=False, kernels=kernels) as trainer:
        before, Jackpot.reward = weights(trainer.learn(64)), 1e30  # with momentum, any step would move them
        with pytest.raises(TrainingError, match=r"NaN or infinite; rewards reach 1e\+30"):
            trainer.learn(64)
        assert torch.equal(weights(trainer), before)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("3e-4", [3e-4] * 3),
        ("lin_0.2", [0.2, 0.15, 0]),
        ([1, 3, 2], [1, 2, 2]),
        (lambda remaining: remaining**2, [1, 0.5625, 0]),
    ],
)
def test_schedules(given, expected):
    schedule = Config.parse({"learning_rate": given}).learning_rate
    assert [value_at(schedule, progress) for progress in (0, 0.25, 7)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("env", "steps", "settings", "solves"),
    [
        (Mixed, 8000, {}, True),
        (Seeing, 3000, {}, True),
        (Remembering, 6000, {"memory": "lstm"}, True),
        (Remembering, 6000, {"memory": "gru", "critic_memory": "shared"}, True),
        (Remembering, 6000, {"frame_stack": 4}, True),
        (Remembering, 6000, {}, False),
        (SeeingAndRemembering, 8000, {"memory": "lstm"}, True),
    ],
)
def test_tiny_tasks_are_solved_by_the_part_that_they_need(env, steps, settings, solves):
    common = {"n_envs": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 2e-3, "memory_size": 16}
    with trainer_for(env, **common, **settings) as trainer:
        score = trainer.learn(steps).evaluate(64).mean
    assert score > 0.95 if solves else score < 0.75


@pytest.mark.parametrize("encoder", ["mlp", {"view": "mlp"}])
def test_a_flattened_image_reaches_the_network_in_training(encoder):
    with trainer_for(lambda: Sampler(EVERYTHING, spaces.Discrete(2)), encoder=encoder) as trainer:
        batch, network = trainer.collect(8), trainer.policy.network
        features = trainer.policy.features({key: values[0] for key, values in batch.observations.items()})
    with torch.no_grad():
        values = network.value(network.critic(torch.tensor(features)))[:, 0]
    np.testing.assert_allclose(batch.values[0], values, atol=1e-5)


def test_learning_goes_on_after_the_user_clears_the_gradients():
    found = []
    for clear in (False, True):
        with trainer_for(Counter, kernels=False) as trainer:
            if clear:
                trainer.policy.zero_grad()
            found.append(weights(trainer.learn(64)))
    assert torch.equal(*found)


def test_an_update_seeds_no_generator_that_it_does_not_put_back(monkeypatch):
    seeded, before = [], torch.get_rng_state()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    with trainer_for(Counter, kernels=False) as trainer:
        trainer.learn(64)
    assert not seeded
    assert torch.equal(torch.get_rng_state(), before)
