"""Trainers in a program that goes on: repeated `learn` calls, notebooks, threads, and memory."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

import corral
from corral.core import memory
from corral.runs.storage import records
from corral.runs.storage.logs import read_progress
from corral.runs.storage.stored_config import same_recipe
from tests.cli.test_train import command  # noqa: F401
from tests.envs import Counter, RandomWalk
from tests.runs.test_resume import resume
from tests.tasks import trainer_for, weights

DQN = {"algo": "dqn", "n_steps": 1, "train_freq": 4, "learning_starts": 16, "buffer_size": 1000, "net_arch": [8]}


def dqn_for(env, **settings):
    return corral.Trainer(
        env, **{"n_envs": 2, "backend": "inline", "verbose": False, "eval_every": 0, **DQN, **settings}
    )


def column(folder, name):
    return [row[name] for row in read_progress(folder / "progress.csv") if name in row]


@pytest.mark.parametrize("given", [{}, {"total_steps": 128}])
def test_a_schedule_that_falls_to_zero_stretches_over_further_calls_and_resumes(tmp_path, given):
    with trainer_for(RandomWalk, out=tmp_path, learning_rate="lin_1e-3", **given) as trainer:
        trainer.learn(128).learn(128)
    with resume(tmp_path) as trainer:
        trainer.learn(64)
    assert column(tmp_path, "train/learning_rate") == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4, 2e-4])


@pytest.mark.parametrize(("given", "horizon"), [({}, 128), ({"total_steps": 64}, 64)])
def test_any_other_schedule_stretches_unless_its_horizon_was_chosen(tmp_path, given, horizon):
    with dqn_for(
        Counter, out=tmp_path, exploration_fraction=1, exploration_final_eps=0, log_every=8, **given
    ) as trainer:
        trainer.learn(64)
    with resume(tmp_path) as trainer:
        assert trainer.learn(64).config.total_steps == horizon
    assert column(tmp_path, "rollout/exploration_rate")[11] == max(1 - 96 / horizon, 0)


def test_a_cell_that_is_run_again_has_one_step_on_and_the_old_run_stays_whole(tmp_path):
    (tmp_path / "sim.py").touch()
    first = trainer_for(Counter, out=tmp_path).learn(128)
    with pytest.raises(corral.InputError, match="Add move_old=True"):
        trainer_for(Counter, out=tmp_path)
    with pytest.raises(corral.InputError, match="nowhere"):
        trainer_for(Counter, out=tmp_path, move_old=True, env_kwargs={"nowhere": 1})
    assert (corral.load(tmp_path).steps, list(tmp_path.glob("previous*"))) == (128, [])
    (tmp_path / "policy.onnx").touch()
    trainer_for(Counter, out=tmp_path, move_old=True).learn(64)
    assert list(tmp_path.rglob("*.onnx")) == [tmp_path / "previous-1" / "policy.onnx"]
    trainer_for(Counter, out=tmp_path, move_old=True).close()
    assert (tmp_path / "sim.py").exists()
    assert corral.load(tmp_path / "previous-2").steps == 64
    with resume(tmp_path / "previous-1") as old:
        assert torch.equal(weights(old), weights(first))


@pytest.mark.parametrize(
    "start", ["train tests.envs:Counter", "evolve corral/Tiles-v0 --env-arg obs=rays --env-arg max_steps=4"]
)
def test_the_command_names_its_own_way_on(command, tmp_path, start):  # noqa: F811
    line = f"{start} --steps 1 --out run --set n_envs=2 --set n_steps=8 --set eval_episodes=1".split()
    assert command(*line)[0] == 0
    assert all(way in command(*line)[2] for way in ("Add --move-old", "corral resume run"))
    assert command(*line, "--move-old")[0] == 0
    assert "complete at 16" in command("resume", "run/previous-1")[1]


def test_replay_from_another_env_is_kept_and_not_learned_from(tmp_path):
    with dqn_for(Counter, out=tmp_path, env_kwargs={"limit": 9}) as trainer:
        trainer.learn(64)
    with resume(tmp_path, env_kwargs={"limit": 2}) as trainer:
        algorithm, before = trainer._agent.algorithm, torch.cat([p.flatten() for p in trainer.policy.parameters()])
        trainer.learn(16)
        assert torch.equal(before, torch.cat([p.flatten() for p in trainer.policy.parameters()]))
        assert (len(algorithm.replay), algorithm.replay.stores[0].max(), trainer.progress.recent_return) == (16, 2, 2)
    for path in tmp_path.glob("checkpoints/*"):
        path.unlink()
    (tmp_path / "replay-at-64.safetensors").rename(tmp_path / "checkpoints" / "step-64.safetensors")
    with resume(tmp_path, env_kwargs={"limit": 9}) as trainer:
        assert len(trainer._agent.algorithm.replay) == 64


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        ("<not saved: Sign>", "<not saved: Sign>", True),
        ("<not saved: Sign>", "<not saved: FlippedSign>", False),
        ("sim.py:Sign", "<not saved: Sign>", True),
        ("CartPole-v1", "<not saved: Sign>", False),
        ("CartPole-v1", "<not saved: TimeLimit>", True),
        ("sim.py:Sign", "<not saved: <lambda>>", True),
        ({"map": "<not saved: ndarray>", "limit": 9}, {"map": "<not saved: ndarray>", "limit": 2}, False),
        ({"map": "<not saved: ndarray>", "limit": 9}, {"map": [1, 2], "limit": 9.0}, True),
        (["<not saved: <lambda>>"], ["<not saved: <lambda>>", "mine.Shaped"], False),
        (float("nan"), float("nan"), True),
    ],
)
def test_a_python_object_does_not_hide_that_the_env_has_changed(before, after, is_same):
    assert same_recipe({"env": before}, {"env": after}, ["env"]) == is_same


def test_checkpoints_start_early_and_grow_to_a_minute_apart(tmp_path, monkeypatch):
    class Clock(corral.Callback):
        now = 1

        def monotonic(self):
            return self.now

        def on_update(self, trainer):
            self.now += 1

    monkeypatch.setattr(records, "time", clock := Clock())
    with trainer_for(Counter, out=tmp_path, n_envs=1, n_steps=1, callbacks=[clock], keep_checkpoints=99) as trainer:
        trainer.learn(200)
    saved = sorted(int(path.stem[5:]) for path in tmp_path.glob("checkpoints/*"))
    assert saved == [0, 4, 8, 16, 32, 64, 125, 186, 200]


def test_close_frees_what_training_took_and_the_promised_rest_stays_usable(tmp_path):
    gc.disable()
    try:
        with dqn_for(Counter, buffer_size=2_000_000) as trainer:
            agent, plan = trainer.learn(64)._agent, trainer.plan
            held = [weakref.ref(array) for array in (agent.algorithm.replay.stores[0], agent.rollout.rewards)]
            held.append(weakref.ref(agent.algorithm.optimizers["optimizer"]))
        assert [reference() for reference in held] == [None] * 3
    finally:
        gc.enable()
    assert (trainer.plan, trainer.steps, trainer.config.algo, trainer.envs.num_envs) == (plan, 64, "dqn", 2)
    assert corral.load(trainer.save(tmp_path / "p.safetensors")).predict([0.0])[0] == trainer.policy.predict([0.0])[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"net_arch": [60_000, 60_000]},
        {"n_envs": 10**6, "n_steps": 2000},
        {"memory": "lstm", "memory_size": 60_000},
        {"n_epochs": 10**4, "n_steps": 10**5},
        {"eval_episodes": 10**9},
        {"algo": "sac", "batch_size": 10**10},
    ],
    ids=str,
)
def test_what_no_env_would_fit_is_refused_before_one_is_built(settings, monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 4e9)
    with pytest.raises(corral.InputError, match=r"needs [\d,.]+ GB, and the machine has 4\.0 GB"):
        corral.Trainer(pytest.fail, **settings)


def test_what_this_env_would_not_fit_is_refused_before_it_is_allocated(monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 4e9)
    with pytest.raises(corral.InputError, match="A network of"):
        trainer_for(Counter, encoder=[{"linear": 60_000}] * 2)
    with pytest.raises(corral.InputError, match="with the rest of the run"):
        dqn_for(Counter, buffer_size=10**8, batch_size=3 * 10**7)
    with trainer_for(Counter) as trainer:
        for call in (trainer.collect, trainer.evaluate):
            with pytest.raises(corral.InputError, match="the machine has"):
                call(10**9)


class Dropping(torch.nn.Sequential):
    def __init__(self, space):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(int(np.prod(space.shape)), 8), torch.nn.Dropout(0.5))


@pytest.mark.parametrize("settings", [{}, {"encoder": Dropping}], ids=["kernels", "dropout"])
def test_trainers_in_threads_equal_one_alone_and_leave_the_programs_generator_alone(settings):
    def train(_):
        with trainer_for(RandomWalk, **settings) as trainer:
            return weights(trainer.learn(128))

    alone, state = train(0), torch.get_rng_state()
    with ThreadPoolExecutor(12) as pool:
        assert [torch.equal(alone, found) for found in pool.map(train, range(12))] == [True] * 12
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "extra",
    [np.array("cave"), np.array([b"a"]), np.array([1j]), np.array(["2020-01-01"], "datetime64[D]"), np.ones(2, ">f4")],
    ids=repr,
)
def test_any_array_in_a_simulators_state_comes_back(tmp_path, extra):
    class Odd(RandomWalk):
        def get_state(self):
            return super().get_state() | {"extra": extra}

        def set_state(self, state):
            restored.append(state["extra"])
            super().set_state(state)

    restored = []
    with trainer_for(Odd, out=tmp_path) as trainer:
        trainer.learn(64)
    resume(tmp_path, env=Odd).close()
    assert [repr(array) for array in restored] == [repr(extra)] * 4


@pytest.mark.parametrize("state", [{"a": object()}, {"\ud800": 1}, {None: [[1], [1, 2]]}, 3])
def test_a_state_that_cannot_be_stored_or_set_costs_no_weights(tmp_path, state):
    class Odd(RandomWalk):
        def get_state(self):
            return state

    with trainer_for(Odd, out=tmp_path) as trainer:
        before = weights(trainer.learn(64))
    with resume(tmp_path, env=Odd) as trainer:
        assert torch.equal(weights(trainer), before)
        assert trainer.learn(64).steps == 128


def test_what_set_attr_set_is_set_again_and_its_text_needs_trust_elsewhere(tmp_path, monkeypatch):
    with trainer_for("CartPole-v1", out=tmp_path / "run") as trainer:
        trainer.envs.set_attr("kinematics_integrator", "semi-implicit")
        trainer.learn(64)
    with resume(tmp_path / "run", n_envs=5) as trainer:
        assert trainer.envs.get_attr("kinematics_integrator") == ("semi-implicit",) * 5
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone else"))
    with pytest.raises(corral.InputError, match=r"semi-implicit.*trust"):
        resume(tmp_path / "run")


def test_keys_in_another_order_are_refused(tmp_path):
    def build(*keys):
        env = Counter()
        space = spaces.Dict([(key, env.observation_space) for key in keys])
        return TransformObservation(env, lambda value: dict.fromkeys(keys, value), space)

    with trainer_for(lambda: build("a", "b"), out=tmp_path) as trainer:
        trainer.learn(64)
    with pytest.raises(corral.InputError, match="in the order"):
        resume(tmp_path, env=lambda: build("b", "a"))
    with pytest.raises(corral.InputError, match="in the order"):
        trainer_for(lambda: build("b", "a"), init_from=tmp_path)
