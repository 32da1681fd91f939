"""Real trial processes: their faults, their share of the cores, and their end."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from corral.cli.app import build_app
from corral.core.cores import available_cores
from corral.tuning import pool as pool_module
from corral.tuning.pool import Job, TrialPool
from corral.tuning.running import resume_search
from corral.tuning.trials import complete
from tests.conftest import REPOSITORY
from tests.systems import IS_WINDOWS, KILLED, OWN_TERMINAL, kill, press_ctrl_c

TINY = {"n_envs": 1, "n_steps": 8, "total_steps": 8, "eval_episodes": 1, "backend": "inline"}


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_raise_a_hang_and_a_death_each_fail_one_trial(tmp_path, monkeypatch):
    before = set(psutil.Process().children())

    def run(fault, **settings):
        results = []
        pool.start(
            Job({"env": "tests.tuning.toys:Paid", "env_kwargs": {"fault": fault}, **TINY, **settings}, results.append)
        )
        wait_until(lambda: pool.serve() or results)
        return results[0]

    with closing(TrialPool(1, tmp_path / "trials.log", trust=False)) as pool:
        assert "toys.py" in run("raise").error
        assert run(None).outcome == "complete"
        monkeypatch.setattr(pool_module, "GRACE_SECONDS", 0)
        assert "hung" in run("hang", time_limit=0.2).error
        died = run("kill")
        assert (died.outcome, died.cause) == ("failed", f"The trial's process {KILLED}.")
    assert set(psutil.Process().children()) == before


@pytest.mark.parametrize(("ending", "cores"), [("kill", 2), ("interruption", 1)])
def test_an_ended_search_leaves_no_process_and_resumes(tmp_path, ending, cores):
    if available_cores() < cores:
        pytest.skip("needs two cores")
    log, go, out = tmp_path / "resets", tmp_path / "go", tmp_path / "out"
    (tmp_path / "space.yaml").write_text("env_kwargs: {pay: [1, 2, 3, 4]}")
    command = [sys.executable, "-m", "corral", "search", "tests.tuning.toys:Paid", "--out", out, "--no-prune"]
    command += ["--space", tmp_path / "space.yaml", "--trials=4", "--fresh-seeds=0"]
    command += [f"--env-arg=log={log}", f"--env-arg=wait_for={go}", *(f"--set={k}={v}" for k, v in TINY.items())]

    def resets():
        return [line.split() for line in log.read_text().splitlines()] if log.exists() else []

    variables = os.environ | {"CORRAL_CORES": str(cores)}
    with subprocess.Popen(
        command, cwd=REPOSITORY, env=variables, stdout=subprocess.PIPE, text=True, **OWN_TERMINAL
    ) as search:
        try:  # pays of 3 and more wait for `go`, so in the end every process is stuck in one
            wait_until(lambda: len({pid for pay, _, pid, _ in resets() if int(pay) >= 3}) == cores)
            family = psutil.Process(search.pid).children(recursive=True)
        finally:
            if ending == "kill":
                kill(search.pid)
            elif IS_WINDOWS:
                press_ctrl_c(search)
            else:
                search.send_signal(signal.SIGHUP)
        output = search.communicate(timeout=30)[0]
    wait_until(lambda: all(map(is_gone, family)), 5)
    assert {share for *_, share in resets()} == {"1"}
    assert ("Continue with" in output) == (ending == "interruption")
    finished = {pay for pay, *_ in resets() if int(pay) < 3}
    assert finished

    build_app()(["report", str(out)], standalone_mode=False)
    assert f"{len(finished)} complete" in (out / "report.html").read_text("utf-8")
    if ending == "kill":
        go.touch()
        log.unlink()
        study = resume_search(out, {}, jobs=1)
        assert sorted(trial.last.score for trial in complete(study.trials)) == [1, 2, 3, 4]
        assert {pay for pay, *_ in resets()} == {"1", "2", "3", "4"} - finished
