import copy
import csv
import math
import pickle
import threading

import gymnasium
import numpy as np
import pytest
import threadpoolctl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import corral
from corral.core.errors import InputError
from corral.runs.storage.logs import read_progress
from tests.envs import Counter, RandomWalk
from tests.tasks import trainer_for, weights


class Witness(corral.Callback):
    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda trainer, *_: self.events.append((name, trainer.steps))
        return super().__getattribute__(name)


@pytest.mark.legacy
def test_learn_rounds_up_to_whole_rollouts_and_repeats():
    with trainer_for(Counter) as trainer:
        assert [trainer.learn(steps).steps for steps in (65, 0, 1)] == [128, 128, 192]
        assert trainer.config.total_steps == 129


@pytest.mark.legacy
def test_logs_hold_raw_returns_under_sb3s_names(tmp_path):
    with trainer_for(Counter, n_envs=1, n_steps=12, eval_every=12, out=tmp_path) as trainer:
        assert trainer.learn(12).config.normalizes_rewards
    lines = (tmp_path / "monitor.csv").read_text().splitlines()
    assert [(float(row["r"]), int(row["l"])) for row in csv.DictReader(lines[1:])] == [(3, 3)] * 4
    (row,) = read_progress(tmp_path / "progress.csv")
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag in ("rollout/ep_rew_mean", "rollout/ep_len_mean", "eval/mean_reward", "eval/mean_ep_length"):
        assert [(event.step, event.value) for event in events.Scalars(tag)] == [(12, row[tag])] == [(12, 3)]
    assert {"time/fps", "train/approx_kl", "train/value_loss"} <= set(events.Tags()["scalars"])


def test_sb3_reads_the_monitor_file(tmp_path):
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    pytest.importorskip("pandas")
    with trainer_for(Counter, out=tmp_path) as trainer:
        trainer.learn(64)
    assert monitor.load_results(str(tmp_path)).r.tolist() == [3] * 20


def test_episode_metrics_are_logged(tmp_path):
    with trainer_for(RandomWalk, out=tmp_path, eval_every=256) as trainer:
        trainer.learn(256)
    row = read_progress(tmp_path / "progress.csv")[-1]
    assert 0 < row["rollout/success_rate"] < 1
    assert {"rollout/height", "eval/height", "eval/success_rate"} <= row.keys()


def test_neighbouring_run_seeds_share_no_env_seed_with_each_other_or_with_evaluation():
    seeds = []
    for seed in (0, 1):
        with trainer_for(Counter, seed=seed, eval_episodes=4) as trainer:
            trainer.learn(1).evaluate()
            for envs in (trainer.envs, trainer._evaluator.envs):
                seeds += [given for resets in envs.get_attr("resets") for given, _ in resets if given is not None]
    assert len(seeds) == len(set(seeds)) == 16


@pytest.mark.parametrize("settings", [{}, {"memory": "gru", "memory_size": 8}])
def test_a_seed_fixes_the_weights_on_any_backend(settings):
    found = []
    for options in ({"seed": 7}, {"seed": 7, "backend": "process", "workers": 2}, {"seed": 8}):
        with trainer_for("CartPole-v1", **options, **settings) as trainer:
            found.append(weights(trainer.learn(256)))
    assert torch.equal(found[0], found[1])
    assert not torch.equal(found[0], found[2])


@pytest.mark.parametrize("evaluation", [{}, {"eval_deterministic": False}, {"eval_env": "shared"}])
def test_evaluation_leaves_training_unchanged(evaluation):
    found = []
    for every in (0, 64):
        with trainer_for(RandomWalk, eval_every=every, **evaluation) as trainer:
            found.append(weights(trainer.learn(256)))
    assert trainer.progress.best is not None
    assert torch.equal(*found)


def test_an_instance_is_borrowed_for_evaluation_and_then_starts_a_new_episode():
    with trainer_for(Counter(limit=10), n_envs=None) as trainer:
        assert trainer.learn(16).evaluate(3).returns == [10] * 3
        assert trainer.collect(3).observations.ravel().tolist() == [0, 1, 2]
        assert repr(trainer.collect(3)) == "Experience(steps=3, envs=1)"


def test_the_host_programs_settings_are_left_as_they_were():
    def snapshot():
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return torch.get_num_threads(), pools, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()

    trainer_for(Counter).learn(1).close()  # loads every library
    before = snapshot()
    with trainer_for(Counter, kernels=False, eval_every=64) as trainer:
        trainer.learn(64)
    assert snapshot() == before


def test_a_folder_that_holds_a_run_is_never_overwritten(tmp_path):
    with trainer_for(Counter, out=tmp_path) as trainer:
        trainer.learn(64)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="already holds a run"):
        trainer_for(Counter, out=tmp_path)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lerning_rate": 1}, "Did you mean 'learning_rate'"),
        ({"gamma": 1.5}, "gamma=1.5: should be less than or equal to 1"),
        ({"gamma": math.nan}, "gamma=nan"),
        ({"n_steps": True}, "should be a number"),
        ({"learning_rate": "fast"}, "lin_X"),
        ({"algo": "td4"}, "no such algorithm"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"time_limit": "soon"}, "such as 90s"),
        ({"memory": "lstm", "sequence_length": 5}, "must divide n_steps=16"),
        ({"n_steps": 10**13}, "A rollout needs"),
        ({"eval_env": "CartPol-v1"}, "CartPole"),
        ({"eval_env": "Pendulum-v1"}, "The policy observes"),
        ({"callbacks": [print]}, "corral.Callback"),
    ],
)
def test_a_bad_setting_is_named_and_leaves_no_folder(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        trainer_for(Counter, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_given_setting_beats_the_preset_even_where_it_equals_the_plain_default():
    with corral.Trainer("CartPole-v1", gamma=0.99, n_envs=2, backend="inline") as trainer:
        assert (trainer.config.gamma, trainer.config.n_envs, trainer.config.n_epochs) == (0.99, 2, 20)


def test_hooks_run_in_order():
    with trainer_for(Counter, callbacks=[witness := Witness()], eval_every=128, log_every=1000) as trainer:
        trainer.learn(128)
    hooks = ["on_start", "on_update", "on_update", "on_evaluation", "on_log", "on_end", "on_close"]
    assert witness.events == list(zip(hooks, [0, 64, *[128] * 5], strict=True))


class StopAt128(corral.Callback):
    def on_update(self, trainer):
        if trainer.steps == 128:
            trainer.stop("enough")


@pytest.mark.parametrize(
    ("settings", "steps", "reason"),
    [
        ({"stop_reward": 3}, 64, "reached a return of 3"),
        ({"stop_plateau": 2}, 192, "no better in 2 evaluations"),
        ({"time_limit": 1e-6}, 64, "time limit"),
        ({"callbacks": [StopAt128()]}, 128, "enough"),
    ],
)
def test_stopping(settings, steps, reason, tmp_path):
    with trainer_for(Counter, eval_every=64, out=tmp_path, **settings) as trainer:
        assert (trainer.learn(10**6).steps, trainer.stop_reason) == (steps, reason)
    assert corral.load(tmp_path / "policy.safetensors").steps == steps


def test_a_run_loads_its_best_policy_and_not_its_latest(tmp_path):
    class Shorten(corral.Callback):
        def on_evaluation(self, trainer, result):
            trainer._evaluator.envs.set_attr("limit", 2)

    with trainer_for(Counter, eval_every=64, out=tmp_path, callbacks=[Shorten()]) as trainer:
        trainer.learn(192)
    assert corral.load(tmp_path).steps == 64


def test_a_new_run_starts_from_anothers_policy(tmp_path):
    with trainer_for(RandomWalk, net_arch=[8], frame_stack=2, out=tmp_path) as parent:
        parent.learn(64)
    with trainer_for(RandomWalk, init_from=tmp_path, seed=1) as child:
        assert torch.equal(weights(child), weights(parent))
        assert child.learn(1).steps == 64
    with pytest.raises(InputError, match="init_from does not fit"):
        trainer_for(RandomWalk, init_from=tmp_path, net_arch=[9])


def test_rustoracer_trains_as_it_is(shared_maps):
    pytest.importorskip("rustoracerpy")
    kwargs = {"yaml": str(shared_maps / "f1tenth_gym" / "skirk.yaml"), "max_steps": 20}
    with trainer_for("rustoracerpy.env:RustoracerEnv", env_kwargs=kwargs) as trainer:
        assert trainer.learn(128).evaluate(4).lengths == [20] * 4
        assert "same-step" in trainer.plan


def test_a_copy_of_the_policy_leaves_the_env_behind():
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.connection = threading.Lock()
    with corral.Trainer(env, verbose=False) as trainer:
        observation = env.observation_space.sample()
        for copied in (copy.deepcopy(trainer.policy), pickle.loads(pickle.dumps(trainer.policy))):
            assert (copied.features(observation) == trainer.policy.features(observation)).all()
