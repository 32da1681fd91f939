"""Simulators that take and give tensors, as users meet them."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import corral
from corral.core.cores import torch_threads
from corral.envs.adapters.tensors import adapt_tensors
from corral.envs.checker.check import check
from corral.envs.resolve import tensor_env_count
from corral.runs.config import Config
from corral.runs.controllers import RandomPlayer
from corral.runs.presets import default_steps
from corral.training.evaluator import Evaluator
from tests.conftest import REPOSITORY
from tests.tasks import trainer_for, weights
from tests.tensor_sims import Clocks, RslRlClocks

FORMS = {
    "isaac lab": Clocks,
    "under gymnasium.make": lambda **kwargs: gymnasium.wrappers.OrderEnforcing(Clocks(**kwargs)),
    "rsl_rl": RslRlClocks,
    "rsl_rl 2": lambda **kwargs: RslRlClocks(old=True, **kwargs),
}


@pytest.fixture(autouse=True)
def no_clocks_yet():
    Clocks.open_copies = Clocks.builds = 0


@pytest.mark.parametrize("finite_horizon", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_steps(form, finite_horizon):
    with corral.make(FORMS[form], env_kwargs={"finite_horizon": finite_horizon}) as envs:
        envs.reset(seed=0)
        count = envs.num_envs
        steps = [envs.step(np.full((count, 1), 30.0)) for _ in range(5)]
        assert [step[0]["policy"][0].tolist() for step in steps] == [[1, 30], [2, 60], [3, 90], [4, 120], [0, 0]]
        assert [step[2][0] for step in steps] == [False] * 4 + [finite_horizon]
        assert [step[3][0] for step in steps] == [False] * 4 + [not finite_horizon]
        first = next(episode for episode in envs.pop_episodes() if episode.env == 0)
        assert first == (0, 15, 5, {"Episode_Reward/age": 7}, {"age": (15, 3, 5)})


@pytest.mark.parametrize("form", FORMS)
def test_a_default_run_builds_one_simulator_and_scores_whole_episodes(form, tmp_path):
    with corral.Trainer(FORMS[form], "auto", out=tmp_path, verbose=False, device="cpu") as trainer:
        trainer.learn(600)
        assert trainer.evaluate(4).returns == [15, 6, 15, 6]
        assert {episode.total_reward for episode in trainer.progress.recent} == {15, 6}
        preprocessor = trainer.policy.preprocessor
        assert [[leaf.name for leaf in side] for side in (preprocessor.actor_leaves, preprocessor.critic_leaves)] == [
            ["policy"],
            ["critic"],
        ]
    assert (Clocks.builds, Clocks.open_copies) == (1, 0)
    assert corral.evaluate(corral.load(tmp_path), FORMS[form], episodes=2).returns == [15, 6]


@pytest.mark.parametrize(("keys", "for_critic"), [(None, ["critic"]), ([], []), (["policy"], [])])
def test_the_actor_sees_only_its_group_whatever_the_critic_sees(keys, for_critic):
    def declaring_one_group():
        env = Clocks()
        del env.groups["teacher"]
        env.single_observation_space = spaces.Dict({"policy": env.single_observation_space["policy"]})
        return env

    with trainer_for(declaring_one_group, critic_obs_keys=keys, kernels=False) as trainer:
        preprocessor = trainer.policy.preprocessor
        assert [leaf.name for leaf in preprocessor.actor_leaves] == ["policy"]
        assert [leaf.name for leaf in preprocessor.critic_leaves] == for_critic


def test_the_exported_policy_needs_only_its_group(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from corral.integrations.onnx_export import export_onnx

    with trainer_for(Clocks, log_std_init=2) as trainer:
        export_onnx(policy := trainer.learn(64).policy, tmp_path / "policy.onnx")
    session, seen = runtime.InferenceSession(tmp_path / "policy.onnx"), np.float32([[2, -1]])
    (only,) = session.get_inputs()
    np.testing.assert_allclose(session.run(None, {only.name: seen})[0], policy.predict({"policy": seen})[0], atol=1e-5)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_resumed_run_equals_an_unbroken_one(kernels, tmp_path):
    settings = {"kernels": kernels, "total_steps": 256, "frame_stack": 2, "overlap": False}
    with trainer_for(Clocks, **settings) as trainer:
        expected = weights(trainer.learn(256))
    with trainer_for(Clocks, out=tmp_path, **settings) as trainer:
        trainer.learn(64).evaluate(2)
        trainer.learn(64)
    with corral.Trainer.resume(tmp_path, Clocks, verbose=False) as trainer:
        assert torch.equal(weights(trainer.learn(128)), expected)


def test_training_staggers_the_episodes_and_logs_only_whole_ones():
    with trainer_for(Clocks, n_envs=64, n_steps=8) as trainer:
        trainer.learn(512)
        assert set(trainer._agent.rollout.rewards[0]) == {1, 2, 3, 4, 5}
        assert {episode[1:3] for episode in trainer.progress.recent} == {(15, 5), (6, 3)}


def test_a_factorys_own_count_is_the_default_and_sets_the_defaults():
    def many(num_envs=1024):
        return Clocks(num_envs)

    with corral.Trainer(many, verbose=False, device="cpu") as trainer:
        assert (trainer.config.n_envs, trainer.config.n_steps, trainer.config.batch_size) == (1024, 24, 768)
    assert Clocks.builds == 1
    assert default_steps(Config.parse({"env": many})) == 4_000_000


@pytest.mark.parametrize(("settings", "episodes"), [({}, 128), ({"algo": "auto"}, 128), ({"eval_episodes": 3}, 3)])
def test_an_evaluation_scores_the_whole_batch(settings, episodes):
    with corral.Trainer(Clocks, n_envs=128, total_steps=10**6, verbose=False, device="cpu", **settings) as trainer:
        assert len(trainer.evaluate().returns) == episodes


def test_a_baseline_steps_the_simulator_on_as_few_threads_as_a_policy():
    with trainer_for(Clocks, kernels=False) as trainer, torch_threads(2):
        evaluator, threads = Evaluator(trainer._agent), set()
        with evaluator.recording(lambda envs: RandomPlayer(envs, 0)):
            evaluator.run(2, True, lambda: threads.add(torch.get_num_threads()))
    assert threads == {1}


def test_a_factory_that_imports_isaac_lab_late_gets_its_own_count():
    def make(num_envs=4096):
        from isaaclab.app import AppLauncher

        return AppLauncher(num_envs)

    assert tensor_env_count(make) == 4096


def test_the_check_builds_one_simulator():
    assert [finding.name for finding in check(Clocks, seconds=0.3).findings] == ["final-observation"]


class Bare:
    """It has batched spaces only, and makes its tensors in `reset`."""

    num_envs, metadata = 3, {"autoreset_mode": "same_step"}
    action_space = spaces.MultiDiscrete([2, 2, 2])

    def __init__(self, convert=torch.Tensor.float):
        self.convert = convert

    def reset(self):
        return torch.zeros(3, 2), {}

    def step(self, actions):
        rewards = self.convert(actions)
        return torch.ones(3, 2, requires_grad=True), rewards[:, None], rewards > 0, rewards < 0, {}


@pytest.mark.parametrize("convert", [torch.Tensor.float, torch.from_numpy])
def test_a_simulator_needs_no_single_spaces_and_may_still_take_arrays(convert):
    with corral.make(lambda: Bare(convert)) as envs:
        assert (envs.single_observation_space.shape, envs.single_action_space) == ((2,), spaces.Discrete(2))
        envs.reset()
        assert envs.step([0, 1, 0])[1].tolist() == [0, 1, 0]


class InInferenceMode(Clocks):
    reset = torch.inference_mode()(Clocks.reset)

    @torch.inference_mode()
    def step(self, actions):
        self.episode_length_buf = self.episode_length_buf.clone()
        return super().step(actions)


class InBfloat16(Clocks):
    def step(self, actions):
        groups, rewards, *flags, _ = super().step(actions)
        groups, rewards = {name: group.bfloat16() for name, group in groups.items()}, rewards.bfloat16()
        return groups, rewards, *flags, {"log": {"paid": rewards.mean()}}


class WithArrayRewards(Clocks):
    def step(self, actions):
        groups, rewards, *others = super().step(actions)
        return groups, rewards.numpy(), *others


@pytest.mark.parametrize("env", [InInferenceMode, InBfloat16, WithArrayRewards])
def test_other_kinds_of_tensors_train_and_score(env):
    with trainer_for(env, kernels=False) as trainer:
        assert trainer.learn(64).evaluate(2).returns == [15, 6]


def test_a_saved_state_returns_to_the_devices_that_it_came_from():
    env, generator = adapt_tensors(Clocks()), torch.Generator()
    env.device = torch.device("meta")  # stands in for a GPU
    env.foreign.get_state = lambda: {"random/state": generator.get_state(), "steps": 3}
    env.foreign.set_state = (restored := {}).update
    env.set_state(env.get_state() | {"tensor/position": np.zeros(4)})
    assert (restored["random/state"].is_cpu, restored["position"].is_meta, restored["steps"]) == (True, True, 3)


def test_the_example_learns():
    drones = f"{REPOSITORY}/examples/tensor_simulator.py:Drones"
    with corral.Trainer(drones, n_envs=256, total_steps=150_000, verbose=False, device="cpu") as trainer:
        assert trainer.learn(150_000).evaluate(50).mean > 60  # a drone that only hovers scores 18
