"""Faults and clean-up, with real processes."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import corral
from corral.core.errors import SimulatorError
from corral.core.processes.system import signal_main_thread
from tests.engine.toys import Faulty, Game, Inspector, Slow
from tests.envs import Counter
from tests.systems import CRASHED, KILLED, OWN_TERMINAL, kill, posix_only, press_ctrl_c

REPOSITORY = Path(__file__).parents[2]


def open_faulty(backend="process", max_restarts=0, step_timeout=None, **env_kwargs):
    """Four envs, each seeded with its index."""
    options = {"backend": backend, "max_restarts": max_restarts, "step_timeout": step_timeout}
    envs = corral.make(Faulty, 4, env_kwargs=env_kwargs, workers=2 if backend == "process" else None, **options)
    envs.reset(seed=0)
    return envs


def first_error(envs):
    """The error that stepping ends in, and how many seconds that took."""
    start = time.monotonic()
    with pytest.raises(SimulatorError) as caught:
        [envs.step_in_place() for _ in range(100)]
    return str(caught.value), time.monotonic() - start


def survivors(processes, seconds=5):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (processes := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return processes


@pytest.fixture
def start_script(tmp_path):
    """Runs a script with no main guard, in a process group of its own, as a terminal would."""
    started = []

    def start(text):
        (tmp_path / "script.py").write_text("import corral, sys, time\n" + textwrap.dedent(text))
        options = {"env": {**os.environ, "PYTHONPATH": str(REPOSITORY)}, "text": True, **OWN_TERMINAL}
        command = [sys.executable, "-u", "script.py"]
        started.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate(timeout=10)  # any process left over would hold its output open


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_an_error_names_the_env_and_carries_its_traceback(backend):
    with open_faulty(backend, victim=2) as envs:
        message, _ = first_error(envs)
    assert message.startswith("Faulty (env 2) raised ZeroDivisionError in step(): the engine of 2 stalled\n")
    assert 'toys.py", line' in message
    assert "in fail" in message


@pytest.mark.parametrize(("fault", "cause"), [("segfault", CRASHED), ("kill", KILLED), ("exit", "status 3")])
def test_a_crash_is_named_within_two_seconds(fault, cause):
    with open_faulty(fault=fault, victim=3) as envs:
        message, seconds = first_error(envs)
    assert "(env 3) was lost in step()" in message
    assert cause in message
    assert seconds < 2


def test_a_hang_is_named_within_three_seconds():
    with open_faulty(fault="hang", victim=1, step_timeout=1) as envs:
        message, seconds = first_error(envs)
    assert "(env 1) did not return from step() within 1 s" in message
    assert 1 < seconds < 3


def test_the_time_limit_is_for_each_env_and_not_for_a_worker():
    with corral.make(Slow, 6, env_kwargs={"seconds": 0.15}, workers=1, step_timeout=0.6) as envs:
        envs.reset()
        assert envs.step(np.zeros(6))[0].sum() == 6


@pytest.mark.parametrize(
    ("backend", "fault", "lost"),
    [
        ("inline", "raise", [2]),
        ("process", "raise", [2]),
        ("process", "kill", [2, 3]),
        ("process", "hang", [2, 3]),
    ],
)
def test_one_crash_at_step_50_costs_one_restart_and_no_false_transition(backend, fault, lost, tmp_path):
    options = {"max_restarts": 2, "step_timeout": 1 if fault == "hang" else None, "marker": tmp_path / "done"}
    with open_faulty(backend, fault=fault, at=50, victim=2, **options) as envs:
        envs.set_attr("limit", 60)
        buffers = envs.buffers
        for step in range(1, 116):
            before = buffers.observations[0].copy()
            envs.step_in_place()
            after = np.where(buffers.truncated[:, None], buffers.final_observations[0], buffers.observations[0])
            assert (after == before + 1)[buffers.valid].all()
            assert np.flatnonzero(~buffers.valid).tolist() == (lost if step == 50 else [])
            if step == 50:
                assert buffers.truncated[lost].all()
                assert not buffers.observations[0][lost].any()
        assert envs.restarts == 1
        assert sorted(envs.pop_episodes()) == [(index, 60, 60, {}, {}) for index in range(4)]


def test_a_simulator_that_always_crashes_stops_with_the_first_cause():
    with corral.make(Faulty, env_kwargs={"at": 1}, max_restarts=3) as envs:
        envs.reset(seed=11)
        message, _ = first_error(envs)
        assert envs.restarts == 3
    assert message.startswith("Gave up after 3 restarts. The first cause: Faulty (env 0) raised")
    assert "the engine of 11 stalled" in message


def test_a_worker_that_is_killed_between_steps_is_replaced_by_whatever_comes_next():
    with corral.make(Inspector, env_kwargs={"limit": 99}, max_restarts=2) as envs:
        envs.reset()
        envs.step([0])
        kill(envs.call("process")[0])
        assert psutil.pid_exists(envs.call("process")[0])
        observations, _, _, truncated, info = envs.step([0])
        assert (observations[0], truncated[0], info["valid"][0]) == (0, True, False)
        kill(envs.call("process")[0])
        envs.reset(seed=5)
        assert envs.get_attr("resets") == ([(5, None)],)
        assert not envs.step([0])[3][0]
        assert envs.restarts == 2


def test_a_constructor_that_raises_leaves_no_worker():
    before = psutil.Process().children()
    with pytest.raises(SimulatorError, match="raised ZeroDivisionError in its constructor"):
        corral.make(lambda: Counter(1 / 0), 2, backend="process")
    assert psutil.Process().children() == before


def test_close_with_a_step_in_flight_leaves_nothing():
    before, segments = set(psutil.Process().children(recursive=True)), set(Path("/dev/shm").glob("*"))
    options = {"fault": "hang", "at": 1, "victim": 1, "own_session": True}
    envs = corral.make(Game, 2, env_kwargs=options, backend="process", workers=2)
    envs.reset(seed=0)
    family = set(psutil.Process().children(recursive=True)) - before
    assert set(envs.get_attr("game")) < {process.pid for process in family}
    assert not any("corral" in path.name for path in set(Path("/dev/shm").glob("*")) - segments)
    threading.Timer(0.2, signal_main_thread, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        envs.step_in_place()
    envs.close()
    envs.close()
    assert not survivors(family, 1)


@pytest.mark.parametrize(
    "arguments",
    ["env_kwargs={'own_session': True, 'at': 0}", "env_kwargs={'fault': 'hang', 'at': 1}, backend='process'"],
    ids=["idle", "hung"],
)
def test_nothing_outlives_a_killed_trainer(arguments, start_script):
    trainer = start_script(f"""
        from tests.engine.toys import Game
        envs = corral.make(Game, {arguments})
        envs.reset()
        print(*envs.get_attr("game"))
        envs.step([0])
        time.sleep(100)
    """)
    game = int(trainer.stdout.readline())
    worker = psutil.Process(game).parent()
    assert worker.pid != trainer.pid
    family = [worker, *worker.children(recursive=True)]
    time.sleep(0.1)
    trainer.kill()
    assert not survivors(family)


def test_ctrl_c_spares_the_workers_until_the_script_is_done(start_script):
    trainer = start_script("""
        from tests.engine.toys import Slow
        envs = corral.make(Slow, 2, env_kwargs={"seconds": 0.3}, backend="process")
        envs.reset()
        try:
            print("stepping")
            while True:
                envs.step_in_place()
        except KeyboardInterrupt:
            print(envs.get_attr("limit"))
    """)
    trainer.stdout.readline()
    family = psutil.Process(trainer.pid).children(recursive=True)
    press_ctrl_c(trainer)
    assert trainer.communicate(timeout=30)[0] == "(3, 3)\n"
    assert not survivors(family, 1)


def test_a_scripts_own_classes_and_ids_reach_workers_that_never_run_it(start_script):
    script = start_script("""
        import gymnasium, multiprocessing
        from tests.envs import Counter
        print("once")
        class Mine(Counter):
            def start_process(self):
                process = multiprocessing.Process(target=int)
                process.start()
                process.join()
                return process.exitcode
        gymnasium.register("Mine-v0", Mine)
        gymnasium.register("Named-v0", "__main__:Mine")
        for env in (lambda: gymnasium.make("Mine-v0"), "Named-v0"):
            with corral.make(env, backend="process") as envs:
                print(envs.call("start_process"))
    """)
    assert script.communicate(timeout=60)[0] == "once\n(0,)\n(0,)\n"


def test_a_crowd_of_workers_is_named_replaced_and_ended_like_a_few(monkeypatch, caplog):
    monkeypatch.setenv("CORRAL_CORES", "2")
    before = set(psutil.Process().children(recursive=True))
    options = {"env_kwargs": {"fault": "kill", "victim": 3}, "backend": "process", "max_restarts": 1}
    with corral.make(Faulty, 5, workers=5, **options) as envs:
        envs.reset(seed=0)
        envs.set_attr("draw", lambda: np.random.random())
        assert len(set(envs.call("draw"))) == 5
        family = set(psutil.Process().children(recursive=True)) - before
        assert [envs.step(np.zeros(5))[0] for _ in range(3)][-1].ravel().tolist() == [3, 3, 3, 1, 3]
    assert f"(env 3) was lost in step(): its worker process {KILLED}" in caplog.text
    assert not survivors(family, 1)


@posix_only
def test_a_sigterm_to_every_process_of_a_job_lets_the_trainer_save(start_script, tmp_path, monkeypatch):
    monkeypatch.setenv("CORRAL_CORES", "1")  # so that three workers come from a launcher
    script = start_script("""
        from tests.envs import Counter
        class Mine(Counter):
            pass
        class Announce(corral.Callback):
            def on_update(self, trainer):
                if trainer.steps == 24:
                    print("learning")
                    time.sleep(0.5)
        settings = dict(n_envs=3, workers=3, backend="process", n_steps=8, batch_size=24, eval_every=0)
        with corral.Trainer(Mine, out="run", verbose=False, callbacks=[Announce()], **settings) as trainer:
            try:
                trainer.learn(1e9)
            finally:
                print(trainer.envs.get_attr("limit"))
    """)
    script.stdout.readline()
    family = psutil.Process(script.pid).children(recursive=True)
    for process in [*family, script]:
        process.terminate()
    assert (script.communicate(timeout=30)[0], script.returncode) == ("(3, 3, 3)\n", 143)
    assert max((tmp_path / "run" / "checkpoints").iterdir()).stem != "step-000000000000"
    assert not survivors(family, 1)


@posix_only
def test_a_hung_worker_that_got_sigterm_still_goes_with_a_killed_trainer(start_script):
    script = start_script("""
        from tests.engine.toys import Faulty
        envs = corral.make(Faulty, env_kwargs={"fault": "hang", "at": 1}, backend="process")
        envs.reset()
        print("stepping")
        envs.step([0])
    """)
    script.stdout.readline()
    family = psutil.Process(script.pid).children(recursive=True)
    time.sleep(0.2)
    for process in family:
        process.terminate()
    script.kill()
    assert not survivors(family)


@posix_only
def test_a_program_that_a_constructor_starts_inherits_nothing_of_the_worker():
    class Starter(Counter):
        def __init__(self):
            super().__init__()
            for descriptor in range(3, 1024):
                with contextlib.suppress(OSError):
                    assert not os.get_inheritable(descriptor)

    with corral.make(Starter, backend="process") as envs:
        envs.reset()


@posix_only
def test_a_simulator_can_terminate_its_own_processes():
    def start_and_terminate():
        import multiprocessing

        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        fork.start()
        fork.terminate()
        fork.join(5)
        program = subprocess.Popen(["sleep", "20"])
        program.terminate()
        return fork.exitcode, program.wait(5)

    with corral.make(Counter, backend="process") as envs:
        envs.set_attr("run", start_and_terminate)
        assert envs.call("run") == ((-signal.SIGTERM, -signal.SIGTERM),)


def test_a_hang_in_the_reset_that_ends_an_episode_is_named_as_such():
    with corral.make(Counter, 2, backend="process", workers=1, step_timeout=0.5) as envs:
        envs.reset()
        envs.set_attr("reset", lambda: time.sleep(100), indices=1)
        assert "(env 1) did not return from reset()" in first_error(envs)[0]


def test_a_lost_worker_costs_the_envs_state_and_not_the_checkpoint(caplog):
    with corral.make(Inspector, backend="process") as envs:
        envs.reset()
        kill(envs.call("process")[0])
        assert envs.get_state() is None
        assert KILLED in caplog.text
        assert KILLED in first_error(envs)[0]


def test_infos_that_nobody_asked_for_stay_in_the_worker():
    with corral.make(Counter, backend="process") as envs:
        envs.set_attr("reset", lambda **_: (np.full(1, 7, np.float32), {"handle": threading.Lock()}))
        envs.reset_in_place()
        assert envs.buffers.observations[0].item() == 7
