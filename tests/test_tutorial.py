"""The tutorial, from start to end, in one process. Its runs count steps in place of seconds, so a seed fixes them."""

import shutil

import pytest

import corral
from corral.cli.seed_processes import SeedPool
from corral.core import clock
from tests.cli.test_train import command  # noqa: F401
from tests.conftest import REPOSITORY
from tests.test_docs import TUTORIAL, blocks, commands_in

IN_STEPS = "--steps 12k --algo ppo --set backend=inline --set learning_rate=0.002 --set device=cpu"
# What the text relies on, in the order of the commands.
CLAIMS = [
    ["no faults and no warnings"],
    ["It has learned nothing useful", "no better than the neutral action", "One reward term, wear, drowns the others"],
    ["seed 0: It has learned.", "seed 1: It has learned.", "seed 2: It has learned."],
    [],
    ["played the same 30 fresh episodes", "wear=0.05 is better than wear=default"],
    ["It acts as the policy does in onnxruntime"],
]


def seeds_in_this_process(pool, jobs, on_error):
    assert not any(job(clock.now()) for job in jobs.values())


def test_the_tutorial_works_and_prints_what_it_quotes(command, tmp_path, monkeypatch):  # noqa: F811
    pytest.importorskip("onnxscript")
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    monkeypatch.syspath_prepend(tmp_path / "unused")  # so that sys.path is put back
    monkeypatch.setattr(SeedPool, "run", seeds_in_this_process)
    script = "".join(block for _, block in blocks(TUTORIAL, "sh")).replace("--time 20s", IN_STEPS)
    quoted = " ".join("".join(block for _, block in blocks(TUTORIAL, "text")).split())
    for arguments, claims in zip(commands_in(script), CLAIMS, strict=True):
        status, output, errors = command(*arguments)
        assert status == 0, errors
        said = " ".join(output.split())
        assert [claim for claim in claims if claim not in said or claim not in quoted] == []
        assert "No reward was ever seen" not in said.partition("drowns the others")[0]  # the cause comes first

    (_, simulator), (_, driving) = blocks(TUTORIAL, "python")
    assert simulator in (REPOSITORY / "examples/battery.py").read_text()
    exec(driving, names := {})
    action, _ = corral.load("runs/mended").predict(names["observation"])
    assert names["actions"][0] == pytest.approx(action, abs=1e-4)
    assert action[0] > 0  # it buys when power is cheap
