"""How much memory this process could come to hold."""

from contextlib import suppress
from pathlib import Path

import psutil

from corral.core.errors import InputError

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def usable_memory() -> int:
    """In bytes: what is free and what it holds already, within its container's limit."""
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return int(min(limits))


def check_fits(subject: str, needed: int, advice: str) -> None:
    """Fresh arrays cost nothing until they are written, so without this the process would be killed hours later."""
    if needed > 2**24 and needed > (usable := usable_memory()):
        raise InputError(
            f"{subject} needs {needed / 1e9:,.1f} GB, and the machine has {usable / 1e9:,.1f} GB. {advice}"
        )
