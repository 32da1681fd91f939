import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.envs.engine.buffers import Episode
from corral.reporting.diagnosis.evidence import is_ahead
from corral.reporting.diagnosis.reward_terms import REST, reward_weights, term_totals
from corral.runs.evaluation import Evaluation
from corral.runs.recording import Trace
from tests.diagnosis import sims
from tests.runs.test_report import Parsed

SMALL = {"n_envs": 4, "n_steps": 32, "batch_size": 64, "learning_rate": 3e-3, "gamma": 0.5, "backend": "inline"}


def verdict_of(env, steps=4000, **settings):
    with corral.Trainer(env, verbose=False, **SMALL | settings) as trainer:
        return trainer.learn(steps).diagnose()


def kinds(verdict):
    return {finding.kind for finding in verdict.findings} - {"still_improving"}


def test_a_healthy_run_has_no_finding():
    verdict = verdict_of(sims.Signal, 8000)
    assert (verdict.has_learned, verdict.findings) == (True, [])
    assert verdict.scores["the policy"] == 10
    assert 3 < verdict.scores["random play"] < 7


@pytest.mark.parametrize(
    ("env", "expected", "has_learned"),
    [
        (sims.Battery, {"no_better_than_baseline", "drowned_terms", "no_reward"}, False),
        (sims.Barren, {"no_better_than_baseline", "no_reward"}, False),
        (sims.Lazy, {"no_better_than_baseline", "one_action"}, False),
        (sims.Greedy, {"pinned_actions"}, True),
        (sims.Quitter, {"ends_episodes_early"}, False),
        (sims.Drowned, {"drowned_terms"}, None),
        (sims.DeadSensor, {"constant_observation"}, True),
        (sims.Blind, {"no_better_than_baseline", "constant_observation"}, False),
        (sims.Alternating, {"greedy_worse_than_sampled"}, False),
    ],
)
def test_each_fault_is_named(env, expected, has_learned):
    verdict = verdict_of(env)
    assert expected <= kinds(verdict) <= expected | {"no_better_than_baseline", "one_action"}
    assert has_learned in (None, verdict.has_learned)
    assert all(finding.title in " ".join(str(verdict).split()) for finding in verdict.findings)


def test_a_run_that_is_cut_off_was_still_improving():
    verdict = verdict_of(sims.Signal, 3000, learning_rate=1e-4)
    assert "still_improving" in {finding.kind for finding in verdict.findings}


def test_time_that_went_into_the_simulator_is_named():
    with corral.Trainer(sims.Slow, verbose=False, **SMALL, overlap=False, eval_episodes=2) as trainer:
        trainer.learn(128)
        trainer.progress.seconds |= {"acting": 0.0, "update": 0.0}  # the first update may compile
        assert "slow_simulator" in kinds(trainer.diagnose())


def test_a_collapse_is_named_and_the_verdict_is_on_the_best_policy(tmp_path):
    class Ruin(corral.Callback):
        def on_update(self, trainer):
            for parameter in trainer.policy.parameters() if trainer.steps > 4000 else ():
                torch.nn.init.zeros_(parameter)

    verdict = verdict_of(sims.Signal, 6000, callbacks=[Ruin()], out=tmp_path, eval_every=1000)
    assert (kinds(verdict), verdict.scores["the policy"]) == ({"collapse"}, 10)


def test_the_terminal_and_the_report_end_and_begin_with_it(tmp_path, capsys):
    with corral.Trainer(sims.Battery, out=tmp_path, eval_every=1000, **SMALL) as trainer:
        trainer.learn(4000)
    said = capsys.readouterr().out
    assert "baseline, the neutral action: return -5 " in said
    assert "(best)" not in said
    assert "Verdict: It has learned nothing useful." in said.partition("Done")[2]
    stored = json.loads((tmp_path / "verdict.json").read_text())
    assert stored["reward_weights"] == {"gain": 1, "wear": -1}
    assert stored["reward_parts"]["the neutral action"] == {"gain": 0, "wear": 0, REST: -5}
    best = stored["episodes"]["best"]["lines"]
    price, action = best["Observations"]["observation"]["mean"], best["Actions"]["action"]["mean"]
    np.testing.assert_allclose(best["Reward"]["gain"]["mean"], np.multiply(price, action), atol=1e-4)
    text = Parsed((tmp_path / "report.html").read_text()).text
    assert text.index("no better than the neutral action") < text.index("Best evaluation")
    for part in ("What the reward is made of", "info_mean/price", "worst: return", "How actions are distributed"):
        assert part in text
    assert "Constant: Training episode length = 10" in text


def test_a_live_env_with_no_folder_gets_a_verdict_and_short_calls_do_not_each_pay_for_one(capsys, monkeypatch):
    monkeypatch.setattr("corral.training.diagnosing._SECONDS_BETWEEN_VERDICTS", 1e9)
    with corral.Trainer(sims.Signal(), n_steps=25, batch_size=25) as trainer:
        trainer.learn(200).learn(25)
    said = capsys.readouterr().out
    assert (said.count("Done"), said.count("Verdict"), "for random play" in said) == (2, 1, True)


def test_a_simulator_that_refuses_random_play_does_not_end_the_run(monkeypatch, caplog):
    with corral.Trainer(sims.Strict, verbose=False, **SMALL) as trainer:
        trainer.learn(4000)
        monkeypatch.setattr(sims.Strict, "is_strict", True)
        assert trainer.diagnose().has_learned is None
        assert trainer.evaluate().mean == 10
    assert "failed under random play" in caplog.text


class Survival(sims.Signal):
    """Doing nothing lasts until the time limit, and so scores the most."""

    action_space, length = sims.Greedy.action_space, 1500

    def outcome(self, action):
        return 1.0, bool(abs(action[0]) > 0.5), {}


def test_a_baseline_that_was_cut_short_plays_again_against_longer_episodes(tmp_path):
    class Steer(corral.Callback):
        def on_update(self, trainer):
            for parameter in trainer.policy.parameters():
                torch.nn.init.constant_(parameter, 0.0 if trainer.steps > 128 else 1.0)

    verdict = verdict_of(Survival, 256, callbacks=[Steer()], out=tmp_path, eval_every=128, eval_episodes=2)
    assert (verdict.has_learned, verdict.scores["the neutral action"]) == (False, 1500)


def test_a_greedy_policy_that_never_ends_an_episode_costs_little():
    class Maze(sims.Signal):
        length, played = 10**9, 0

        def outcome(self, action):
            Maze.played += 1
            is_new, self.last = self.age > 1 and action != self.last, action
            return -1.0, bool(is_new), {"": 1, "board": 1 << 1100}

        def observe(self):
            return np.zeros(1, np.float32)

    assert "greedy_worse_than_sampled" in kinds(verdict_of(Maze, 256))
    assert Maze.played < 25_000


def test_a_failure_in_the_verdict_does_not_fail_the_training(caplog):
    class Fragile(sims.Signal):
        is_broken = False

        def outcome(self, action):
            return 1 / (not Fragile.is_broken), False, {}

    class Break(corral.Callback):
        def on_update(self, trainer):
            Fragile.is_broken = True

    with corral.Trainer(Fragile(), callbacks=[Break()], n_steps=8, batch_size=8, eval_every=10**6) as trainer:
        assert trainer.learn(8).stop_reason is None
    assert "The run has no verdict" in caplog.text


def test_after_a_resume_that_got_worse_it_is_still_on_the_best_policy(tmp_path):
    verdict_of(sims.Signal, out=tmp_path)
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        for parameter in trainer.policy.parameters():
            torch.nn.init.zeros_(parameter)
        assert "The best policy scores 10.0" in trainer.learn(128).diagnose().summary


def test_a_resumed_run_remembers_that_it_never_saw_a_reward(tmp_path):
    verdict_of(sims.Barren, 256, out=tmp_path)
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert "no_reward" in kinds(trainer.diagnose())


def trace_of(rewards, **numbers):
    empty = np.empty((len(rewards), 0))
    return Trace(Episode(0, float(np.sum(rewards)), len(rewards), {}), True, empty, empty, np.array(rewards), numbers)


@given(st.lists(st.sampled_from([1.0, -1.0, 0.02, -30.0]), min_size=2, max_size=5), st.integers(0, 99), st.booleans())
def test_terms_are_found_among_other_numbers(weights, seed, has_unreported_end):
    generator = np.random.default_rng(seed)
    terms = {f"n{index}": generator.normal(size=60) for index in range(len(weights))}
    rewards = np.dot(weights, list(terms.values())).astype(np.float32).astype(float)
    others = {"x": generator.normal(size=60), "total": rewards.copy(), "dt": np.full(60, 0.02)}
    rewards[-1] -= 100 * has_unreported_end
    trace = trace_of(rewards, **others, **terms)
    assert reward_weights([trace]) == pytest.approx(dict(zip(terms, weights, strict=True)), rel=1e-3)
    assert sum(term_totals([trace], reward_weights([trace])).values()) == pytest.approx(rewards.sum(), abs=0.5)


def test_numbers_that_do_not_add_up_are_no_terms():
    a, b, rewards = np.random.default_rng(0).normal(size=(3, 50))
    assert reward_weights([trace_of(rewards, a=a, b=b)]) == {}
    assert reward_weights([trace_of(rewards[:2], a=a[:2], b=b[:2])]) == {}  # any two numbers fit two steps
    assert reward_weights([trace_of(a + b, speed=a, reward_speed=a, reward_b=b)]) == {"reward_speed": 1, "reward_b": 1}


def test_a_policy_beats_a_baseline_of_few_episodes_by_beating_its_best():
    def result(*returns):
        return Evaluation(list(returns), [1] * len(returns), {}, 0)

    random = result(0, 600)
    assert is_ahead(result(*[950, 960] * 5), random, random)
    assert not is_ahead(result(*[550, 560] * 5), random, random)
