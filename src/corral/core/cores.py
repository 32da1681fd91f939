"""The one owner of the cores. Workers, kernels, BLAS and PyTorch all take their share from here."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from corral.core.errors import InputError

CORES_VARIABLE = "CORRAL_CORES"


def available_cores() -> int:
    """How many cores this process may keep busy: its affinity mask, its cgroup quota and `CORRAL_CORES`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cores, *cgroup_quotas()]
    if requested := os.environ.get(CORES_VARIABLE):
        if not requested.isdecimal() or int(requested) < 1:
            raise InputError(f"{CORES_VARIABLE} must be a whole number of at least 1, not {requested!r}.")
        limits.append(int(requested))
    return max(1, int(min(limits)))


def cgroup_quotas(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[float]:
    """The CPU quota, in cores, of this process's cgroup and of each one above it."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / controllers / level for level in (relative, *relative.parents)):
            if controllers:  # cgroup version 1
                words = (_read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")).split()
            else:
                words = _read(folder / "cpu.max").split()
            if len(words) == 2 and words[0].isdecimal():
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def worker_environment(cores: int = 1) -> dict[str, str]:
    """Variables that hold the thread pools of a new worker process to its share."""
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
    return dict.fromkeys((*names, "RAYON_NUM_THREADS", CORES_VARIABLE), str(cores))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give PyTorch `count` threads, then put the host program's setting back."""
    torch = sys.modules["torch"]
    before = torch.get_num_threads()
    if before == count:  # setting it drops PyTorch's cached convolution plans
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep NumPy's BLAS, whose idle threads spin, off the cores that workers and kernels need."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, user_api="blas"):
        yield
