"""`exec:`: real processes."""

import os
import shutil
import subprocess
import sys

import pytest

import corral
from corral.core.errors import InputError, SimulatorError
from corral.runs.storage.stored_config import env_as_data
from corral.runs.storage.trust import check_trusted, remember
from corral.sims.tiles import Level
from tests.conftest import REPOSITORY
from tests.integrations.rpc.conftest import eventually, running
from tests.systems import IS_WINDOWS, KILLED, kill, posix_only

PROFILE = {"profile": "unity-tiles"}


def games(tag):
    return [process for process in running(tag) if "--Port" in process.cmdline()]


def test_each_env_has_a_game_and_a_killed_one_returns_with_its_level(game, tmp_path):
    kwargs, level = {**PROFILE, "time_scale": 4, "log_dir": tmp_path / "logs"}, Level.generate(1)
    with corral.make(f"exec:{game}", 2, env_kwargs=kwargs, max_restarts=1) as envs:
        envs.call("load_level", level)
        envs.reset()
        victim, _ = games(tmp_path)
        kill(victim.pid)
        _, _, _, truncated, info = envs.step([0, 0])
        assert sorted(truncated) == [False, True]
        assert list(info["valid"]) == list(~truncated)
        assert (envs.restarts, len(games(tmp_path)), envs.get_attr("level")) == (1, 2, (level, level))
        kill(games(tmp_path)[0].pid)
        with pytest.raises(SimulatorError, match=rf"first cause.*{KILLED} during Step. Its log, "):
            envs.step([0, 0])
    assert eventually(lambda: not running(tmp_path))
    logs = [log.read_text() for log in (tmp_path / "logs").iterdir()]
    assert logs == ["Started with --TimeScale 4 -force-gfx-direct -noaudio\n"] * 3


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_no_game_outlives_a_killed_trainer(game, tmp_path, backend):
    opening = f"corral.make({f'exec:{game}'!r}, backend={backend!r}, env_kwargs={PROFILE})"
    script = f"import corral; envs = {opening}; print(); input()"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        assert len(running(tmp_path)) == 2  # with its crash handler
        trainer.kill()
    assert eventually(lambda: not running(tmp_path))


@pytest.mark.skipif(not shutil.which("setsid"), reason="setsid gives the game a group of its own")
def test_a_game_with_a_group_of_its_own_does_not_outlive_a_killed_trainer(game, tmp_path):
    game.write_text(game.read_text().replace("exec ", "exec setsid "))
    test_no_game_outlives_a_killed_trainer(game, tmp_path, "inline")


@posix_only
@pytest.mark.parametrize(
    ("script", "kwargs", "message"),
    [
        ("echo no display; exit 3", {}, "exited with status 3 before it took a connection.*ends: 'no display'"),
        ("trap '' TERM; sleep 60; :", {"connect_timeout": 0.3}, r"took no connection within 0.3 s \(connect_timeout\)"),
    ],
)
def test_a_game_that_does_not_start_is_explained_and_ended(game, script, kwargs, message):
    game.write_text(f"#!/bin/sh\n{script}\n")
    with pytest.raises(SimulatorError, match=message):
        corral.make(f"exec:{game}", env_kwargs=kwargs)
    assert eventually(lambda: not running(game))


def test_mistakes_in_naming_a_game(game):
    for name, kwargs, message in [
        (game.parent, {}, "names a folder"),
        (game.with_suffix(".x86"), {}, "There is no program"),
        (game, {"flags": "--Port 1"}, "must tell the game its port"),
        (game, {"flags": "--Port {port}", "time_scale": 4}, "time_scale needs {time_scale} in flags"),
        (game, {**PROFILE, "time_scale": 1.5}, "a whole number, not 1.5"),
    ]:
        with pytest.raises(InputError, match=message):
            corral.make(f"exec:{name}", env_kwargs=kwargs)
    game = game.rename(game.with_suffix(".exe"))
    game.chmod(0o644)
    with pytest.raises(InputError, match="a build for this system" if IS_WINDOWS else r"chmod \+x"):
        corral.make(f"exec:{game}")


def test_a_stored_game_has_its_whole_path_and_needs_trust(game, tmp_path, monkeypatch):
    monkeypatch.chdir(game.parent)
    assert env_as_data(f"exec:{game.name}") == f"exec:{game}"
    stored = {"env": f"exec:{game}", "env_kwargs": {"flags": "--run other.py --port {port}"}}
    for kept in (stored, {"env_kwargs": stored["env_kwargs"]}, {"env": "rpc://127.0.0.1:1"}):
        with pytest.raises(InputError, match="--trust"):
            check_trusted(stored, kept, tmp_path)
    remember(stored)
    check_trusted(stored, stored, tmp_path)


def test_the_example_trains_on_served_games_and_leaves_none(tmp_path):
    arguments = "--games", "2", "--rounds", "1", "--steps", "1", "--episodes", "2", "--out", tmp_path / "run"
    result = subprocess.run(
        [sys.executable, REPOSITORY / "examples" / "six_games.py", *arguments],
        env={**os.environ, "XDG_DATA_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert corral.load(tmp_path / "run", trust=True).steps > 0
    ports = [log.stem.rpartition("-")[2] for log in tmp_path.glob("corral/game-logs/*.log")]
    assert len(ports) == 2
    assert not any(running(port) for port in ports)
