import math
import os
import subprocess
import sys
import threading

import pytest
import torch

from corral.core import load, openmp
from corral.core.cores import torch_threads
from corral.core.load import CoreUsage, LoadMeter, Reading, cgroup_usages, cores_left, spare_cores, take_reading
from tests.core.test_cores import write


def test_only_what_other_programs_use_is_taken():
    before = Reading(10.0, {"machine": CoreUsage(8, 100.0)}, {1: 5.0, 2: 1.0, 3: 9.0})
    after = Reading(12.0, {"machine": CoreUsage(8, 112.0)}, {1: 7.0, 2: 3.0, 4: 2.0})  # 3 has ended, and 4 is new
    assert cores_left(before, after) == 5


def test_the_tightest_of_the_machine_and_the_quotas_counts():
    before = Reading(0.0, {"machine": CoreUsage(64, 0.0), "container": CoreUsage(4, 0.0)}, {1: 0.0})
    after = Reading(1.0, {"machine": CoreUsage(64, 20.0), "container": CoreUsage(4, 4.0)}, {1: 1.0})
    assert cores_left(before, after) == 1
    assert cores_left(before, after._replace(shared={})) == math.inf


def test_the_usage_of_cgroups_with_a_quota_is_read(tmp_path):
    write(tmp_path / "self", "0::/new\n2:cpu,cpuacct:/old\n")
    files = {"cpu.stat": "usage_usec 9\n", "new/cpu.max": "200000 100000\n", "new/cpu.stat": "usage_usec 3000000\n"}
    old = {"cpu.cfs_quota_us": "400000\n", "cpu.cfs_period_us": "100000\n", "cpuacct.usage": "5000000000\n"}
    for name, text in (files | {f"cpu,cpuacct/old/{name}": text for name, text in old.items()}).items():
        write(tmp_path / name, text)
    assert sorted(cgroup_usages(tmp_path, tmp_path / "self").values()) == [CoreUsage(2, 3.0), CoreUsage(4, 5.0)]


def test_the_answer_follows_the_load_as_it_comes_and_goes(monkeypatch):
    used = [0.0, 0.3, 2.3, 6.3, 6.3]  # on four cores, a second apart
    readings = (Reading(second - 1e9, {"machine": CoreUsage(4, total)}, {}) for second, total in enumerate(used))
    monkeypatch.setattr(load, "take_reading", lambda: next(readings))
    monkeypatch.setattr(load, "meter", LoadMeter())
    assert [spare_cores(16) for _ in used[1:]] == [4, 2, 1, 4]


def test_a_lasting_decision_does_not_rest_on_the_mean_of_an_hour(monkeypatch):
    readings = (Reading(at - 1e9, {"machine": CoreUsage(4, used)}, {}) for at, used in ((0, 0), (3600, 9), (3601, 12)))
    monkeypatch.setattr(load, "take_reading", lambda: next(readings))
    monkeypatch.setattr(load, "meter", LoadMeter())
    assert spare_cores(4, must_be_recent=True) == 1


@pytest.mark.skipif(os.name != "posix", reason="it starts a shell")
def test_a_grandchilds_time_is_our_own():
    work = "import os, time\nwhile time.process_time() < 0.05: pass\nprint(os.getpid(), flush=True); input()"
    command = ["sh", "-c", '"$0" -S -c "$1"; true', sys.executable, work]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        grandchild = int(shell.stdout.readline())
        own = take_reading().own
        shell.communicate(b"\n")
    assert grandchild != shell.pid
    assert own[grandchild] >= 0.02


@pytest.mark.skipif(openmp._library() is None, reason="this PyTorch does not use GNU OpenMP")
def test_pytorch_sums_alike_when_its_threads_may_not_spin(monkeypatch):
    values, totals, keepers = torch.linspace(-1, 2, 10**6).sin(), [], []
    for spare in (2, 1):
        monkeypatch.setattr(load.meter, "spare", lambda *_, spare=spare: spare)
        with torch_threads(2), openmp.spinning_only_if_spare(2):
            totals.append(values.sum().item())
            keepers.append([thread for thread in threading.enumerate() if thread.name == "corral-openmp"])
    assert totals[0] == totals[1]
    assert list(map(len, keepers)) == [0, 1]
    keepers[1][0].join(60)
    assert not keepers[1][0].is_alive()
