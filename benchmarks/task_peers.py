"""Stable-Baselines3 on one task, in a process of its own. `benchmarks.tasks` starts it, and reads its last line."""

import json
import math
import statistics
import sys
import time

import gymnasium
import psutil
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import task_envs
from corral.envs.adapters.deepmind import DmEnv

LONGEST_EPISODE = 5000  # a greedy policy may never arrive, in a task without a time limit
HIGHWAY_DQN = {  # from highway-env's example for highway-fast-v0
    "policy_kwargs": {"net_arch": [256, 256]},
    "learning_rate": 5e-4,
    "buffer_size": 15_000,
    "learning_starts": 200,
    "batch_size": 32,
    "gamma": 0.8,
    "train_freq": 1,
    "target_update_interval": 50,
}
HIGHWAY_STEPS = 20_000  # that example's length, which sets how fast exploration falls


def make_env(task: str) -> gymnasium.Env:
    env = getattr(task_envs, task)()
    return env if isinstance(env, gymnasium.Env) else gymnasium.wrappers.FlattenObservation(DmEnv(env))


def new_model(peer: str, task: str, seed: int):
    envs = make_vec_env(lambda: make_env(task), seed=seed)
    space = envs.observation_space
    policy = "MultiInputPolicy" if isinstance(space, gymnasium.spaces.Dict) else "MlpPolicy"
    if peer == "sb3-ppo":
        return PPO(policy, VecNormalize(envs, norm_obs=not isinstance(space, gymnasium.spaces.Discrete)), seed=seed)
    if peer == "sb3-dqn":
        return DQN(policy, envs, seed=seed, **HIGHWAY_DQN)
    return SAC(policy, envs, seed=seed)


def run(peer: str, task: str, seed: int, budget: dict, episodes: int) -> dict:
    """The time counts from the start of the process, as it does for Corral."""
    torch.set_num_threads(1 if peer == "sb3-ppo" else torch.get_num_threads())  # more only slow its small networks
    started, model = psutil.Process().create_time(), new_model(peer, task, seed)
    deadline, steps = started + budget.get("time", math.inf), budget.get("steps", 10**9)
    if peer == "sb3-dqn":
        model.exploration_fraction *= HIGHWAY_STEPS / steps
        model.exploration_schedule.end_fraction = model.exploration_fraction
    model.learn(steps, callback=lambda *_: time.time() < deadline)
    seconds = time.time() - started

    envs = make_vec_env(lambda: gymnasium.wrappers.TimeLimit(make_env(task), LONGEST_EPISODE), seed=1000)
    if (normalizer := model.get_vec_normalize_env()) and normalizer.norm_obs:
        envs = VecNormalize(envs, training=False, norm_reward=False)
        envs.obs_rms = normalizer.obs_rms
    returns, _ = evaluate_policy(model, envs, episodes, return_episode_rewards=True)
    return {"score": statistics.fmean(returns), "seconds": round(seconds, 1)}


if __name__ == "__main__":
    print(json.dumps(run(*json.loads(sys.argv[1]))))
