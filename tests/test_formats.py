"""What users have stored must open in every later release. These fixtures are never made anew."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import corral
from corral.nn.tensor_files import read_tensors, write_tensors
from corral.reporting.report.groups import read_groups
from corral.reporting.report.page import page
from corral.runs.storage.logs import STEPS, read_progress
from tests.conftest import REPOSITORY

FIXTURES = REPOSITORY / "tests" / "fixtures"
RUNS = sorted(path.name for path in FIXTURES.glob("run-*"))


@pytest.mark.legacy
@pytest.mark.parametrize("name", [*RUNS, "policy-1", "policy-2"])
def test_a_stored_policy_acts_as_it_did(name):
    policy, state = corral.load(FIXTURES / name / "policy.safetensors"), None
    record = json.loads((FIXTURES / name / "actions.json").read_text())
    for observation, expected in zip(record["observations"], record["actions"], strict=True):
        action, state = policy.predict(policy.observation_space.from_jsonable(observation)[0], state)
        (expected,) = policy.action_space.from_jsonable(expected)
        found, expected = (spaces.flatten(policy.action_space, value) for value in (action, expected))
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_and_its_config_starts_another(name, tmp_path):
    shutil.copytree(FIXTURES / name, tmp_path / name)
    with corral.Trainer.resume(tmp_path / name, verbose=False) as trainer:
        assert trainer.steps == 32
        assert trainer._agent.in_episodes == trainer.config.env.startswith("corral/")  # those save their state
        assert not trainer.config.off_policy or len(trainer._agent.algorithm.replay) == 32
        trainer.learn(16)
    assert [row[STEPS] for row in read_progress(tmp_path / name / "progress.csv")] == [16, 32, 48]
    with corral.Trainer(verbose=False, **corral.read_config_file(FIXTURES / name)) as again:
        assert again.config.net_arch == trainer.config.net_arch == [4]


@pytest.mark.parametrize(
    ("name", "pattern", "kind"),
    [
        ("run-ppo-1", "config.yaml", "config"),
        ("run-ppo-1", "policy.safetensors", "policy"),
        ("run-ppo-1", "checkpoints/*", "checkpoint"),
        ("evolve-1", "levels/curriculum.yaml", "levels"),
    ],
)
def test_a_newer_format_is_refused_and_stays_as_it_is(name, pattern, kind, tmp_path):
    (path,) = shutil.copytree(FIXTURES / name, tmp_path / name).glob(pattern)
    if path.suffix == ".yaml":
        path.write_text(path.read_text().replace("_version: 1", "_version: 9"))
    else:
        write_tensors(path, kind, 9, *read_tensors(path, kind, 1))
    before, trainer = path.read_bytes(), corral.curricula.Evolver if kind == "levels" else corral.Trainer
    with pytest.raises(corral.InputError, match=rf"{kind} format 9, and this Corral reads up to \d. Upgrade"):
        trainer.resume(tmp_path / name, verbose=False)
    assert path.read_bytes() == before


def test_a_resumed_run_is_written_in_formats_that_the_first_release_calls_newer(tmp_path):
    run = shutil.copytree(FIXTURES / "run-ppo-1", tmp_path / "run")
    with corral.Trainer.resume(run, verbose=False) as trainer:
        checkpoint = trainer.learn(16).save()
    assert "config_version: 2\n" in (run / "config.yaml").read_text()
    with pytest.raises(corral.InputError, match="checkpoint format 2"):
        read_tensors(checkpoint, "checkpoint", 1)


def test_a_stored_group_of_seeds_is_read_with_its_verdicts_and_resumes(tmp_path, run_corral):
    group = shutil.copytree(FIXTURES / "seeds-1", tmp_path / "group")
    ((run,),) = (one.runs for one in read_groups([group]))
    assert (run.problems, run.is_unfinished, run.verdict.steps, "torch" in run.provenance.versions) == (
        [],
        False,
        32,
        True,
    )
    assert "worst: return" in page(read_groups([group]))
    assert run_corral("resume", "group", "--steps", 48).returncode == 0
    assert [read_progress(group / f"seed-{seed}/progress.csv")[-1][STEPS] for seed in (0, 1)] == [48, 48]


def test_a_run_stores_no_name_of_a_module_of_ours(tmp_path):
    settings = {"curriculum": "random", "n_envs": 2, "n_steps": 8, "eval_episodes": 1, "eval_every": 16}
    env_kwargs = {"obs": "rays", "max_steps": 4}
    with corral.curricula.Evolver("corral/Tiles-v0", env_kwargs=env_kwargs, out=tmp_path, **settings) as evolver:
        evolver.learn(32)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"best.safetensors", "curriculum.yaml", "kept.jsonl"} <= {path.name for path in files}
    assert [path.name for path in files if re.search(rb"corral\.[a-z]+\.", path.read_bytes())] == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_every_altered_file_gives_a_result_or_a_clear_error():
    pytest.importorskip("stable_baselines3")
    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzzing"], cwd=REPOSITORY, capture_output=True, text=True, timeout=300
    )
    assert result.stdout == "0 faults\n", result.stdout + result.stderr
