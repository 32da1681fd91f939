import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import corral
from corral.algorithms import PPO
from corral.curricula.learnability import expected_learnability
from corral.curricula.replay import draw_replays
from corral.curricula.rotation import Rotation
from corral.curricula.rounds import Entry, Outcome, Round, regrets
from corral.curricula.settings import with_defaults
from corral.envs.engine.buffers import Episode
from corral.envs.engine.faults import FaultError
from tests.curricula.helpers import CURRICULA, evolver, lines, weights
from tests.curricula.ladder import Ladder, OneLadderForAll, payout


def rollout_of(rewards, values, terminated):
    rewards, terminated = np.array(rewards, float).T.copy(), np.array(terminated, bool).T.copy()
    flags = {"terminated": terminated, "truncated": np.zeros_like(terminated), "valid": np.ones_like(terminated)}
    values = np.array(values, np.float32).T.copy()
    return SimpleNamespace(steps=len(rewards), rewards=rewards, values=values, final_values=0 * values[1:], **flags)


def test_positive_value_loss_counts_only_the_pleasant_surprises():
    # The deltas are 0, -1.5, 2 and then -1, -1, -1; with lambda 0.5 the first env's advantages are -0.25, -0.5, 2.
    rollout = rollout_of([[0, 0, 2], [0, 0, 0]], [[1.5, 1.5, 0, 9], [3, 2, 1, 0]], [[0, 0, 1], [0, 0, 0]])
    found = [regrets(rollout, rollout.rewards, 1.0, 0.5, name).sum(0) for name in ("positive_value_loss", "value_loss")]
    assert np.array(found).tolist() == [[2, 0], [0.25 + 0.5 + 2, 1.75 + 1.5 + 1]]


def test_steps_and_episodes_go_to_the_round_that_their_env_was_in():
    rotation = Rotation(2, with_defaults({"levels_at_once": 1}, {}, 2), moves_singly=True)
    rotation.current[0], rotation.following[0] = first, trial = Round(Entry("a")), Round(Entry("b"), learns=False)
    rollout = rollout_of([[1, 2, 3], [4, 5, 6]], np.zeros((2, 4)), [[1, 1, 0], [0, 0, 0]])
    in_following = rotation.in_following(rollout)
    assert rotation.in_trial(in_following).T.tolist() == [[False, True, True], [False] * 3]
    rotation.add_steps(rollout, in_following, rollout.rewards)
    assert [rotation.add_episode(Episode(0, total, 1, {})) for total in (1, 2)] == [True, False]
    assert (first.steps, first.regret_sum, trial.steps, trial.regret_sum) == (4, 16, 2, 5)
    assert rotation.pop_finished() == []

    assert rotation.end_overdue(np.array([1, 2048]))
    assert (rotation.pop_finished(), rotation.current) == ([first], {0: trial})
    assert (first.first_returns(), trial.first_returns()) == ({0: 1, 1: 15}, {0: 2})


class Eager(Ladder):
    """A level takes effect at once, so one that came in mid-episode would show."""

    def __init__(self):
        super().__init__()
        self.episodes = []

    def load_level(self, level):
        self.loaded = self.rung = level["rung"]

    def reset(self, **arguments):
        self.episodes.append([])
        return super().reset(**arguments)

    def step(self, action):
        self.episodes[-1].append(self.rung)
        return super().step(action)


@pytest.mark.parametrize("curriculum", CURRICULA)
def test_no_level_cuts_an_episode_short(curriculum):
    with evolver(curriculum, Eager, normalize=False) as run:
        for episodes in run.learn(480).envs.get_attr("episodes"):
            assert all(steps == [steps[0]] * (3 + steps[0] % 5) for steps in episodes[:-1])
            assert len({steps[0] for steps in episodes[:-1]}) > 1 or curriculum == "threshold"


def test_learnability_is_the_mean_of_p_times_one_less_p():
    chances = np.random.default_rng(0).beta(0.9 + 2, 0.1 + 1, 200_000)
    assert expected_learnability(2, 1, 0.9) == pytest.approx(np.mean(chances * (1 - chances)), rel=0.01)


class Dice(Ladder):
    """One level in eight is won half of the time. Of the others, one is never won and six always are."""

    def step(self, action):
        seen, _, ended, *_ = super().step(action)
        has_won = bool(self.np_random.random() < {0: 0.5, 1: 0}.get(self.rung % 8, 1))
        return seen, 0.0, ended, False, {"is_success": has_won}


def test_learnability_replays_the_levels_that_are_sometimes_solved():
    with evolver("learnability", Dice, threshold=None, levels_at_once=None, level_buffer=20, n_steps=16) as run:
        played = np.concatenate(run.learn(12_800).envs.get_attr("played")) % 8
    sometimes, never, *always = np.bincount(played)
    assert sometimes > 1.5 * never
    assert sometimes > 3 * max(always)


def test_replays_follow_rank_and_staleness():
    generator, regrets, ages = np.random.default_rng(0), np.array([0.2, 0.9, 0.5]), np.array([6, 1, 3])
    draws = [draw_replays(generator, regrets, ages, 3, 0.5, 0.3) for _ in range(3000)]
    assert all(sorted(draw) == [0, 1, 2] for draw in draws)
    by_rank = np.array([1 / 9, 1, 1 / 4])
    expected = 0.7 * by_rank / by_rank.sum() + 0.3 * ages / 10
    assert np.bincount([draw[0] for draw in draws]) / len(draws) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("curriculum", CURRICULA)
def test_every_score_belongs_to_its_own_level(curriculum, tmp_path):
    with evolver(curriculum, out=tmp_path, eval_every=200, past_levels=None) as run:
        run.learn(600)
    kept, scores = lines(tmp_path), lines(tmp_path, "scores")[-1]
    assert [one["id"] for one in kept] == list(range(len(kept)))
    assert [one["reward"] for one in kept] == pytest.approx([payout(one["level"]) for one in kept])
    assert all(one["measures"] == one["level"] for one in kept)
    assert scores["unseen"] == [payout(level) for level in lines(tmp_path, "unseen")]
    assert [score for _, _, score in scores["past"]] == [payout(kept[index]["level"]) for index, _, _ in scores["past"]]
    assert scores["past"]


@pytest.mark.parametrize("envs", [{}, {"n_envs": 1}, {"n_envs": 16, "levels_at_once": 8}])
def test_threshold_moves_on_to_the_first_mutation_that_is_too_hard(envs, tmp_path):
    with evolver("threshold", out=tmp_path, env_kwargs={"simplest": 16}, **envs) as run:
        run.learn(800)
    # Rungs 16, 17 and 18 pay 1, 1/2 and 1/3, which beat 0.3. The agent never beats rung 19.
    assert [(one["level"]["rung"], one["parent"]) for one in lines(tmp_path)] == [(16, None), (19, 0)]


def test_threshold_says_once_that_it_finds_nothing_harder_and_goes_on(tmp_path, caplog):
    with evolver("threshold", out=tmp_path, env_kwargs={"simplest": 16}, threshold=0, max_mutations=5) as run:
        assert run.learn(640).steps == 640
    assert caplog.text.count("None of 5 mutations was too hard") == 1
    assert [one["level"]["rung"] for one in lines(tmp_path)][:3] == [16, 21, 26]


@pytest.mark.parametrize(("curriculum", "robust"), [("plr", True), ("accel", True), ("plr", False), ("accel", False)])
def test_only_robust_replay_keeps_new_levels_from_the_learner(curriculum, robust, monkeypatch):
    learned, update = [], PPO.update

    def spy(self, progress):
        learned.append(self.rollout.count_valid())
        return update(self, progress)

    monkeypatch.setattr(PPO, "update", spy)
    with evolver(curriculum, robust=robust) as run:
        assert run.learn(640).steps == 640 == sum(learned) + run._runner.trial_steps
        trained = [entry.trained_at is not None for entry in run._runner.curriculum.buffer]
        assert (0 < run._runner.trial_steps < 640, all(trained)) == (True, False) if robust else all(trained)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (8, 0.3, 0.3)),
        ({"curriculum": "plr", "robust": True}, (8, 0.5, 0.1)),
        ({"curriculum": "accel", "robust": True, "temperature": 1, "levels_at_once": 99}, (8, 0.8, 1)),
    ],
)
def test_robust_replay_has_the_published_settings(given, expected):
    settings = with_defaults(given, {}, 8)
    assert (settings.levels_at_once, settings.replay_rate, settings.temperature) == expected


def test_an_env_trains_on_a_level_for_round_steps():
    with evolver("random", Eager, round_steps=20, levels_at_once=None, normalize=False) as run:
        for episodes in run.learn(640).envs.get_attr("episodes"):
            *stays, _ = (len(list(steps)) for _, steps in itertools.groupby(itertools.chain(*episodes)))
            assert 20 <= min(stays) <= max(stays) < 20 + 4 + 7  # the rest of a rollout, and then of an episode


def test_a_full_buffer_takes_only_levels_of_more_regret():
    with evolver("plr", level_buffer=3) as run:
        replay = run._runner.curriculum
        replay._admit(first := [Entry(str(regret), regret=regret) for regret in (3, 1, 2)])
        replay._admit(later := [Entry("low", regret=0.5), Entry("high", regret=5), Entry("3", regret=9)])
    assert [entry.level for entry in replay.buffer] == ["high", "3", "2"]
    assert [entry.id for entry in first + later] == [0, 1, 2, None, 3, None]


def test_accel_edits_a_parent_up_to_max_edits_times(tmp_path):
    with evolver("accel", out=tmp_path, max_edits=3, level_buffer=100, eval_every=1600) as run:
        run.learn(1600)
    kept = lines(tmp_path)
    pairs = [(one, kept[one["parent"]]) for one in kept if one["parent"] is not None]
    assert {child["level"]["rung"] - parent["level"]["rung"] for child, parent in pairs} == {1, 2, 3}
    assert all(child["generation"] == parent["generation"] + 1 for child, parent in pairs)
    lineage = lines(tmp_path, "scores")[-1]["lineage"]
    assert [one["parent"] for one in lineage] == [None, *(one["id"] for one in lineage[:-1])]
    assert len(lineage) > 1


@pytest.mark.parametrize("curriculum", CURRICULA)
def test_no_unseen_level_is_ever_played_in_training(curriculum, tmp_path):
    (file := tmp_path / "unseen.jsonl").write_text('{"rung": 0}\n{"rung": 2}\n{"rung": 4}\n')
    with evolver(curriculum, unseen=file, env_kwargs={"count": 6, "simplest": 0}, eval_every=100) as run:
        played = {rung for rungs in run.learn(600).envs.get_attr("played") for rung in rungs}
        assert run.evaluate(4).returns == [1, 1 / 3, 1 / 5, 1]
    assert played
    assert not played & {0, 2, 4, None}


def test_past_levels_thin_out_evenly(tmp_path):
    with evolver("random", out=tmp_path, past_levels=4, eval_every=320) as run:
        run.learn(640)
    count, (early, late) = len(lines(tmp_path)), lines(tmp_path, "scores")
    ids = [index for index, _, _ in late["past"]]
    assert 2 < len(ids) <= 4
    assert ids == list(range(0, count, ids[1]))
    assert ids[1] in [index for index, _, _ in early["past"]]


def test_the_logged_return_does_not_favour_short_episodes(tmp_path):
    with evolver("random", out=tmp_path, n_envs=1, n_steps=8) as run:
        progress = run.learn(160).progress
    assert progress.episodes > 20
    rewards = [one["reward"] for one in lines(tmp_path)]
    assert [episode.total_reward for episode in progress.recent][: len(rewards)] == rewards


def test_a_round_ends_at_its_cap_where_episodes_do_not(tmp_path):
    with evolver("random", out=tmp_path, n_steps=2, max_round_steps=2) as run:
        run.learn(80)
    assert [one["reward"] for one in lines(tmp_path)] == [0] * 10


@pytest.mark.parametrize("evaluation", [{"eval_every": 48}, {"eval_every": 48, "eval_env": "shared"}])
def test_evaluation_leaves_training_as_it_was(evaluation):
    with evolver("accel", eval_every=0) as quiet, evolver("accel", **evaluation) as scored:
        assert weights(quiet.learn(480)) == weights(scored.learn(480))


def test_one_live_simulator_will_do(tmp_path):
    with evolver("accel", Ladder(), n_envs=1, out=tmp_path, eval_every=20) as run:
        run.learn(200)
    assert all(one["reward"] == payout(one["level"]) for one in lines(tmp_path))
    assert lines(tmp_path, "scores")[-1]["unseen"] == [1, 1 / 2, 1 / 3]


def test_a_batch_that_loads_one_level_for_all_plays_one_at_a_time(tmp_path, caplog):
    with evolver("plr", OneLadderForAll, out=tmp_path) as run:
        assert run.learn(160).evaluate().returns == [1, 1 / 2, 1 / 3]
    assert "one level at a time" in caplog.text
    assert all(one["reward"] == pytest.approx(payout(one["level"])) for one in lines(tmp_path))


@pytest.mark.parametrize("algo", ["dqn", "sac", "td3", "tqc"])
def test_off_policy_learners_climb_a_threshold_curriculum_too(algo, tmp_path):
    settings = {"algo": algo, "n_envs": 4, "net_arch": [4], "learning_starts": 16, "buffer_size": 1000}
    levels = {"curriculum": "threshold", "threshold": 0.3, "stage_steps": 32, "env_kwargs": {"simplest": 16}}
    levels["env_kwargs"]["continuous"] = algo != "dqn"
    with corral.curricula.Evolver(Ladder, out=tmp_path, verbose=False, **settings, **levels) as run:
        run.learn(600)
    assert [one["level"]["rung"] for one in lines(tmp_path)] == [16, 19]


class ShrinkingPPO(PPO):
    class Settings(PPO.Settings):
        shrink: float = 0.0

    def extra_loss(self, batch, distribution, values):
        return self.settings.shrink * values.square()


def test_a_users_algorithm_evolves_with_settings_of_its_own(tmp_path):
    settings = {"n_envs": 4, "n_steps": 8, "n_epochs": 1, "net_arch": [4], "eval_episodes": 2, "curriculum": "plr"}
    with corral.curricula.Evolver(Ladder, ShrinkingPPO, out=tmp_path, verbose=False, shrink=0.3, **settings) as run:
        assert run.learn(200).config.shrink == 0.3
    with corral.curricula.Evolver.resume(tmp_path, verbose=False, shrink=0.1) as run:
        assert run.learn(50).config.shrink == 0.1
    assert lines(tmp_path)


def test_learnability_takes_the_highest_return_for_a_success_where_most_reach_it():
    with evolver("learnability", threshold=None) as run:
        curriculum = run._runner.curriculum
        played = [Round(Entry(f'{{"rung":{n}}}'), outcomes=[Outcome(0, float(n > 0), None)]) for n in range(10)]
        curriculum.review(played)
    assert [one.entry.successes for one in played] == [0] + [1] * 9


def test_a_restart_between_rollouts_credits_no_level_with_anothers_episode(tmp_path):
    with evolver("plr", out=tmp_path, eval_every=0, level_buffer=99, levels_at_once=4, max_restarts=99) as run:
        engine = run.envs.engine
        for _ in range(12):
            run.learn(48)
            engine._replaced.update(engine._replace(engine.blocks.local, FaultError("It died.", range(4))))
    assert [one["reward"] for one in lines(tmp_path)] == [payout(one["level"]) for one in lines(tmp_path)]


def test_a_game_of_endless_lives_ends_its_round_at_the_cap():
    rotation = Rotation(1, with_defaults({"max_round_steps": 6}, {}, 1), moves_singly=False)
    rotation.current[0] = played = Round(Entry("a"))
    rollout = rollout_of([[1, 2, 3]], np.zeros((1, 4)), [[0, 1, 0]])
    for is_overdue in (False, True):
        rotation.add_steps(rollout, rotation.in_following(rollout), 0.0)
        assert rotation.end_overdue(np.array([1])) == is_overdue
    assert (rotation.pop_finished(), played.first_returns()) == ([played], {0: 12})


@pytest.mark.parametrize(
    ("rule", "loads_singly", "moves_singly"),
    [("SAME_STEP", True, True), ("NEXT_STEP", True, False), ("SAME_STEP", False, False)],
)
def test_a_batch_moves_on_singly_only_where_the_next_level_can_wait(rule, loads_singly, moves_singly):
    class Batch(OneLadderForAll):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.metadata = {"autoreset_mode": AutoresetMode[rule], "holds_next_level": True}

    if loads_singly:
        Batch.load_level = property()  # so that it has none
        Batch.call_envs = lambda self, indices, name, *arguments: [None] * len(indices)
    with evolver("random", Batch) as run:
        assert run._runner.rotation.moves_singly == moves_singly
