"""Levels made of an env's arguments."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, strategies

from corral.cli import seed_groups
from corral.cli.app import build_app
from corral.cli.commands.evolve import _parse_range
from corral.cli.single_runs import Continuation
from corral.core.errors import InputError
from corral.curricula import Evolver
from corral.curricula.comparison import LevelScoring
from corral.curricula.ranges import Ranges
from corral.curricula.rounds import Entry, Outcome, Round
from corral.envs.locate import forget_edited_files
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.logs import read_progress
from tests.curricula.helpers import SMALL, lines, weights

LIFT = "tests.curricula.test_ranges:Lift"
RANGES = {"mass": [0, 10], "floors": [2, 5]}


class Lift(gymnasium.Env):
    """It works its weight out in the constructor, so setting an attribute would not do. A weight of 8 is too much."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)
    bonus = 0

    def __init__(self, mass=1.0, floors=3):
        if mass < 0:
            raise ValueError("a negative mass")
        self.weight, self.floors = 2 * mass, floors

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.floors
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        reward, info = 0 if self.left else self.bonus - self.weight, {"is_success": self.weight < 8}
        return self.np_random.random(1, np.float32), reward, not self.left, False, info

    def get_state(self):
        return {"left": self.left}

    def set_state(self, state):
        self.left = int(state["left"])


def evolver(curriculum="learnability", env=LIFT, **settings):
    return Evolver(env, curriculum=curriculum, verbose=False, **(SMALL | {"ranges": RANGES} | settings))


def test_each_level_is_an_env_built_with_those_arguments_in_any_process(tmp_path):
    trained = []
    for backend in ("inline", "process"):
        with evolver(out=tmp_path / backend, backend=backend) as run:
            run.envs.set_attr("bonus", 100)
            trained.append(weights(run.learn(320)))
            assert "mass from 0 to 10, floors from 2 to 5 in whole numbers" in run.plan
            result = run.evaluate()
        kept, unseen = lines(tmp_path / backend), lines(tmp_path / backend, "unseen")
        assert [one["reward"] for one in kept] == pytest.approx([100 - 2 * one["level"]["mass"] for one in kept])
        assert result.lengths == [level["floors"] for level in unseen]
        assert result.metrics["worst_tenth"] == -2 * max(level["mass"] for level in unseen)
    assert trained[0] == trained[1]


def test_a_range_widens_as_far_as_the_agent_copes(tmp_path):
    with evolver("widening", out=tmp_path, level_episodes=2, n_steps=8) as run:
        run.learn(1920)
    rows = read_progress(tmp_path / "progress.csv")
    highest = [row["curriculum/mass_high"] for row in rows]
    # From 1, in stages of 1.8, a mass of 4.6 is the first that fails.
    assert set(highest[5:]) == {2.8, 4.6}
    assert [rows[-1][f"curriculum/{name}"] for name in ("mass_low", "floors_low", "floors_high")] == [0, 2, 5]


@pytest.mark.parametrize("curriculum", ["learnability", "widening"])
def test_a_resume_goes_on_exactly(curriculum, tmp_path):
    with evolver(curriculum, total_steps=320, level_episodes=2) as straight:
        straight.learn(320)
    with evolver(curriculum, total_steps=320, level_episodes=2, out=tmp_path) as half:
        half.learn(160)
    with Evolver.resume(tmp_path, verbose=False) as resumed:
        assert weights(resumed.learn(160)) == weights(straight)


@given(strategies.integers(-5, 5), strategies.integers(0, 3), strategies.floats(0, 1e9), strategies.integers(0, 2**31))
def test_levels_stay_within_their_ranges(low, width, span, seed):
    space = Ranges(limits := {"floors": (low, low + width), "mass": (low / 3, low / 3 + span)}, Lift, {})
    for level in (space.simplest(), space.generate(seed), space.mutate(space.generate(seed), seed), *space.ends()):
        assert [type(value) for value in level.values()] == [int, float]
        assert all(ends[0] <= level[name] <= ends[1] for name, ends in limits.items())


@pytest.mark.parametrize("text", ["mass=-1:2.5", " mass = -1 , 2.5", "mass=[-1, 2.5]", "mass=-1..2.5"])
def test_a_range_reads_as_people_write_it(text):
    assert _parse_range(text) == ("mass", [-1, 2.5])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranges": {"mas": [0, 1]}}, "Did you mean 'mass'"),
        ({"ranges": {"mass": [-1, 1]}}, "ranges' ends.*a negative mass"),
        ({"ranges": {"mass": {"low": 2, "high": 1}}}, "lowest value first"),
        ({"ranges": {"mass": 2}}, "two numbers"),
        ({"env": "tests.multi_agent.games:Guess", "ranges": {"rivalry": [0, 1]}}, "several agents"),
        ({"env": Lift(), "n_envs": 1}, "built already"),
        ({"env": "corral/Tiles-v0", "env_kwargs": {"obs": "rays"}}, "batched"),
        ({"env": "tests.curricula.ladder:Ladder", "ranges": {}, "curriculum": "widening"}, "needs ranges"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        evolver(**settings)


@pytest.mark.parametrize(
    ("level", "message"), [('{"mass": 1}', "give mass, floors"), ('{"mass": "1", "floors": 2}', "number")]
)
def test_unseen_levels_must_give_a_number_for_each_range(level, message, tmp_path):
    (file := tmp_path / "levels").write_text(level)
    with pytest.raises(InputError, match=message):
        evolver(unseen=file)


def test_seeds_evolve_and_compare_on_the_same_new_levels(tmp_path, capfd):
    def command(*arguments):
        assert not build_app()(list(map(str, arguments)), standalone_mode=False)
        return capfd.readouterr().out

    small = [word for name in ("n_envs=2", "n_steps=8", "kernels=false", "backend=inline") for word in ("--set", name)]
    command("evolve", LIFT, "--range", "mass=0:10", "--seeds", 2, "--steps", 32, "--out", tmp_path / "a", *small)
    with evolver(out=tmp_path / "b", ranges={"mass": [0, 1]}) as run:
        run.learn(16)
    data = json.loads(command("compare", tmp_path / "a", tmp_path / "b", "--worst-tenth", "--episodes", 100, "--json"))
    (score,) = {score for group in data["groups"] for score in group["scores"]}
    assert (score, [group["seeds"] for group in data["groups"]]) == (pytest.approx(-19, abs=0.7), [2, 1])


def test_widening_takes_an_episode_that_was_cut_short_for_a_failure():
    with evolver("widening", level_episodes=1) as run:
        curriculum = run._runner.curriculum
        for mass, is_success, stage in (1.0, 1.0, 1), (0.8, None, 0):
            level = Entry(json.dumps({"mass": mass, "floors": 3}))
            curriculum.review([Round(level, outcomes=[Outcome(0, 0.0, is_success)])])
            assert curriculum.stages[0] == stage


def test_baselines_play_all_the_levels_of_the_policy(tmp_path):
    with evolver(out=tmp_path, eval_episodes=30, eval_every=16) as run:
        diagnosis = run.learn(16)._diagnosis
        diagnosis.play = diagnosis.play._replace(result=replace(diagnosis.play.result, returns=[999.0] * 30))
        diagnosis.baselines = {}
        diagnosis.verdict(lambda: None)
    assert {len(play.result.returns) for play in diagnosis.baselines.values()} == {30}


def test_compare_keeps_to_the_users_arguments_and_imports_no_env_that_it_does_not_play(tmp_path):
    with evolver(out=tmp_path / "lift") as run:
        run.learn(16)
    assert LevelScoring(3, 1, env_kwargs={"mass": 7}).score([tmp_path / "lift"])[0].values == [-14]

    source = "import gymnasium\n\ndef build(g=10.0):\n    return gymnasium.make('Pendulum-v1', g=g)\n"
    (file := tmp_path / "swing.py").write_text(source)
    settings = {"eval_env": "Pendulum-v1", "ranges": {"g": [9, 10]}, "eval_every": 0}
    with evolver(env=f"{file}:build", out=tmp_path / "swing", **settings) as run:
        run.learn(16)
    file.write_text("raise SystemError")
    forget_edited_files()
    assert LevelScoring(1, 1).score([tmp_path / "swing"])[0].levels == "new levels"


def test_a_group_reads_only_the_file_of_levels_that_its_user_named(tmp_path, monkeypatch):
    monkeypatch.setattr(seed_groups, "_run", lambda *_: None)
    seed_groups.train_group({"env": "CartPole-v1"}, 2, tmp_path, False, False, {"unseen": "mine.jsonl"})
    seed_groups.continue_group(str(tmp_path), Continuation({}, False))
    plan = RunFolder(tmp_path).seeds
    plan.write_text(plan.read_text().replace("mine.jsonl", "other.jsonl"))
    with pytest.raises(InputError, match="--trust"):
        seed_groups.continue_group(str(tmp_path), Continuation({}, False))


def test_a_borrower_that_resets_the_envs_leaves_each_its_own_level(tmp_path):
    """As a clip does. A lift's saved state lacks its weight."""
    with evolver(out=tmp_path, eval_every=0, n_steps=2) as run:
        for _ in range(8):
            with run.learn(8)._agent.lending_envs() as envs:
                envs.reset()
    kept = lines(tmp_path)
    assert kept
    assert [one["reward"] for one in kept] == pytest.approx([-2 * one["level"]["mass"] for one in kept])


@pytest.mark.parametrize("ends", [(1e6 + 0.1, 1e6 + 0.9), (-1.0000009, -1.0000001)])
def test_a_narrow_range_far_from_zero_keeps_its_values_apart(ends):
    ranges = Ranges({"mass": ends}, Lift, {})
    assert len({ranges.generate(seed)["mass"] for seed in range(20)}) == 20
