"""A dm_env with a discount inside its episodes."""

import dm_env
import numpy as np
from dm_env import specs


class Fork(dm_env.Environment):
    """Action 0 pays 1 and ends. Action 1 pays 0 with the given discount, and the next step pays 10."""

    def __init__(self, discount=0.0, last_discount=0.0):
        self.discount, self.last_discount = discount, last_discount

    def observation_spec(self):
        return {"place": specs.DiscreteArray(2), "hint": specs.StringArray(())}

    def action_spec(self):
        return specs.DiscreteArray(2)

    def reset(self):
        self.place = 0
        return dm_env.restart({"place": 0, "hint": "choose"})

    def step(self, action):
        beyond, self.place, seen = self.place, 1, {"place": 1, "hint": "go on"}
        if beyond or action == 0:
            return dm_env.truncation(10.0 if beyond else 1.0, seen, self.last_discount)
        return dm_env.transition(0.0, seen, self.discount)


def learner_return(envs, episodes):
    """The mean of what a learner collects from the start of a Fork with action 1, until its own episode ends."""
    envs.reset()
    returns = []
    for _ in range(episodes):
        was_cut = envs.step([1])[2][0]
        returns.append(envs.step([1])[1][0] * (not was_cut))
    assert {(episode.total_reward, episode.length) for episode in envs.pop_episodes()} == {(10, 2)}
    return np.mean(returns)
