import ctypes
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("corral", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("corral")

os.environ["OMP_NUM_THREADS"] = "1"  # the peers' tiny batches gain nothing from more, and crawl on a busy machine
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy")
os.environ.update(  # Ray stays on loopback and reports nothing. It reads these when it is imported.
    RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
)
# A shell's background jobs ignore Ctrl-C, and so would every process that the tests send one to.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform == "win32":
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)

REPOSITORY = Path(__file__).parent.parent
collect_ignore = ["platforms"]  # on Linux, other tests cover the same. `portable.txt` names these.


def pytest_ignore_collect(collection_path, config):
    """The second environment lacks most extras, so it imports only the files that have tests for it."""
    if config.option.markexpr == "legacy" and collection_path.match("test_*.py"):
        return "mark.legacy" not in collection_path.read_text(encoding="utf-8") or None
    return None


@pytest.fixture(scope="session", autouse=True)
def own_trust_store(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session", autouse=True)
def idle_machine():
    """No test may depend on the machine's load. Those of a busy machine replace `spare` themselves."""
    from corral.core import load  # here, since NumPy must not be imported before the variables above are set

    load.meter.spare = lambda *_: math.inf


@pytest.fixture(scope="session")
def shared_maps():
    folder = REPOSITORY.parent / "shared" / "maps"
    if not folder.is_dir():
        pytest.skip("the F1TENTH maps are other people's data, and ../shared/maps is absent")
    return folder


@pytest.fixture
def run_corral(tmp_path):
    """Runs the real command in an empty folder."""

    def run(*arguments, **variables):
        return subprocess.run(
            [sys.executable, "-m", "corral", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(REPOSITORY), **variables},
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run
