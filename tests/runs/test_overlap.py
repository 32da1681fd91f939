import copy
import dataclasses
import signal
import threading
import time

import gymnasium
import numpy as np
import pytest
import torch

import corral
from corral.algorithms import DQN, PPO
from corral.core.errors import SimulatorError
from corral.envs.engine import generators, placement, planner
from corral.runs.faults import signals
from corral.runs.overlap import rounds, trial
from corral.runs.overlap.trial import OverlapTrial, TimedRound, TimeSpent
from corral.runs.storage.logs import read_progress
from tests.envs import RandomWalk
from tests.tasks import BitFlipping, fill, trainer_for, weights

SMALL_DQN = {"algo": "dqn", "n_envs": 2, "train_freq": 8, "learning_starts": 0, "batch_size": 16, "net_arch": [16]}


def overlapping(env, **settings):
    if settings.get("algo", "ppo") in ("dqn", Failing):
        return corral.Trainer(env, verbose=False, backend="inline", **{"overlap": True} | settings)
    return trainer_for(env, **{"overlap": True, "n_envs": 2, "n_steps": 8, "batch_size": 16} | settings)


@pytest.fixture(autouse=True)
def four_updates_in_turn(monkeypatch):
    monkeypatch.setattr(rounds, "_LEAST_STEPS_IN_TURN", 1)


@pytest.mark.parametrize("settings", [{}, SMALL_DQN], ids=["ppo", "dqn"])
def test_the_lag_is_exactly_one_update(settings):
    settings = settings | {"learning_rate": 0.01, "total_steps": 160}
    with overlapping(RandomWalk, **settings) as trainer, overlapping(RandomWalk, **settings, overlap=False) as by_hand:
        agent, pending = by_hand.learn(64)._agent, None
        for steps in range(64, 160, 16):
            collected = copy.deepcopy(fill(by_hand))
            if pending:
                for name, target in rounds._arrays(agent.rollout).items():
                    target[...] = rounds._arrays(pending)[name]
                agent.algorithm.correct_for_lag()
                agent.algorithm.update(steps / 160)
            agent.algorithm.explore((steps + 16) / 160)
            pending = collected
        assert torch.equal(weights(trainer.learn(160)), weights(by_hand))
        assert not [thread for thread in threading.enumerate() if thread.name == "corral-learner"]


@pytest.mark.parametrize("settings", [{"frame_stack": 2}, SMALL_DQN], ids=["ppo", "dqn"])
def test_a_resume_is_exact_and_may_change_the_rollouts_size(settings, tmp_path):
    with overlapping(RandomWalk, **settings, total_steps=192) as straight:
        straight.learn(112).collect(4)
        straight.learn(80)
    with overlapping(RandomWalk, **settings, total_steps=192, out=tmp_path, eval_every=0) as first:
        first.learn(112).collect(4)
        first.save()
    with corral.Trainer.resume(tmp_path, verbose=False) as second:
        assert torch.equal(weights(second.learn(80)), weights(straight))
    with corral.Trainer.resume(tmp_path, verbose=False, n_envs=3) as wider:
        assert wider.learn(48).steps == 240


class Watched(PPO):
    batches = []

    def loss(self, batch):
        distribution, values = self.evaluate(batch)
        self.batches.append((batch, distribution.log_prob(batch.actions).detach(), values.detach()))
        return super().loss(batch)


@pytest.mark.parametrize("memory", [{}, {"memory": "gru", "memory_size": 4, "sequence_length": 4}], ids=["mlp", "gru"])
def test_ratios_start_at_one_and_steps_count_by_how_likely_they_have_become(memory):
    with overlapping(RandomWalk, algo=Watched, kernels=False, n_epochs=1, learning_rate=0.05, **memory) as trainer:
        behaviour = trainer.learn(6 * 16)._agent.rollout.log_probs.copy()
        trainer.learn(16)
    batch, log_probs, values = Watched.batches[-1]
    torch.testing.assert_close(batch.log_probs, log_probs)
    torch.testing.assert_close(batch.values, values)
    assert (batch.weights - 1).abs().max() > 1e-3
    np.testing.assert_allclose(np.sort(log_probs - batch.weights.log()), np.sort(behaviour.ravel()), atol=1e-5)


def test_steps_that_the_learner_does_not_see_are_not_linked_in_replay():
    with overlapping(Clock, **SMALL_DQN, normalize=False) as trainer:
        trainer.learn(112).collect(6)
        replay = trainer.learn(48)._agent.algorithm.replay
        following, frames = replay.ring.following[: len(replay)], replay.stores[0][:, 0]
        taken = np.flatnonzero(following >= 0)
        assert set(frames[following[taken]] - frames[taken]) == {1}


class Clock(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, np.inf, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, fails_at=None, seconds=0):
        self.fails_at, self.seconds = fails_at, seconds

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        if self.seconds:
            time.sleep(self.seconds)
        if self.count == self.fails_at:
            raise RuntimeError("The simulator broke.")
        return np.array([self.count], np.float32), 0.0, False, False, {}


class OnMainThread(BitFlipping):
    def compute_reward(self, *arguments):
        assert threading.current_thread() is threading.main_thread()
        return super().compute_reward(*arguments)


def test_hindsight_asks_the_simulator_on_the_training_thread(tmp_path):
    settings = {**SMALL_DQN, "hindsight": "future", "copy_info_dict": True, "out": tmp_path, "eval_every": 0}
    with overlapping(OnMainThread, **settings) as trainer:
        assert trainer.learn(128)._agent.algorithm.gradient_steps == 2 * 7
    with corral.Trainer.resume(tmp_path, verbose=False) as resumed:
        assert resumed.learn(16)._agent.algorithm.gradient_steps == 2 * 8


class DrawingFromTorch(RandomWalk):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, torch.rand(1).item(), *rest


def test_an_env_that_draws_from_pytorchs_generator_waits_for_a_long_update(monkeypatch):
    def rewards():
        with overlapping(DrawingFromTorch, kernels=False) as trainer:
            return trainer.learn(128)._agent.rollout.rewards.tolist()

    patient = rewards()
    monkeypatch.setattr(generators, "_LOCK_SECONDS", 1e-4)
    assert rewards() == patient


def test_what_a_callback_does_to_the_network_reaches_the_next_rollout():
    class Forcing(corral.Callback):
        def on_update(self, trainer):
            network = trainer.policy.network
            if trainer.steps == 96:
                network.output.register_forward_hook(lambda *parts: parts[2] + torch.tensor([0, 1e3]))
            network.exploration_rate.zero_()

    with overlapping(RandomWalk, **SMALL_DQN, callbacks=[Forcing()]) as trainer:
        assert trainer.learn(112)._agent.rollout.actions.all()


class Unruly(torch.nn.Module):
    """It keeps what cannot be copied, and reads attributes of several kinds."""

    def __init__(self, space):
        super().__init__()
        self.layer, self.lock = torch.nn.Linear(2, 2), threading.Lock()
        self.array, self.numbers, self.tensor = np.zeros(2, np.float32), {"shift": 0}, None

    def forward(self, inputs):
        self.latest = self.layer(inputs)
        shift = torch.from_numpy(self.array) + self.numbers["shift"] + (0 if self.tensor is None else self.tensor)
        return 0 * self.latest + shift


def test_the_copy_that_acts_follows_a_users_encoder_and_shares_its_hooks():
    class Recording:
        def hook(self, module, inputs, output):
            if torch.is_inference_mode_enabled():
                self.acted_on = output[0].tolist()

    with overlapping(RandomWalk, encoder=Unruly, n_epochs=1) as trainer:
        [encoder] = [module for module in trainer.policy.modules() if isinstance(module, Unruly)]
        encoder.register_forward_hook((recording := Recording()).hook)
        trainer.learn(5 * 16)
        encoder.array[1], encoder.numbers["shift"], encoder.tensor = 1, 10, torch.tensor(100.0)
        trainer.learn(2 * 16)
    assert recording.acted_on == [110, 111]


def test_a_simulators_error_waits_for_the_update_and_saves_it(tmp_path):
    settings = {**SMALL_DQN, "env_kwargs": {"fails_at": 52}, "normalize": False, "out": tmp_path, "eval_every": 0}
    with overlapping(Clock, **settings) as trainer, pytest.raises(SimulatorError, match="broke"):
        trainer.learn(1000)
    with corral.Trainer.resume(tmp_path, verbose=False) as resumed:
        assert (resumed.steps, resumed._agent.algorithm.steps) == (96, 96)
        assert torch.equal(weights(resumed), weights(trainer))


class Failing(DQN):
    fault = None

    def after_rollout(self, steps):
        if self.steps == 96:
            type(self).fault()


@pytest.mark.parametrize(("fault", "error"), [(lambda: 1 / 0, ZeroDivisionError), (None, KeyboardInterrupt)])
def test_a_half_done_update_is_never_saved(fault, error, tmp_path, monkeypatch):
    def press_ctrl_c_twice_while_it_is_awaited():
        while trainer.progress.phase != "update":
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while not trainer.stop_reason:
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while True:
            time.sleep(0.001)

    monkeypatch.setattr(signals, "ECHO_SECONDS", 0)
    monkeypatch.setattr(Failing, "fault", fault or press_ctrl_c_twice_while_it_is_awaited)
    settings = SMALL_DQN | {"algo": Failing, "out": tmp_path, "checkpoint_every": 80, "eval_every": 0}
    with overlapping(RandomWalk, **settings) as trainer, pytest.raises(error):
        trainer.learn(1000)
    assert corral.load(tmp_path).steps == 80


def timed_trial(collection, update, steps=1, envs=1, remote_workers=0, step_wait=0.0):
    """Each is milliseconds of wall time, of CPU time, and for which workers queued."""
    timed = OverlapTrial(steps, envs, remote_workers, step_wait)
    timed.after_collection(collection[0] / 1000)
    timed.rounds = [TimedRound(*(TimeSpent(*np.divide(usage, 1000)) for usage in (collection, update)), 1.0)] * 3
    return timed


def verdict(*times, **counts):
    timed = timed_trial(*times, **counts)
    return not timed.envs_are_cheap and timed.verdict().pays


def test_auto_wants_a_slow_simulator_an_idle_core_and_an_update_of_some_length(monkeypatch):
    monkeypatch.setattr(trial, "available_cores", lambda: 2)
    assert verdict((2, 0.1, 0), (2, 4, 0))
    assert verdict((5, 5, 0), (4, 4, 0))
    assert verdict((5, 0, 0), (4, 4, 0), envs=4, remote_workers=2)
    assert not verdict((0.2, 0, 0), (0.2, 0.2, 0))  # it waits, but hardly
    assert not verdict((50, 0.1, 0), (2, 4, 0))  # there is nothing to save
    assert not verdict((5, 10, 0), (4, 8, 0), envs=2)  # both cores are busy anyway
    assert not verdict((300, 300, 0), (300, 300, 0), steps=128, envs=256)  # many cheap envs
    assert not verdict((300, 0, 0), (300, 300, 0), steps=128, envs=256, remote_workers=2)
    assert not verdict((300, 30, 260), (300, 300, 0), steps=128, envs=16)  # starved workers
    assert verdict((800, 450, 5000), (400, 400, 0), steps=128, envs=16, step_wait=2e-3)  # and ones that also wait
    assert not timed_trial((50, 0.1, 0), (2, 4, 0)).verdict().is_close
    assert timed_trial((50, 0.1, 0), (8, 8, 0)).verdict().is_close


def test_auto_knows_how_long_a_spare_env_waited(monkeypatch):
    def without_workers(*arguments):
        return dataclasses.replace(placement.choose_placement(*arguments), workers=0, parent_steps=True)

    monkeypatch.setattr(planner, "choose_placement", without_workers)
    with corral.Trainer(Clock, "ppo", n_envs=2, env_kwargs={"seconds": 0.005}, verbose=False) as trainer:
        assert trainer._agent.rounds.trial.step_wait > 0.002


def test_autos_choice_is_recorded_and_gives_the_run_of_that_setting(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trial, "_LEAST_SPEEDUP", 1)  # the update's length depends on the machine
    settings = SMALL_DQN | {"n_envs": 1, "train_freq": 1, "total_steps": 12, "eval_every": 0, "verbose": False}
    with corral.Trainer(Clock, env_kwargs={"seconds": 0.01}, normalize=False, out=tmp_path, **settings) as chosen:
        assert "lag of one update" in chosen.learn(12).plan
    assert "Overlap is now on" in caplog.text
    assert "set overlap=true to repeat" in caplog.text
    with corral.Trainer(Clock, overlap=True, normalize=False, **settings) as given:
        assert torch.equal(weights(given.learn(12)), weights(chosen))
    with corral.Trainer.resume(tmp_path, verbose=False) as resumed:
        assert resumed.config.overlap is True
    with corral.Trainer("CartPole-v1", **settings) as cheap:
        assert cheap.learn(12).config.overlap is False
        assert "overlap" not in cheap.plan


def test_rounds_that_follow_each_other_without_a_pause_give_the_same_run_and_logs(tmp_path):
    class Pausing(corral.Callback):
        def on_update(self, trainer):
            seen.append(trainer.steps)

    seen, runs = [], []
    for name, callbacks in {"paused": [Pausing()], "unpaused": []}.items():
        due = {"log_every": 70, "eval_every": 150, "eval_episodes": 1, "checkpoint_every": 110}
        settings = SMALL_DQN | due | {"train_freq": 2, "out": tmp_path / name, "callbacks": callbacks}
        with corral.Trainer(RandomWalk, verbose=False, backend="inline", overlap=False, **settings) as trainer:
            trainer.learn(320)
        rows = [
            {k: v for k, v in row.items() if "time/" not in k}
            for row in read_progress(tmp_path / name / "progress.csv")
        ]
        runs.append(
            (weights(trainer).tolist(), rows, sorted(path.name for path in (tmp_path / name).glob("checkpoints/*")))
        )
    assert runs[0] == runs[1]
    assert seen == list(range(4, 324, 4))
