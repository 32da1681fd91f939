"""What users have stored must open in every later release. These fixtures are never made anew."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import corral
from corral.runs.config_files.reading import read_config_file
from corral.runs.storage.logs import STEPS, read_progress
from tests.conftest import REPOSITORY

FIXTURES = REPOSITORY / "tests" / "fixtures"
RUNS = sorted(path.name for path in FIXTURES.glob("run-*"))


@pytest.mark.legacy
@pytest.mark.parametrize("name", [*RUNS, "policy-1"])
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
        assert not trainer.config.off_policy or len(trainer._agent.learner.replay) == 32
        trainer.learn(16)
    assert [row[STEPS] for row in read_progress(tmp_path / name / "progress.csv")] == [16, 32, 48]
    with corral.Trainer(verbose=False, **read_config_file(FIXTURES / name)) as again:
        assert again.config.net_arch == trainer.config.net_arch == [4]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_every_altered_file_gives_a_result_or_a_clear_error():
    pytest.importorskip("stable_baselines3")
    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzzing"], cwd=REPOSITORY, capture_output=True, text=True, timeout=300
    )
    assert result.stdout == "0 faults\n", result.stdout + result.stderr
