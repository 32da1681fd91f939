import errno
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import corral
from corral.core.errors import CorralError, InputError, SimulatorError, how_it_ended
from corral.runs.faults import signals
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.logs import read_progress
from tests.conftest import REPOSITORY
from tests.envs import Counter, RandomWalk
from tests.systems import KILLED, posix_only
from tests.tasks import Flatten, trainer_for, weights


def resume(folder, **options):
    return corral.Trainer.resume(folder, verbose=False, **options)


def checkpoints(folder):
    return sorted((folder / "checkpoints").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (RandomWalk, {"learning_rate": "lin_1e-3", "frame_stack": 2}),
        (RandomWalk, {"memory": "lstm", "memory_size": 8, "encoder": Flatten}),
        (RandomWalk, {"memory": "gru", "memory_size": 8}),
        ("corral/Racer-v0", {"env_kwargs": {"max_steps": 100}}),
    ],
)
def test_a_moved_and_resumed_run_equals_an_unbroken_one_bit_for_bit(env, settings, tmp_path):
    settings = {"n_steps": 128, "batch_size": 256, "total_steps": 4096, **settings}
    with trainer_for(env, **settings) as straight:
        straight.learn(4096)
    with trainer_for(env, out=tmp_path / "here", **settings) as first_half:
        first_half.learn(2048)
    with resume(shutil.move(tmp_path / "here", tmp_path / "there")) as second_half:
        assert second_half.learn(2048).steps == 4096
    assert torch.equal(weights(second_half), weights(straight))
    assert second_half.progress.recent_return == straight.progress.recent_return


def test_a_checkpoint_moves_between_the_paths(tmp_path):
    with trainer_for(RandomWalk, out=tmp_path) as trainer:
        trainer.learn(128)
    with resume(shutil.copytree(tmp_path, tmp_path / "copy"), kernels=False) as plain, resume(tmp_path) as fast:
        torch.testing.assert_close(weights(plain.learn(64)), weights(fast.learn(64)), atol=1e-6, rtol=1e-4)


def test_other_envs_get_fresh_episodes_and_a_notice(tmp_path, caplog):
    with trainer_for(lambda: Counter(1000), out=tmp_path) as trainer:
        trainer.learn(64)
    with pytest.raises(InputError, match="Pass env="):
        resume(tmp_path)
    with resume(tmp_path, env=lambda: Counter(1000), n_envs=2) as trainer:
        assert trainer.collect(1).observations.tolist() == [[[0], [0]]]
    assert "fresh episodes" in caplog.text


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_the_logs_wind_back(tmp_path, caplog):
    with trainer_for(RandomWalk, out=tmp_path / "a", n_steps=50, checkpoint_every=200) as trainer:
        trainer.learn(1200)
    folder, episodes = tmp_path / "a", trainer.progress.episodes
    assert [path.stem[-4:] for path in checkpoints(folder)] == ["0800", "1000", "1200"]
    data = bytearray(checkpoints(folder)[-1].read_bytes())
    data[-100] ^= 1
    checkpoints(folder)[-1].write_bytes(data)

    with resume(folder) as trainer:
        assert trainer.steps == 1000
        assert trainer.learn(200).progress.episodes == episodes
        trainer.learn(200)
    assert "is damaged. Falling back" in caplog.text
    steps = list(range(200, 1401, 200))
    assert [row["time/total_timesteps"] for row in read_progress(folder / "progress.csv")] == steps
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("train/loss")] == steps
    assert len((folder / "monitor.csv").read_text().splitlines()) == 2 + trainer.progress.episodes


def test_a_run_with_no_sound_checkpoint_is_left_as_it_is(tmp_path):
    with trainer_for(Counter, out=tmp_path) as trainer:
        trainer.learn(64)
    for path in checkpoints(tmp_path):
        path.write_bytes(b"")
    with pytest.raises(InputError, match="No checkpoint"):
        resume(tmp_path)
    assert len(read_progress(tmp_path / "progress.csv")) == 1


def start_script(folder, body):
    script = f"""
        import os, signal, time, corral
        from tests.envs import RandomWalk
        from tests.tasks import trainer_for
        settings = dict(out={str(folder)!r}, n_steps=25, checkpoint_every=100)
    """
    command = [sys.executable, "-c", textwrap.dedent(script) + textwrap.dedent(body)]
    return subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_kill_while_writing_a_checkpoint_resumes_from_the_one_before(tmp_path):
    body = """
        from corral.core import files
        def sync_file(file):
            if "step-000000000200" in file.name:
                file.truncate(1000)
                os.kill(os.getpid(), 9)
        files.sync_file = sync_file
        trainer_for(RandomWalk, **settings).learn(1000)
    """
    with start_script(tmp_path, body) as process:
        assert how_it_ended(process.wait(120)) == KILLED
    with resume(tmp_path) as trainer:
        assert (trainer.steps, trainer.progress.goal) == (100, 1000)
    assert not list(tmp_path.rglob("*.partial"))


@posix_only
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_exits_and_until_then_the_folder_is_locked(tmp_path, number, status):
    body = """
        class Announce(corral.Callback):
            def on_update(self, trainer):
                print(trainer.steps, flush=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with trainer_for(RandomWalk, callbacks=[Announce()], **settings | dict(checkpoint_every=10**9)) as trainer:
            trainer.learn(10**9)
    """
    with start_script(tmp_path, body) as process:
        try:
            printed = process.stdout.readline()
            with pytest.raises(InputError, match="Another trainer"):
                resume(tmp_path)
        finally:
            process.send_signal(number)
        printed += process.stdout.read()
        assert process.wait(60) == status
    with resume(tmp_path) as trainer:
        assert trainer.steps == int(printed.split()[-1])


@posix_only
def test_a_full_disk_is_named_and_leaves_the_last_good_checkpoint(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        with trainer_for(RandomWalk, out=disk / "run") as trainer:
            trainer.learn(64)
            (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 50_000))
            with pytest.raises(CorralError, match=f"Cannot write .*{os.strerror(errno.ENOSPC)}"):
                trainer.learn(64)
        (disk / "ballast").unlink()
        with resume(disk / "run") as trainer:
            assert trainer.steps == corral.load(disk / "run").steps == 64
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_simulator_that_raises_costs_no_finished_update(tmp_path):
    class Fragile(Counter):
        def step(self, action):
            if len(self.resets) > 12:
                raise ZeroDivisionError("in the solver")
            return super().step(action)

    with trainer_for(Fragile, out=tmp_path, normalize=False) as trainer:  # noqa: SIM117
        with pytest.raises(SimulatorError, match="in the solver"):
            trainer.learn(1000)
    with resume(tmp_path, env=Counter) as trainer:
        assert trainer.steps == 128


def test_a_run_that_names_code_needs_trust_elsewhere_or_once_edited(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "maker"))
    with trainer_for(Counter, out=tmp_path / "run") as trainer:
        trainer.learn(64)
    config = tmp_path / "run" / "config.yaml"
    original = config.read_text()
    config.write_text(original.replace("tests.envs:Counter", "tests.envs:RandomWalk"))
    with pytest.raises(InputError, match=r"tests\.envs:RandomWalk.*trust"):
        resume(config.parent)
    config.write_text(original)

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone else"))
    with pytest.raises(InputError, match="trust"):
        resume(config.parent)
    with pytest.raises(InputError, match="trust"):
        corral.evaluate(corral.load(config.parent))
    with resume(config.parent, trust=True) as trainer:
        assert trainer.steps == 64


def test_one_sigterm_saves_a_run_whose_simulator_hangs(tmp_path, monkeypatch):
    class Hanging(Counter):
        def step(self, action):
            if len(self.resets) > 7:
                signal.raise_signal(signal.SIGTERM)
                time.sleep(60)
            return super().step(action)

    monkeypatch.setattr(signals, "PATIENCE_SECONDS", 0.7)
    with trainer_for(Hanging, out=tmp_path, normalize=False) as trainer, pytest.raises(SystemExit, match="143"):
        trainer.learn(1000)
    assert corral.load(tmp_path).steps == 64


def test_a_simulator_that_fails_to_save_its_state_costs_no_checkpoint(tmp_path, caplog):
    class Forgetful(RandomWalk):
        def get_state(self):
            raise NotImplementedError

    with trainer_for(Forgetful, out=tmp_path) as trainer:
        trainer.learn(64)
    assert corral.load(tmp_path).steps == 64
    assert "without the simulators' state" in caplog.text


def test_a_folder_is_locked_while_a_trainer_has_it(tmp_path):
    with trainer_for(Counter, out=tmp_path), pytest.raises(InputError, match="Another trainer"):
        RunFolder(tmp_path).lock()
