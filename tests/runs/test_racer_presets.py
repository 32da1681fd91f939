"""The racer trains at 20 Hz and is evaluated at 60 Hz, unless the policy could tell."""

import pytest

import corral
from corral.runs.config import Config
from corral.runs.preset_arguments import with_env_kwargs

RACER = "corral/Racer-v0"
SMALL = {"n_envs": 2, "n_steps": 8, "batch_size": 16, "net_arch": [16], "eval_episodes": 1, "verbose": False}


def repeats(config):
    """In training, and in evaluation."""
    return tuple((config.env_kwargs | own).get("action_repeat", 1) for own in ({}, config.eval_env_kwargs))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (3, 1)),
        ({"env_kwargs": {"action_delay": 2}}, (3, 1)),
        ({"env_kwargs": {"action_repeat": 3}}, (3, 3)),
        ({"env_kwargs": {"action_repeat": 2}}, (2, 2)),
        ({"eval_env": "shared"}, (3, 3)),
        ({"memory": "gru"}, (1, 1)),
        ({"frame_stack": 2}, (1, 1)),
        ({"wrappers": [{"gymnasium.wrappers.FrameStackObservation": {"stack_size": 2}}]}, (1, 1)),
        ({"preset": False}, (1, 1)),
    ],
)
def test_the_rates_of_a_new_run(settings, expected, caplog):
    assert repeats(with_env_kwargs(Config.parse({"env": RACER, **settings}))) == expected
    assert not caplog.text


def test_a_memory_that_comes_with_init_from_keeps_one_rate(tmp_path):
    with corral.Trainer(RACER, memory="gru", **SMALL) as parent:
        file = parent.save(tmp_path / "parent.safetensors")
    with corral.Trainer(RACER, init_from=str(file), **SMALL) as trainer:
        assert (trainer.config.memory, repeats(trainer.config)) == ("gru", (1, 1))


@pytest.mark.parametrize(("evaluated", "expected"), [(1, (3, 3)), (2, (3, 2))])
def test_a_memory_on_top_of_another_runs_config_keeps_one_rate_unless_the_user_chose(evaluated, expected):
    stored = with_env_kwargs(Config.parse({"env": RACER})).given()
    stored["eval_env_kwargs"]["action_repeat"] = evaluated
    assert repeats(with_env_kwargs(Config.parse(stored | {"memory": "gru"}))) == expected


@pytest.mark.parametrize("name", ["env_kwargs", "eval_env_kwargs"])
def test_a_resume_with_new_arguments_keeps_those_of_the_preset(name, tmp_path):
    with corral.Trainer(RACER, out=tmp_path, **{name: {"action_delay": 1}}, **SMALL) as first:
        first.save()
    with corral.Trainer.resume(tmp_path, verbose=False, **{name: {"randomization": 0.1}}) as trainer:
        expected = {key: value for key, value in getattr(first.config, name).items() if key != "action_delay"}
        assert getattr(trainer.config, name) == expected | {"randomization": 0.1}
        assert repeats(trainer.config) == (3, 1)


def test_the_plan_shows_both_rates():
    with corral.Trainer(RACER, **SMALL) as trainer:
        lines = {line.split()[0]: line for line in trainer.plan.splitlines()}
    assert "action_repeat=3" in lines["training:"]
    assert "action_repeat=1" in lines["evaluation:"]
