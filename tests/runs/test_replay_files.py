"""Checkpoints write only the new frames of a replay, and share the others."""

import shutil

import numpy as np
import pytest

import corral
from corral.core.errors import StorageError
from corral.data.replay_state import frames_between
from corral.nn import tensor_files
from corral.runs.storage import checkpoints, replay_files
from tests.tasks import BitFlipping, replaying, weights


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(replay_files, "_LEAST_BYTES", 500)
    monkeypatch.setattr(replay_files, "_MOST_BYTES", 6000)


def held(trainer):
    replay = trainer._agent.algorithm.replay
    oldest, written, _ = replay.ring.counters
    arrays = replay._arrays() | ({} if replay.infos is None else {"infos": replay.infos})
    return {name: array[np.arange(oldest, written) % replay.capacity].tolist() for name, array in arrays.items()}


def files(run):
    return sorted((run / "checkpoints" / "replay").iterdir())


def frames_on_disk(run):
    return sum(len(replay_files._frames_in(path.name)) for path in files(run))


def trained(run, env="CartPole-v1", **settings):
    with replaying(env, "dqn", out=run, checkpoint_every=100, learning_starts=10**6, **settings) as trainer:
        return held(trainer.learn(400))


def test_a_frame_is_written_once_also_across_a_resume(tmp_path):
    before = trained(tmp_path)
    written = {path: path.stat().st_mtime_ns for path in files(tmp_path)}
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert held(trainer) == before
        after = held(trainer.learn(300))
    assert written.items() <= {path: path.stat().st_mtime_ns for path in files(tmp_path)}.items()
    assert len(after["rewards"]) - 15 < frames_on_disk(tmp_path) <= len(after["rewards"])
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert held(trainer) == after


@pytest.mark.parametrize("infos", [False, True])
def test_files_go_when_no_kept_checkpoint_needs_them(infos, tmp_path):
    goals = {"hindsight": "future", "copy_info_dict": infos}
    before = trained(tmp_path, lambda: BitFlipping(4), buffer_size=90, keep_checkpoints=2, **goals)
    assert frames_on_disk(tmp_path) < 2 * 90
    for path in checkpoints.oldest_first(tmp_path / "checkpoints"):
        state = checkpoints.read_file(path).groups["replay"]
        pieces = frames_between(state, state["counters"][0])
        assert sum(len(piece) for key, piece in pieces.items() if key.startswith("rewards")) == 90
    with corral.Trainer.resume(tmp_path, lambda: BitFlipping(4), verbose=False) as trainer:
        assert held(trainer) == before


def test_a_damaged_file_of_the_newest_checkpoint_falls_back_to_the_one_before(tmp_path, caplog):
    trained(tmp_path)
    files(tmp_path)[-1].write_bytes(b"\0" * 99)
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert trainer.steps == len(trainer._agent.algorithm.replay) == 304
        after = held(trainer.learn(100))
    assert "Falling back" in caplog.text
    assert frames_on_disk(tmp_path) <= len(after["rewards"])


def test_a_lost_file_that_all_share_costs_only_its_frames(tmp_path, caplog):
    before = trained(tmp_path)
    lost = replay_files._frames_in(files(tmp_path)[0].name)
    files(tmp_path)[0].unlink()
    with corral.Trainer.resume(tmp_path, verbose=False, learning_starts=8) as trainer:
        assert trainer.steps == 400
        assert held(trainer) == {name: values[lost.stop :] for name, values in before.items()}
        assert trainer.learn(10)._agent.algorithm.updates
    assert "is missing. The run goes on without" in caplog.text


def test_a_checkpoint_cannot_name_a_file_elsewhere(tmp_path):
    path = tmp_path / "step-1.safetensors"
    checkpoints.write_file(path, checkpoints.Checkpoint({}, {"replay": {"counters": np.zeros(3)}}, ["../../other"]))
    with pytest.raises(corral.InputError, match="as a part of its replay"):
        checkpoints.read_newest(tmp_path)


def test_a_lost_replay_folder_costs_no_training_and_learning_waits_for_new_steps(tmp_path):
    with replaying("CartPole-v1", "dqn", out=tmp_path, checkpoint_every=200, learning_starts=100) as trainer:
        trained_weights, updates = weights(trainer.learn(400)), trainer._agent.algorithm.updates
    assert checkpoints.oldest_first(tmp_path / "checkpoints")[0].name == "step-000000000000.safetensors"
    shutil.rmtree(tmp_path / "checkpoints" / "replay")
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert trainer.steps == 400
        assert weights(trainer).equal(trained_weights)
        assert trainer.learn(64)._agent.algorithm.updates == updates
        assert trainer.learn(64)._agent.algorithm.updates > updates


@pytest.mark.parametrize("room", [0, 1, 2])
def test_a_checkpoint_that_fills_the_disk_leaves_no_files_behind(room, tmp_path, monkeypatch):
    write, written = tensor_files.write_atomically, []

    def fill_up(path, *parts):
        if len(written) == room:
            raise StorageError("No space left on device")
        written.append(write(path, *parts))

    with replaying("CartPole-v1", "dqn", out=tmp_path, checkpoint_every=10**6, learning_starts=10**6) as trainer:
        before, on_disk = held(trainer.learn(100)), files(tmp_path)
        monkeypatch.setattr(tensor_files, "write_atomically", fill_up)
        with pytest.raises(StorageError):
            trainer.learn(200)  # two more files, and then the checkpoint
        assert files(tmp_path) == on_disk
        assert len(checkpoints.read_newest(tmp_path / "checkpoints").replay_files) == len(on_disk)
        monkeypatch.setattr(tensor_files, "write_atomically", write)
        after = held(trainer.learn(8))
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert held(trainer) == after != before
