"""The simulator's fingerprint, groups of seeds, and `corral compare`."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from rliable import metrics

import corral
from corral.reporting.report.groups import read_groups
from corral.runs.storage.logs import STEPS, read_progress
from tests.cli.test_train import command
from tests.conftest import REPOSITORY
from tests.diagnosis import sims
from tests.diagnosis.test_verdicts import SMALL

__all__ = ["command"]
SIM = """
from tests.diagnosis.sims import Signal

class Sim(Signal):
    def outcome(self, action):
        from {helper} import BONUS
        return {pay} + BONUS, False, {{}}
"""


def train(env, out, steps=128, **settings):
    with corral.Trainer(env, out=out, verbose=False, **SMALL | settings) as trainer:
        trainer.learn(steps)


@pytest.fixture
def write_sim(tmp_path):
    def write(pay=1, bonus=0, more=""):
        (tmp_path / "sim.py").write_text(SIM.format(helper=tmp_path.name, pay=pay) + more)
        (tmp_path / f"{tmp_path.name}.py").write_text(f"BONUS = {bonus}")
        return f"{tmp_path}/sim.py:Sim"

    return write


def test_runs_from_before_and_after_an_edit_are_not_seeds_of_each_other(write_sim, tmp_path, command, caplog):
    train(write_sim(), tmp_path / "runs/a")
    train(write_sim(more="# a comment\nif __name__ == '__main__':\n    print()"), tmp_path / "runs/b", seed=1)
    assert corral.evaluate(corral.load(tmp_path / "runs/a")).mean == 10
    assert "changed" not in caplog.text
    train(write_sim(pay=2), tmp_path / "runs/c", seed=2)
    groups = read_groups([tmp_path / "runs"])
    assert [[run.name for run in group.runs] for group in groups] == [["a", "b"], ["c"]]
    assert all(group.label.startswith("sim.py=") for group in groups)
    assert groups[0].runs[0].provenance.versions.keys() >= {"python", "corral", "torch", "numpy", "gymnasium"}

    assert corral.evaluate(corral.load(tmp_path / "runs/a")).mean == 20  # the edited file is loaded anew
    assert "The simulator has changed since training: sim.py was edited." in caplog.text
    write_sim(pay=2, bonus=5)
    corral.evaluate(corral.load(tmp_path / "runs/c/best.safetensors", trust=True))
    assert f"since training: {tmp_path.name}.py was edited." in caplog.text


def test_a_resume_makes_no_run_a_seed_of_those_with_the_new_reward(write_sim, tmp_path, command):
    train(write_sim(pay=1), tmp_path / "runs/old")
    train(write_sim(pay=2), tmp_path / "runs/new", seed=1)
    assert "complete" in command("resume", "runs/old")[1]
    before = [group.label for group in read_groups([tmp_path / "runs"])]
    for name in ("old", "new"):
        command("resume", f"runs/{name}", "--steps", 256)
    assert [group.label for group in read_groups([tmp_path / "runs"])] == [before[0], f"{before[1]}>{before[0][7:]}"]


def test_an_edit_of_the_evaluations_own_env_is_noticed(write_sim, tmp_path, caplog):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/sim.py").write_text(
        f"from tests.diagnosis.sims import Signal as Sim\nLONG = {'+'.join('1' * 600)}"
    )
    train(f"{tmp_path}/other/sim.py:Sim", tmp_path / "run", eval_env=write_sim())
    corral.evaluate(corral.load(tmp_path / "run"))
    assert "changed" not in caplog.text
    write_sim(pay=3)
    corral.evaluate(corral.load(tmp_path / "run"))
    assert "eval_env:sim.py was edited" in caplog.text


def test_the_numbers_of_a_sweep_tell_runs_apart(tmp_path):
    def in_a_closure(wear):
        return lambda: sims.Battery(wear=wear)

    for kind, factory in enumerate((in_a_closure, lambda wear: functools.partial(sims.Battery, wear=wear))):
        for seed, wear in enumerate((0.1, 0.5, 0.1)):
            train(factory(wear), tmp_path / f"{kind}/{seed}", seed=seed, eval_every=0)
        assert [group.label for group in read_groups([tmp_path / str(kind)])] == ["wear=0.1", "wear=0.5"]


def test_someone_elses_group_needs_trust_whatever_is_changed(tmp_path, command):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    (tmp_path / "group").mkdir()
    plan = {"first_seed": 0, "seeds": 1, "settings": {"env": f"{tmp_path}/trap.py:Sim"}}
    (tmp_path / "group/seeds.yaml").write_text(json.dumps(plan))
    assert "There is no env" in command("resume", "group", "--set", "env=CartPol-v1")[2]
    assert "--trust" in command("resume", "group")[2]
    plan["settings"] = {"env": "CartPole-v1", "env_kwargs": {"file": "/etc/secret"}}
    (tmp_path / "group/seeds.yaml").write_text(json.dumps(plan))
    assert "--trust" in command("resume", "group", "--env-arg", "x=1")[2]
    assert not (tmp_path / "sprung").exists()


def test_a_resume_after_an_edit_does_not_keep_a_best_score_from_the_old_reward(write_sim, tmp_path):
    train(write_sim(pay=9), tmp_path / "run")
    write_sim(pay=1)
    with corral.Trainer.resume(tmp_path / "run", verbose=False) as trainer:
        assert trainer.learn(128).progress.best == 10
    assert corral.load(tmp_path / "run").steps == 256
    assert (tmp_path / "run/best-at-128.safetensors").exists()


def test_in_a_script_only_what_the_env_refers_to_counts(tmp_path):
    script = """
import corral
from tests.diagnosis.sims import Signal
class Sim(Signal):
    steps = 0
    def outcome(self, action):
        Sim.steps += 1
        return -wear, False, {}
for seed, wear in enumerate([0.01, 0.01, 0.02]):
    with corral.Trainer(Sim, out=f"runs/{seed}", seed=seed, n_envs=1, n_steps=8, batch_size=8) as trainer:
        trainer.learn(8)
"""
    (tmp_path / "script.py").write_text(script)
    subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}, check=True
    )
    assert [(one.label, len(one.runs)) for one in read_groups([tmp_path / "runs"])] == [
        ("wear=0.01", 2),
        ("wear=0.02", 1),
    ]


def test_runs_with_other_versions_are_kept_apart(tmp_path):
    train(sims.Signal, tmp_path / "a")
    path = shutil.copytree(tmp_path / "a", tmp_path / "b") / "provenance.json"
    path.write_text(path.read_text().replace('"torch": "', '"torch": "0.'))
    assert [group.label.partition("=")[0] for group in read_groups([tmp_path])] == ["torch", "torch"]


@pytest.fixture(scope="module")
def experiments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiments")
    for name, rate in (("good", 3e-3), ("bad", 1e-9)):
        for seed in range(3):
            for env, kwargs in ((sims.Signal, {}), (sims.Battery, {"wear": 0.1})):
                out = folder / name / env.__name__ / str(seed)
                train(env, out, 2000, seed=seed, learning_rate=rate, env_kwargs=kwargs, eval_episodes=2)
    return folder


def test_compare_says_which_is_better_on_episodes_that_no_run_has_seen(experiments, command):
    status, said, _ = command(
        "compare", experiments / "bad/Battery", experiments / "good/Battery", "--json", "--seed", 1
    )
    found = json.loads(said)
    bad, good = found["groups"]
    assert (status, found["seed"], bad["name"], good["name"]) == (0, 3, "learning_rate=1e-09", "learning_rate=0.003")
    assert good["scores"][0] == corral.evaluate(corral.load(experiments / "good/Battery/0"), episodes=30, seed=3).mean
    assert bad["interval"][1] < good["interval"][0] < good["mean"] == pytest.approx(np.mean(good["scores"]))
    assert (found["comparisons"][0]["probability"], found["comparisons"][0]["is_clear"]) == (0, True)
    assert good["baselines"]["the neutral action"] == -5
    assert "Too few seeds" in command("compare", experiments / "bad/Battery/0", experiments / "good/Battery/0")[1]


@pytest.mark.parametrize("paths", [["good", "bad"], ["good/Signal", "good/Battery", "bad/Signal", "bad/Battery"]])
def test_over_several_envs_it_gives_the_interquartile_mean(experiments, command, paths):
    good, bad = json.loads(command("compare", *(experiments / path for path in paths), "--json")[1])["across_envs"]
    assert (good["name"], np.shape(good["scores"]), np.max(good["scores"])) == ("learning_rate=0.003", (3, 2), 1)
    assert bad["iqm"] < good["iqm"] == pytest.approx(metrics.aggregate_iqm(np.array(good["scores"])))


def test_groups_with_other_rewards_are_named_by_them_and_can_share_one(experiments, tmp_path, command):
    train(sims.Battery, tmp_path / "worn", 2000, env_kwargs={"wear": 0.02}, eval_episodes=2)
    paths = experiments / "good/Battery", tmp_path / "worn"
    said = command("compare", *paths)[1]
    assert "wear=0.1 " in said
    assert "wear=0.02 " in said
    assert "different env arguments" in said
    assert "different env arguments" not in command("compare", *paths, "--env-arg", "wear=0.1")[1]


SEEDS = ["train", "tests.diagnosis.sims:Signal", "--algo", "ppo", "--set", "n_envs=4", "--set", "backend=inline"]


def test_a_killed_group_resumes_as_one_and_each_seed_equals_its_own_run(tmp_path, run_corral, command, caplog):
    arguments = [
        sys.executable,
        "-m",
        "corral",
        *SEEDS,
        "--steps",
        "20k",
        "--seeds",
        "3",
        "--seed",
        "5",
        "--out",
        "group",
    ]
    variables = os.environ | {"PYTHONPATH": str(REPOSITORY), "CORRAL_CORES": "1"}
    with subprocess.Popen(arguments, cwd=tmp_path, env=variables, stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "group/seed-5/report.html").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "group/seed-7").exists()
    assert "2 of 3 runs are unfinished" in command("compare", "group")[2] + caplog.text
    result = run_corral("resume", "group")
    assert result.returncode == 0, result.stderr
    assert "seed 7: It has learned." in result.stdout
    (group,) = read_groups([tmp_path / "group"])
    assert [(run.seed, run.latest(STEPS) >= 20_000) for run in group.runs] == [(5, True), (6, True), (7, True)]
    assert "3 of 3 seeds learned" in (tmp_path / "group/report.html").read_text()

    command(*SEEDS, "--steps", "20k", "--seed", "7", "--out", tmp_path / "alone")
    alone, member = (read_progress(tmp_path / name / "progress.csv") for name in ("alone", "group/seed-7"))
    assert [row["rollout/ep_rew_mean"] for row in alone] == [row["rollout/ep_rew_mean"] for row in member]
    assert json.loads(command("eval", tmp_path / "group", "--json")[1])["groups"][0]["seeds"] == 3
    assert corral.load(tmp_path / "group").steps > 0
    assert "already holds a run" in command(*SEEDS, "--seeds", "2", "--out", tmp_path / "group")[2]


def test_a_mistake_that_all_seeds_share_is_told_once_and_leaves_nothing(tmp_path, run_corral):
    result = run_corral("train", "CartPol-v1", "--seeds", "2", "--out", "group")
    assert (result.returncode, result.stderr) == (
        1,
        "error: There is no env 'CartPol-v1'. Did you mean 'CartPole-v1'?\n",
    )
    assert not list(tmp_path.iterdir())


def test_a_seed_whose_time_was_too_short_says_so(run_corral):
    result = run_corral("train", "CartPole-v1", "--algo", "ppo", "--time", "0.1s", "--seeds", 1)
    assert result.returncode == 1
    assert "too short to learn anything" in result.stderr.splitlines()[0]
