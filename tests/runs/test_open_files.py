"""Files that another program has open. Windows then refuses writes; elsewhere the refusal is imitated."""

import ctypes
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import corral
from corral.core import files
from corral.core.errors import InputError, StorageError
from corral.core.files import remove_file, write_atomically
from corral.reporting.report.reading import read_runs
from corral.runs.storage.log_file import LogFile, pending_path
from corral.runs.storage.logs import STEPS, read_progress
from tests.envs import Counter
from tests.systems import IS_WINDOWS
from tests.tasks import trainer_for

windows_only = pytest.mark.skipif(not IS_WINDOWS, reason="only Windows keeps an open file from being replaced")


@contextmanager
def in_a_spreadsheet(*paths):
    """Open for writing, and shared only with readers, as by Excel."""
    with ExitStack() as stack:
        if IS_WINDOWS:
            kernel32 = ctypes.WinDLL("kernel32")
            for path in paths:
                handle = kernel32.CreateFileW(str(path), 0xC0000000, 1, None, 3, 0, None)
                assert handle > 0
                stack.callback(kernel32.CloseHandle, handle)
        else:
            patch, open_file, replace = stack.enter_context(pytest.MonkeyPatch.context()), Path.open, Path.replace

            def unless_held(path):
                if path in paths:
                    raise PermissionError(13, "Permission denied")
                return path

            patch.setattr(
                Path,
                "open",
                lambda path, mode="r", *more, **options: open_file(
                    path if "r" in mode else unless_held(path), mode, *more, **options
                ),
            )
            patch.setattr(Path, "replace", lambda path, target: replace(path, unless_held(target)))
        yield


def logs_in(folder):
    rows = [(row[STEPS], row.get("wind")) for row in read_progress(folder / "progress.csv")]
    return rows, [line.rpartition(",")[0] for line in (folder / "monitor.csv").read_text().splitlines()[2:]]


def train_in_parts(folder, holding):
    """The logs are held while the run adds rows and a column, when it ends, and when it is resumed."""
    with ExitStack() as held:
        with trainer_for("tests.envs:Counter", out=folder, seed=0) as trainer:
            trainer.learn(64)
            held.enter_context(holding(folder / "progress.csv", folder / "monitor.csv"))
            trainer.learn(64).record("wind", 3.0)
            trainer.learn(64)
        assert read_runs([folder])[0][0].latest(STEPS) == 192
        with corral.Trainer.resume(folder, verbose=False) as trainer:
            trainer.learn(64)
            held.close()
            trainer.learn(64)


def test_a_spreadsheet_neither_ends_the_run_nor_costs_a_row(tmp_path, caplog):
    train_in_parts(tmp_path / "free", lambda *_: ExitStack())
    train_in_parts(tmp_path / "held", in_a_spreadsheet)
    assert logs_in(tmp_path / "held") == logs_in(tmp_path / "free")
    assert logs_in(tmp_path / "held")[0][-1][0] == 320
    assert not list(tmp_path.glob("held/*.pending"))
    assert caplog.text.count("the log is in progress.csv.pending") == 1


def test_the_user_may_put_the_pending_log_in_place(tmp_path):
    log = LogFile(path := tmp_path / "progress.csv")
    log.rewrite(b"1")
    with in_a_spreadsheet(path):
        log.append(b"2")
    pending_path(path).replace(path)
    log.append(b"3")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"123"]


@pytest.mark.skipif(IS_WINDOWS, reason="making a link needs a privilege")
def test_a_pending_log_may_not_lead_out_of_the_folder(tmp_path):
    with trainer_for(Counter, out=tmp_path / "run") as trainer:
        trainer.learn(64)
    (tmp_path / "run/monitor.csv.pending").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="leaves the run folder"):
        corral.Trainer.resume(tmp_path / "run", env=Counter)


@windows_only
def test_a_file_is_replaced_once_its_reader_lets_go(tmp_path):
    (path := tmp_path / "policy").write_bytes(b"old")
    with path.open("rb") as reader:
        with pytest.raises(StorageError, match="another program has it open"):
            write_atomically(path, b"new", patience=0)
        threading.Timer(0.2, reader.close).start()
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


@windows_only
def test_a_virus_scanner_may_hold_any_file_for_a_moment(tmp_path, monkeypatch, caplog):
    def scan(path):
        threading.Timer(0.1, path.open("rb").close).start()

    sync_file = files.sync_file
    monkeypatch.setattr(files, "sync_file", lambda file: (sync_file(file), scan(Path(file.name))))
    log = LogFile(path := tmp_path / "progress.csv")
    log.rewrite(b"1")
    log.rewrite(b"2")
    assert (path.read_bytes(), caplog.text) == (b"2", "")
    scan(path)
    remove_file(path)
    assert not list(tmp_path.iterdir())
