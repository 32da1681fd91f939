import numpy as np
import pytest

import corral
from corral.core.errors import InputError
from corral.nn.weights import to_arrays
from corral.runs.storage.stored_config import to_yaml
from corral.training.config_files import read_config_file
from tests.runs.test_trust import command


def read(tmp_path, text, *arguments):
    (tmp_path / "settings.yaml").write_text(text)
    return read_config_file(tmp_path / "settings.yaml", *arguments)


def test_a_runs_own_config_repeats_it_bit_for_bit(tmp_path):
    options = {"n_envs": 2, "n_steps": 64, "seed": 3, "eval_every": 0, "env_kwargs": {"g": 9.0}}
    with corral.Trainer("Pendulum-v1", out=tmp_path / "first", verbose=False, **options) as trainer:
        trainer.learn(512)
    command("train", "--config", tmp_path / "first/config.yaml", "--out", tmp_path / "second")
    first, second = (to_arrays(corral.load(tmp_path / name)) for name in ("first", "second"))
    assert all(np.array_equal(first[name], second[name]) for name in first)
    assert read_config_file(tmp_path / "second") == read_config_file(tmp_path / "first/config.yaml")


def test_the_algorithm_flag_names_a_zoo_files_algorithm_or_replaces_a_stored_one(tmp_path):
    (tmp_path / "zoo.yml").write_text("Pendulum-v1: {n_timesteps: 8, policy: MlpPolicy, buffer_size: 100}")
    small = "--set", "kernels=false", "--set", "eval_every=0", "--set", "backend=inline"
    command("train", "Pendulum-v1", "--config", tmp_path / "zoo.yml", "--algo", "ddpg", "--out", tmp_path / "a", *small)
    assert read_config_file(tmp_path / "a")["ddpg"]
    assert read(tmp_path, "algo: sac", None, "td3") == {"algo": "td3"}


def test_stored_text_stays_text(tmp_path):
    arguments = {"a": "1e3", "b": "on", "c": "1:30", "1e3": "08", "d": 1e-5, "e": "Zoë\r\n"}
    assert read(tmp_path, to_yaml({"env_kwargs": arguments}))["env_kwargs"] == arguments


def test_names_of_settings_may_be_spelled_loosely_and_those_of_arguments_stay(tmp_path):
    found = read(tmp_path, "Learning-Rate: 1e-3\nN_ENVS: 2\nenv kwargs: {Policy: A}")
    assert found == {"learning_rate": 0.001, "n_envs": 2, "env_kwargs": {"Policy": "A"}}


def test_the_command_lines_env_wins(tmp_path):
    assert read(tmp_path, "env: Acrobot-v1", "CartPole-v1") == {"env": "CartPole-v1"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "should hold settings"),
        ("- gamma", "should hold settings"),
        ("gamma: 0.9\nGamma: 0.8", "gives gamma twice"),
        ("config_version: 99", "config format 99"),
        ("env: '<not saved: function>'", "no file can hold"),
    ],
)
def test_refusals_name_their_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_the_config_of_an_evolved_run_says_that_it_lacks_the_curriculum(tmp_path, caplog):
    options = {"ranges": {"g": [8.0, 9.0]}, "n_envs": 2, "n_steps": 8, "eval_every": 0, "backend": "inline"}
    with corral.curricula.Evolver("Pendulum-v1", out=tmp_path, verbose=False, **options) as trainer:
        trainer.learn(1)
    assert "ranges" not in read_config_file(tmp_path / "config.yaml")
    assert "lacks that run's curriculum" in caplog.text
