import shutil

import gymnasium
import pytest

import corral
from corral.core.errors import InputError, SimulatorError
from corral.curricula import Evolver
from corral.curricula.archive import read_levels
from corral.reporting.report.groups import read_groups
from corral.reporting.report.page import page
from tests.conftest import REPOSITORY
from tests.curricula.helpers import CURRICULA, LADDER, evolver, lines, weights
from tests.curricula.ladder import Ladder, Rungs
from tests.runs.test_open_files import in_a_spreadsheet

FIXTURE = REPOSITORY / "tests" / "fixtures" / "evolve-1"


def record(run):
    return lines(run), lines(run, "scores")


def ladder_with(**methods):
    def build():
        env = Ladder()
        vars(env.level_space).update(methods)
        return env

    return build


@pytest.mark.parametrize(("curriculum", "robust"), [*((name, False) for name in CURRICULA), ("accel", True)])
def test_a_killed_run_resumes_to_the_weights_and_levels_of_a_straight_one(curriculum, robust, tmp_path):
    settings = {"env_kwargs": {"simplest": 16}, "eval_every": 160, "checkpoint_every": 16, "keep_checkpoints": 99}
    with evolver(curriculum, out=tmp_path / "straight", robust=robust, **settings) as straight:
        straight.learn(320)
    for last in (3, 4, 11):  # within rounds and between them
        killed = shutil.copytree(tmp_path / "straight", tmp_path / str(last))
        for checkpoint in sorted((killed / "checkpoints").iterdir())[last + 1 :]:
            checkpoint.unlink()
        with Evolver.resume(killed, verbose=False, checkpoint_every=None) as resumed:
            assert resumed.steps == 16 * last
            assert weights(resumed.learn(320 - resumed.steps)) == weights(straight)
        assert record(killed) == record(tmp_path / "straight")


@pytest.mark.parametrize("curriculum", CURRICULA)
def test_a_resume_may_have_fewer_envs(curriculum, tmp_path):
    with evolver(curriculum, out=tmp_path, env_kwargs={"simplest": 16}) as run:
        run.learn(80)
    before = lines(tmp_path)
    with Evolver.resume(tmp_path, n_envs=1, verbose=False) as run:
        assert run.learn(100).steps == 180
    assert lines(tmp_path)[: len(before)] == before


def test_workers_change_nothing(tmp_path):
    with evolver("accel", out=tmp_path / "a") as inline, evolver("accel", out=tmp_path / "b", backend="process") as run:
        assert weights(inline.learn(320)) == weights(run.learn(320))
    assert record(tmp_path / "a") == record(tmp_path / "b")


def test_a_failing_mutation_is_named_and_the_run_resumes(tmp_path):
    with (
        evolver("accel", ladder_with(mutate=lambda level, seed: 1 / 0), out=tmp_path) as run,
        pytest.raises(SimulatorError, match=r"ZeroDivisionError in level_space\.mutate"),
    ):
        run.learn(640)
    with Evolver.resume(tmp_path, Ladder, verbose=False) as resumed:
        assert resumed.steps == run.steps > 0
        resumed.learn(320)
    assert any(one["parent"] is not None for one in lines(tmp_path))


def test_a_resume_keeps_the_curriculum(tmp_path):
    with evolver("plr", out=tmp_path / "run") as run, corral.Trainer(Ladder, out=tmp_path / "plain") as plain:
        run.save(), plain.save()
    with pytest.raises(InputError, match=r"Evolver\.resume"):
        corral.Trainer.resume(tmp_path / "run")
    with pytest.raises(InputError, match="cannot change curriculum"):
        Evolver.resume(tmp_path / "run", curriculum="accel")
    with pytest.raises(InputError, match="no run of corral evolve"):
        Evolver.resume(tmp_path / "plain")


def test_a_cut_or_linked_log_stops_a_resume(tmp_path):
    with evolver("random", out=(run := tmp_path / "run")) as first:
        first.learn(64)
    (outside := tmp_path / "outside").write_text("mine")
    (run / "levels" / "kept.jsonl").write_text("")
    with pytest.raises(InputError, match="shorter than the checkpoint"):
        Evolver.resume(run)
    (run / "levels" / "kept.jsonl").unlink()
    (run / "levels" / "kept.jsonl").symlink_to(outside)
    with pytest.raises(InputError, match="leaves the run folder"):
        Evolver.resume(run)
    assert outside.read_text() == "mine"


class Unloadable(gymnasium.Env):
    observation_space, action_space, level_space = Ladder.observation_space, Ladder.action_space, Rungs()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "no levels to evolve"),
        (Unloadable, {}, "no load_level"),
        (ladder_with(mutate=None), {}, "no mutate method"),
        (ladder_with(generate=lambda seed: None), {}, "returned nothing"),
        (ladder_with(generate=lambda seed: {seed}), {}, "holds a set"),
        (ladder_with(generate=lambda seed: {"rung": 1}), {}, "none to train on"),
        (ladder_with(defaults=5), {}, "defaults must be a dict"),
        (ladder_with(defaults={"unseen": "levels.jsonl"}), {}, "other than unseen"),
        (LADDER, {"curriculum": "threshold"}, "--set threshold="),
        (LADDER, {"curriculum": "acel"}, "'plr' or 'accel'"),
        (LADDER, {"replay_rat": 1}, "Did you mean 'replay_rate'"),
        (LADDER, {"algo": "dqn", "curriculum": "plr"}, "such as learnability"),
        (LADDER, {"unseen": "absent.jsonl"}, "Cannot read"),
        ("corral/Tiles-v0", {"env_kwargs": {"agents": 2, "obs": "rays"}}, "agents=1"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(env, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Evolver(env, out=tmp_path, n_envs=2, backend="inline", **settings)
    assert [path.name for path in tmp_path.iterdir() if path.name != ".lock"] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_levels_reads_as_people_save_it(encoding, tmp_path):
    (file := tmp_path / "levels").write_bytes('\r\n {"b": 1, "a": [2]} \r\n\r\n{\r\n "a": 3\r\n}'.encode(encoding))
    assert read_levels(file) == ['{"a":[2],"b":1}', '{"a":3}']
    file.write_bytes('[{"a": 1},\n {"a": 2}]'.encode(encoding))
    assert read_levels(file) == ['{"a":1}', '{"a":2}']


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "no level"),
        ('{"rung": 1}\n{rung}', "line 2"),
        ('{"rung": 1}\n[]', "level 2 does not"),
        ('{"rung": 1}\n{"rung": "high"}', "does not start"),
    ],
)
def test_a_bad_file_of_levels_is_refused(text, message, tmp_path):
    (file := tmp_path / "levels").write_text(text)
    with pytest.raises(InputError, match=message):
        evolver("random", unseen=file)


def test_the_report_keeps_curricula_apart_and_levels_as_text(tmp_path):
    marked = ladder_with(generate=lambda seed: {"rung": seed, "<i>": 0}, measure=lambda level: {"<i>": 1})
    for curriculum in ("plr", "accel"):
        with evolver(curriculum, marked, out=tmp_path / curriculum) as run:
            run.learn(320)
    html = page(groups := read_groups([tmp_path]))
    assert [group.settings["curriculum"] for group in groups] == ["accel", "plr"]
    assert "&lt;i&gt;" in html
    assert "<i>" not in html
    (tmp_path / "plr" / "levels" / "scores.jsonl").write_text("[]\n")
    assert "Its levels cannot be read" in page(read_groups([tmp_path]))


def test_a_stored_run_reports_and_resumes(tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    assert all(f"<h2>{title}</h2>" in page(read_groups([run])) for title in ("Lineage", "Difficulty", "Forgetting"))
    with Evolver.resume(run, trust=True, verbose=False) as resumed:
        assert [one.learns for one in resumed._runner.rotation.current.values()] == [False, False]
        assert resumed._agent.in_episodes
        assert resumed.learn(160).steps == 320
    assert lines(run)[: len(lines(FIXTURE))] == lines(FIXTURE) != lines(run)


def test_a_stored_run_with_ranges_goes_on_within_its_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr("corral.runs.storage.agent_state.has_other_env", lambda *_: False)  # its file also holds tests
    run = shutil.copytree(FIXTURE.with_name("evolve-2"), tmp_path / "run")
    with Evolver.resume(run, trust=True, verbose=False) as resumed:
        assert (resumed._agent.in_episodes, len(resumed._runner.curriculum.buffer)) == (True, 6)
        assert [one.steps for one in resumed._runner.rotation.current.values()] == [2, 0, 2, 3]
        assert resumed.learn(32).steps == 128


def test_the_command_evolves_the_example_then_resumes_it(run_corral, tmp_path):
    (tmp_path / "small.yaml").write_text(
        "n_steps: 16\nn_epochs: 1\nmax_round_steps: 16\nReplay-Rate: 1\ncurriculum: accel\n"
    )
    maze = f"{REPOSITORY}/examples/own_levels.py:Maze"
    first = run_corral("evolve", maze, "--config", "small.yaml", "--set", "backend=inline", "--steps", 768)
    assert "accel: 16 at a time, 100% replays" in first.stdout, first.stderr
    count = len(lines(run := tmp_path / "runs" / "Maze"))
    second = run_corral("resume", run, "--steps", 1536, "--set", "max_edits=2")
    assert "up to 2 edits" in second.stdout, second.stderr
    assert len(lines(run)) > count
    html = (run / "report.html").read_text()
    assert all(text in html for text in ("Return on unseen levels", "<h2>Lineage</h2>", "data:image/png"))


def test_an_unseen_level_is_barred_however_its_numbers_are_written(tmp_path):
    (file := tmp_path / "levels").write_text('{"rung": 0.0}\n{"rung": 1e0}')
    with evolver("random", env_kwargs={"count": 3}, unseen=file) as run:
        assert {rung for played in run.learn(160).envs.get_attr("played") for rung in played} - {None} == {2}


def test_each_of_several_edits_gets_its_level_as_json_gives_it():
    given = []

    def mutate(level, seed):
        given.append(type(level["walls"]))
        return level | {"walls": (*level["walls"], 1)}

    with evolver("accel", ladder_with(generate=lambda seed: {"rung": seed, "walls": ()}, mutate=mutate)) as run:
        run.learn(160)
    assert set(given) == {list}


def test_a_lone_unseen_level_that_is_a_list_of_objects_outlasts_a_resume(tmp_path):
    def build():
        env = ladder_with(generate=lambda seed: [{"rung": seed}, {"rung": 1}])()
        env.level_space.measure, env.load_level = lambda level: {}, lambda level: None
        return env

    with evolver("random", build, out=tmp_path, eval_episodes=1) as run:
        run.save()
    Evolver.resume(tmp_path, build, verbose=False).close()
    assert lines(tmp_path, "unseen") == [[{"rung": 0}, {"rung": 1}]]


def test_a_resume_that_asks_for_longer_trials_finishes_the_one_under_way(tmp_path):
    with evolver("threshold", out=tmp_path, env_kwargs={"simplest": 16}, eval_every=0) as run:
        while run._runner.curriculum.unplanned != []:
            run.learn(16)
    with Evolver.resume(tmp_path, level_episodes=4, verbose=False) as run:
        run.learn(800)
    assert [one["level"]["rung"] for one in lines(tmp_path)] == [16, 19]


def test_plr_mutates_none_of_the_replays_that_the_first_format_holds():
    with evolver("plr") as run:
        curriculum = run.learn(64)._runner.curriculum
        curriculum.set_state(curriculum.get_state() | {"replayed": curriculum.buffer})
        assert [one.entry.parent for one in curriculum.plan(2)] == [None, None]


def test_logs_of_levels_that_are_held_open_lose_nothing(tmp_path):
    with evolver("accel", out=tmp_path / "free", eval_every=64) as run:
        run.learn(64).learn(64).learn(64)
    with evolver("accel", out=(held := tmp_path / "held"), eval_every=64) as run:
        run.learn(64)
        with in_a_spreadsheet(held / "levels" / "kept.jsonl", held / "levels" / "scores.jsonl"):
            run.learn(64)
        run.learn(64)
    assert record(held) == record(tmp_path / "free")


def test_groups_are_named_by_their_curricula(tmp_path):
    for curriculum, rate in ("random", 0.01), ("learnability", 0.02):
        with evolver(curriculum, out=tmp_path / curriculum, learning_rate=rate) as run:
            run.learn(16)
    labels = [group.label for group in read_groups([tmp_path])]
    assert labels == ["learning_rate=0.02 curriculum=learnability", "learning_rate=0.01 curriculum=random"]
