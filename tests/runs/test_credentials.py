"""A credential reaches its env, and no file, page or message."""

import copy
import hashlib
import json
import pickle
import shlex

import gymnasium
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.core.credentials import hidden, holds_credential, revealed, scrubbed
from corral.core.errors import InputError
from corral.core.files import data_folder
from corral.integrations.wandb.tracker import _copy_without_credentials
from corral.nn.tensor_files import read_tensors, write_tensors
from corral.runs.storage.folder import unused_folder
from corral.runs.storage.stored_config import markers_only
from tests.envs import RandomWalk
from tests.runs.test_resume import resume
from tests.runs.test_trust import command
from tests.tasks import Flatten, trainer_for

KEY = "Zq7Hush"
BUILT = []
ENV = f"{__name__}:connected"


def connected(**arguments):
    BUILT.append(arguments)
    if arguments.get("refuses"):
        raise PermissionError(f"{arguments['api_key']} is not valid")
    return RandomWalk()


class Auth(gymnasium.Wrapper):
    stateless = True

    def __init__(self, env, **arguments):
        super().__init__(env)
        BUILT.append(arguments)


class Pretrained(Flatten):
    def __init__(self, space, hf_token):
        super().__init__(space)
        BUILT.append({"hf_token": hf_token})


@pytest.fixture(autouse=True)
def nothing_seen(monkeypatch):
    BUILT.clear()
    monkeypatch.setattr("corral.core.credentials._known", set())


def files_with(text, *folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in paths if text.encode() in path.read_bytes())


@pytest.mark.parametrize(
    "arguments",
    [
        *({name: KEY} for name in ["api_key", "apiKey", "APIKEY", "X-Api-Key", "OPENAI_API_KEY_2"]),
        *({name: KEY} for name in ["dbPassword", "passwd", "key", "pwd", "license_key", "my_key"]),
        *({name: KEY} for name in ["token", "hf_token", "authToken", "client_secret", "secret"]),
        {"pin": 48151623},
        {"password": 48151623},
        {"auth": ("me", KEY)},
        {"api_keys": [KEY, "other"]},
        {"servers": [{"host": "a", "login": {"password": KEY}}]},
        {"headers": {"Authorization": f"Basic {KEY}", "Accept": "json"}},
        {"headers": [("Cookie", f"id={KEY}")]},
        {"headers": [f"Authorization: Token {KEY}"]},
        {"url": f"https://me:{KEY}@example.com/x"},
        {"url": f"redis://:p@/{KEY}@example.com:6379"},
        {"url": f"https://{KEY}@example.com"},
        {"url": f"wss://example.com/?a=1&access_token={KEY}&b=2"},
        {"hosts": {f"me:{KEY}@example.com": 1}},
        {"database": f"Server=a;Pwd={KEY};Timeout=3"},
        {"flags": f"--port {{port}} --token={KEY}"},
        {"flags": f"-password 'a {KEY}' --fast"},
        {"flags": ["--api-key", KEY, "--fast"]},
        {"flags": "--fast --pin=48151623"},
        {"options": json.dumps({"secret": KEY})},
        {"anything": f"ghp_{KEY * 4}"},
        {"tls_key": f"-----BEGIN PRIVATE KEY-----\n{KEY}\n-----END PRIVATE KEY-----"},
    ],
    ids=str,
)
def test_a_credential_is_found_in_any_form(arguments):
    stored = hidden(arguments)
    for text in (json.dumps(stored), yaml.safe_dump(markers_only(stored)), str(pickle.dumps(stored))):
        assert KEY not in text
        assert "48151623" not in text
    assert revealed(copy.deepcopy(stored)) == arguments
    assert hidden(markers_only(stored)) == stored


ORDINARY = """
max_tokens=5000 key_reward=1.0 n_keys=3 keyboard=qwerty monkey=Bob keys=[W,A] key=image obs_key=RGB key=3 pin=13
pin_memory=true pad_token=PAD eos_token=50256 token=2 tokenizer=GPT2 tls_key=client.pem api_key=null
api_key_file=/run/key password_length=128 use_auth=yes secret_room=north author=Me passes=300 bypass=A1 cookies=500
rng_key=1234 url=http://host:80/a@b image=game:1@sha256:ab flags=--max-tokens=500 spin=1000
"""


@pytest.mark.parametrize("pair", ORDINARY.split())
def test_an_ordinary_argument_is_none(pair):
    name, _, value = pair.partition("=")
    assert not holds_credential({name: yaml.safe_load(value)})


@given(st.recursive(st.text() | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_hiding_loses_nothing_in_this_process(value):
    arguments = {"data": value, "password": [value, KEY]}
    assert revealed(hidden(arguments)) == arguments
    assert KEY not in json.dumps(hidden(arguments))


def test_a_message_keeps_all_but_the_credential():
    assert scrubbed("Setting x={'apiKey': 'a b', 'n': 3}.") == "Setting x={'apiKey': '***', 'n': 3}."
    assert scrubbed("'rpc://me:pw1@host:1' is wrong") == "'rpc://me:***@host:1' is wrong"
    assert scrubbed("Add --env-arg api_key=... to it.") == "Add --env-arg api_key=... to it."
    hidden({"password": "other", "api_key": "ABC"})
    assert scrubbed("No other login takes 'other', ABC or ABCD.") == "No other login takes '***', *** or ABCD."


def test_a_run_stores_none_and_takes_each_again_in_one_step(tmp_path, capsys, caplog):
    arguments = {"api_key": KEY, "level": "cave", "headers": {"Authorization": f"{KEY}-h", "Accept": "json"}}
    settings = {"env_kwargs": arguments, "wrappers": [{Auth: {"token": f"{KEY}-w", "scale": 2}}], "eval_every": 64}
    settings |= {"eval_env_kwargs": {"api_key": f"{KEY}-e"}, "wandb_kwargs": {"config": {"password": KEY}}}
    with trainer_for(ENV, out=(run := tmp_path / "run"), verbose=True, eval_episodes=1, **settings) as trainer:
        trainer.learn(64)
        corral.evaluate(trainer.policy, episodes=1)
    expected = {json.dumps(one, sort_keys=True) for one in BUILT}
    assert len(expected) == 3

    with pytest.raises(InputError, match="Credentials are not stored") as refusal:
        command("resume", run)
    flags = str(refusal.value).partition(" Add ")[2].partition(" to the command")[0]
    names = {"api_key": "", "Authorization": "-h", "token": "-w", "eval_env_kwargs.api_key": "-e"}
    assert set(shlex.split(flags)) == {"--env-arg", *(f"{name}=..." for name in names)}
    again = [f"--env-arg={name}={KEY}{ending}" for name, ending in names.items()]
    for words in (["resume", run], ["train", "--config", run, "--out", tmp_path / "repeat"]):
        BUILT.clear()
        command(*words, "--steps", 128, *again)
        assert {json.dumps(one, sort_keys=True) for one in BUILT} == expected
    assert "changed" not in caplog.text
    assert "fresh episodes" not in caplog.text
    assert not list(run.glob("best-at*"))

    with pytest.raises(InputError, match="--env-arg api_key="):
        command("eval", run)
    BUILT.clear()
    command("eval", run, "--episodes", 1, *again[:3])
    assert BUILT[0] == arguments
    assert files_with(KEY, tmp_path, data_folder()) == []
    assert KEY not in capsys.readouterr().out


def test_from_python_credentials_alone_keep_the_other_arguments(tmp_path):
    trainer_for(ENV, out=tmp_path, env_kwargs={"level": 2, "login": {"user": "me", "pin": 4815}}).close()
    resume(tmp_path, env_kwargs={"login": {"pin": 1623}}).close()
    assert BUILT[-1] == {"level": 2, "login": {"user": "me", "pin": 1623}}
    command("resume", tmp_path, "--env-arg", "pin=4200", "--env-arg", "speed=3")
    assert BUILT[-1] == {"level": 2, "login": {"user": "me", "pin": 4200}, "speed": 3}
    resume(tmp_path, env_kwargs={"level": 5}).close()
    assert BUILT[-1] == {"level": 5}


def test_adding_an_argument_does_not_vouch_for_the_stored_ones(tmp_path, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Api-v0", gymnasium.envs.registration.EnvSpec("Api-v0", connected))
    for name, extra in (("plain", {}), ("hosted", {"host": "theirs"})):
        trainer_for("Api-v0", out=tmp_path / name, env_kwargs={"api_key": KEY, **extra}).close()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone else"))
    command("resume", tmp_path / "plain", "--env-arg", "api_key=mine")
    with pytest.raises(InputError, match=r"host=theirs.*--trust"):
        command("resume", tmp_path / "hosted", "--env-arg", "api_key=mine", "--env-arg", "speed=3")


def test_the_digest_does_not_depend_on_the_credential(tmp_path, monkeypatch):
    for key in ("first", "second"):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / key))
        trainer_for(ENV, out=tmp_path / f"run-{key}", env_kwargs={"api_key": f"{KEY}{key}"}).close()
    first, second = ([path.name for path in (tmp_path / key).glob("corral/trusted/*")] for key in ("first", "second"))
    assert first == second != []


def test_an_encoder_gets_its_credential_from_the_environment(tmp_path, monkeypatch):
    with trainer_for("CartPole-v1", out=tmp_path, encoder=Pretrained, encoder_kwargs={"hf_token": KEY}) as trainer:
        trainer.learn(64)
    command("resume", tmp_path, "--env-arg", f"hf_token={KEY}")
    assert files_with(KEY, tmp_path) == []
    with pytest.raises(InputError, match="CORRAL_ENCODER_HF_TOKEN"):
        corral.load(tmp_path)
    monkeypatch.setenv("CORRAL_ENCODER_HF_TOKEN", "another-one")
    corral.load(tmp_path)
    assert BUILT[-1] == {"hf_token": "another-one"}


@pytest.mark.parametrize(
    "words",
    [
        [ENV, "--env-arg", f"api_key={KEY}-1", "--env-arg", "refuses=true"],
        [ENV, "--env-arg", f"api_key:{KEY}-2"],
        [ENV, "--set", f"env_kwargs=[{{password: {KEY}-3}}]"],
        [f"rpc://me:{KEY}-4@127.0.0.1:1"],
    ],
)
def test_no_error_shows_one(words, tmp_path):
    with pytest.raises(corral.CorralError, match=r"\*\*\*") as error:
        command("train", *words, "--out", tmp_path)
    assert KEY not in str(error.value)


def as_the_first_release_stored_it(run):
    marker = "<not saved: credential>"
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(marker, KEY))
    for path in run.rglob("*.safetensors"):
        kind = "checkpoint" if path.parent.name == "checkpoints" else "policy"
        header, arrays = read_tensors(path, kind, 9)
        write_tensors(path, kind, 1, json.loads(json.dumps(header).replace(marker, KEY)), arrays)
    text = json.dumps([ENV, {"api_key": KEY}, None, {}, [], "auto", {}])
    (data_folder() / "trusted" / hashlib.sha256(text.encode()).hexdigest()).touch()


def test_a_run_that_holds_one_opens_and_does_not_spread_it(tmp_path, caplog):
    run, new = tmp_path / "run", tmp_path / "new"
    with trainer_for(ENV, out=run, env_kwargs={"api_key": KEY}, eval_every=64, eval_episodes=1) as trainer:
        trainer.learn(64)
    as_the_first_release_stored_it(run)
    new.mkdir()
    BUILT.clear()
    corral.evaluate(policy := corral.load(run), episodes=1)
    corral.runs.storage.policy_file.write_policy(new / "copy.safetensors", policy)
    assert corral.load(_copy_without_credentials(run / "best.safetensors", new)).steps == 64
    command("report", run, "--out", new / "report.html")
    command("train", "--config", run, "--steps", 64, "--out", new / "repeat")
    assert files_with(KEY, new) == []
    with resume(run, eval_every=0) as trainer:
        trainer.learn(64)
    assert all(arguments["api_key"] == KEY for arguments in BUILT)
    assert set(files_with(KEY, run)) <= {"best.safetensors", *(f"step-{steps:012}.safetensors" for steps in (0, 64))}
    assert "changed" not in caplog.text


@pytest.mark.parametrize("env", [f"rpc://me:{KEY}@host", f"exec:game --password={KEY}"])
def test_the_default_folder_is_not_named_after_a_credential(tmp_path, env):
    with unused_folder(env, tmp_path) as folder:
        assert KEY not in folder.name
