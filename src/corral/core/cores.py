"""How many cores this process may use, and the thread counts of workers, BLAS and PyTorch."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from corral.core.errors import InputError
from corral.core.processes.affinity import fast_core_count

CORES_VARIABLE = "CORRAL_CORES"
TORCH_GENERATOR_LOCK = threading.RLock()  # held by whoever seeds or restores PyTorch's global generator
TORCH_GENERATOR_USERS: list[int] = []  # threads in which a learner holds or wants it; those never wait for an env
CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_cores() -> int:
    """How many cores this process may keep busy: its affinity mask, its cgroup quota and `CORRAL_CORES`."""
    limits = [fast_core_count(), *cgroup_quotas()]
    if requested := os.environ.get(CORES_VARIABLE):
        if not requested.isdecimal() or int(requested) < 1:
            raise InputError(f"{CORES_VARIABLE} must be a whole number of at least 1, not {requested!r}.")
        limits.append(int(requested))
    return max(1, int(min(limits)))


def cgroup_folders(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """The folder of this process's cgroup and of each one above it, in version 1 or 2."""
    for line in read_or_empty(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (root / controllers / level for level in (relative, *relative.parents))


def cgroup_quotas(root: Path = CGROUP_ROOT, membership: Path = OWN_CGROUPS) -> Iterator[float]:
    """The CPU quotas, in cores, that bind this process."""
    return filter(None, map(cgroup_quota, cgroup_folders("cpu", root, membership)))


def cgroup_quota(folder: Path) -> float | None:
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # version 2 has the first, and 1 the others
    words = "".join(read_or_empty(folder / name) for name in names).split()
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdecimal() else None


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def worker_environment(cores: int = 1) -> dict[str, str]:
    """Variables that hold the thread pools of a new worker process to its share."""
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
    return dict.fromkeys((*names, "RAYON_NUM_THREADS", CORES_VARIABLE), str(cores))


_threads_lock = threading.RLock()
_host_counts: dict[int, int] = {}  # what each thread that has changed PyTorch's count will put back


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give PyTorch `count` threads, then put the host program's setting back."""
    torch = sys.modules["torch"]
    thread = threading.get_ident()
    with _threads_lock:
        current, is_outermost = torch.get_num_threads(), thread not in _host_counts
        # A new thread starts with the count that was set last, which may be another trainer's.
        before = next(iter(_host_counts.values()), current) if is_outermost else current
        if changes := not before == current == count:  # setting it drops PyTorch's cached convolution plans
            _host_counts.setdefault(thread, before)
            torch.set_num_threads(count)
    try:
        yield
    finally:
        if changes:
            with _threads_lock:
                torch.set_num_threads(before)
                if is_outermost:
                    del _host_counts[thread]


class _BlasLimit:
    """The limit is the whole process's, so the first thread to ask sets it and the last to leave lifts it."""

    lock, users, undo = threading.Lock(), 0, ExitStack()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep NumPy's BLAS, whose idle threads spin, off the cores that workers and kernels need."""
    from threadpoolctl import threadpool_limits

    with _BlasLimit.lock:
        if not _BlasLimit.users:
            _BlasLimit.undo.enter_context(threadpool_limits(1, user_api="blas"))
        _BlasLimit.users += 1
    try:
        yield
    finally:
        with _BlasLimit.lock:
            _BlasLimit.users -= 1
            if not _BlasLimit.users:
                _BlasLimit.undo.close()
