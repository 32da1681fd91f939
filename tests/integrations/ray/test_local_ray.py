"""Programs that start, or fail to join, a Ray of their own."""

import os
import socket
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from tests.conftest import REPOSITORY

pytest.importorskip("ray")


def test_the_example_samples_a_served_game_and_leaves_nothing_running(tmp_path):
    pytest.importorskip("dm_env_rpc")
    tag = uuid.uuid4().hex
    command = [sys.executable, REPOSITORY / "examples/served_game_on_ray.py", "--steps", "5", "--rounds", "1"]
    variables = {**os.environ, "TEST_TAG": tag}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=400)
    assert result.stdout.startswith("5 steps from each of 4 workers"), result.stderr

    def left():
        return [one for one in psutil.process_iter(["environ"]) if (one.info["environ"] or {}).get("TEST_TAG") == tag]

    deadline = time.monotonic() + 20
    while left() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not left()


def test_bench_joins_the_cluster_that_the_variable_names(cluster, run_corral):
    settings = ["--set", "collector=ray", "--set", "ray_workers=1", "--set", "n_steps=10"]
    result = run_corral("bench", "CartPole-v1", *settings, "--seconds", 0.1, RAY_ADDRESS=cluster.address)
    assert f"1 worker on Ray at {cluster.address} with 8 envs each" in result.stdout, result.stderr
    assert "rollouts of 80 steps" in result.stdout
    assert float(result.stdout.partition("steps/s")[0].split()[-1].replace(",", "")) > 0


def test_an_address_with_no_ray_gives_one_line(run_corral):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        result = run_corral("train", "CartPole-v1", "--set", "collector=ray", "--set", f"ray_address={address}")
    assert result.stderr == f"error: No Ray answers at {address}: Connection refused.\n"
