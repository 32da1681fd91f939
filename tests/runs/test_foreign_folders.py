"""A run folder from someone else reaches nothing outside itself."""

import shutil

import pytest

from corral.core.errors import InputError
from corral.reporting.report.groups import read_groups
from corral.reporting.report.page import page
from corral.training.config_files import read_config_file
from tests.envs import Counter
from tests.runs.test_resume import resume
from tests.tasks import trainer_for


@pytest.fixture
def run(tmp_path):
    with trainer_for("CartPole-v1", out=tmp_path / "run") as trainer:
        return trainer.learn(64).out


@pytest.mark.parametrize("name", ["monitor.csv", "checkpoints"])
def test_a_resume_does_not_write_through_a_link(run, tmp_path, name):
    (run / name).symlink_to(shutil.move(run / name, tmp_path / "private"))
    with pytest.raises(InputError, match=f"{name} is a link.*--trust"):
        resume(run)
    resume(run, trust=True).close()


def test_a_report_does_not_show_a_linked_file(run, tmp_path):
    (tmp_path / "private.yaml").write_text("password: hunter2")
    (run / "config.yaml").unlink()
    (run / "config.yaml").symlink_to(tmp_path / "private.yaml")
    shown = page(read_groups([run]))
    assert "hunter2" not in shown
    assert "is a link" in shown


def test_a_resume_does_not_copy_in_a_policy_from_outside(run, tmp_path, monkeypatch):
    trainer_for("CartPole-v1", out=tmp_path / "child", init_from=run).close()
    resume(tmp_path / "child").close()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone else"))
    with pytest.raises(InputError, match=r"starts from.*--trust"):
        resume(tmp_path / "child")


def test_a_runs_config_needs_trust_to_be_repeated_elsewhere(tmp_path, monkeypatch):
    with trainer_for(Counter, out=tmp_path) as trainer:
        trainer.learn(64)
    assert read_config_file(tmp_path)["env"] == "tests.envs:Counter"
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "someone else"))
    for path in (tmp_path, tmp_path / "config.yaml"):
        with pytest.raises(InputError, match=r"names code.*--trust"):
            read_config_file(path)
    assert read_config_file(tmp_path, trust=True)["env"] == "tests.envs:Counter"
    assert read_config_file(tmp_path, "CartPole-v1")["env"] == "CartPole-v1"
