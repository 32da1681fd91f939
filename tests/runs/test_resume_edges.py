"""Resuming after awkward endings, and with other settings."""

import os
import shutil
import signal
import time

import gymnasium
import pytest
import torch
from gymnasium.wrappers import TimeLimit

import corral
from corral.core.errors import InputError, TrainingError
from corral.runs.faults.signals import deferring_signals
from tests.envs import Counter, RandomWalk
from tests.runs.test_resume import checkpoints, resume
from tests.tasks import trainer_for


class Improving(corral.Callback):
    """Makes each evaluation score more than the one before."""

    def on_update(self, trainer):
        trainer.evaluate(1)
        trainer._evaluator.envs.set_attr("limit", trainer.steps // 64)


class CopyAt(corral.Callback):
    """Keeps the folder as a kill at that step would leave it."""

    def __init__(self, steps, target):
        self.steps, self.target = steps, target

    def on_update(self, trainer):
        if trainer.steps == self.steps:
            shutil.copytree(trainer.out, self.target)


class NeedsTuple(gymnasium.Wrapper):
    def __init__(self, env, shape):
        assert isinstance(shape, tuple)  # as Gymnasium's ResizeObservation does
        super().__init__(env)


def test_a_best_policy_newer_than_the_checkpoint_stays_and_is_no_plateau(tmp_path):
    killed = tmp_path / "killed"
    callbacks = [Improving(), CopyAt(320, killed)]
    with trainer_for(Counter, out=tmp_path / "run", eval_every=64, stop_plateau=2, callbacks=callbacks) as trainer:
        trainer.learn(384)
    with resume(killed, callbacks=[Improving()]) as trainer:
        assert (trainer.learn(192).steps, trainer.stop_reason) == (192, None)
        assert corral.load(killed).steps == 256
        assert trainer.learn(192).steps == corral.load(killed).steps == 384


def test_a_best_score_from_another_env_does_not_outrank_new_ones(tmp_path):
    with trainer_for(Counter, out=tmp_path, eval_every=64, env_kwargs={"limit": 9}) as trainer:
        trainer.learn(64)
    with resume(tmp_path, env_kwargs={"limit": 2}, eval_every=10**6) as trainer:
        assert trainer.learn(64).progress.best == 2
    assert corral.load(tmp_path).steps == 128
    assert corral.load(tmp_path / "best-at-64.safetensors").env["env_kwargs"] == {"limit": 9}


def test_a_changed_env_does_not_get_the_old_ones_state(tmp_path, caplog):
    with trainer_for(RandomWalk, out=tmp_path) as trainer:
        trainer.learn(64)
    with resume(tmp_path, wrappers=[{TimeLimit: {"max_episode_steps": 2}}]) as trainer:
        assert not trainer._agent.in_episodes
    assert "fresh episodes" in caplog.text


def test_a_kill_just_after_the_last_checkpoint_costs_neither_policy_nor_report(tmp_path):
    with trainer_for(Counter, out=tmp_path) as trainer:
        older = (trainer.learn(64).out / "policy.safetensors").read_bytes()
        trainer.learn(64)
    (tmp_path / "policy.safetensors").write_bytes(older)
    (tmp_path / "report.html").unlink()
    resume(tmp_path).close()
    assert corral.load(tmp_path).steps == 128
    assert (tmp_path / "report.html").exists()


def test_a_new_goal_survives_a_kill_before_the_next_periodic_checkpoint(tmp_path):
    with trainer_for(Counter, out=tmp_path / "run") as trainer:
        trainer.learn(64)
    with resume(tmp_path / "run", callbacks=[CopyAt(128, tmp_path / "killed")]) as trainer:
        trainer.learn(128)
    with resume(tmp_path / "killed") as trainer:
        assert (trainer.steps, trainer.progress.goal) == (64, 192)


@pytest.mark.parametrize(
    "change", [{"algo": "a2c"}, {"activation": "relu"}, {"scale_actions": False}, {"normalize": "reward"}]
)
def test_a_setting_that_would_change_what_the_weights_mean_is_refused(change, tmp_path):
    with trainer_for(Counter, out=tmp_path) as trainer:
        trainer.learn(64)
    with pytest.raises(InputError, match=f"cannot change {next(iter(change))}"):
        resume(tmp_path, **change)
    resume(tmp_path, algo="PPO", activation="tanh", normalize="obs").close()


def test_a_callback_that_raises_costs_no_finished_update(tmp_path):
    class Faulty(corral.Callback):
        def on_update(self, trainer):
            1 / (trainer.steps - 128)

    with trainer_for(Counter, out=tmp_path, callbacks=[Faulty()]) as trainer, pytest.raises(ZeroDivisionError):
        trainer.learn(1000)
    assert corral.load(tmp_path).steps == 128


def test_a_diverged_run_is_not_called_done_and_cannot_replace_a_sound_checkpoint(tmp_path, capsys):
    class Ruin(corral.Callback):
        def on_update(self, trainer):
            with torch.no_grad():
                for parameter in trainer.policy.parameters():
                    parameter.fill_(torch.nan)

    with trainer_for(Counter, out=tmp_path, callbacks=[Ruin()], verbose=True) as trainer:
        with pytest.raises(TrainingError):
            trainer.learn(128)
        assert "Stopped (failed)" in capsys.readouterr().out
        with pytest.raises(TrainingError, match="not finite"):
            trainer.save()
    assert len(checkpoints(tmp_path)) == 1


def test_a_short_first_call_does_not_make_later_ones_evaluate_after_every_rollout(tmp_path):
    class Count(corral.Callback):
        evaluations = 0

        def on_evaluation(self, trainer, result):
            self.evaluations += 1

    with trainer_for(Counter, eval_every=None, callbacks=[count := Count()]) as trainer:
        trainer.learn(64).learn(640)
    assert count.evaluations == 2


def test_wrapper_arguments_come_back_as_they_were_given(tmp_path):
    with trainer_for(Counter, out=tmp_path, wrappers=[{NeedsTuple: {"shape": (2, 3)}}]) as trainer:
        trainer.learn(64)
    assert corral.evaluate(corral.load(tmp_path), episodes=1, backend="inline").mean == 3
    resume(tmp_path).close()


def test_a_wrapper_file_with_arguments_is_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("from gymnasium.wrappers import TimeLimit")
    with trainer_for(Counter, out="run", wrappers=[{"mine.py:TimeLimit": {"max_episode_steps": 2}}]) as trainer:
        trainer.learn(64)
    monkeypatch.chdir("run")
    assert corral.evaluate(corral.load("."), episodes=1, backend="inline").mean == 2


def test_a_signal_that_a_launcher_doubles_counts_once_and_a_later_one_acts_at_once():
    reached = []

    def signal_thrice():
        with deferring_signals(lambda: None, lambda: False):
            for pause in (0, 0, 0.6):
                time.sleep(pause)
                os.kill(os.getpid(), signal.SIGTERM)
                reached.append(pause)

    with pytest.raises(SystemExit):
        signal_thrice()
    assert reached == [0, 0]
