"""This process's connection to Ray: to a cluster that is there already, or to a local one that ends with the run."""

import logging
import math
import os
import re
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from corral.core.errors import InputError, import_extra
from corral.runs.ray_settings import RaySettings

_CONNECT_SECONDS = 5
_WORKER_BYTES = 250e6  # about what a process holds once it has imported PyTorch and Numba
_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name it holds on Linux too
_TOKEN = secrets.token_hex(32)  # one for every local Ray of this process, since Ray keeps the first that it reads


class Cluster:
    """Ray allows one connection for each process, so all the trainers in it share this object."""

    _current: "Cluster | None" = None

    def __init__(self, address: str | None) -> None:
        self.ray: Any = import_extra("ray", "ray")
        self.address = address
        self.is_local = not self.ray.is_initialized() and address in (None, "local")
        self._users = 0
        with ExitStack() as resources:
            if not self.ray.is_initialized():  # otherwise the host program made the connection, and will end it
                resources.callback(self.ray.shutdown)
                with _keeping_handlers():
                    if self.is_local:
                        self._start(resources)
                    else:
                        self._join(str(address))
            self._resources = resources.pop_all()

    @classmethod
    @contextmanager
    def using(cls, settings: RaySettings) -> Iterator["Cluster"]:
        address = settings.ray_address or os.environ.get("RAY_ADDRESS") or None
        cluster = cls._current = cls._current or cls(address)
        cluster._users += 1
        try:
            cluster._check_is(settings.ray_address)
            yield cluster
        finally:
            cluster._users -= 1
            if not cluster._users:
                cls._current = None
                cluster._resources.close()

    def _start(self, resources: ExitStack) -> None:
        home = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="corral-ray-")))
        # Without this file in its home folder, Ray asks cloud metadata addresses where it runs, even with reports off.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        if (credentials := Path("~/.ray").expanduser()).is_dir():
            (home / ".ray").symlink_to(credentials)
        else:
            (home / ".ray").mkdir(0o700)
            (home / ".ray" / "auth_token").touch(0o600)
            (home / ".ray" / "auth_token").write_text(_TOKEN)
        constants = self.ray._private.ray_constants  # it has read the variable already
        resources.callback(setattr, constants, "ENABLE_RAY_CLUSTER", getattr(constants, "ENABLE_RAY_CLUSTER", True))
        constants.ENABLE_RAY_CLUSTER = False
        quiet = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
        with _variables({**quiet, _LOOPBACK_ONLY: "0", "RAY_worker_maximum_startup_concurrency": "64"}):
            self.ray.init("local", num_cpus=0, include_dashboard=False, logging_level=logging.ERROR)

    def _join(self, address: str) -> None:
        if address != "auto":
            _check_listens(address)
        try:
            self.ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise InputError(f"Cannot join Ray at {address}: {reason}") from error

    def _check_is(self, address: str | None) -> None:
        if address in (None, "auto", self.address) or "://" in str(address):
            return
        current = self.ray.get_runtime_context().gcs_address
        if str(address).rpartition(":")[2] != current.rpartition(":")[2]:  # one host has many names
            raise InputError(f"This process uses Ray at {current} already, so it cannot join {address}.")

    def needs(self, settings: RaySettings) -> dict[str, float]:
        """What a worker reserves. On a Ray of our own, workers may outnumber the cores, as any processes may."""
        return {"CPU": 0 if self.is_local else settings.ray_cpus, "GPU": settings.ray_gpus}

    def shortfall(self, settings: RaySettings) -> str | None:
        """Why these workers could not all run here, even with no other job."""
        workers, nodes = settings.ray_workers, [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        if self.is_local and workers * _WORKER_BYTES > (free := psutil.virtual_memory().available):
            return (
                f"{workers} Ray workers need about {workers * _WORKER_BYTES / 1e9:,.1f} GB, and this machine has "
                f"{free / 1e9:.1f} GB free. Lower ray_workers, or give a cluster's ray_address."
            )
        needs = {kind: need for kind, need in self.needs(settings).items() if need}
        room = sum(
            min((math.floor(node.get(kind, 0) / need + 1e-6) for kind, need in needs.items()), default=workers)
            for node in nodes
        )
        if room >= workers:
            return None
        totals = {kind: sum(node.get(kind, 0) for node in nodes) for kind in needs}
        short = [kind for kind, need in needs.items() if workers * need > totals[kind]] or list(needs)
        asked = " and ".join(counted(workers * needs[kind], kind) for kind in short)
        offered = " and ".join(counted(totals[kind], kind) for kind in short)
        setting = " or ".join(f"ray_{kind.lower()}s" for kind in short)
        return (
            f"ray_workers={workers} asks for {asked}, and the cluster has {offered} on {counted(len(nodes), 'node')}, "
            f"with room for {counted(room, 'worker')}. Lower ray_workers or {setting}, or set ray_wait if it can grow."
        )

    def __str__(self) -> str:
        return "a local Ray" if self.is_local else f"Ray at {self.address}" if self.address else "Ray"


def counted(number: float, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:g} {noun}s"


def _check_listens(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    match = re.fullmatch(r"(?:ray://)?(?:([\w.-]+)|\[([0-9a-fA-F:.]+)\]):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 2**16:
        raise InputError(f"Ray's address should be the head node's host:port, as in 10.0.0.1:6379, not {address!r}.")
    try:
        socket.create_connection((match[1] or match[2], int(match[3])), _CONNECT_SECONDS).close()
    except OSError as error:
        raise InputError(f"No Ray answers at {address}: {error.strerror or error}.") from None


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _keeping_handlers() -> Iterator[None]:
    """`ray.init` takes over SIGTERM, which is the host program's, or ours for a last checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
