import codecs

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from optuna import create_study
from optuna.samplers import RandomSampler

from corral.algorithms.registry import ALGORITHMS
from corral.core.errors import InputError
from corral.core.yaml_files import parse_yaml
from corral.runs.config import Config
from corral.tuning.fitting import EnvFacts, why_unfit
from corral.tuning.plan import Plan
from corral.tuning.space import Range
from corral.tuning.space_files import default_space, parse_space, read_space


def parsed(text):
    return parse_space(parse_yaml(text, "text"), "ppo", "space.yaml")


def draws(tree, count=40):
    study = create_study(sampler=RandomSampler(0))
    return [tree.build("", study.ask(tree.distributions()).params) for _ in range(count)]


def seen(text, count=40):
    return [value for candidate in draws(parsed(text), count) for value in candidate.values()]


def test_a_range_takes_the_type_of_its_setting():
    assert len(set(seen("gae_lambda: {low: 0, high: 1}"))) > 30
    assert set(seen("n_epochs: {low: 1.0, high: 3.0}")) == {1, 2, 3}
    assert set(seen("total_steps: {low: 1k, high: 3e3, step: 1000}")) == {1000, 2000, 3000}
    assert set(seen("clip_range: {low: 0.1, high: 0.3, step: 0.1}")) == {0.1, 0.2, 0.3}


def test_a_log_range_is_even_in_powers_and_may_fall():
    schedules = np.array(seen("learning_rate: {low: 1e-6, high: 1, log: true, falls_to: 0.1}", 200))
    assert 0.4 < np.mean(schedules[:, 0] < 1e-3) < 0.6
    np.testing.assert_allclose(schedules[:, 1], schedules[:, 0] / 10)


@given(st.floats(1e-9, 1e3), st.floats(1e-4, 1e3), st.floats(0, 1), st.booleans())
def test_rounding_stays_in_the_range_and_near_the_draw(low, growth, place, log):
    high = low * (1 + growth)
    drawn = low + place * (high - low)
    value = Range(low, high, False, log).build("x", {"x": drawn})
    assert low * (1 - 1e-11) <= value <= high * (1 + 1e-11)
    assert abs(value - drawn) <= 0.0051 * min(high - low, drawn if log else high)


def test_choices_are_taken_as_written_but_for_ranges():
    assert {str(value) for value in seen("net_arch: [[], [8, 8], {pi: [4, 2], vf: [2]}]")} == {
        "[]",
        "[8, 8]",
        "{'pi': [4, 2], 'vf': [2]}",
    }
    values = seen("target_kl: [null, {low: 0.01, high: 0.1}]")
    assert None in values
    assert len(set(values)) > 10


def test_a_stack_draws_each_layer_by_itself():
    text = "encoder: {layers: [1, 3], each: [{conv: [8, 16], kernel: 3}, {pool: 2}], then: [{linear: [32, 64]}]}"
    stacks = seen(text)
    assert {len(stack) for stack in stacks} == {2, 4}
    assert {stack[-1]["linear"] for stack in stacks} == {32, 64}
    assert any(len({str(layer) for layer in stack}) == 4 for stack in stacks)


def test_settings_without_effect_do_not_tell_candidates_apart():
    plan = Plan.parse({"settings": {}, "space": {"memory": ["none", "gru"], "memory_size": [8, 16]}})
    assert plan.candidate({"memory#": 0, "memory_size#": 1}) == {"memory": "none"}
    assert plan.candidate({"memory#": 1, "memory_size#": 1}) == {"memory": "gru", "memory_size": 16}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: [1, 2]", "Did you mean 'learning_rate'"),
        ("gamma: {low: 0.9, high: 1.5}", "gamma=1.5"),
        ("gamma: {low: 0.9, high: 0.5}", "higher high"),
        ("gamma: {low: 0.9}", "higher high"),
        ("gamma: {min: 0.5, max: 0.9}", "low: 1, high: 9"),
        ("gamma: {low: 0.5, high: 0.9, lg: true}", "Did you mean 'log'"),
        ("gamma: {low: 0, high: 0.9, log: true}", "above 0"),
        ("gamma: {low: 0.5, high: .inf}", "finite"),
        ("n_epochs: {low: 1, high: 10, step: 4}", "whole steps"),
        ("activation: [tanh, swish]", "swish"),
        ("net_arch: [64, 64]", r"\[\[...\]"),
        ("net_arch: []", r"\[\[\]\]"),
        ("net_arch: {layers: 1000, each: [8, 16]}", "0 to 32"),
        ("net_arch: {each: [8, 16]}", "0 to 32"),
        ("encoder: {layers: [1, 2], each: {convv: [8, 16]}}", "Encoder layer"),
        ("encoder: {layers: [1, 2], each: {conv: 8, kernal: [3, 5]}}", "Did you mean 'kernel'"),
        ("env_kwargs: {x: " + "{layers: 32, each: {x: " * 6 + "[1, 2]" + "}}" * 6 + "}", "to 500 values"),
        ("seed: [1, 2]", "same for all"),
        ("tau: {low: 0.01, high: 0.1}", "is for algo=dqn or sac"),
        ("gamma: 0.9", "give a list or a range"),
    ],
)
def test_a_mistake_is_named_before_any_trial(text, message):
    with pytest.raises(InputError, match=message) as caught:
        parsed(text)
    assert str(caught.value).startswith("space.yaml")
    assert "\n" not in str(caught.value)


def test_a_file_as_windows_saves_it_reads_like_a_clean_one(tmp_path):
    text = "\r\nLearning-Rate: {Low: 1E-4, HIGH: 1e-2, Log: True}\r\n\r\nBatch Size: [64, 128]\r\n"
    (tmp_path / "space.yaml").write_bytes(codecs.BOM_UTF8 + text.encode())
    clean = parsed("learning_rate: {low: 0.0001, high: 0.01, log: true}\nbatch_size: [64, 128]")
    assert parse_space(read_space(tmp_path / "space.yaml"), "ppo", "") == clean


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("side", [None, 16, 84])
def test_the_default_spaces_hold_candidates_that_fit(algo, side):
    observations = spaces.Box(0, 255, (side, side, 3), np.uint8) if side else spaces.Box(-1, 1, (4,))
    env = EnvFacts(observations, continuous=algo != "dqn")
    assert env.has_images(Config.parse({"algo": algo})) == bool(side)
    tree = parse_space(default_space(ALGORITHMS[algo], bool(side), env.continuous), algo, "default")
    reasons = [why_unfit({"algo": algo, **candidate}, env) for candidate in draws(tree, 12)]
    assert None in reasons
    assert all("does not fit" in reason for reason in reasons if reason)


def test_an_enormous_encoder_is_refused_without_being_built():
    env = EnvFacts(spaces.Box(0, 255, (480, 640, 3), np.uint8), False)
    assert "limit is 25,000,000" in why_unfit({"encoder": [{"conv": 512}, {"linear": 65_536}]}, env)
