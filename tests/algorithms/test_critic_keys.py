"""`critic_obs_keys`: the critic learns from a key that the actor never sees and that acting never asks for."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FilterObservation

import corral
from corral.core.errors import InputError
from tests.tasks import Riddle, Sampler, drawn_from_replay, fill, replaying, trainer_for

VECTOR, PICTURE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (12, 12, 3), np.uint8)


class Lottery(Riddle):
    """Pays its secret, which only the key `hidden` shows."""

    observation_space = spaces.Dict(hidden=spaces.Box(0, 1, (1,)), seen=spaces.Box(-9, 9, (1,)))
    action_space = spaces.Box(-1, 1, (1,))

    def clue(self):
        return {"hidden": np.float32([self.secret]), "seen": np.float32([self.np_random.uniform(-1, 1)])}

    def score(self, action):
        return self.secret


def new_trainer(env, algo, **settings):
    make = trainer_for if algo in ("ppo", "a2c") else replaying
    return make(env, algo=algo, **{"critic_obs_keys": ["hidden"], "net_arch": [16], **settings})


@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", "tqc"])
def test_the_critic_learns_from_its_key(algo):
    with new_trainer(Lottery, algo, learning_rate=0.01, batch_size=32, normalize="obs") as trainer:
        trainer.learn(1500 if algo == "ppo" else 400)
        if algo == "ppo":
            rollout = fill(trainer)
            values, rewards = rollout.values[:-1], rollout.rewards
        else:
            batch = next(drawn_from_replay(trainer, 1).minibatches())
            values = trainer.policy.network.critic(batch.observations, batch.actions).mean(1).detach().numpy()
            rewards = batch.rewards.numpy()
    assert np.abs(values - rewards).mean() < 0.2  # 0.5 without the key


CASES = {
    "a2c": ("a2c", VECTOR, VECTOR, {}),
    "memory": ("ppo", VECTOR, VECTOR, {"memory": "lstm", "memory_size": 8, "frame_stack": 2}),
    "a critic without memory": ("ppo", VECTOR, spaces.Discrete(3), {"memory": "gru", "critic_memory": "none"}),
    "a hidden image": ("ppo", VECTOR, PICTURE, {"frame_stack": 2}),
    "a seen image": ("ppo", PICTURE, VECTOR, {}),
    "float64": ("ppo", VECTOR, spaces.Box(1e9, 1e9 + 1, (2,), np.float64), {"frame_stack": 3}),
    "both named": ("ppo", VECTOR, VECTOR, {"obs_keys": ["seen"], "critic_obs_keys": ["seen", "hidden"]}),
    "nested": ("sac", VECTOR, spaces.Dict(a=VECTOR, b=spaces.MultiBinary(2)), {"frame_stack": 2}),
    "td3": ("td3", VECTOR, PICTURE, {}),
    "tqc": ("tqc", PICTURE, VECTOR, {"n_quantiles": 3}),
}


@pytest.mark.parametrize(("algo", "seen", "hidden", "settings"), CASES.values(), ids=list(CASES))
def test_acting_neither_needs_the_key_nor_depends_on_it(algo, seen, hidden, settings, tmp_path):
    def env():
        return Sampler(spaces.Dict(hidden=hidden, seen=seen), VECTOR)

    with new_trainer(env, algo, **settings) as trainer:
        policy = corral.load(trainer.learn(24).save(tmp_path / "policy.safetensors"))
        network = trainer.policy.network
        inputs = {key: torch.randn(3, *box.shape) for key, box in policy.preprocessor.input_spaces.items()}
        others = {key: value if key == "seen" else value + 1 for key, value in inputs.items()}
        state, noise = torch.zeros(3, network.state_size), torch.ones(3, sum(network.noise_columns))
        assert network.explore(inputs, state, None, noise).actions.equal(network.explore(others, state, None, noise)[0])
    observation = policy.observation_space.sample()
    np.testing.assert_array_equal(policy.predict({"seen": observation["seen"]})[0], policy.predict(observation)[0])
    np.testing.assert_array_equal(policy.features({"seen": observation["seen"]}), policy.features(observation))
    envs = lambda: FilterObservation(env(), ["seen"]), env
    without, whole = (corral.evaluate(policy, one, 2, backend="inline") for one in envs)
    np.testing.assert_array_equal(without.returns, whole.returns)


def test_a_mask_still_holds():
    class Masked(Sampler):
        def _observe(self):
            return super()._observe() | {"action_mask": np.int8([0, 1, 0])}

    space = spaces.Dict(action_mask=spaces.MultiBinary(3), hidden=VECTOR, seen=VECTOR)
    with new_trainer(lambda: Masked(space, spaces.Discrete(3)), "ppo") as trainer:
        assert (fill(trainer.learn(64)).actions == 1).all()
        assert trainer.policy.predict({"seen": [0, 0], "action_mask": [0, 0, 1]})[0] == 2


class Reaching(Sampler):
    def __init__(self):
        super().__init__(spaces.Dict(achieved_goal=VECTOR, desired_goal=VECTOR, observation=VECTOR), VECTOR)

    def _observe(self):
        return super()._observe() | {"desired_goal": np.float32([0.5, 0.5])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {}), *rest


@pytest.mark.parametrize(("algo", "settings"), [("sac", {}), ("td3", {"ddpg": True}), ("tqc", {})])
def test_hindsight_relabels_with_a_goal_that_only_the_critic_sees(algo, settings):
    settings = settings | {"hindsight": "future", "critic_obs_keys": "achieved_goal", "normalize": False}
    with new_trainer(Reaching, algo, batch_size=64, **settings) as trainer:
        batch = next(drawn_from_replay(trainer.learn(60), 1).minibatches())
        assert trainer.policy.predict({"observation": [0, 0], "desired_goal": [0, 0]})[0].shape == (2,)
    distances = (batch.next_observations["achieved_goal"] - batch.observations["desired_goal"]).abs().sum(1)
    torch.testing.assert_close(batch.rewards, -distances)
    assert (distances == 0).any()


@pytest.mark.parametrize(
    ("algo", "settings", "cause"),
    [
        ("ppo", {"critic_obs_keys": ["hiden"]}, "Did you mean 'hidden'"),
        ("ppo", {"critic_obs_keys": ["hidden", "seen"]}, "nothing for the actor"),
        ("ppo", {"memory": "gru", "critic_memory": "shared"}, "its own memory"),
        ("dqn", {"action_grid": 2}, "not dqn"),
    ],
)
def test_refusals(algo, settings, cause):
    with pytest.raises(InputError, match=cause):
        new_trainer(Lottery, algo, **settings)


@pytest.mark.parametrize(
    "change", [{"critic_obs_keys": ["seen"]}, {"layer_norm": True}, {"ddpg": True}, {"n_critics": 3}], ids=str
)
def test_a_resume_refuses_what_would_give_the_checkpoint_another_meaning(change, tmp_path):
    with new_trainer(Lottery, "td3", out=tmp_path) as trainer:
        trainer.learn(4)
    with pytest.raises(InputError, match=r"cannot change|does not fit"):
        corral.Trainer.resume(tmp_path, Lottery, verbose=False, **change)
