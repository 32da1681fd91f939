import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

import corral
from corral.algorithms.registry import build_policy
from corral.core.cores import torch_threads
from corral.core.errors import ExportError, InputError
from corral.integrations.onnx_export import export_onnx
from corral.runs.storage.policy_file import write_policy

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

VECTOR = Box(-3, 3, (4,))
EVERY_OBSERVATION = Dict(
    state=Box(-5, 5, (3,), np.float64),
    camera=Box(0, 255, (24, 20, 3), np.uint8),
    depth=Box(0, 10, (32, 32)),
    parts=Tuple([Discrete(3, start=-1), MultiDiscrete([2, 4]), MultiBinary(2), Box(0, 9, (), np.int16)]),
    action_mask=MultiBinary(13),
)
EVERY_ACTION = Dict(
    steer=Box(-0.4, 0.4, (2, 1)),
    gear=Discrete(4, start=1),
    more=Tuple([MultiDiscrete([2, 3]), MultiBinary(2), Box(0, 9, (1,), np.int32)]),
)
CASES = {
    "everything": (
        EVERY_OBSERVATION,
        EVERY_ACTION,
        {"memory": "gru", "frame_stack": 3, "activation": "gelu"},
    ),
    "resized": (
        Box(0, 255, (3, 30, 40), np.uint8),
        VECTOR,
        {"encoder": "impala", "resize": 16, "grayscale": True, "use_sde": True},
    ),
    "dqn": (VECTOR, Box(0, 1, (2,)), {"algo": "dqn", "dueling": True, "action_grid": 3}),
    "sac": (VECTOR, Box(0, 5, (2,)), {"algo": "sac", "frame_stack": 2}),
    "td3, a key for the critic": (
        Dict(seen=VECTOR, hidden=Box(0, 255, (12, 12, 3), np.uint8), more=VECTOR),
        Box(0, 5, (2,)),
        {"algo": "td3", "critic_obs_keys": "hidden,more", "frame_stack": 2, "noise_type": "ornstein-uhlenbeck"},
    ),
    "tqc": (VECTOR, Box(0, 5, (2,)), {"algo": "tqc", "layer_norm": True, "residual": True}),
    "masked": (Dict(observation=VECTOR, action_mask=MultiBinary(5)), Discrete(5), {"action_mask": "env"}),
}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with torch_threads(1):
        yield


def new_policy(observations, actions, **settings):
    torch.manual_seed(0)
    policy = build_policy(observations, actions, settings)
    policy.preprocessor.moments.mean.normal_()
    policy.preprocessor.moments.variance.uniform_(0.5, 2)
    return policy


@pytest.mark.parametrize("case", CASES)
def test_a_hundred_raw_observations_give_the_same_actions(tmp_path, case):
    observations, actions, settings = CASES[case]
    policy = new_policy(observations, actions, **settings)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(export_onnx(policy, tmp_path / "policy.onnx"), options)
    inputs = {item.name: item.shape for item in session.get_inputs()}
    outputs = [item.name for item in session.get_outputs()]
    assert {shape[0] for shape in inputs.values()} == {"batch"}
    if case == "everything":
        assert {"observation.state", "observation.parts.1", "state"} <= inputs.keys()
        assert {"action.gear", "action.more.2", "next_state"} <= set(outputs)
    assert str(Path(corral.__file__).parent).encode() not in (tmp_path / "policy.onnx").read_bytes()

    batches, state = batch_space(observations, 3), None
    batches.seed(0)
    carried = {"state": np.zeros((3, inputs["state"][1]), np.float32)} if "state" in inputs else {}
    prefix = "" if case == "masked" else "observation."
    for step in range(100):
        batch, starts = batches.sample(), np.arange(3) == step % 17
        if policy.preprocessor.mask_leaf:
            batch["action_mask"][policy.coding.without_a_choice(batch["action_mask"] != 0)] = 1
        feed = {
            f"{prefix}{leaf.name}".rstrip("."): np.asarray(leaf.pick(batch), leaf.dtype)
            for leaf in policy.preprocessor.layout.leaves
            if leaf.name not in settings.get("critic_obs_keys", "").split(",") or not leaf.name
        }
        if carried:
            carried["state"][starts] = 0
        found = dict(zip(outputs, session.run(None, feed | carried), strict=True))
        carried = carried and {"state": found["next_state"]}
        expected, state = policy.predict(batch, state, starts)
        for leaf in policy.coding.layout.leaves:
            np.testing.assert_allclose(found[f"action.{leaf.name}".rstrip(".")], leaf.pick(expected), atol=1e-5)


def test_the_documented_lines_drive_a_trained_lstm_without_pytorch(tmp_path, run_corral):
    options = {"memory": "lstm", "frame_stack": 2, "n_envs": 2, "n_steps": 32, "eval_every": 0}
    with corral.Trainer("Pendulum-v1", out=tmp_path / "run", verbose=False, **options) as trainer:
        trainer.learn(128)
        export_onnx(trainer.policy, tmp_path / "live.onnx")
    result = run_corral("export", "run")
    assert (result.returncode, result.stderr) == (0, "")
    assert "name it with --out" in run_corral("export", "run").stderr

    observations = np.random.default_rng(0).uniform(-1, 1, (100, 3)).astype(np.float32)
    np.save(tmp_path / "observations.npy", observations)
    documented = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/export.md").read_text(), re.S)[1]
    script = (
        "import sys, numpy; sent = []; drive = sent.append\n"
        "sensor_readings = lambda: numpy.load('../observations.npy')\n"
        f"{documented}\n"
        "numpy.save('../actions.npy', sent); assert not {'torch', 'corral'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "run", check=True)
    state = None
    for observation, action in zip(observations, np.load(tmp_path / "actions.npy"), strict=True):
        expected, state = trainer.policy.predict(observation, state)
        np.testing.assert_allclose(action, expected, atol=1e-5)


class Unfaithful(torch.nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, values):
        return values + torch.compiler.is_exporting()


class Branching(Unfaithful):
    def forward(self, values):
        return values if values.sum() > 0 else -values


@pytest.mark.parametrize(("encoder", "cause"), [(Unfaithful, "differs from predict"), (Branching, "cannot export")])
def test_a_failed_export_leaves_the_old_file(tmp_path, encoder, cause):
    (tmp_path / "policy.onnx").write_text("old")
    with pytest.raises(ExportError, match=cause):
        export_onnx(new_policy(VECTOR, VECTOR, encoder=encoder), tmp_path / "policy.onnx")
    assert (tmp_path / "policy.onnx").read_text() == "old"


def test_a_file_is_neither_trusted_nor_replaced(tmp_path):
    write_policy(tmp_path / "policy", new_policy(VECTOR, VECTOR, encoder=Unfaithful))
    with pytest.raises(InputError, match="--trust"):
        export_onnx(tmp_path / "policy", tmp_path / "policy.onnx")
    with pytest.raises(InputError, match="the policy itself"):
        export_onnx(tmp_path / "policy", tmp_path / "policy", trust=True)
