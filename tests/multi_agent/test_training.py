"""Envs with several agents, through the trainer and the command."""

import json
import shutil
import time

import numpy as np
import pytest

import corral
from corral.cli.app import build_app
from corral.core.errors import InputError
from corral.runs.config import Config
from corral.runs.multi_agent.acting import Acting
from corral.runs.multi_agent.pool import elo_rating
from corral.runs.storage.logs import read_progress
from tests.conftest import REPOSITORY
from tests.multi_agent.games import Alternate, Guess, Shifts, Tricks

SMALL = {"n_envs": 4, "n_steps": 16, "n_epochs": 2, "net_arch": [16], "backend": "inline", "verbose": False}
GUESS, TIC_TAC_TOE = "tests.multi_agent.games:Guess", "pettingzoo.classic.tictactoe_v3"
NUMBERS = np.float32([[0], [1], [2]])


def command(*arguments):
    assert not build_app()(list(map(str, arguments)), standalone_mode=False)


@pytest.mark.parametrize(("rivalry", "sides"), [(1, 2), (-1, 1), (0, 1)])
def test_random_play_shows_who_is_opposed(rivalry, sides):
    with corral.Trainer(Guess, env_kwargs={"rivalry": rivalry}, **SMALL) as trainer:
        assert len(trainer.config.sides) == sides


@pytest.mark.parametrize(
    ("other_teams", "moves", "teams"), [(1, 8, ["0123"]), (-1, 8, ["02", "13"]), (-1, 61, ["02", "13"])]
)
def test_returns_show_the_teams_of_a_turn_based_game(other_teams, moves, teams):
    arguments = {"other_teams": other_teams, "moves": moves}
    with corral.Trainer(Tricks, env_kwargs=arguments, total_steps=1000, **SMALL | {"n_envs": 64}) as trainer:
        assert ["".join(agent[-1] for agent in side) for side in trainer.config.sides] == teams


def test_sides_and_policies_may_be_written_loosely():
    config = Config.parse({"sides": ["cat", [0, 1]], "policies": {0: "mouse", "cat": 1}})
    assert (config.sides, config.policies) == ([["cat"], ["0", "1"]], {"0": "mouse", "cat": "1"})


def test_agents_that_never_meet_are_not_opposed(caplog):
    with corral.Trainer(Shifts, total_steps=1000, **SMALL) as trainer:
        assert len(trainer.config.sides) == 1
    assert "did not show who is opposed" in caplog.text


def test_equal_players_get_half_of_the_points_among_four():
    settings = {"cars": 4, "max_steps": 10}
    metrics = corral.evaluate("random", "corral/Race-v0", 400, against="random", env_kwargs=settings).metrics
    assert (metrics["win_rate"], metrics["rivals_beaten"]) == pytest.approx((0.25, 0.5), abs=0.03)


def test_controllers_without_a_run_play_a_match():
    assert corral.evaluate(lambda seen: int(seen[0]), Guess, 10, against="random").metrics["loss_rate"] == 0


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = SMALL | {"n_envs": 16, "learning_rate": 0.01, "n_epochs": 4, "eval_every": 4096, "eval_episodes": 32}
    with corral.Trainer(GUESS, out=tmp_path_factory.mktemp("guess"), **settings) as trainer:
        return trainer.learn(16_384).out


def test_a_controller_with_a_memory_plays_one_game_at_a_time():
    class Counting:
        games = []

        def reset(self):
            self.games.append([])

        def predict(self, observation, state):
            self.games[-1].append(state)
            return observation["action_mask"].argmax(), (state or 0) + 1

    corral.evaluate("random", Alternate, 4, against=Counting())
    assert Counting.games == [[None, 1], [None, 1, 2]] * 2


def test_unlike_roles_each_learn_a_policy_of_their_own(run):
    speaker, listener = (corral.load(run, agent=agent) for agent in Guess.possible_agents)
    assert (speaker.action_space.n, listener.action_space.n) == (3, 4)
    assert speaker.predict(NUMBERS)[0].tolist() == listener.predict(NUMBERS)[0].tolist() == [0, 1, 2]


def test_self_play_is_rated_and_resumes_with_its_pool(run):
    ratings = [row["eval/rating"] for row in read_progress(run / "progress.csv") if "eval/rating" in row]
    assert len(ratings) == 4
    assert max(ratings) > 100
    with corral.Trainer.resume(run, verbose=False) as resumed:
        assert [one.rating for one in resumed._agent.pool.members if one.rating is not None] == pytest.approx(ratings)
        assert all(
            policy.predict(NUMBERS)[0].tolist() == [0, 1, 2] for policy in resumed.policy.lineup.policies.values()
        )


def test_a_match_and_the_report_and_an_export(run, capsys):
    assert corral.evaluate(policy := corral.load(run), against=policy, episodes=20).metrics["draw_rate"] == 1
    command("eval", run, "--against", "random", "--episodes", 40, "--json")
    result = json.loads(capsys.readouterr().out)
    assert result["win_rate"] > 0.5
    assert result["loss_rate"] == 0
    command("report", run)
    assert "Elo rating" in (run / "report.html").read_text()
    with pytest.raises(InputError, match="--agent: speaker, listener"):
        command("export", run)


def test_a_stored_team_acts_as_it_did_and_resumes_with_its_pool(tmp_path):
    run = shutil.copytree(REPOSITORY / "tests/fixtures/team-2", tmp_path / "run")
    assert corral.load(run, agent="listener_0").predict(NUMBERS)[0].tolist() == [1, 1, 2]
    with corral.Trainer.resume(run, trust=True, verbose=False) as trainer:
        assert [member.rating for member in trainer._agent.pool.members] == [148, None, 148]
        assert trainer.learn(16).steps == 80


def test_the_opponents_thinking_is_not_blamed_on_the_simulator(monkeypatch):
    act, monotonic, thinking = Acting.act, time.monotonic, [0]

    def slowly(*arguments):
        thinking[0] += 100
        act(*arguments)

    with corral.Trainer(Guess, eval_every=0, **SMALL) as trainer:
        trainer._agent.collect()
        with monkeypatch.context() as patch:
            patch.setattr(Acting, "act", slowly)
            patch.setattr(time, "monotonic", lambda: monotonic() + thinking[0])
            trainer._agent.collect()
        assert 0 < trainer._agent.pop_env_seconds() < 100 < thinking[0]


def test_the_plan_gives_only_the_learning_rate_that_self_play_uses():
    with corral.Trainer(Guess, "auto", total_steps=200_000, backend="inline", verbose=False) as trainer:
        (shown,) = (word for word in trainer.plan.split() if word.startswith("learning_rate="))
        assert json.loads(shown.partition("=")[2].rstrip(":")) == list(trainer.config.learning_rate)


def test_a_rating_follows_elos_formula():
    assert elo_rating([(100, 0.75, 10**9)]) == pytest.approx(100 + 400 * np.log10(3), abs=1)
    assert elo_rating([(0, 1, 9)]) == pytest.approx(400 * np.log10(19), abs=1)  # 9.5 points of 10


@pytest.mark.parametrize("settings", [{}, {"memory": "gru", "memory_size": 4}, {"algo": "dqn"}, {"algo": "auto"}])
def test_masks_hold_in_training_and_in_evaluation(settings):
    common = {"backend": "inline", "verbose": False, "n_envs": 4} if "algo" in settings else SMALL
    with corral.Trainer(Alternate, sides=[["player_0"], ["player_1"]], eval_episodes=4, **common | settings) as trainer:
        assert trainer.learn(400).evaluate(2).returns == [609, 906]  # the env asserts that each action is allowed


def test_a_critic_sees_the_state_and_the_actor_does_not(tmp_path):
    with corral.Trainer(Shifts, critic_obs_keys="state", out=tmp_path, **SMALL) as trainer:
        assert [leaf.name for leaf in trainer.learn(200).policy.preprocessor.used_leaves] == ["observation"]
    assert corral.load(tmp_path).predict(np.float32([1]))[0] in range(3)
    assert corral.evaluate(corral.load(tmp_path), Shifts, 2).lengths == [4, 4]


def test_the_user_maps_agents_to_policies_and_passes_an_instance():
    with corral.Trainer(Shifts(), policies={"worker_1": "late"}, n_steps=16, verbose=False) as trainer:
        assert trainer.learn(400).policy.lineup.agents == {"worker_0": "worker", "worker_1": "late"}
        assert all(member.algorithm.gradient_steps for member in trainer._agent.learners)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Guess, {"policies": {"speaker": "one", "listener": "one"}}, "cannot share 'one'"),
        (Guess, {"policies": {"speeker_0": "one"}}, "Did you mean 'speaker_0'"),
        (Guess, {"sides": [["speaker"]]}, "listener_0 0 times"),
        (Guess, {"sides": "speaker, listener"}, "should list the agents or roles of each side"),
        (Guess, {"policies": "shared"}, "should give the name of a policy"),
        (Guess, {"critic_obs_keys": "state"}, r"needs the env's state\(\)"),
        ("CartPole-v1", {"sides": [["a"]]}, "needs an env with several agents"),
        ("mpe2.simple_spread_v1", {}, "Did you mean 'mpe2.simple_spread_v"),
    ],
)
def test_mistakes_are_named(env, settings, message):
    with pytest.raises(corral.CorralError if "state" in message else InputError, match=message):
        corral.Trainer(env, **SMALL | settings)


def test_tic_tac_toe_is_checked_trained_in_workers_and_filmed(tmp_path, capfd):
    command("check", TIC_TAC_TOE, "--seconds", 1)
    command("train", TIC_TAC_TOE, "--steps", 600, "--set", "backend=process", "--out", tmp_path)
    command("video", tmp_path, "--against", "random")
    said = "".join(capfd.readouterr())
    assert "rating" in said
    assert "Illegal" not in said
    assert list(tmp_path.rglob("*.mp4"))


@pytest.mark.parametrize("base_class", ["gymnasium", "stable_baselines3"])
def test_supersuits_vector_envs_train(base_class):
    supersuit, spread = pytest.importorskip("supersuit"), pytest.importorskip("mpe2.simple_spread_v4")
    one = supersuit.pettingzoo_env_to_vec_env_v1(spread.parallel_env(max_cycles=5))
    batch = supersuit.concat_vec_envs_v1(one, 2, base_class=base_class)
    with corral.Trainer(batch, n_steps=10, verbose=False) as trainer:
        experience = trainer.learn(60).collect(60)
        assert (trainer.envs.num_envs, experience.truncated.sum(), experience.terminated.sum()) == (6, 12, 0)
