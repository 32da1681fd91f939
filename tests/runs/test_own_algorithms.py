"""A user's algorithm through every command: in the user's own run, in a moved one and in someone else's."""

import enum
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import corral
from corral.algorithms import DQN, PPO
from corral.core.errors import InputError
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.logs import STEPS
from tests.conftest import REPOSITORY
from tests.envs import Counter
from tests.runs.test_long_life import column
from tests.runs.test_resume import resume
from tests.runs.test_trust import become_another_user, command  # noqa: F401
from tests.tasks import trainer_for

SMALL = {"n_envs": 2, "batch_size": 8, "net_arch": [4], "eval_episodes": 1, "kernels": False, "backend": "inline"}
EXAMPLES = {
    "own_algorithm.py:QRDQN": ("CartPole-v1", {"n_atoms": 3, "learning_starts": 8, "buffer_size": 100}),
    "extra_loss.py:BoundedPPO": ("Pendulum-v1", {"bounds_coef": 0.5, "n_steps": 8, "n_epochs": 1}),
}


def flags(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def train(name, *more):
    """From a copy of the example in the working folder, which is not imported afterwards."""
    shutil.copy(REPOSITORY / "examples" / name.partition(":")[0], "mine.py")
    env, settings = EXAMPLES[name]
    algo = f"mine.py:{name.partition(':')[2]}"
    command("train", env, "--algo", algo, "--steps", 32, "--out", "run", *flags(SMALL | settings), *more)
    for module in imported():
        del sys.modules[module]
    return algo


def imported():
    return [name for name in sys.modules if name.startswith("mine_")]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch, become_another_user):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_moved_run_of_ones_own_needs_no_trust(name, monkeypatch):
    train(name)
    Path("elsewhere").mkdir()
    shutil.move("run", "elsewhere/run")
    monkeypatch.chdir("elsewhere")
    own, value = next(iter(EXAMPLES[name][1].items()))
    changes = {"bounds_coef": 2.0} if own == "bounds_coef" else {}
    command("resume", "run", "--steps", 48, *flags(changes))
    command("eval", "run", "--episodes", 1)
    command("train", "--config", "run", "--steps", 16, "--out", "again")
    assert corral.load("run/policy.safetensors", trust=True).steps == 48
    assert RunFolder("again").read_config()[own] == changes.get(own, value)
    with corral.Trainer(EXAMPLES[name][0], init_from="run", verbose=False, **SMALL) as child:
        assert all(map(torch.equal, child.policy.parameters(), corral.load("run").parameters()))
    with pytest.raises(InputError, match=f"Unknown setting '{own}x'. Did you mean '{own}'"):
        command("resume", "run", "--set", f"{own}x=1")


def test_nothing_is_imported_from_someone_elses_run_without_trust(become_another_user):  # noqa: F811
    train("own_algorithm.py:QRDQN")
    become_another_user()
    for words in (
        ["resume", "run"],
        ["resume", "run", "--set", "n_atoms=3"],
        ["eval", "run"],
        ["video", "run"],
        ["export", "run"],
        ["train", "--config", "run"],
        ["train", "CartPole-v1", "--set", "init_from=run"],
        ["evolve", "--config", "run"],
        ["evolve", "corral/Tiles-v0", "--set", "init_from=run"],
    ):
        with pytest.raises(InputError, match=r"names code.*mine\.py:QRDQN.*--trust"):
            command(*words)
    command("report", "run")
    assert "QRDQN" in Path("run/report.html").read_text()
    assert not imported()
    command("eval", "run", "--episodes", 1, "--trust")
    assert imported()


def test_someone_elses_policy_from_an_extra_loss_needs_no_code(become_another_user):  # noqa: F811
    train("extra_loss.py:BoundedPPO")
    become_another_user()
    command("eval", "run", "--episodes", 1)
    with pytest.raises(InputError, match="names code"):
        command("resume", "run")
    assert not imported()


def test_a_copy_of_the_code_stands_in_for_the_file_that_a_run_names(become_another_user):  # noqa: F811
    train("own_algorithm.py:QRDQN")
    Path("mine.py").rename("copy.py")
    become_another_user()
    algo = "copy.py:QRDQN"
    command("eval", "run", "--episodes", 1, "--algo", algo)
    command("train", "--config", "run", "--algo", algo, "--steps", 16, "--out", "again")
    command("train", "CartPole-v1", "--algo", algo, "--steps", 16, *flags(SMALL | {"init_from": "run"}))
    command("resume", "run", "--steps", 48, "--set", f"algo={algo}")
    assert corral.load("run/policy.safetensors", algo=algo).steps == 48


def test_an_algorithm_evolves_with_settings_of_its_own():
    algo = f"{REPOSITORY}/examples/own_algorithm.py:QRDQN"
    settings = flags(SMALL | EXAMPLES["own_algorithm.py:QRDQN"][1])
    arguments = "--env-arg", "obs=rays", "--env-arg", "max_steps=4"
    command("evolve", "corral/Tiles-v0", "--algo", algo, "--steps", 16, "--out", "run", *settings, *arguments)
    command("resume", "run", "--steps", 32)
    assert (RunFolder("run").read_config()["n_atoms"], column(Path("run"), STEPS)[-1]) == (3, 32)


def test_a_simulator_may_change_the_working_folder(tmp_path):
    def moving():
        os.chdir(tmp_path.parent)
        return Counter()

    Path("mine.py").write_text("from corral.algorithms import PPO\nclass Mine(PPO): ...")
    trainer_for(moving, algo="mine.py:Mine", out="run", kernels=False).close()
    assert RunFolder(tmp_path / "run").read_config()["algo"] == f"{tmp_path}/mine.py:Mine"


class Mode(enum.Enum):
    SOFT = "soft"


class Distilled(DQN):
    class Settings(DQN.Settings):
        teacher: Path | None = None
        api_key: str = ""
        mode: Mode | None = None
        lr: float = 0.1  # another library's name for one of Corral's settings

    class Network(DQN.Network): ...

    network_settings = (*DQN.network_settings, "teacher", "api_key", "mode")


def distil(**settings):
    with corral.Trainer("CartPole-v1", Distilled, out="run", verbose=False, buffer_size=99, **SMALL, **settings) as run:
        run.learn(16)


def test_settings_of_any_plain_type_come_back(monkeypatch, tmp_path):
    Path("teacher.pt").touch()
    distil(teacher="teacher.pt", mode="soft", lr=0.5)
    monkeypatch.chdir(tmp_path.parent)
    with resume(tmp_path / "run") as trainer:
        for settings in (trainer.config, corral.load(tmp_path / "run").settings):
            assert (settings.teacher, settings.mode) == (tmp_path / "teacher.pt", Mode.SOFT)
        assert trainer.config.lr == 0.5
    assert corral.read_config_file(tmp_path / "run")["mode"] == "soft"


def test_someone_elses_text_does_not_reach_code_that_the_user_trusts(become_another_user):  # noqa: F811
    distil(teacher="/theirs.pt")
    shutil.move("run", "theirs")
    become_another_user()
    distil()
    for use in (resume, corral.load, corral.read_config_file, lambda run: corral.load(run, algo=Distilled)):
        with pytest.raises(InputError, match=r"teacher=/theirs\.pt.*--trust"):
            use("theirs")
    resume("theirs", algo=Distilled, teacher=None).close()


def test_a_credential_among_its_settings_is_written_nowhere(monkeypatch):
    distil(api_key="XK93hq27Zp")
    assert [path for path in Path().rglob("*") if path.is_file() and b"XK93hq27Zp" in path.read_bytes()] == []
    with pytest.raises(InputError, match="give api_key again"):
        resume("run")
    for again in ({"api_key": "second"}, {"env_kwargs": {"api_key": "second"}}):
        with resume("run", **again) as trainer:
            assert (trainer.config.api_key, trainer.config.env_kwargs) == ("second", {})
    with pytest.raises(InputError, match="CORRAL_ALGO_API_KEY"):
        corral.load("run")
    monkeypatch.setenv("CORRAL_ALGO_API_KEY", "third")
    assert corral.load("run").settings.api_key == "third"


class Plain(PPO): ...


class Renamed(PPO):
    def setup(self):
        self.add_loss(self.loss, self.add_optimizer("all"))


def test_a_checkpoint_of_other_optimisers_is_refused():
    with trainer_for(Counter, algo=Plain, out="run", kernels=False) as trainer:
        trainer.learn(64)
    with pytest.raises(InputError, match="lacks 'all_optimizer', which Renamed needs"):
        resume("run", algo=Renamed)


def test_a_logged_name_does_not_replace_a_column_of_corrals():
    class Loud(PPO):
        def extra_loss(self, batch, distribution, values):
            self.log(**{STEPS: values.mean() * 0})
            return values * 0

    with trainer_for(Counter, algo=Loud, out="run", kernels=False) as trainer:
        trainer.learn(64)
    assert (column(Path("run"), STEPS), column(Path("run"), f"train/{STEPS}")) == ([64], [0])
