from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from corral.core.cores import available_cores, cgroup_quotas, torch_threads
from corral.core.errors import InputError
from corral.core.memory import cgroup_limits
from corral.core.processes.affinity import fast_apple_cores


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_version_2_quotas_are_found_up_the_tree(tmp_path):
    write(tmp_path / "self", "0::/jobs/mine\n")
    write(tmp_path / "jobs/mine/cpu.max", "max 100000\n")
    write(tmp_path / "jobs/cpu.max", "250000 100000\n")
    assert list(cgroup_quotas(tmp_path, tmp_path / "self")) == [2.5]


def test_version_1_quotas_are_found(tmp_path):
    write(tmp_path / "self", "3:cpuset:/\n2:cpu,cpuacct:/job\n")
    for folder, quota in (("cpu,cpuacct", -1), ("cpu,cpuacct/job", 400000)):
        write(tmp_path / folder / "cpu.cfs_quota_us", f"{quota}\n")
        write(tmp_path / folder / "cpu.cfs_period_us", "100000\n")
    assert list(cgroup_quotas(tmp_path, tmp_path / "self")) == [4]


@pytest.mark.parametrize(
    ("levels", "cores"),
    [
        ([(b"Performance\0", 8), (b"Efficiency\0", 4)], 8),
        ([(b"Super\0", 6), (b"Performance\0", 12)], 18),
        ([(b"", 8), (b"", 2)], 8),
        ([], 0),
    ],
)
def test_all_of_apples_cores_count_but_those_for_efficiency(levels, cores):
    values = {"hw.nperflevels": len(levels).to_bytes(4, "little")}
    for level, (name, count) in enumerate(levels):
        values |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.logicalcpu": count.to_bytes(4, "little")}
    assert fast_apple_cores(values.__getitem__) == cores


def test_the_variable_lowers_the_budget(monkeypatch):
    monkeypatch.setenv("CORRAL_CORES", "1")
    assert available_cores() == 1
    monkeypatch.setenv("CORRAL_CORES", "many")
    with pytest.raises(InputError, match="CORRAL_CORES"):
        available_cores()


@pytest.mark.parametrize(
    ("line", "top", "name", "unlimited"),
    [
        ("0::/slurm/job/step", "", "memory.max", "max"),
        ("4:memory:/slurm/job/step", "memory", "memory.limit_in_bytes", 2**63),
    ],
)
def test_the_memory_limit_of_a_slurm_job_is_found(tmp_path, line, top, name, unlimited):
    write(tmp_path / "self", f"3:cpuset:/other\n{line}\n")
    for folder, limit in (("slurm/job/step", unlimited), ("slurm/job", 4000), ("slurm/other", 1), ("", unlimited)):
        write(tmp_path / top / folder / name, f"{limit}\n")
    assert min(cgroup_limits(tmp_path, tmp_path / "self")) == 4000


def test_threads_that_overlap_leave_pytorchs_count_as_the_program_set_it():
    def borrow(count):
        with torch_threads(count):
            return torch.get_num_threads()

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(1) as pool:
            with torch_threads(1):
                assert pool.submit(borrow, 1).result() == 1
            assert pool.submit(borrow, 2).result() == 2
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)
