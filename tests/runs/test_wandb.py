import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import corral
from corral.core.errors import InputError, MissingExtraError
from corral.integrations.wandb import client_process as wandb_link
from corral.runs.storage.logs import STEPS, read_progress
from tests.runs.test_credentials import KEY, files_with
from tests.runs.test_metric_names import Odd
from tests.runs.test_video import QUICK, Lamp
from tests.tasks import trainer_for

Record = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No account, no network, and none of the developer's own W&B settings."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
    for name in ("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.chdir(tmp_path)


def read_records(path):
    """The client's transaction log: a 7-byte header, then LevelDB's blocks of framed fragments."""
    data, position, pieces, records = path.read_bytes(), 7, b"", {}
    while position + 7 <= len(data):
        if -position % 32768 < 7 and position % 32768:
            position += -position % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            record, pieces = Record.FromString(pieces), b""
            name = record.WhichOneof("record_type")
            records.setdefault(name, []).append(getattr(record, name))
    return records


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def logs_in(folder):
    return [read_records(path) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]


def test_a_run_and_its_resume_as_the_real_client_wrote_them(tmp_path, monkeypatch, caplog):
    run, extras = tmp_path / "run", {"tags": ["a"], "config": {"car": 7}, "mode": "online"}
    settings = {"wandb": "demo", "wandb_kwargs": extras, "video_every": 32, "video_length": 2, "log_every": 1}
    with corral.Trainer(Lamp, out=run, n_envs=2, gamma=0.9, **settings, **QUICK) as trainer:
        trainer.learn(16).learn(32)
    (first,) = logs_in(run)
    started = first["run"][0]
    assert (started.project, started.display_name, started.tags) == ("demo", "run", ["a"])
    assert values(started.config.update).items() >= {"gamma": 0.9, "car": 7}.items()
    assert any(metric.glob_name == "*" and metric.step_metric == STEPS for metric in first["metric"])
    assert first["exit"][0].exit_code == 0
    assert "wandb sync" in caplog.text

    rows = [values(history.item) for history in first["history"]]
    logged = [row for row in rows if "time/fps" in row]
    for sent, kept in zip(logged, read_progress(run / "progress.csv"), strict=True):
        assert {name: sent[name] for name in kept} == pytest.approx(kept)
    assert [any(name.startswith("gradients/") for name in row) for row in logged] == [True, False, False]
    assert sum(logged[0]["gradients/value.weight.values"]) == trainer.policy.network.value.weight.numel()
    assert logged[0]["gradients/value.weight.bins"][0] != -0.5  # which all zeros would give
    (clip,) = (row for row in rows if "video.path" in row)
    (copy,) = run.glob(f"wandb/offline-run-*/files/{clip['video.path']}")
    assert clip[STEPS] == 32
    assert copy.read_bytes() == (run / "videos" / "step-0000000032.mp4").read_bytes()
    (entry,) = first["artifact"][0].manifest.contents
    assert (entry.path, corral.load(entry.local_path).steps) == ("policy.safetensors", 48)

    # Back to step 16, from inside a folder whose own W&B settings must count for nothing.
    max((run / "checkpoints").iterdir()).unlink()
    (run / "wandb" / "settings").write_text("[default]\nentity = stranger\n")
    monkeypatch.chdir(run)
    with corral.Trainer.resume(".", Lamp, verbose=False, video_every=0) as trainer:
        trainer.learn(48)
    _, second = logs_in(run)
    assert (second["run"][0].run_id, second["run"][0].entity) == (started.run_id, "")
    assert [values(history.item)[STEPS] for history in second["history"]] == [32, 48, 64]
    assert [row[STEPS] for row in read_progress(run / "progress.csv")] == [16, 32, 48, 64]


def test_a_script_that_never_closes_its_trainer_still_finishes_the_run(tmp_path):
    settings = {"out": "run", "wandb": "demo", "n_envs": 2, **QUICK}
    script = f"import corral; corral.Trainer('CartPole-v1', **{settings}).learn(16)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
    (log,) = logs_in(tmp_path / "run")
    assert (len(log["history"]), len(log["artifact"]), log["exit"][0].exit_code) == (1, 1, 0)


def test_a_real_failure_is_one_notice(caplog):
    with corral.Trainer(Lamp, n_envs=2, wandb="no/such:name?", **QUICK) as trainer:
        assert trainer.learn(48).steps == 48
    (message,) = caplog.messages
    assert "logging has stopped" in message
    assert "Invalid project name" in message


@pytest.mark.parametrize(
    ("client", "waiting", "reason"),
    [
        ("import time; time.sleep(600)", 1000, "did not finish"),
        ("import time; time.sleep(600)", 0, "takes no more data"),
        ("import os; os._exit(3)", 1000, "status 3"),
    ],
)
def test_a_client_that_hangs_or_dies_stops_nothing(tmp_path, monkeypatch, caplog, client, waiting, reason):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(wandb_link, "SECONDS_TO_FINISH", 0.2 if "sleep" in client else 60)
    monkeypatch.setattr(wandb_link, "MAX_WAITING", waiting)
    before = psutil.Process().children()
    with corral.Trainer(Lamp, out="run", n_envs=2, wandb="demo", **QUICK) as trainer:
        assert trainer.learn(48).steps == 48
    (message,) = caplog.messages
    assert reason in message
    assert psutil.Process().children() == before


def test_a_frozen_client_never_blocks_the_sender(tmp_path, monkeypatch, caplog):
    (tmp_path / "wandb.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(wandb_link, "MAX_WAITING", 300)
    link = wandb_link.ClientProcess(tmp_path)
    for _ in range(1000):  # far more than a pipe holds
        link.send("row", "x" * 1000)
        time.sleep(0)
    assert not link.is_up
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"settings": {"base_url": "http://127.0.0.1:9"}}, "not 'settings'"),
        ({"config": "secrets.yaml"}, "config must be a mapping"),
        ({"dir": "elsewhere"}, "not 'dir'"),
        ({"entitty": "me"}, "Did you mean 'entity'"),
        ({"tags": "one"}, "tags must be a list"),
        ({"mode": "shared"}, "mode must be"),
    ],
)
def test_stored_arguments_cannot_name_a_server_or_a_file(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        corral.Trainer(Lamp, out="run", wandb="demo", wandb_kwargs=arguments, **QUICK)
    assert not (tmp_path / "run").exists()


def test_a_missing_extra_is_one_line_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(MissingExtraError, match=r"pip install .*\[wandb\]"):
        corral.Trainer(Lamp, wandb="demo", **QUICK)


def test_no_credential_and_no_control_character_is_sent(tmp_path):
    arguments = {"env_kwargs": {"api_key": KEY}, "wandb_kwargs": {"config": {"password": KEY}}}
    with trainer_for(lambda api_key: Odd(), out=tmp_path / "run", wandb="lamps", **arguments) as trainer:
        trainer.learn(64)
    (log,) = logs_in(tmp_path / "run")
    assert values(log["history"][0].item)[r"rollout/a\rb"] == 0
    assert log["artifact"]
    assert files_with(KEY, tmp_path) == []
