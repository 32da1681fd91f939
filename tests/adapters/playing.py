"""Ways to play that the Atari and EnvPool tests share."""

import numpy as np


def play(envs, steps, seed=0):
    """Frames and rewards of seeded random play."""
    generator, frames, rewards = np.random.default_rng(seed), [], []
    for _ in range(steps):
        frame, reward, *_ = envs.step(generator.integers(envs.single_action_space.n, size=envs.num_envs))
        frames.append(frame)
        rewards.append(reward)
    return np.array(frames), np.array(rewards)


def play_one_game(envs, choose):
    """The rewards, how many episodes the learner saw, and the logged game."""
    rewards, endings = [], 0
    for _ in range(5000):
        _, reward, terminated, _, _ = envs.step([choose()])
        rewards.append(reward[0])
        endings += terminated[0]
        if games := envs.pop_episodes():
            return np.array(rewards), endings, games[0]
    raise AssertionError("the game did not end")
