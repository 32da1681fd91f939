"""Training on the two-node cluster. A worker takes seconds to start, so each trainer answers several questions."""

import logging
import os
import time

import numpy as np
import pytest
import torch

import corral
from corral.core.errors import InputError, SimulatorError
from corral.curricula.evolver import Evolver
from corral.integrations.ray import workers
from tests.envs import Counter, RandomWalk
from tests.tasks import trainer_for, weights

pytestmark = pytest.mark.usefixtures("cluster")
ON_RAY = {"collector": "ray", "ray_workers": 2, "ray_cpus": 0.5}


def same_weights(first, second):
    return torch.allclose(weights(first), weights(second), rtol=1e-4, atol=1e-5)


class TestPPO:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, cluster, tmp_path_factory):
        settings = {"n_envs": 5, "frame_stack": 2, "eval_env": "shared"}
        out = tmp_path_factory.mktemp("ppo") / "run"
        with (
            trainer_for(RandomWalk, **settings) as local,
            trainer_for(RandomWalk, out=out, **settings, **ON_RAY) as ray,
        ):
            yield local.learn(240), ray.learn(240)

    def test_it_learns_what_a_local_run_learns(self, pair):
        local, ray = pair
        assert torch.equal(weights(local), weights(ray))
        assert local.progress.episodes == ray.progress.episodes > 0
        assert sorted(one[:3] for one in local.progress.recent) == sorted(one[:3] for one in ray.progress.recent)
        assert "2 workers on Ray with 2 or 3 envs each" in ray.plan

    def test_collect_gives_the_workers_batches(self, pair):
        local, ray = (vars(trainer.collect(100)) for trainer in pair)
        assert ray["observations"].shape == (20, 5, 2)
        for name, array in local.items():
            np.testing.assert_array_equal(ray[name], array, name)

    def test_evaluation_can_borrow_the_workers_envs(self, pair):
        local, ray = pair
        assert ray.evaluate(7).returns == local.evaluate(7).returns
        assert torch.equal(weights(local.learn(80)), weights(ray.learn(80)))

    def test_calls_reach_the_chosen_envs(self, pair):
        local, ray = (trainer.envs for trainer in pair)
        ray.set_attr("label", ["d", "a"], indices=[3, 0])
        assert ray.get_attr("label", [0, 3, 0]) == ("a", "d", "a")
        for ours, theirs in zip(ray.call("get_state"), local.call("get_state"), strict=True):
            np.testing.assert_array_equal(ours["position"], theirs["position"])
        with pytest.raises(AttributeError, match=r"Ray worker 1: .*label"):
            ray.get_attr("label", 4)

    def test_a_resume_goes_on_to_the_bit(self, pair):
        local, ray = pair
        ray.save()
        ray.close()
        with corral.Trainer.resume(ray.out, verbose=False) as resumed:
            assert torch.equal(weights(resumed.learn(160)), weights(local.learn(160)))


def test_workers_start_from_restored_statistics_and_add_to_them_exactly(tmp_path, caplog):
    """The run moves from no workers to two."""
    with trainer_for(Counter, n_envs=2, n_steps=100, out=tmp_path / "run") as first:
        (moments,) = (module for module in first.policy.modules() if hasattr(module, "variance"))
        moments.mean.fill_(5), moments.count.fill_(1000)
        first.save()
    with corral.Trainer.resume(tmp_path / "run", verbose=False, **ON_RAY) as trainer:
        (moments,) = (module for module in trainer.policy.modules() if hasattr(module, "variance"))
        seen = trainer.collect(6)
        at_mean_5 = torch.tensor(seen.observations - 5).flatten(0, 1)
        network = trainer.policy.network
        with torch.no_grad():
            expected = network.value(network.critic(at_mean_5)).view(3, 2)
        np.testing.assert_allclose(seen.values, expected, atol=1e-5)

        trainer.learn(200)
        samples = np.arange(100) % 3
        assert float(moments.count) == 1200
        assert float(moments.mean) == pytest.approx((5000 + 2 * samples.sum()) / 1200, rel=1e-12)
        squares = (1000 * (1 + 25) + 2 * (samples**2).sum()) / 1200
        assert float(moments.variance) == pytest.approx(squares - float(moments.mean) ** 2, rel=1e-9)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"algo": "dqn", "env_kwargs": {"max_episode_steps": 9}}),
        ("Pendulum-v1", {"algo": "sac", "env_kwargs": {"max_episode_steps": 9}}),
    ],
    ids=["dqn", "sac"],
)
def test_replay_is_filled_and_learned_from_as_it_is_locally(env, settings):
    small = {"n_envs": 4, "train_freq": 5, "gradient_steps": 2, "learning_starts": 40, "buffer_size": 500}
    settings = {**settings, **small, "batch_size": 16, "net_arch": [16], "eval_every": 0, "verbose": False}
    with corral.Trainer(env, **settings) as local, corral.Trainer(env, **settings, **ON_RAY) as ray:
        assert same_weights(local.learn(160), ray.learn(160))
        ours, theirs = (trainer._agent.algorithm.replay for trainer in (ray, local))
        np.testing.assert_allclose(ours.stores[0], theirs.stores[0], atol=1e-5)
        np.testing.assert_array_equal(ours.ring.following, theirs.ring.following)
        np.testing.assert_allclose(ray.collect(8).actions, local.collect(8).actions, atol=1e-5)


def test_ray_overlap_gives_the_run_of_local_overlap_and_resumes_exactly(tmp_path):
    settings = {"memory": "gru", "memory_size": 8, "normalize": False, "learning_rate": 0.01}
    with trainer_for(RandomWalk, **settings, **ON_RAY, ray_overlap=True, out=tmp_path / "run") as ray:
        ray.learn(6 * 64)
    with (
        trainer_for(RandomWalk, **settings, overlap=True) as local,
        corral.Trainer.resume(tmp_path / "run", verbose=False) as ray,
    ):
        assert same_weights(ray.learn(2 * 64), local.learn(8 * 64))
        assert ray.collect(8).valid.all()


MAZE = """
import os, gymnasium, numpy as np
from pathlib import Path
from scoring import prize

class Maze(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 99, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, map):
        self.length = int(Path(map).read_text()) + int(Path("extra/more.txt").read_text())
        self.level = self.tag = None

    def reset(self, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.tag == "fail":
            raise RuntimeError("the maze fell in")
        self.count += 1
        return np.full(1, self.count, np.float32), prize, self.count == self.length, False, {}

    def load_level(self, level):
        self.level = level

    def whereabouts(self):
        import ray
        return ray.get_runtime_context().get_node_id(), os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")
"""


def test_a_run_outlives_a_worker_and_a_node_on_files_that_were_sent(cluster, tmp_path, monkeypatch, caplog):
    project = tmp_path / "project"
    (project / "extra").mkdir(parents=True)
    files = {"maze.py": MAZE, "scoring.py": "prize = 2.0", "extra/more.txt": "1", "../map.txt": "3"}
    for name, text in files.items():
        (project / name).write_text(text)
    monkeypatch.chdir(project)
    monkeypatch.setattr("corral.integrations.ray.workers._REPLACING_SECONDS", 3)
    settings = {"env_kwargs": {"map": str(tmp_path / "map.txt")}, "collector": "ray", "ray_workers": 2}

    with trainer_for("maze.py:Maze", **settings) as trainer, caplog.at_level(logging.WARNING, "corral"):
        for name in files:
            (project / name).unlink()
        envs = trainer.learn(64).envs
        envs.set_attr("tag", list("abcd"))
        envs.call("load_level", {"size": 7}, indices=[0, 3])
        assert len({node for node, _, _ in envs.call("whereabouts")}) == 2

        class KillsANode(corral.Callback):
            def on_update(self, trainer):
                if cluster.worker_nodes:
                    cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)

        trainer._callbacks.append(KillsANode())
        try:
            trainer.learn(3 * 64)
            assert "Another worker runs its envs until there is room" in caplog.text
            assert len(set(envs.call("whereabouts"))) == 1
        finally:
            trainer._callbacks.pop()
            cluster.add_node(num_cpus=1, num_gpus=1)
        deadline = time.monotonic() + 100
        while "There is room again" not in caplog.text and time.monotonic() < deadline:
            trainer.learn(64)
        places = envs.call("whereabouts")
        assert len({node for node, _, _ in places}) == 2
        assert envs.get_attr("tag") == tuple("abcd")
        assert envs.get_attr("level") == ({"size": 7}, None, None, {"size": 7})
        assert trainer.progress.restarts == 1
        assert {(one.total_reward, one.length) for one in trainer.progress.recent} == {(8.0, 4)}

        monkeypatch.setattr("corral.integrations.ray.workers._REPLACING_SECONDS", 100)
        os.kill(places[0][1], 9)
        steps = trainer.steps
        assert trainer.learn(64).steps == steps + 64
        assert "Ray worker 0 was lost. It is replaced" in caplog.text

        envs.set_attr("tag", "fail", 3)
        with pytest.raises(SimulatorError, match=r"Ray worker 1: .*the maze fell in"):
            trainer.learn(64)


def test_levels_evolve_on_a_worker_with_a_gpu(tmp_path):
    settings = {"env_kwargs": {"obs": "rays", "max_steps": 8}, "n_envs": 4, "n_steps": 16, "eval_every": 0}
    settings |= {"curriculum": "accel", "round_steps": 16, "eval_episodes": 4, "verbose": False}
    with Evolver("corral/Tiles-v0", **settings, collector="ray", ray_workers=1, ray_gpus=1) as evolver:
        assert evolver.learn(256).progress.episodes > 0
        assert evolver._runner.history.kept > 0


def test_six_workers_on_two_cpus_are_refused_with_both_numbers():
    with pytest.raises(InputError, match="ray_workers=6 asks for 6 CPUs, and the cluster has 2 CPUs on 2 nodes"):
        corral.Trainer("CartPole-v1", collector="ray", ray_workers=6)
    with pytest.raises(InputError, match="asks for 2 GPUs, and the cluster has 1 GPU "):
        corral.Trainer("CartPole-v1", collector="ray", ray_workers=2, ray_gpus=1)
    with pytest.raises(InputError, match=r"asks for 2 CPUs, .* with room for 0 workers"):
        corral.Trainer("CartPole-v1", collector="ray", ray_workers=1, ray_cpus=2, ray_wait="0.5s")


@pytest.mark.parametrize(("fault", "reason"), [(lambda: 1 / 0, "division by zero"), (lambda: os._exit(1), "died")])
def test_a_worker_that_cannot_start_is_given_up_with_its_reason(monkeypatch, fault, reason):
    class Broken(workers.SamplerActor):
        def __init__(self, variables):
            fault()

    monkeypatch.setattr(workers, "SamplerActor", Broken)
    with pytest.raises(SimulatorError, match=f"worker 0 failed to start 3 times: .*{reason}"):
        corral.Trainer("CartPole-v1", collector="ray", ray_workers=1)
