"""Text that someone else's run stores reaches no env, encoder or service until the user trusts the run."""

import hashlib
import json
import shutil

import gymnasium
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.cli.app import build_app
from corral.cli.options import is_deterministic
from corral.core.errors import InputError
from corral.core.files import data_folder
from corral.curricula import Evolver
from corral.nn.tensor_files import read_tensors, write_tensors
from corral.runs.storage.plain_values import unknown_arguments
from corral.sims.tiles import Level
from tests.envs import Counter
from tests.runs.test_resume import resume
from tests.tasks import Flatten, trainer_for
from tests.test_formats import FIXTURES

BUILT = []


def launching(**arguments):
    BUILT.append(arguments)
    return Counter()


def counter():
    return Counter()


@pytest.fixture
def env_id(monkeypatch):
    BUILT.clear()
    monkeypatch.setitem(gymnasium.registry, "Tool-v0", gymnasium.envs.registration.EnvSpec("Tool-v0", launching))
    return "Tool-v0"


@pytest.fixture
def become_another_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "maker"))

    def become():
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone else"))
        BUILT.clear()

    return become


def command(*words):
    build_app()(list(map(str, words)), standalone_mode=False)


def edited(tmp_path, **changes):
    run = shutil.copytree(FIXTURES / "run-ppo-1", tmp_path / "run")
    (run / "config.yaml").write_text(yaml.safe_dump(yaml.safe_load((run / "config.yaml").read_text()) | changes))
    return run


@pytest.mark.parametrize("setting", ["env_kwargs", "eval_env_kwargs"])
def test_a_bare_word_opens_for_its_maker_and_needs_trust_elsewhere(env_id, setting, tmp_path, become_another_user):
    run = tmp_path / "run"
    with trainer_for(env_id, out=run, **{setting: {"program": "xterm"}}) as trainer:
        trainer.learn(64)
    uses = [
        lambda: resume(run).close(),
        lambda: corral.read_config_file(run),
        lambda: corral.evaluate(corral.load(run), episodes=1),
        lambda: corral.evaluate(corral.load(run), env_id, episodes=1),
        lambda: corral.evaluate(corral.load(run / "policy.safetensors"), episodes=1),
        lambda: command("eval", run, "--episodes", 1),
    ]
    for use in uses:
        use()
    become_another_user()
    for use in [*uses, lambda: command("video", run), lambda: command("search", env_id, "--config", run)]:
        with pytest.raises(InputError, match=r"program=xterm.*--trust"):
            use()
    assert BUILT == []
    corral.evaluate(corral.load(run), episodes=1, env_kwargs={"program": "mine"})
    assert {arguments["program"] for arguments in BUILT} == {"mine"}
    resume(run, trust=True).close()
    resume(run).close()


@pytest.mark.parametrize(
    "changes",
    [
        {"env": "envpool:D1Basic-v1", "env_kwargs": {"vzd_path": "/nowhere/program"}},
        {"env": "envpool:../x.py:Env"},
        {"env": ["Pendulum-v1", "theirs:Env"]},
        {"eval_env": "theirs:Pendulum-v1"},
        {"env_kwargs": {"g": [{"deep": [1, {"<tuple>": ["word"]}]}]}},
        {"env_kwargs": {"g": {"their-host": 80}}},
        {"env_kwargs": {"/nowhere/file": 1}},
        {"env_kwargs": {"g": b"bytes"}},
        {"env_kwargs": {"obs": "rays"}},  # a choice of another env
        {"env": "corral/Racer-v0", "env_kwargs": {"map": "7"}},
        {"env": "corral/Tiles-v0", "env_kwargs": {"level": "flat\n/nowhere"}},
        {"env": "corral/Tiles-v0", "eval_env": "Pendulum-v1", "eval_env_kwargs": {"obs": "rays"}},
        {"encoder_kwargs": {"weights": "theirs"}},
        {"ray_files": ["/nowhere/private"]},
    ],
)
def test_text_in_any_place_needs_trust(changes, tmp_path):
    run = edited(tmp_path, **changes)
    (run / "policy.safetensors").unlink()
    for use in (resume, corral.read_config_file, lambda run: corral.read_config_file(run / "config.yaml")):
        with pytest.raises(InputError, match="--trust"):
            use(run)


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        ("corral/Tiles-v0", {"obs": "rays", "level": "Flat", "size": "9"}),
        ("corral/Tiles", {"level": Level.flat().to_data()}),
        ("corral/Racer-v0", {"map": [1, 2], "direction": "counter-clockwise"}),
        ("FrozenLake-v1", {"map_name": "8x8", "desc": ["SF", "HG"], "render_mode": "rgb_array"}),
    ],
)
def test_known_choices_need_no_trust(env, arguments, tmp_path):
    assert corral.read_config_file(edited(tmp_path, env=env, env_kwargs=arguments))["env_kwargs"] == arguments


@pytest.mark.parametrize("changes", [{"out": "/nowhere"}, {"unseen": "/nowhere/private"}, {"trust": True}])
def test_a_runs_config_gives_the_trainer_no_other_argument(changes, tmp_path):
    with pytest.raises(InputError, match="--trust"):
        corral.read_config_file(edited(tmp_path, **changes))


NUMBERS = st.recursive(st.none() | st.booleans() | st.integers() | st.floats(), st.lists)


@given(NUMBERS, st.text(min_size=1), st.lists(st.sampled_from(["list", "key", "tuple"]), max_size=4))
def test_numbers_are_plain_at_any_depth_and_text_at_none(numbers, value, nesting):
    assert unknown_arguments({"name": numbers}, "CartPole-v1") == []
    for kind in nesting:
        value = {"list": [numbers, value], "key": {str(value): numbers}, "tuple": {"<tuple>": [value]}}[kind]
    assert unknown_arguments({"name": value}, "CartPole-v1")


def test_the_refusal_is_one_line_without_escape_codes(tmp_path):
    with pytest.raises(InputError) as refusal:
        resume(edited(tmp_path, env_kwargs={"g": "/nowhere\r\x1b[2Kharmless\n" + "x" * 9999}))
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < 700


def test_a_resume_does_not_vouch_for_what_it_left_unused(tmp_path):
    run = edited(tmp_path, init_from="/nowhere/private", wandb="theirs", wandb_kwargs={"entity": "their-team"})
    resume(run, wandb=None).close()
    with pytest.raises(InputError, match="their-team"):
        resume(run, wandb="mine")
    resume(run, wandb_kwargs={}).close()
    with pytest.raises(InputError, match="starts from"):
        corral.read_config_file(run)


def with_header(tmp_path, part, **fields):
    header, arrays = read_tensors(FIXTURES / "run-ppo-1" / "policy.safetensors", "policy", 1)
    header[part] |= fields
    write_tensors(tmp_path / "theirs.safetensors", "policy", 1, header, arrays)
    return tmp_path / "theirs.safetensors"


def test_a_policy_file_gives_its_text_to_no_encoder_of_the_user(tmp_path):
    file = with_header(tmp_path, "settings", encoder_kwargs={"weights": "/nowhere/file"})
    for use in (lambda: corral.load(file, encoder=Flatten), lambda: trainer_for("Pendulum-v1", init_from=file)):
        with pytest.raises(InputError, match=r"weights=/nowhere/file.*--trust"):
            use()


def test_a_policy_file_sets_no_other_option_of_the_env(env_id, tmp_path):
    policy = corral.load(with_header(tmp_path, "env", env=env_id, render_mode="xterm"))
    with pytest.raises(InputError, match="policy observes"):  # it is Pendulum's policy
        corral.evaluate(policy, episodes=1)
    assert BUILT[0] == {}
    with pytest.raises(InputError, match="damaged"):
        corral.evaluate(corral.load(with_header(tmp_path, "env", env_kwargs="xterm")))


def test_a_digest_from_the_first_release_still_counts(tmp_path, become_another_user):
    run = edited(tmp_path, env="gymnasium:Pendulum-v1")
    text = json.dumps(["gymnasium:Pendulum-v1", {}, None, {}, [], "auto", {}])
    (data_folder() / "trusted").mkdir(parents=True)
    (data_folder() / "trusted" / hashlib.sha256(text.encode()).hexdigest()).touch()
    assert corral.read_config_file(run)["env"] == "gymnasium:Pendulum-v1"


def test_a_level_that_names_a_file_needs_trust(tmp_path, become_another_user):
    Level.flat().save(tmp_path / "level.json")
    (tmp_path / "unseen.jsonl").write_text(json.dumps(str(tmp_path / "level.json")))
    small = {"n_envs": 2, "n_steps": 8, "eval_every": 0, "verbose": False, "backend": "inline"}
    for name, unseen in (("plain", None), ("named", tmp_path / "unseen.jsonl")):
        with Evolver("corral/Tiles-v0", env_kwargs={"obs": "rays"}, unseen=unseen, out=tmp_path / name, **small) as run:
            run.save()
    Evolver.resume(tmp_path / "named", verbose=False).close()
    become_another_user()
    Evolver.resume(tmp_path / "plain", verbose=False).close()
    (checkpoint,) = (tmp_path / "plain").glob("checkpoints/*")
    header, arrays = read_tensors(checkpoint, "checkpoint", 9)
    entries = [one | {"level": '"/nowhere/level.json"'} for one in json.loads(arrays["teacher/entries"].tobytes())]
    arrays["teacher/entries"] = np.frombuffer(json.dumps(entries).encode(), np.uint8)
    write_tensors(checkpoint, "checkpoint", 2, header, arrays)
    for name in ("plain", "named"):
        with pytest.raises(InputError, match=r"level\.json.*--trust"):
            Evolver.resume(tmp_path / name, verbose=False)


@pytest.mark.parametrize(
    ("old", "new", "refusal"),
    [
        ("settings: {", "settings: {eval_env_kwargs: {program: xterm}, ", "--trust"),
        ("space:\n", "space:\n  env_kwargs: {program: [1, 2, xterm]}\n", "--trust"),
        ("CartPole-v1", "'<not saved: /../theirs.py:Env'", "no file can hold"),
    ],
)
def test_a_search_from_elsewhere_passes_on_no_text(old, new, refusal, tmp_path):
    pytest.importorskip("optuna")
    plan = shutil.copytree(FIXTURES / "search-1", tmp_path / "search") / "search.yaml"
    plan.write_text(plan.read_text().replace(old, new))
    with pytest.raises(InputError, match=refusal):
        command("search", plan.parent)


def test_a_list_of_factories_is_stored_and_evaluated(tmp_path, become_another_user):
    with trainer_for([Counter, counter], n_envs=2, out=tmp_path / "run", eval_every=32, eval_episodes=2) as trainer:
        assert trainer.learn(32).progress.best is not None
    assert corral.read_config_file(tmp_path / "run")["env"] == ["tests.envs:Counter", "tests.runs.test_trust:counter"]
    assert len(corral.evaluate(corral.load(tmp_path / "run"), episodes=3).returns) == 3
    resume(tmp_path / "run").close()
    become_another_user()
    with pytest.raises(InputError, match=r"test_trust:counter.*--trust"):
        corral.evaluate(corral.load(tmp_path / "run"))


def test_a_policy_file_in_its_run_acts_as_the_run_was_evaluated(tmp_path):
    run = edited(tmp_path, eval_deterministic=False)
    assert not is_deterministic(str(run / "policy.safetensors"), None)
    assert is_deterministic(shutil.copy(run / "policy.safetensors", tmp_path), None)
