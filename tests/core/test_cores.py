import pytest

from corral.core.cores import available_cores, cgroup_quotas
from corral.core.errors import InputError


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


def test_the_variable_lowers_the_budget(monkeypatch):
    monkeypatch.setenv("CORRAL_CORES", "1")
    assert available_cores() == 1
    monkeypatch.setenv("CORRAL_CORES", "many")
    with pytest.raises(InputError, match="CORRAL_CORES"):
        available_cores()
