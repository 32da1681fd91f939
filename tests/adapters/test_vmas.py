"""A real tensor simulator. VMAS needs the old `gym`, so these run where that is installed."""

import numpy as np
import pytest

import corral

pytestmark = pytest.mark.legacy
vmas = pytest.importorskip("vmas")


def spread(num_envs=256, **kwargs):
    return vmas.make_env("simple_spread", num_envs, max_steps=25, n_agents=1, **kwargs)


@pytest.mark.parametrize("kwargs", [{}, {"terminated_truncated": True, "dict_spaces": True}])
def test_its_steps_are_those_of_vmas_with_a_reset_where_an_episode_ends(kwargs):
    own = spread(3)
    own.reset(seed=4)
    expected = [own.step([np.full((3, 2), 0.5, np.float32)]) for _ in range(4)]
    with corral.make(spread, 3, env_kwargs=kwargs) as envs:
        envs.reset(seed=4)
        envs.steps[1] = 21
        for observations, rewards, *_ in expected:
            seen, paid, terminated, truncated, info = envs.step({"agent_0": np.full((3, 2), 0.5)})
            np.testing.assert_array_equal(paid, rewards[0])
            np.testing.assert_array_equal(seen["agent_0"][0], observations[0][0])
        assert (terminated.tolist(), truncated.tolist()) == ([False] * 3, [False, True, False])
        np.testing.assert_array_equal(info["final_obs"][1]["agent_0"], observations[0][1])
        assert envs.steps.tolist() == [4, 0, 4]
        assert not seen["agent_0"][1, 2:4].any()  # it starts at rest


def test_it_trains_on_its_device():
    with corral.Trainer(spread, kernels=False, device="cpu", verbose=False) as trainer:
        before = trainer.evaluate(256).mean
        assert "stay on the simulator's device" in trainer.plan
        assert trainer.learn(40_000).evaluate(256).mean > before + 2


def test_opposed_agents_are_refused():
    with pytest.raises(corral.InputError, match="adversaries"):
        corral.make(lambda: vmas.make_env("simple_tag", 2))
