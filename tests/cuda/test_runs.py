"""What users do with a run, from a trainer on the GPU."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import corral
from corral.integrations.onnx_export import export_onnx
from tests.cuda.cases import CASES, Capturable, needs_gpu, trainer_of
from tests.envs import RandomWalk
from tests.tasks import Seeing, SeeingAndRemembering, replaying, trainer_for, weights

pytestmark = needs_gpu


def learner_state(trainer):
    groups = trainer._agent.algorithm.state()[1] | {"policy": {"all": weights(trainer).cpu().numpy()}}
    return {name: {key: np.array(array) for key, array in group.items()} for name, group in groups.items()}


@pytest.mark.parametrize("case", ["schedules", "lstm", "dqn", "sac"])
def test_a_checkpoint_moves_to_the_cpu_and_back(case, tmp_path):
    with trainer_of(case, out=tmp_path) as trainer:
        saved = learner_state(trainer.learn(64))
    for device in ("cpu", "cuda"):
        with corral.Trainer.resume(tmp_path, CASES[case][0], device=device, verbose=False) as trainer:
            assert trainer.policy.device.type == device
            assert ("Numba" in trainer.plan) == (device == "cpu" and case != "lstm")
            np.testing.assert_equal(learner_state(trainer), saved)
            before, saved = saved, learner_state(trainer.learn(64))
        assert (before["policy"]["all"] != saved["policy"]["all"]).any()


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (trainer_for, {"memory": "lstm", "memory_size": 8, "encoder": Capturable, "frame_stack": 2}),
        (replaying, {"algo": "dqn"}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(make, settings, tmp_path):
    settings = {"device": "cuda", "cuda_graphs": True, "total_steps": 256, "learning_rate": "lin_1e-3", **settings}
    with make(RandomWalk, **settings) as straight:
        straight.learn(256)
    with make(RandomWalk, out=tmp_path, **settings) as first_half:
        first_half.learn(128)
    with corral.Trainer.resume(tmp_path, verbose=False) as second_half:
        assert torch.equal(weights(second_half.learn(128)), weights(straight))


@pytest.mark.parametrize("case", ["lstm", "dqn", "sac"])
def test_the_policy_file_acts_on_the_cpu_as_the_trainer_does_on_the_gpu(case, tmp_path):
    with trainer_of(case) as trainer:
        batch, score = trainer.learn(64).collect(16), trainer.evaluate(3)
        loaded = corral.load(trainer.save(tmp_path / "policy.safetensors"))
    assert (loaded.device.type, len(batch)) == ("cpu", 16)
    assert corral.evaluate(loaded, CASES[case][0], 3).returns == pytest.approx(score.returns)
    env, states = CASES[case][0](), [None, None]
    for seed in range(4):
        observation, actions = env.reset(seed=seed)[0], []
        for index, policy in enumerate((loaded, trainer.policy)):
            action, states[index] = policy.predict(observation, states[index])
            actions.append(spaces.flatten(env.action_space, action))
        np.testing.assert_allclose(*actions, atol=1e-2)
        np.testing.assert_allclose(loaded.features(observation), trainer.policy.features(observation), atol=1e-2)


def test_onnx_export_leaves_the_trainer_on_the_gpu(tmp_path):
    pytest.importorskip("onnxscript")
    with trainer_of("lstm") as trainer:
        assert export_onnx(trainer.learn(64).policy, tmp_path / "policy.onnx").stat().st_size
        before = weights(trainer)
        assert not torch.equal(weights(trainer.learn(64)), before)
    assert before.is_cuda


def test_workers_that_start_after_cuda_give_the_same_run():
    found = []
    for backend in ({"backend": "inline"}, {"backend": "process", "workers": 2}):
        with trainer_of("nature", **backend) as trainer:
            found.append(weights(trainer.learn(128)))
    assert torch.equal(*found)


@pytest.mark.parametrize(
    ("env", "settings", "device"),
    [
        (RandomWalk, {}, "cpu"),
        (RandomWalk, {"net_arch": [1024, 1024], "n_steps": 64, "batch_size": 256}, "cuda"),
        (RandomWalk, {"memory": "gru"}, "cuda"),
        (Seeing, {}, "cuda"),
    ],
)
def test_auto_leaves_only_small_mlps_on_the_cpu_and_says_so(env, settings, device):
    with trainer_for(env, device="auto", **settings) as trainer:
        assert trainer.learn(1).policy.device.type == device
        assert ("slower on the GPU" in trainer.plan) == (device == "cpu")


def test_a_task_that_needs_eyes_and_memory_is_solved():
    settings = {"n_envs": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 2e-3, "memory_size": 16}
    with trainer_for(SeeingAndRemembering, device="cuda", memory="lstm", **settings) as trainer:
        assert trainer.learn(8000).evaluate(64).mean > 0.95
