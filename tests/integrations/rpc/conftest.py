import contextlib
import sys
import time

import psutil
import pytest

pytest.importorskip("dm_env_rpc")

from dm_env_rpc.v1 import connection

from corral.integrations.dm_env_rpc.server.server import Server
from tests.conftest import REPOSITORY
from tests.systems import IS_WINDOWS


@pytest.fixture
def resources():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(resources):
    """Starts Corral's server in this process, and gives its env name."""

    def start(env, **options):
        return f"rpc://{resources.enter_context(contextlib.closing(Server(env, **options))).address}"

    return start


@pytest.fixture
def connect(resources):
    """dm_env_rpc's own connection, with its default local credentials."""

    def open_connection(name):
        stream = connection.create_secure_channel_and_connect(name.removeprefix("rpc://"), timeout=30)
        return resources.enter_context(stream)

    return open_connection


@pytest.fixture
def game(tmp_path):
    """The stand-in for the Unity build, as a program with a space in its path."""
    program = tmp_path / "my build" / ("Game.bat" if IS_WINDOWS else "Game.x86_64")
    program.parent.mkdir()
    if IS_WINDOWS:
        command = f'"{sys._base_executable}" -m tests.integrations.rpc.unity %* --Tag "{tmp_path}"'
        program.write_text(f'@echo off\nset __PYVENV_LAUNCHER__={sys.executable}\ncd /d "{REPOSITORY}"\n{command}\n')
        return program
    command = f'exec "{sys.executable}" -m tests.integrations.rpc.unity "$@" --Tag "{tmp_path}"'
    program.write_text(f'#!/bin/sh\ncd "{REPOSITORY}" && {command}\n')
    program.chmod(0o755)
    return program


def running(tag):
    """The live processes that have this argument."""
    return [process for process in psutil.process_iter(["cmdline"]) if str(tag) in (process.info["cmdline"] or ())]


def eventually(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
