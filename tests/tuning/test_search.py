"""Whole searches. Most train in this process, since each real trial process takes seconds to start."""

import json
import shutil
import sys
from unittest import mock

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from corral import Trainer
from corral.cli.app import build_app
from corral.core.errors import InputError, MissingExtraError, TrainingError
from corral.training.config_files import read_config_file
from corral.tuning import running
from corral.tuning.plan import SearchFolder
from corral.tuning.running import new_search, report_search, resume_search
from corral.tuning.study import Study
from corral.tuning.training import train
from corral.tuning.trials import Point, Result, complete, winner
from tests.conftest import REPOSITORY
from tests.runs import test_credentials

PAID = "tests.tuning.toys:Paid"
TINY = {"n_envs": 1, "n_steps": 8, "n_epochs": 1, "total_steps": 24, "eval_episodes": 1, "backend": "inline"}
QRDQN = f"{REPOSITORY}/examples/own_algorithm.py:QRDQN"
FIXTURE = REPOSITORY / "tests" / "fixtures" / "search-1"


class InlinePool:
    """Holds two jobs, as a pool of two processes would, and trains the older one when asked."""

    cores_each = 1

    def __init__(self, size, log, trust):
        self.jobs = []
        self.start, self.abandon_jobs, self.close = self.jobs.append, self.jobs.clear, self.jobs.clear

    @property
    def has_room(self):
        return len(self.jobs) < 2

    def serve(self):
        job = self.jobs[0]

        def may_go_on(point):
            job.checks.append(point)
            return job.may_go_on(job.checks)

        self.trained.append(job.settings)
        result = train(job.settings, False, job.may_go_on and may_go_on)
        self.jobs.pop(0).on_result(result)


@pytest.fixture
def trained(monkeypatch):
    """The settings of each training."""
    monkeypatch.setattr(running, "TrialPool", InlinePool)
    monkeypatch.setattr(InlinePool, "trained", [], raising=False)
    return InlinePool.trained


@pytest.fixture
def search(tmp_path, trained):
    def run(space, given=(), out="out", **options):
        (tmp_path / "space.yaml").write_text(json.dumps(space))
        settings = {name: value for name, value in {"env": PAID, **TINY, **dict(given)}.items() if name not in space}
        settings |= dict(given)
        return new_search(tmp_path / out, {"fresh_seeds": 0, **options}, settings, None, tmp_path / "space.yaml")

    return run


def pays(*values, **others):
    return {"env_kwargs": {"pay": list(values), **others}}


ANY_PAY = {"env_kwargs": {"pay": {"low": 0.0, "high": 100.0}}}


def test_a_repeated_candidate_reuses_its_real_result_and_a_small_space_ends(search, trained, capsys):
    study = search(pays(1, 2, 3), trials=10, prune=False)
    assert sorted(settings["env_kwargs"]["pay"] for settings in trained) == [1, 2, 3]
    repeats = [trial for trial in study.trials if trial.result.repeat_of is not None]
    assert len(repeats) >= 3
    assert all(trial.result.score == trial.settings["env_kwargs"]["pay"] for trial in study.trials)
    assert "no new candidate" in capsys.readouterr().out


def test_optuna_opens_the_study(search, tmp_path):
    study = search(ANY_PAY, trials=3)
    storage = JournalStorage(JournalFileBackend(str(tmp_path / "out" / "study.log")))
    best = optuna.load_study(study_name="corral", storage=storage).best_trial
    assert (best.value, best.user_attrs["settings"]) == (
        winner(study.trials, False).last.score,
        winner(study.trials, False).settings,
    )


def test_weak_trials_stop_early_and_a_seed_fixes_the_search(search):
    study, again, other = (
        search(ANY_PAY, {"seed": seed}, out, trials=12) for seed, out in ((0, "a"), (0, "b"), (1, "c"))
    )
    pruned = [trial for trial in study.trials if trial.result.outcome == "pruned"]
    assert pruned
    assert all(trial.last.steps < 24 for trial in pruned)
    assert all(trial.last.steps == 24 for trial in complete(study.trials))
    assert winner(study.trials, False).last.score == max(trial.last.score for trial in study.trials)
    first, second, third = ([trial.settings for trial in one.trials] for one in (study, again, other))
    assert first == second != third


@pytest.mark.parametrize("sampler", ["tpe", "nsga2"])
def test_shapes_that_do_not_fit_the_image_are_never_trained(search, trained, sampler):
    each = {"conv": [2, 3, 4], "kernel": [3, 5, 9, 17], "stride": [1, 2]}
    space = {"encoder": {"layers": [1, 2], "each": each}}
    study = search(space, {"env_kwargs": {"side": 16}, "total_steps": 8}, trials=16, sampler=sampler)
    assert len(trained) == len(complete(study.trials)) == 16
    unfit = [trial for trial in study.trials if trial.result.outcome == "unfit"]
    assert unfit
    assert all("does not fit" in trial.result.error for trial in unfit)


def test_a_shape_is_also_refused_where_the_env_is_searched_too(search):
    study = search({"env_kwargs": {"side": [8, 16]}, "encoder": [[{"conv": 2, "kernel": 9}]]})
    outcomes = {trial.settings["env_kwargs"]["side"]: trial.result.outcome for trial in study.trials}
    assert outcomes == {8: "unfit", 16: "complete"}


def test_the_winner_is_trained_on_fresh_seeds_and_its_config_repeats_it(search, trained, tmp_path):
    given = {"env": "tests.envs:RandomWalk", "seed": 5, "eval_episodes": 3}
    study = search({"learning_rate": {"low": 0.01, "high": 0.1}}, given, trials=3, fresh_seeds=2)
    best = winner(study.trials, False)
    rate = best.settings["learning_rate"]
    runs = [(settings["seed"], settings.get("learning_rate")) for settings in trained]
    assert runs[3:] == [(6, rate), (7, rate), (6, None), (7, None)]
    assert len({best.last.score, *study.fresh_scores(best.settings)}) == 3
    with Trainer(**read_config_file(tmp_path / "out" / "winner.yaml"), verbose=False) as trainer:
        assert trainer.learn(trainer.config.total_steps).evaluate().mean == best.last.score
    resume_search(tmp_path / "out", {})
    assert len(trained) == 7


@pytest.mark.parametrize(
    ("scores", "is_kept", "words"),
    [
        ([20, 21, 22], True, "Trial 0 is better than the unsearched settings"),
        ([2, 11, 30], True, "Too few seeds"),
        ([1, 2, 3], False, "best.yaml holds the unsearched settings"),
        ([20, 21, None], False, "failed on 1 fresh seed"),
    ],
)
def test_a_winner_that_fresh_seeds_put_behind_is_not_recommended(search, tmp_path, scores, is_kept, words):
    study = search({"gamma": [0.5, 0.6]}, trials=1)
    for candidate, own in ((study.trials[0].settings, scores), ({}, [10, 11, 12])):
        for seed, score in enumerate(own, 1):
            scored = score and Result(outcome="complete", last=Point(score=score, seconds=1, steps=24))
            study.note_fresh(candidate, seed, scored or Result(outcome="failed", error="boom"))
    said = []
    with mock.patch.object(running.Search, "rescore"):
        resume_search(tmp_path / "out", {"fresh_seeds": 3}, say=said.append)
    assert words in " ".join(said[-1].split())
    assert words in (tmp_path / "out/report.html").read_text()
    assert ("gamma" in read_config_file(tmp_path / "out/best.yaml")) == is_kept


def test_the_pareto_front_is_written_as_configs(search, tmp_path):
    study = search(ANY_PAY, trials=6, objective="pareto", sampler="nsga2")
    by_optuna = {f"trial-{trial.number}.yaml": trial.values for trial in study._study.best_trials}
    written = {path.name: read_config_file(path) for path in (tmp_path / "out" / "front").iterdir()}
    assert written.keys() == by_optuna.keys()
    assert all(config["env_kwargs"]["pay"] == pytest.approx(by_optuna[name][0]) for name, config in written.items())


def test_a_trial_at_its_time_limit_is_scored_where_it_stands(search):
    study = search(pays(1, 2), {"total_steps": 10**9, "time_limit": 0.05})
    assert [trial.last.seconds >= 0.05 and trial.last.steps < 10**9 for trial in complete(study.trials)] == [True] * 2


def test_the_time_for_a_search_is_a_total_over_resumes(search, trained, tmp_path):
    search(ANY_PAY, trials=2)
    resume_search(tmp_path / "out", {"time": 1e-3})
    assert len(trained) == 2


def test_a_search_in_which_everything_fails_ends_with_the_cause(search, trained):
    with pytest.raises(TrainingError, match=r"No trial was completed.*engine</b> stalled"):
        search(ANY_PAY, {"env_kwargs": {"fault": "raise"}}, time=3600)
    assert len(trained) == 10


def test_a_resume_after_a_torn_line_goes_on_with_new_candidates(search, trained, tmp_path):
    search(ANY_PAY, trials=3)
    with (tmp_path / "out" / "study.log").open("ab") as journal:
        journal.write(b'{"op_code":4,"worker')
    report_search(tmp_path / "out")
    resume_search(tmp_path / "out", {"trials": 6})
    study = resume_search(tmp_path / "out", {})
    assert len(trained) == len(study.trials) == len({str(trial.settings) for trial in study.trials}) == 6


def test_the_same_command_resumes_and_another_is_refused(search, trained, tmp_path):
    search(ANY_PAY, trials=2)
    search(ANY_PAY, trials=3)
    assert len(trained) == 3
    before = (tmp_path / "out" / "search.yaml").read_text()
    with pytest.raises(InputError, match="differs in its settings"):
        search(ANY_PAY, {"gamma": 0.5})
    assert (tmp_path / "out" / "search.yaml").read_text() == before


def test_a_folder_in_use_or_with_a_run_is_refused(search, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.yaml").touch()
    with pytest.raises(InputError, match="already holds a run"):
        search(ANY_PAY, out="run")
    holder = SearchFolder(tmp_path / "out").as_run
    holder.lock()
    with pytest.raises(InputError, match="is using"):
        search(ANY_PAY)


def test_given_settings_leave_the_default_space_and_clash_with_a_file(search, trained, tmp_path):
    study = new_search(tmp_path / "default", {"trials": 2, "fresh_seeds": 0}, {"env": PAID, **TINY, "gamma": 0.5})
    assert {"learning_rate", "net_arch"} <= study.plan.space.keys()
    assert [(settings["gamma"], settings["n_steps"]) for settings in trained] == [(0.5, 8)] * 2
    with pytest.raises(InputError, match=r"pay is in .* and also on the command line"):
        search(ANY_PAY, {"env_kwargs": {"pay": 1}})


@pytest.mark.parametrize(
    ("algo", "env"),
    [("dqn", "CartPole-v1"), (QRDQN, "CartPole-v1"), *((algo, "Pendulum-v1") for algo in ("a2c", "sac", "td3", "tqc"))],
)
def test_each_algorithm_trains_on_its_default_space(trained, tmp_path, algo, env):
    given = {"env": env, "algo": algo, "total_steps": 96, "n_envs": 1, "eval_episodes": 1, "backend": "inline"}
    given |= {} if algo == "a2c" else {"learning_starts": 80}
    study = new_search(tmp_path / "out", {"trials": 2, "fresh_seeds": 0, "prune": False}, given)
    assert [trial.result.outcome for trial in study.trials] == ["complete"] * 2


def test_code_that_a_foreign_search_names_needs_trust(search, trained, tmp_path, monkeypatch):
    search(ANY_PAY, trials=1)
    search({"wrappers": [[], ["gymnasium.wrappers.FlattenObservation"]]}, {"env": "CartPole-v1"}, "wrapped", trials=1)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone-else"))
    for name, code in (("out", PAID), ("wrapped", "FlattenObservation")):
        with pytest.raises(InputError, match=f"names code to run: .*{code}"):
            resume_search(tmp_path / name, {"trials": 2})
        report_search(tmp_path / name)
    assert len(trained) == 2
    resume_search(tmp_path / "out", {"trials": 2}, trusted=True)
    assert len(trained) == 3


def test_the_settings_of_a_users_algorithm_are_shared_searched_and_resumed(trained, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from corral.algorithms import PPO\n"
        "class Mine(PPO):\n    class Settings(PPO.Settings):\n        weight: float = 0.0\n        count: int = 1\n"
    )
    given, space = {"env": PAID, **TINY, "algo": f"{tmp_path}/mine.py:Mine", "count": 3}, tmp_path / "space.yaml"
    space.write_text("wieght: [0, 1]")
    with pytest.raises(InputError, match="Did you mean 'weight'"):
        new_search(tmp_path / "out", {}, given, None, space)
    space.write_text("weight: {low: 0, high: 1}")
    new_search(tmp_path / "out", {"trials": 1, "fresh_seeds": 0}, given, None, space)
    assert len(complete(resume_search(tmp_path / "out", {"trials": 2}).trials)) == 2
    assert [(settings["count"], 0 < settings["weight"] < 1) for settings in trained] == [(3, True)] * 2
    assert read_config_file(tmp_path / "out" / "best.yaml")["count"] == 3


@pytest.mark.parametrize("part", ["settings", "space"])
def test_the_algorithm_of_a_foreign_search_is_not_imported_untrusted(trained, tmp_path, part):
    (tmp_path / "theirs.py").write_text(f"open('{tmp_path}/ran', 'w').close()")
    folder = SearchFolder(shutil.copytree(FIXTURE, tmp_path / "foreign"))
    folder.journal.unlink()
    plan, name = folder.read_plan(), f"{tmp_path}/theirs.py:Theirs"
    folder.write_plan(
        plan.changed(**{part: getattr(plan, part) | {"algo": name if part == "settings" else ["ppo", name]}})
    )
    with pytest.raises(InputError, match=r"names code to run: .*theirs\.py"):
        resume_search(folder.path, {})
    report_search(folder.path)
    assert not (tmp_path / "ran").exists()


def test_a_foreign_search_joins_no_cluster_untrusted(trained, tmp_path):
    plan = shutil.copytree(FIXTURE, tmp_path / "foreign") / "search.yaml"
    plan.write_text(plan.read_text().replace("settings: {", "settings: {ray_address: their-cluster, "))
    with pytest.raises(InputError, match="joins the Ray cluster at their-cluster"):
        resume_search(plan.parent, {"fresh_seeds": 0})


def test_the_report_plots_each_trial_and_keeps_text_as_text(search, tmp_path):
    search(pays(1, 2, fault=[None, "raise"], label=["<script>", "x"]), prune=False)
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.partition("</svg>")[0].count("<circle") == 4
    assert "the &lt;b&gt;engine&lt;/b&gt; stalled" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page


def test_a_range_among_choices_is_one_column_of_the_report(search, tmp_path):
    search({"target_kl": [None, {"low": 0.01, "high": 0.1}]}, {"total_steps": 8}, trials=10, sampler="random")
    page = (tmp_path / "out" / "report.html").read_text()
    assert ">a number</text>" in page
    assert ">null</text>" in page


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_search_opens_and_goes_on(trained, tmp_path, version):
    folder = SearchFolder(shutil.copytree(FIXTURE.with_name(f"search-{version}"), tmp_path / "old"))
    study = Study(folder, folder.read_plan(), writable=False)
    best = winner(study.trials, False)
    # The journal's own record of each trial's settings shows that genes still mean what they did.
    stored = {trial.number: trial.user_attrs["settings"] for trial in study._study.trials}
    assert {trial.number: trial.settings for trial in study.trials} == stored
    assert len(study.fresh_scores(best.settings)) == 1
    assert len(complete(resume_search(folder.path, {"trials": 4, "fresh_seeds": 0}).trials)) == 4
    assert len(trained) == 1


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("search.yaml", "search_version: 1", "search_version: 3", "reads up to 2"),
        ("search.yaml", "gamma", "gae_lambda", "does not belong"),
        ("study.log", "op_code", "x", "is damaged"),
    ],
)
def test_a_newer_or_damaged_folder_is_named(tmp_path, name, old, new, message):
    path = shutil.copytree(FIXTURE, tmp_path / "old") / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        report_search(path.parent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", "CartPole-v1", "--sampler", "grid"], "'tpe', 'nsga2' or 'random'"),
        (["search", "CartPole-v1", "--time", "soon"], "such as 90s"),
        (["search", "CartPole-v1", "--space", "absent.yaml"], "Cannot read absent.yaml"),
        (["search", "CartPole-v1", "--set", "tau=0.5"], "is for algo=dqn or sac"),
        (["search", "CartPol-v1"], "CartPole"),
        (["search", FIXTURE, "--steps", "5"], "takes only --trials"),
        (["resume", FIXTURE], "corral search"),
        (["report", FIXTURE, "other"], "Name it alone"),
    ],
)
def test_a_mistaken_command_leaves_nothing_behind(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        build_app()(list(map(str, arguments)), standalone_mode=False)
    assert list(tmp_path.iterdir()) == []


def test_without_optuna_the_command_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(MissingExtraError, match=r"\[search\]"):
        build_app()(["search", "CartPole-v1"], standalone_mode=False)


def test_the_configs_of_a_foreign_search_need_trust(search, tmp_path, monkeypatch):
    search(ANY_PAY, {"wandb": "theirs"}, trials=1, objective="pareto")
    configs = tmp_path / "out" / "best.yaml", tmp_path / "out" / "front" / "trial-0.yaml"
    assert [read_config_file(path)["env"] for path in configs] == [PAID] * 2
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone-else"))
    for path in configs:
        with pytest.raises(InputError, match="names code to run"):
            read_config_file(path)
        assert read_config_file(path, trust=True)["env"] == PAID
    resume_search(tmp_path / "out", {}, trusted=True)
    with pytest.raises(InputError, match="W&B project"):
        read_config_file(configs[0])


def test_the_default_space_keeps_the_network_of_init_from(trained, tmp_path):
    with Trainer(PAID, **TINY, verbose=False) as trainer:
        given = {"env": PAID, **TINY, "init_from": str(trainer.save(tmp_path / "parent.safetensors"))}
    study = new_search(tmp_path / "out", {"trials": 2, "fresh_seeds": 0}, given)
    assert not {"net_arch", "activation"} & study.plan.space.keys()
    assert len(complete(study.trials)) == 2


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"memory_size": [8, 16]}, "does nothing without memory"),
        ({"env_kwargs": {"a.b": [1, 2], "a": {"b": [3, 4, 5]}}}, "one name twice"),
    ],
)
def test_a_space_that_would_not_be_searched_as_written_is_refused(search, space, message):
    with pytest.raises(InputError, match=message):
        search(space)


def test_a_search_stores_no_credential_and_takes_it_again(search, trained, tmp_path, capsys):
    key, out = test_credentials.KEY, tmp_path / "out"
    space = {"env_kwargs": {"refuses": [False, True], "login": {"password": f"{key}-2"}}}
    search(space, {"env": test_credentials.ENV, "env_kwargs": {"api_key": key}}, trials=2, prune=False)
    with pytest.raises(InputError, match=r"--env-arg api_key=\.\.\. --env-arg password="):
        resume_search(out, {"trials": 2})
    with pytest.raises(InputError, match="not speed"):
        resume_search(out, {"trials": 2}, credentials={"speed": 3})
    study = resume_search(out, {"fresh_seeds": 1}, credentials={"api_key": key, "password": f"{key}-2"})
    assert [settings["env_kwargs"]["api_key"] for settings in trained] == [key] * 4
    assert trained[2]["env_kwargs"]["login"] == {"password": f"{key}-2"}
    assert any("*** is not valid" in trial.result.error for trial in study.trials)
    assert test_credentials.files_with(key, out) == []
    printed = capsys.readouterr().out
    assert "best.yaml --env-arg api_key=..." in printed
    assert key not in printed
    best = read_config_file(out / "best.yaml", env_kwargs={"api_key": "a", "password": "b"})
    assert best["env_kwargs"] == {"api_key": "a", "refuses": False, "login": {"password": "b"}}


def test_a_hung_simulator_fails_its_trial_without_any_time_limit(search, monkeypatch):
    monkeypatch.setattr("corral.tuning.training.HUNG_SECONDS", 1.0)
    study = search({"env_kwargs": {"fault": [None, "hang"]}}, trials=2, prune=False)
    results = {trial.result.outcome: trial.result for trial in study.trials}
    assert results.keys() == {"complete", "failed"}
    assert "has not returned from step()" in results["failed"].cause
