"""Tiny tasks for the algorithm, and shorthand for training on them."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_map_only

import corral
from corral.data.replay_batches import ReplaySource
from corral.training.assembly import new_agent


def trainer_for(env, **settings):
    small = {"n_envs": 4, "n_steps": 16, "batch_size": 32, "n_epochs": 2, "eval_every": 0}
    return corral.Trainer(env, **{**small, "backend": "inline", "device": "cpu", "verbose": False, **settings})


def weights(trainer):
    return torch.cat([value.flatten().double() for value in trainer.policy.state_dict().values()])


def fill(trainer):
    """One rollout, with no update."""
    trainer._agent.collect()
    return trainer._agent.rollout


def drawn_from_replay(trainer, minibatches):
    """A source that has drawn that many minibatches at once from the trainer's replay."""
    algorithm = trainer._agent.algorithm
    parts = algorithm.replay, algorithm.hindsight, trainer.config.batch_size, minibatches, np.random.default_rng(0)
    source, recipe = ReplaySource(trainer.policy, *parts), algorithm.draw_options(0)
    assert source.draw(recipe, recipe.reward_limit if algorithm.clips_rewards else np.inf)
    return source


def figures_without_values(trainer, batch):
    """Take a gradient step on the meta device. It has shapes and no values, so a host sync raises there."""
    backend = new_agent(trainer.config, trainer.envs, torch.device("meta")).algorithm.backend.autograd
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), batch)
    return torch.cat([backend.minimize(objective, batch) for objective in backend.objectives.values()])


class Sampler(gymnasium.Env):
    """Shows random observations from any space, and insists on actions inside its own."""

    def __init__(self, observation_space, action_space, limit=5):
        self.observation_space, self.action_space, self.limit = observation_space, action_space, limit

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        self.action = action
        terminated = self.np_random.random() < 0.1
        return self._observe(), self.np_random.normal(), terminated, self.steps >= self.limit, {}


class Riddle(gymnasium.Env):
    """Draws a secret bit, shows `clue(step)` for `length` steps, and pays `score(action)` at the end."""

    length = 1
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret, self.steps = int(self.np_random.integers(2)), 0
        return self.clue(), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == self.length
        return self.clue(), float(self.score(action)) * ended, ended, False, {}

    def score(self, action):
        return action == self.secret


class Sign(gymnasium.Env):
    """Shows a normal number in the given units, and pays 1 for naming its sign. 20 is perfect and 10 is chance."""

    def __init__(self, algo="ppo", dtype=np.float32, offset=0, scale=1):
        self.dtype, self.offset, self.scale = dtype, offset, scale
        limit = np.inf if np.dtype(dtype).kind == "f" else 2**62
        self.observation_space = spaces.Box(-limit, limit, (1,), dtype)
        self.action_space = spaces.Box(-1, 1, (1,)) if algo == "sac" else spaces.Discrete(2)

    def show(self):
        return np.array([self.number * self.scale]).astype(self.dtype) + self.dtype(self.offset)

    def pay(self, action):
        return float((np.ravel(action)[0] > 0) == (self.number > 0))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.steps = self.np_random.normal(), 0
        return self.show(), {}

    def step(self, action):
        reward = self.pay(action)
        self.number, self.steps = self.np_random.normal(), self.steps + 1
        return self.show(), reward, self.steps == 20, False, {}


def distant_sign():
    return gymnasium.wrappers.NormalizeObservation(Sign(dtype=np.float64, offset=1e8))


def sign_trainer(env, algo="ppo", **settings):
    """A trainer that has had just enough steps to learn `Sign`."""
    quick = {"n_envs": 4, "n_steps": 64, "batch_size": 64}
    if algo != "ppo":
        quick = {"n_steps": 1, "learning_starts": 100, "train_freq": 8, "gradient_steps": 8, "batch_size": 64}
    shared = {"net_arch": [32], "gamma": 0.5, "learning_rate": 3e-3, "eval_every": 0, "backend": "inline"}
    return corral.Trainer(env, algo, device="cpu", verbose=False, **{**quick, **shared, **settings}).learn(2000)


def sign_score(policy, env):
    """The mean return of `predict`."""
    total = 0
    for seed in range(5):
        (observation, _), state = env.reset(seed=seed), None
        for _ in range(20):
            action, state = policy.predict(observation, state)
            observation, reward, *_ = env.step(action)
            total += reward
    return total / 5


class Seeing(Riddle):
    """The secret is the half of the picture that holds a bright square."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def clue(self):
        picture = np.zeros((16, 16, 3), np.uint8)
        top, left = self.np_random.integers(12), 8 * self.secret + self.np_random.integers(4)
        picture[top : top + 4, left : left + 4] = 255
        return picture


class Remembering(Riddle):
    """The secret shows on the first step alone."""

    length = 4
    observation_space = spaces.Box(-1, 1, (1,))

    def clue(self):
        return np.float32([(2 * self.secret - 1) * (self.steps == 0)])


class SeeingAndRemembering(Seeing):
    length = 3

    def clue(self):
        return super().clue() * np.uint8(self.steps == 0)


class Mixed(Riddle):
    """Each part of the action earns a quarter, and each depends on the secret."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict(
        gear=spaces.Discrete(3, start=-1),
        steer=spaces.Box(10, 20, (1,)),
        more=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3], start=[5, 0])]),
    )

    def clue(self):
        return self.secret

    def score(self, action):
        bit, (switches, dials) = self.secret, action["more"]
        parts = [
            action["gear"] == 2 * bit - 1,
            (action["steer"][0] > 15) == bit,
            list(switches) == [bit, 1 - bit],
            list(dials) == [5 + bit, 2 * bit],
        ]
        return np.mean(parts)


class FewLegal(gymnasium.Env):
    """Two of many actions are legal. From step `empty_at` on, none is."""

    def __init__(self, size=1400, empty_at=None):
        self.action_space = spaces.Discrete(size)
        self.observation_space = spaces.Dict(x=spaces.Box(0, 1, (2,)), action_mask=spaces.MultiBinary(size))
        self.empty_at, self.total = empty_at, 0

    def _observe(self):
        self.mask = np.zeros(self.action_space.n, np.int8)
        if self.empty_at is None or self.total < self.empty_at:
            self.mask[self.np_random.choice(len(self.mask), 2, replace=False)] = 1
        return {"x": self.np_random.random(2, np.float32), "action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert self.mask[action], "illegal action"
        self.total += 1
        return self._observe(), self.np_random.random(), self.total % 7 == 0, False, {}


class Flatten(torch.nn.Module):
    """A user's encoder."""

    def __init__(self, space, width=6):
        super().__init__()
        self.space = space
        self.layers = torch.nn.Sequential(torch.nn.Linear(spaces.flatdim(space), width), torch.nn.Dropout(0.1))

    def forward(self, inputs):
        parts = inputs.values() if isinstance(inputs, dict) else [inputs]
        return self.layers(torch.cat([part.flatten(1) for part in parts], dim=1))


def replaying(env, algo, **settings):
    """A small DQN or SAC trainer."""
    small = {"n_envs": 2, "n_steps": 1, "batch_size": 8, "net_arch": [16], "buffer_size": 1000, "learning_starts": 8}
    quiet = {"eval_every": 0, "backend": "inline", "device": "cpu", "verbose": False, "preset": False}
    return corral.Trainer(env, algo, **small | quiet | settings)


class BitFlipping(gymnasium.Env):
    """Flip bits until they equal the goal's (Andrychowicz et al. 2017). Random play all but never does."""

    def __init__(self, bits=15):
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(-1).astype(float)

    def _observe(self):
        return {"observation": self.state.copy(), "achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self._observe(), reward, reward == 0, self.steps >= self.bits, {"is_success": reward == 0}
