"""The examples, briefly. Those that need games, Ray or a curriculum are run beside those features' tests."""

import re
import runpy
import signal
import subprocess
import sys

import pytest

import corral
from corral.runs.storage.logs import STEPS, read_progress
from tests.conftest import REPOSITORY
from tests.runs.test_wandb import offline  # noqa: F401
from tests.sims.racer.tracks.hard_maps import ring, write_map

EXAMPLES = REPOSITORY / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_commands_for_an_own_simulator(tmp_path, run_corral):
    pytest.importorskip("onnxscript")
    text = (EXAMPLES / "own_simulator.py").read_text().replace("examples/", f"{EXAMPLES}/")
    text = text.replace("--time 30s", "--steps 200k --algo ppo")  # which no clock can end before the signal
    _, train, *later = (line.split() for line in re.findall(r"^corral ([^#\n]+)", text, re.MULTILINE))
    with subprocess.Popen([sys.executable, "-m", "corral", *train], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        while not (tmp_path / "runs/dock/policy.safetensors").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.05)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    for arguments in later:
        result = run_corral(*arguments)
        assert result.returncode == 0, result.stderr
    assert read_progress(tmp_path / "runs/dock/progress.csv")[-1][STEPS] >= 200_000
    assert len([*tmp_path.glob("runs/dock/**/*.mp4"), *tmp_path.glob("runs/dock/*.onnx")]) == 2


@pytest.mark.parametrize(
    ("file", "name", "env", "steps", "least"),
    [("own_algorithm.py", "QRDQN", "CartPole-v1", 6000, 60), ("extra_loss.py", "BoundedPPO", "Pendulum-v1", 1, -2000)],
)
def test_the_algorithms_run_on_the_kernels(file, name, env, steps, least):
    with corral.Trainer(env, f"{EXAMPLES / file}:{name}", backend="inline", device="cpu", verbose=False) as trainer:
        assert trainer.learn(steps).evaluate(3).mean > least
        assert trainer._agent.algorithm.backend.fallback_reason is None


def test_the_racer_on_a_map(tmp_path, run_example):
    assert "lap cleanly" in run_example("racer_on_a_map.py", write_map(tmp_path, ring()), "--steps", 2, "--frames", 3)
    assert list(tmp_path.glob("runs/racer/videos/*.mp4"))
    assert list(tmp_path.glob("runs/racer/**/*.wandb"))


def test_atari_and_procgen(tmp_path, run_example):
    pytest.importorskip("ale_py")
    pytest.importorskip("envpool")
    output = run_example("atari_and_procgen.py", "--steps", 1, "--envs", 16, "--episodes", 1)
    assert "Pong: took all its steps, best score -" in output
    assert (tmp_path / "runs/starpilot/best.safetensors").exists()


def test_following_the_gap(run_example):
    assert "lap_time" in run_example("follow_the_gap.py")
