import json
import os
import pkgutil
import re
import signal
import subprocess
import sys

import pytest

import corral
from corral.cli import commands
from corral.cli.app import main
from corral.cli.options import parse_count, parse_pairs
from corral.core.errors import InputError
from corral.runs.storage.folder import unused_folder
from tests.tasks import trainer_for

SIMULATOR = """
from tests.envs import Counter
def build(level):
    print("a talkative simulator")
    return Counter(int(open(level).read()))
"""


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, which saves importing PyTorch again."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["corral", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code or 0, *capsys.readouterr()

    return run


def test_train_resume_and_eval_from_another_folder(command, tmp_path, monkeypatch):
    (tmp_path / "sim.py").write_text(SIMULATOR)
    (tmp_path / "level.txt").write_text("7")
    status, out, _ = command("train", "sim.py:build", "--env-arg", "level=level.txt", "--steps", "2k", "--algo", "ppo")
    assert status == 0
    assert all(word in out for word in ("Discrete(2)", "normalised", "64x64", "Numba kernels", "Done: 2,048"))
    assert "\x1b" not in out
    run = tmp_path / "runs" / "build"
    expected = {"config.yaml", "policy.safetensors", "best.safetensors", "monitor.csv", "progress.csv", "checkpoints"}
    assert expected <= {path.name for path in run.iterdir()}

    monkeypatch.chdir(run)
    assert "complete at 2,048" in command("resume", run)[1]
    assert re.search(r"Done: 2,048 steps in \S+ 4,096 in all", command("resume", run, "--steps", "4e3")[1])
    result = json.loads(command("eval", run, "--episodes", 3, "--json")[1])
    assert [result[key] for key in ("mean", "std", "returns", "lengths")] == [7, 0, [7] * 3, [7] * 3]
    assert f"such as {run}." in command("eval", run.parent)[2]


def test_a_run_that_time_stops_says_how_to_go_on(command, tmp_path):
    limits = "--steps", "1M", "--time", "0.001"
    out = command("train", "tests.envs:Counter", *limits, "--set", "n_steps=8", "--out", "my run")[1]
    assert out.endswith(f"To go on: corral resume '{tmp_path}/my run'\n")


def test_eval_acts_as_the_runs_own_evaluations_did_and_as_python_does(command):
    command("train", "CartPole-v1", "--steps", 1, "--set", "eval_deterministic=false", "--out", "run")
    scores = {}
    for flag, deterministic in (("--json", False), ("--stochastic", False), ("--deterministic", True)):
        scores[flag] = json.loads(command("eval", "run", "--json", flag)[1])["returns"]
        assert scores[flag] == corral.evaluate(corral.load("run"), deterministic=deterministic).returns
    assert scores["--stochastic"] != scores["--deterministic"]


def test_the_help_lists_every_command(command):
    listed = re.findall(r"^  (\w+)  +[A-Z].*[^.]\.$", command("-h")[1], re.MULTILINE)
    assert sorted(listed) == [module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__)]


def test_a_run_that_met_its_stop_condition_is_complete(command):
    tiny = ["--set", "n_envs=1", "--set", "n_steps=64", "--set", "eval_every=64", "--set", "stop_reward=3"]
    assert "Stopped (reached" in command("train", "tests.envs:Counter", "--steps", 128, "--out", "run", *tiny)[1]
    assert "complete at 64 steps: reached a return of 3" in command("resume", "run")[1]
    assert "128 in all" in command("resume", "run", "--set", "stop_reward=null")[1]


def test_commands_that_start_together_get_a_folder_each(tmp_path):
    with unused_folder("Pong-v5", tmp_path) as first, unused_folder("Pong-v5", tmp_path) as second:
        assert (first.name, second.name) == ("Pong-v5", "Pong-v5-2")


def test_a_simulator_that_writes_to_the_descriptor_does_not_spoil_the_json(tmp_path, monkeypatch, capfd):
    (tmp_path / "loud.py").write_text(SIMULATOR.replace("print(", "import os; os.write(1, b"))
    (tmp_path / "level").write_text("3")
    with trainer_for(f"{tmp_path}/loud.py:build", env_kwargs={"level": str(tmp_path / "level")}) as trainer:
        path = trainer.save(tmp_path / "policy.safetensors")
    capfd.readouterr()
    monkeypatch.setattr(sys, "argv", ["corral", "eval", str(path), "--json", "--episodes", "1", "--trust"])
    with pytest.raises(SystemExit):
        main()
    assert json.loads(capfd.readouterr().out)["mean"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train CartPol-v1", "CartPole"),
        ("train CartPole-v1 --set gama=0.9", "Did you mean 'gamma'"),
        ("train racer", "Did you mean 'corral/Racer-v0'"),
        ("train Maze-v5", "write package:Maze-v5"),
        ("train CartPole-v1 --set lr=0.1", "Did you mean 'learning_rate'"),
        ("train CartPole-v1 --lr 0.1", "--set learning_rate=VALUE"),
        ("train CartPole-v1 --n-envs=4", "--set n_envs=VALUE"),
        ("train --env CartPole-v1", "needs no flag"),
        ("train CartPole-v1 --set gamma", "KEY=VALUE"),
        ("train CartPole-v1 --set out=x", "Unknown setting 'out'"),
        ("train CartPole-v1 --steps lots", "positive count"),
        ("train CartPole-v1 --time soon", "such as 90s"),
        ("train CartPole-v1 --seed -1", "seed=-1"),
        ("train CartPole-v1 --env-arg gravity=1", "gravity"),
        ("train CartPole-v1 --stpes 5", "--steps"),
        ("train CartPole-v1 --config missing.yaml", "Cannot read"),
        ("train", "Name an env"),
        ("resume nowhere", "no run folder"),
        pytest.param(f"eval {'x' * 300}", "too long", id="a path that the system refuses"),
        ("eval nowhere", "no run folder or policy file"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, tmp_path, arguments, message):
    status, _, error = command(*arguments.split())
    assert status != 0
    assert message in error
    assert len(error.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_help_imports_neither_pytorch_nor_numba(run_corral):
    result = run_corral("--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not {"torch", "numba"} & imported


def test_a_terminal_gets_a_live_bar_that_answers_ctrl_c(tmp_path):
    reader, writer = os.openpty()
    arguments = [sys.executable, "-m", "corral", "train", "CartPole-v1", "--steps", "1e9", "--time", "2m"]
    variables = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(arguments, stdout=writer, cwd=tmp_path, env=variables) as process:
        os.close(writer)
        shown = b""
        while b"left" not in shown:
            shown += os.read(reader, 4096)
        process.send_signal(signal.SIGINT)
        while b"corral resume" not in shown:
            shown += os.read(reader, 4096)
    os.close(reader)
    assert process.returncode == 130
    assert all(word.encode() in shown for word in ("━", "steps/s", "return", "then stopping", "Stopped (interrupted)"))


def test_kernels_say_when_they_compile_are_cached_and_run_with_nowhere_to_write(tmp_path):
    call = (
        "import numpy as np; from corral.kernels.returns import running_returns\n"
        "out = np.zeros((2, 1)); running_returns(out, np.zeros(1), out + 1, np.ones((2, 1), int), 0.5)\n"
        "print(out[1, 0])"
    )

    def run(cache):
        variables = {**os.environ, "CORRAL_CACHE": str(cache)}
        result = subprocess.run([sys.executable, "-c", call], env=variables, capture_output=True, text=True)
        return result.stdout.strip(), "Compiling" in result.stderr

    assert [run(tmp_path), run(tmp_path), run("/dev/null/cache")] == [("1.5", True), ("1.5", False), ("1.5", True)]


@pytest.mark.parametrize("text", ["2000000", "2e6", "2M", "2m", "2000k", "2_000_000", "2,000,000", "2.0E+6"])
def test_counts(text):
    assert parse_count(text, "--steps") == 2_000_000


@pytest.mark.parametrize("text", ["", "0", "-5", "1.5", "1,5M", "nan", "inf", "M"])
def test_bad_counts(text):
    with pytest.raises(InputError):
        parse_count(text, "--steps")


def test_values_get_their_types_and_the_rest_stays_text():
    pairs = ["a=3e-4", "b=[64, 64]", "c=true", "d=no", "e=maps/a b#1: x.yaml", "f=lin_1e-3", "g=None", "h='7'"]
    expected = [3e-4, [64, 64], True, "no", "maps/a b#1: x.yaml", "lin_1e-3", None, "7"]
    assert list(parse_pairs(pairs, "--set").values()) == expected
