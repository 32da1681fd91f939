"""Whole commands and scripts, as on a user's machine. None has a main guard."""

import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

import corral
from corral.core.processes.system import quote
from corral.runs.storage.logs import STEPS, read_progress
from tests.conftest import REPOSITORY
from tests.engine.test_workers import survivors
from tests.systems import OWN_TERMINAL, press_ctrl_c
from tests.tuning.test_processes import wait_until

SMALL = "--algo=ppo", "--set=n_envs=2", "--set=n_steps=64", "--set=eval_every=0", "--set=video_every=0"
FAILING = """
    import sys, time
    from corral.runs.faults import watchdog
    from tests.engine.toys import Faulty
    from tests.tasks import trainer_for
    watchdog.STUCK_SECONDS = 1
    class Stuck(Faulty):
        def fail(self):
            time.sleep(600) if self.fault == "sleep" else super().fail()
    settings = {"env_kwargs": {"fault": sys.argv[1], "at": 40}, "time_limit": eval(sys.argv[2]), "normalize": False}
    with trainer_for(Stuck, out="run", checkpoint_every=64, **settings) as run:
        run.learn(10**6)
"""


@pytest.fixture
def start(tmp_path):
    """Runs Python in a terminal of its own, with all its output in one pipe."""
    started = []

    def start_python(*arguments):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", **OWN_TERMINAL}
        variables = os.environ | {"PYTHONPATH": str(REPOSITORY)}
        started.append(subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, env=variables, **options))
        return started[-1]

    yield start_python
    for process in started:
        process.kill()
        process.communicate(timeout=30)


def test_cartpole_learns_with_workers_in_a_folder_of_any_name(start, tmp_path):
    settings = "--algo=ppo", "--steps=20k", "--set=backend=process", "--set=workers=2"
    process = start("-m", "corral", "train", "CartPole-v1", "--out", "größe 学习", *settings)
    output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output
    assert all(words in output for words in ("2 worker processes", "Numba kernels", "größe 学习")), output
    assert "?" not in output
    assert corral.evaluate(corral.load(tmp_path / "größe 学习"), episodes=5).mean > 100


def test_ctrl_c_saves_a_run_with_workers(start, tmp_path):
    process = start(
        "-m", "corral", "train", "CartPole-v1", "--out=my run", "--steps=1e6", "--set=backend=process", *SMALL
    )
    wait_until(lambda: read_progress(tmp_path / "my run/progress.csv") or process.poll() is not None)
    family = psutil.Process(process.pid).children(recursive=True)
    press_ctrl_c(process)
    output = process.communicate(timeout=120)[0]
    assert (process.returncode, "Traceback" in output) == (130, False), output
    assert f"To go on: corral resume {quote(str(tmp_path / 'my run'))}" in output
    assert corral.load(tmp_path / "my run").steps == read_progress(tmp_path / "my run/progress.csv")[-1][STEPS]
    assert not survivors(family)


def test_ctrl_c_saves_each_seed(start, tmp_path):
    process = start("-m", "corral", "train", "CartPole-v1", "--out=group", "--steps=1e6", "--seeds=2", *SMALL)
    first = tmp_path / "group/seed-0"
    wait_until(lambda: read_progress(first / "progress.csv") or process.poll() is not None)
    family = psutil.Process(process.pid).children(recursive=True)
    press_ctrl_c(process)
    output = process.communicate(timeout=120)[0]
    assert all(words in output for words in ("seed 0 | Stopped (interrupted)", "To go on with all seeds")), output
    assert corral.load(first).steps == read_progress(first / "progress.csv")[-1][STEPS]
    assert not survivors(family)


@pytest.mark.parametrize(
    ("fault", "time_limit", "words"),
    [
        ("segfault", None, "The process ended abruptly"),
        ("sleep", 20, "has not returned from step()"),
        ("hang", None, "in native code that lets nothing else run"),
    ],
)
def test_a_simulator_that_takes_the_trainer_with_it_is_named(start, tmp_path, fault, time_limit, words):
    process = start("-c", textwrap.dedent(FAILING), fault, str(time_limit))
    if fault == "hang":
        assert any("Still waiting" in line for line in process.stdout)
        press_ctrl_c(process)
        time.sleep(1)  # or the second would count as an echo of the first
        press_ctrl_c(process)
    output = process.communicate(timeout=120)[0]
    assert (process.returncode != 0, words in output, "corral resume" in output) == (True, True, True), output
    assert corral.load(tmp_path / "run", trust=True).steps == 128
