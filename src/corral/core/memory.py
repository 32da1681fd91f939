"""How much memory this process could come to hold."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from corral.core.cores import CGROUP_ROOT, OWN_CGROUPS, cgroup_folders, read_or_empty
from corral.core.errors import InputError


def cgroup_limits(root: Path = CGROUP_ROOT, membership: Path = OWN_CGROUPS) -> Iterator[int]:
    """The memory limits, in bytes, of this process's cgroup and of those above it. Slurm sets one on the job's."""
    for folder in cgroup_folders("memory", root, membership):
        for name in ("memory.max", "memory.limit_in_bytes"):
            if (text := read_or_empty(folder / name).strip()).isdecimal():
                yield int(text)


def usable_memory() -> int:
    """In bytes: what is free and what it holds already, within the limits of its cgroups and of `ulimit -v`."""
    process = psutil.Process()
    held = process.memory_info()
    limits = [psutil.virtual_memory().available + held.rss, *cgroup_limits()]
    if sys.platform == "linux" and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(address_space - held.vms + held.rss)
    return int(min(limits))


def check_fits(subject: str, needed: int, advice: str) -> None:
    """Fresh arrays cost nothing until they are written, so without this the process would be killed hours later."""
    if needed > 2**24 and needed > (usable := usable_memory()):
        raise InputError(
            f"{subject} needs {needed / 1e9:,.1f} GB, and the machine has {usable / 1e9:,.1f} GB. {advice}"
        )
