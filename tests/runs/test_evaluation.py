import gymnasium
import pytest
from gymnasium.vector import SyncVectorEnv

import corral
from corral.core.errors import InputError, SimulatorError
from corral.training import evaluator
from corral.training.evaluator import Evaluator
from tests.envs import Counter, RandomWalk
from tests.tasks import FewLegal, trainer_for


@pytest.fixture(scope="module")
def policy():
    with trainer_for(Counter) as trainer:
        return trainer.policy


def test_short_episodes_are_not_favoured(policy):
    result = corral.evaluate(policy, SyncVectorEnv([lambda: Counter(1), lambda: Counter(100)]), episodes=10)
    assert (result.mean, result.std, sorted(result.lengths)) == (50.5, 49.5, [1] * 5 + [100] * 5)


def test_an_endless_episode_is_cut_short_and_says_so(policy, caplog):
    result = corral.evaluate(policy, lambda: Counter(10**9), episodes=2, max_episode_steps=50)
    assert (result.returns, result.cut_short) == ([50, 50], 2)
    assert "cut short at the cap of 50 steps" in caplog.text


def test_the_score_depends_on_the_seed_and_equals_a_plain_loop_with_any_env_count():
    with trainer_for(RandomWalk, memory="lstm", frame_stack=2, ortho_init=False) as trainer:
        policy = trainer.learn(64).policy
    results = [corral.evaluate(policy, RandomWalk, 7, seed, n_envs=count) for seed, count in ((1, 1), (1, 3), (2, 3))]
    assert results[0].returns == results[1].returns != results[2].returns

    from corral.core.seeding import Stream, derive_seeds

    env, totals = RandomWalk(), []
    for seed in derive_seeds(1, Stream.EVALUATION_ENVS, 7):
        observation, state, ended, total = env.reset(seed=seed)[0], None, False, 0
        while not ended:
            action, state = policy.predict(observation, state)
            observation, reward, ended, *_ = env.step(action)
            total += reward
        totals.append(total)
    assert results[0].returns == pytest.approx(totals)


def test_the_env_is_rebuilt_with_its_arguments_and_wrappers(tmp_path):
    wrappers = [{"gymnasium.wrappers.ClipReward": {"max_reward": 0.5}}]
    with trainer_for(Counter, env_kwargs={"limit": 8}, wrappers=wrappers, out=tmp_path) as trainer:
        trainer.learn(1)
    policy = corral.load(tmp_path)
    assert corral.evaluate(policy).mean == corral.evaluate(policy, Counter).mean == 4
    assert corral.evaluate(policy, env_kwargs={"limit": 2}).mean == 1
    assert corral.evaluate(policy, wrappers=[]).mean == 8
    with pytest.raises(InputError, match="trust"):
        corral.evaluate(corral.load(tmp_path / "policy.safetensors"))


def test_a_wrapper_that_could_not_be_saved_is_not_dropped_silently(tmp_path):
    with trainer_for(Counter, wrappers=[lambda env: gymnasium.wrappers.ClipReward(env, 0, 0.5)]) as trainer:
        assert trainer.evaluate().mean == 1.5
        with pytest.raises(InputError, match="Pass wrappers="):
            corral.evaluate(trainer.policy)


def test_an_empty_mask_stops_an_evaluation():
    with (
        trainer_for(lambda: FewLegal(5)) as trainer,
        pytest.raises(SimulatorError, match="empty action mask at step 2"),
    ):
        corral.evaluate(trainer.policy, FewLegal(5, empty_at=2))


def test_only_a_light_env_is_opened_more_often_for_evaluation_than_for_training():
    opened = []

    def heavy():
        opened.append(gymnasium.make("CartPole-v1"))
        return opened[-1]

    settings = {"algo": "dqn", "backend": "inline", "verbose": False}
    with corral.Trainer(heavy, **settings) as own, corral.Trainer("CartPole-v1", preset=False, **settings) as light:
        assert own.evaluate(6).returns == light.evaluate(6).returns
        assert (len(opened), light._evaluator.envs.num_envs) == (2, 10)


def test_a_self_contained_env_plays_all_episodes_at_once_if_the_memory_allows(monkeypatch):
    for memory, count in ((2**50, 10), (2**20, 1)):
        monkeypatch.setattr(evaluator, "usable_memory", lambda memory=memory: memory)
        with corral.Trainer(Counter, algo="dqn", backend="inline", verbose=False) as trainer:
            assert (trainer.evaluate().mean, trainer._evaluator.envs.num_envs) == (3, count)


def test_an_env_whose_episode_is_over_takes_no_more_steps(policy):
    with corral.make([lambda: Counter(2), lambda: Counter(50)], backend="inline") as envs:
        assert corral.evaluate(policy, envs, episodes=2).lengths == [2, 50]
        assert [len(resets) for resets in envs.get_attr("resets")] == [2, 2]


@pytest.mark.parametrize(("every", "expected"), [(None, [10_000, 40_000, 50_000]), (25_000, [25_000, 50_000])])
def test_by_default_evaluation_takes_no_more_steps_than_training(monkeypatch, every, expected):
    evaluated = []

    class Note(corral.Callback):
        def on_evaluation(self, trainer, result):
            evaluated.append(trainer.steps)

    monkeypatch.setattr(Evaluator, "run", lambda *_: corral.Evaluation([0.0, 0.0], [1, 15_000], {}, 0))
    settings = {"n_envs": 10, "n_steps": 500, "n_epochs": 1, "batch_size": 1000, "eval_every": every}
    with corral.Trainer(Counter, callbacks=[Note()], verbose=False, backend="inline", **settings) as trainer:
        trainer.learn(50_000)
    assert evaluated == expected
