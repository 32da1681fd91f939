"""Simulators that hang, crash or exit, and terminals that close, in real processes."""

import ctypes
import gc
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

import corral
from corral.runs.faults import signals, watchdog
from tests.envs import Counter
from tests.runs.failing import Failing
from tests.tasks import trainer_for

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="uses glibc")
FORKS = multiprocessing.get_context("forkserver")  # so that PyTorch is imported once for all of these
FORKS.set_forkserver_preload(["tests.runs.warmed_up"])


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "STUCK_SECONDS", 0.6)


def train_failing(folder, env_kwargs, settings):
    watchdog.STUCK_SECONDS = signals.PATIENCE_SECONDS = watchdog._SECONDS_TO_RESPOND = 0.6
    signal.signal(signal.SIGINT, signal.default_int_handler)
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    with trainer_for(Failing, out=folder / "run", env_kwargs=env_kwargs, normalize=False, **settings) as trainer:
        trainer.learn(10**6)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_failing(folder, fault, send=(), **settings):
    """The exit status, what was printed, and the steps that were saved."""
    (log := folder / "log").touch()
    process = FORKS.Process(target=train_failing, args=(folder, {"fault": fault}, settings))
    process.start()
    try:
        for index, number in enumerate(send):
            wait_until(lambda: "stuck" in log.read_text())
            time.sleep(0.6 * index)
            os.kill(process.pid, number)
        wait_until(lambda: process.exitcode is not None and "Failing" in log.read_text())
    finally:
        process.kill()
    return process.exitcode, log.read_text(), corral.load(folder / "run", trust=True).steps


@pytest.mark.parametrize("fault", ["sys.exit", "os._exit", "C's exit"])
def test_a_simulator_that_exits_with_0_is_saved_and_named(tmp_path, fault):
    status, printed, saved = run_failing(tmp_path, fault)
    assert (status, saved) == (1, 128)
    assert "Failing (env 0)" in printed


def test_a_crash_is_named_with_the_way_on(tmp_path):
    status, printed, _ = run_failing(tmp_path, "segfault")
    assert status == -signal.SIGSEGV
    assert f"corral resume {tmp_path}/run --set backend=process" in printed


@pytest.mark.parametrize(
    ("fault", "send", "time_limit", "expected"),
    [
        ("deadlock", [signal.SIGTERM], None, 143),
        ("deadlock", [], 2, 1),
        ("deadlock with the GIL", [signal.SIGINT, signal.SIGINT], None, -signal.SIGKILL),
        ("deadlock with the GIL", [], 2, -signal.SIGKILL),
    ],
)
def test_a_deadlock_in_native_code_ends_with_all_that_can_be_saved(tmp_path, fault, send, time_limit, expected):
    settings = {"time_limit": time_limit, "checkpoint_every": 10**6 if fault == "deadlock" else 64}
    status, printed, saved = run_failing(tmp_path, fault, send, **settings)
    assert (status, saved) == (expected, 128)
    assert "error: " in printed


@pytest.mark.parametrize(
    ("settings", "call"),
    [
        ({"env_kwargs": {"method": "reset", "after": 14}}, "reset"),
        ({"backend": "process", "workers": 1}, "step"),
        ({"env_kwargs": {"after": -1}, "eval_env_kwargs": {"after": -1}, "eval_every": 128}, "step"),
    ],
    ids=["inline", "worker", "evaluation"],
)
def test_a_hang_past_the_time_limit_is_saved_and_raises(tmp_path, settings, call):
    with trainer_for(Failing, out=tmp_path, normalize=False, **settings) as trainer:
        trainer.learn(64)
        if trainer._evaluator.envs:
            trainer._evaluator.envs.set_attr("calls_left", 2)
        trainer._agent.config = trainer.config.model_copy(update={"time_limit": 1})
        with pytest.raises(corral.SimulatorError, match=rf"\(env 0\) has not returned from {call}\(\).*saved at 128"):
            trainer.learn(10**6)
    assert (trainer.stop_reason, corral.load(tmp_path).steps) == ("failed", 128)


def test_a_hang_while_a_spare_env_is_timed_ends_at_the_time_limit_too():
    with pytest.raises(corral.SimulatorError, match="has not returned from step"):
        trainer_for(Failing, env_kwargs={"after": 1}, backend="auto", time_limit=0.1).learn(64)


def test_without_a_time_limit_a_hang_is_saved_and_waited_for(tmp_path, caplog):
    class Waiting(Failing):
        def count_call(self, method):
            self.calls_left -= method == "step"
            if not self.calls_left and not saved:
                wait_until(lambda: "Still waiting" in caplog.text)
                saved.append(corral.load(tmp_path).steps)

    saved = []
    with trainer_for(Waiting, out=tmp_path, normalize=False) as trainer:
        thread = threading.Thread(target=trainer.learn, args=(256,))
        thread.start()
        thread.join()
    assert (saved, trainer.steps) == ([128], 256)


def test_a_slow_simulator_is_not_taken_for_a_stuck_one(caplog):
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.2)
            return super().step(action)

    with trainer_for(Slow, n_envs=8, n_steps=1, normalize=False, time_limit=0.01) as trainer:
        assert trainer.learn(100).stop_reason == "time limit"
    assert "not returned" not in caplog.text


PAUSE = 3  # seconds, and twice the patience of these scenarios


class Pausing(Counter):
    """Waits once, at its `after`th call of `method`, in a way that neither a signal nor an exception cuts short."""

    def __init__(self, seconds, method="step", after=20, holds_the_gil=False):
        super().__init__()
        self.seconds, self.method, self.calls_left, self.holds_the_gil = seconds, method, after, holds_the_gil

    def pause_if_due(self, method):
        self.calls_left -= method == self.method
        if not self.calls_left:
            self.calls_left = -1
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            (ctypes.PyDLL if self.holds_the_gil else ctypes.CDLL)(None).sleep(self.seconds)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def step(self, action):
        self.pause_if_due("step")
        return super().step(action)

    def reset(self, *, seed=None, options=None):
        self.pause_if_due("reset")
        return super().reset(seed=seed)


def pause_in_first_reset():
    watchdog._TIMES_FOR_A_FIRST_CALL = 10
    trainer_for(Pausing, env_kwargs={"seconds": PAUSE, "method": "reset", "after": 1}, n_envs=1, time_limit=0.1).learn(
        64
    )


def pause_in_a_constructors_own_reset():
    def build():
        env = Pausing(PAUSE, "reset", after=1)
        env.reset()
        return env

    watchdog._TIMES_FOR_A_FIRST_CALL = 1
    trainer_for(build, n_envs=1, eval_every=0, time_limit=0.1).learn(64)


def pause_with_the_gil(seconds=100):
    watchdog._TIMES_FOR_A_FIRST_CALL = 1
    trainer_for(Pausing, env_kwargs={"seconds": seconds, "holds_the_gil": True}, n_envs=1, time_limit=0.1).learn(64)


def pause_in_a_debugger():
    sys.modules["pydevd"] = SimpleNamespace(get_global_debugger=object)
    pause_with_the_gil(PAUSE)


def pause_in_a_notebook():
    sys.modules["IPython"] = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None))
    pause_with_the_gil(PAUSE)


def pause_while_suspended():
    class Suspended(Counter):
        def step(self, action):
            if not waker:
                waker.append(
                    subprocess.Popen(["sh", "-c", f"while sleep {PAUSE} && kill -CONT {os.getpid()}; do :; done"])
                )
                os.kill(os.getpid(), signal.SIGSTOP)
            return super().step(action)

    waker, watchdog._TIMES_FOR_A_FIRST_CALL = [], 1
    trainer_for(Suspended, n_envs=1, time_limit=0.1).learn(64)
    waker[0].kill()


def pause_after_a_signal_that_the_program_handled():
    signal.signal(signal.SIGTERM, lambda *_: None)
    watchdog.STUCK_SECONDS = 60
    with corral.make(Pausing, env_kwargs={"seconds": PAUSE, "after": 1}, backend="inline") as envs:
        envs.reset()
        with (dog := watchdog.Watchdog("Pausing")).watching():
            signal.raise_signal(signal.SIGTERM)
            wait_until(lambda: dog._signals)
            envs.step([0])


def pause_between_blocks_with_the_gil():
    dog, watchdog._TIMES_FOR_A_FIRST_CALL = watchdog.Watchdog("Counter"), 1
    with dog.keeping_guard():
        with dog.watching(0):
            pass
        ctypes.PyDLL(None).sleep(PAUSE)


def run_impatiently(scenario):
    gc.freeze()  # a collection in a fork is slow, and keeps the GIL
    watchdog.STUCK_SECONDS, signals.PATIENCE_SECONDS, watchdog._SECONDS_TO_RESPOND = PAUSE / 2, 0.6, 0.2
    scenario()


def test_a_healthy_program_that_pauses_is_not_ended():
    scenarios = [value for name, value in globals().items() if name.startswith("pause_")]
    processes = {scenario.__name__: FORKS.Process(target=run_impatiently, args=[scenario]) for scenario in scenarios}
    for process in processes.values():
        process.start()
    for process in processes.values():
        process.join(120)
    statuses = {name: process.exitcode for name, process in processes.items()}
    assert statuses == dict.fromkeys(processes, 0) | {"pause_with_the_gil": -signal.SIGKILL}  # which has no excuse


def test_short_blocks_share_one_guard_process():
    dog, before, seen = watchdog.Watchdog("Counter"), set(psutil.Process().children()), set()
    with dog.keeping_guard():
        for _ in range(3):
            with dog.watching():
                seen |= set(psutil.Process().children()) - before
    assert (len(seen), set(psutil.Process().children())) == (1, before)


def train_in_terminal(folder, terminal, nohup):
    class Talking(Counter):
        def step(self, action):
            if not nohup:
                os.write(1, b".")
            return super().step(action)

    class Announce(corral.Callback):
        def on_update(self, trainer):
            (folder / str(trainer.steps)).touch()

    os.setsid()
    own = os.open(terminal, os.O_RDWR)  # which makes it the controlling terminal
    for descriptor in (1, 2):
        os.dup2(own, descriptor)
    signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    with trainer_for(Talking, out=folder / "run", verbose=True, callbacks=[Announce()], checkpoint_every=10**9) as run:
        run.learn(10**9)


@pytest.mark.parametrize("nohup", [False, True])
def test_closing_the_terminal_saves_unless_the_run_is_to_go_on(tmp_path, nohup):
    def reached():
        return max((int(path.name) for path in tmp_path.glob("[0-9]*")), default=0)

    reader, writer = pty.openpty()
    os.set_blocking(reader, False)
    process = FORKS.Process(target=train_in_terminal, args=(tmp_path, os.ttyname(writer), nohup))
    process.start()
    try:
        while not reached() and process.is_alive():
            with suppress(BlockingIOError):
                os.read(reader, 65536)
            time.sleep(0.01)
        os.close(reader)
        if nohup:
            later = reached() + 640
            wait_until(lambda: reached() > later or not process.is_alive())
            process.terminate()
        process.join(120)
    finally:
        os.close(writer)
        process.kill()
    assert process.exitcode in ((143,) if nohup else (129, 1))  # a write may fail before the signal comes
    assert corral.load(tmp_path / "run").steps == reached()
