import itertools
import re
import time

import numba
import pytest

import corral
from corral.core import clock
from corral.core.errors import InputError
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.logs import read_progress
from corral.runs.storage.policy_file import read_header
from tests.runs.clocked import Costly
from tests.tasks import trainer_for

SMALL = [f"--set={pair}" for pair in ("n_envs=4", "n_steps=16", "n_epochs=1", "backend=inline", "eval_episodes=4")]


def column(folder, name):
    return [row[name] for row in read_progress(folder / "progress.csv") if name in row]


def test_a_budget_is_used_up_with_evaluation_and_schedules_follow_it(simulated_clock, tmp_path):
    with trainer_for(Costly, learning_rate="lin_1e-3", eval_every=None, log_every=1, out=tmp_path) as trainer:
        trainer.learn(time="1h")
    assert simulated_clock.seconds == pytest.approx(3600, rel=0.04)
    assert trainer.stop_reason is None
    assert trainer.progress.goal == trainer.progress.evaluated_at == trainer.steps < 3400
    assert 5 <= len(column(tmp_path, "eval/mean_reward")) <= 10
    rates = column(tmp_path, "train/learning_rate")
    assert rates == sorted(rates, reverse=True)
    assert [rates[0], rates[len(rates) // 2], rates[-1]] == pytest.approx([1e-3, 5e-4, 0], abs=5e-5)
    stored = RunFolder(tmp_path).read_config()
    assert (stored["total_time"], stored["total_steps"], stored["time_limit"]) == (3600, None, None)


def test_with_steps_the_time_is_a_cap_and_a_budget_does_not_cap_later_steps(simulated_clock):
    with trainer_for(Costly, normalize=False) as trainer:
        assert (trainer.learn(128, time=1000).steps, trainer.stop_reason) == (128, None)
        assert (trainer.learn(10**6, time=100).steps, trainer.stop_reason) == (256, "time limit")
        assert trainer.learn(time=130).steps == 384
        assert (trainer.learn(640).steps, trainer.config.total_steps, trainer.config.total_time) == (1024, 1024, None)


def test_an_evaluation_that_does_not_fit_is_left_out_and_the_last_policy_is_the_best(simulated_clock, tmp_path):
    with trainer_for(Costly, env_kwargs={"limit": 40}, eval_every=None, out=tmp_path) as trainer:
        trainer.learn(time=1500)
    assert simulated_clock.seconds == pytest.approx(1500, rel=0.04)
    assert not column(tmp_path, "eval/mean_reward")
    assert read_header(tmp_path / "best.safetensors")["steps"] == trainer.steps > 1250


def test_an_evaluation_that_turns_out_too_long_is_abandoned(simulated_clock):
    with trainer_for(Costly, eval_env_kwargs={"limit": 10**4}, eval_every=None, stop_reward=1e9) as trainer:
        trainer.learn(time=2000)
    assert simulated_clock.seconds <= 2000 * 1.04
    assert trainer.steps > 1400


def test_no_evaluation_starts_if_its_envs_would_take_too_long_to_open(simulated_clock, tmp_path):
    with trainer_for(Costly, env_kwargs={"build_seconds": 200}, eval_every=None, out=tmp_path) as trainer:
        before = simulated_clock.seconds
        trainer.learn(time=1000)
    assert simulated_clock.seconds - before == pytest.approx(1000, rel=0.06)
    assert trainer.steps > 800


def test_envs_that_are_slow_to_open_are_still_evaluated_in_mid_run(simulated_clock, tmp_path):
    slow_start = {"env_kwargs": {"build_seconds": 300, "step_seconds": 8}, "n_envs": 1, "eval_episodes": 1}
    with trainer_for(Costly, eval_every=None, out=tmp_path, **slow_start) as trainer:
        before = simulated_clock.seconds
        trainer.learn(time=3000)
    assert simulated_clock.seconds - before == pytest.approx(3000, rel=0.06)
    assert len(column(tmp_path, "eval/mean_reward")) >= 5


def test_a_greedy_policy_that_never_arrives_is_scored_without_using_up_the_budget(simulated_clock, tmp_path):
    class Stall(corral.Callback):
        def on_evaluation(self, trainer, result):
            trainer._evaluator.envs.set_attr("limit", 10**9)

    with trainer_for(Costly, eval_every=None, eval_episodes=4, out=tmp_path, callbacks=[Stall()]) as trainer:
        trainer.learn(time=3000)
    assert column(tmp_path, "eval/mean_ep_length")[:5] == [3, 12, 12, 12, 12]


def test_the_command_counts_its_start_up_and_a_resume_goes_on(simulated_clock, command, tmp_path):
    slow_start = "tests.runs.clocked:Costly", "--env-arg", "build_seconds=50"
    assert command("train", *slow_start, "--time", "30m", "--out", "run", *SMALL)[0] == 0
    assert simulated_clock.seconds == pytest.approx(1800, rel=0.05)
    assert "complete" in command("resume", "run")[1]
    before, steps = simulated_clock.seconds, corral.load(tmp_path / "run" / "policy.safetensors").steps
    assert f"Resuming at {steps:,} steps" in command("resume", "run", "--time", "40m")[1]
    assert simulated_clock.seconds - before == pytest.approx(2400, rel=0.05)


def test_a_resume_takes_what_is_left_of_the_budget(simulated_clock, command, tmp_path):
    class Fail(corral.Callback):
        def on_update(self, trainer):
            assert trainer.steps < 640

    failing = trainer_for(Costly, learning_rate="lin_1e-3", log_every=1, out=tmp_path / "run", callbacks=[Fail()])
    with failing, pytest.raises(AssertionError):
        failing.learn(time=2000)
    assert re.search(r"for 1,\d\d\d s", command("resume", "run")[1])
    assert simulated_clock.seconds == pytest.approx(2000, rel=0.06)
    rates = column(tmp_path / "run", "train/learning_rate")
    assert all(0 <= earlier - later < 2e-4 for earlier, later in itertools.pairwise(rates))


def test_a_budget_that_is_too_short_says_so(simulated_clock, command, caplog):
    slow_start = "tests.runs.clocked:Costly", "--env-arg", "build_seconds=50"
    assert command("train", *slow_start, "--time", "30", *SMALL)[0] == 1
    assert "too short to learn anything" in caplog.text
    with trainer_for(Costly) as trainer:
        trainer.learn(time=400)
    assert "too short to learn much" in caplog.text


@pytest.mark.parametrize("arguments", [{}, {"time": 0}, {"time": "soon"}, {"time": True}, {"steps": "5m"}], ids=str)
def test_a_bad_budget_is_refused(arguments):
    with trainer_for(Costly) as trainer, pytest.raises(InputError, match="time"):
        trainer.learn(**arguments)


def test_the_clock_stands_still_while_our_kernels_compile():
    readings = []

    @numba.extending.overload(column)
    def read_while_compiling(folder, name):
        readings.extend([clock.now(), sum(range(1000)), clock.now()][::2])
        return lambda folder, name: 0

    def kernel():
        return column(0, 0)

    kernel.__module__ = "corral.kernels.returns"
    numba.njit(kernel)()
    assert len(set(readings)) == 1
    assert clock.now() > readings[0]


@pytest.mark.parametrize("settings", [{}, {"algo": "dqn", "learning_starts": 16}], ids=["ppo", "dqn"])
def test_a_time_limit_holds_where_the_systems_two_clocks_differ(monkeypatch, settings):
    """On Linux they are one clock, and on Windows they are not."""
    real = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + 10**6)
    with corral.Trainer("CartPole-v1", time_limit="1h", eval_every=0, verbose=False, **settings) as trainer:
        assert trainer.learn(64).steps >= 64
