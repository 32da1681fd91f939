"""One Ray cluster for all these tests: two nodes on loopback, with one CPU each."""

import logging
import os
from pathlib import Path

import pytest

from tests.conftest import REPOSITORY


@pytest.fixture(scope="package", autouse=True)
def private_home(tmp_path_factory):
    """Without this file in its home folder, Ray asks cloud metadata addresses where it runs."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))  # the kernels
        patch.setenv("HOME", str(home))
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="package")
def cluster(private_home):
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    notice_dead_nodes = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 4,
    }
    head = {"num_cpus": 1, "include_dashboard": False, "_system_config": notice_dead_nodes}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(REPOSITORY))
        nodes = Cluster(initialize_head=True, head_node_args=head)
        try:
            nodes.add_node(num_cpus=1, num_gpus=1)  # Ray takes the GPU on trust
            ray.init(nodes.address, logging_level=logging.ERROR)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()
