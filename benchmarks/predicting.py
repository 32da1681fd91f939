"""`predict` against SB3's, with 64x64 networks: python -m benchmarks.predicting"""

import time
from collections.abc import Callable

import gymnasium
import stable_baselines3
import torch

import corral
from benchmarks.measure import alternate, print_table

# The env, the algorithm, the batch size or None for one observation, and whether the action is the best one.
CASES = [
    ("CartPole-v1", "ppo", None, True),
    ("Pendulum-v1", "ppo", None, True),
    ("CartPole-v1", "ppo", None, False),
    ("CartPole-v1", "dqn", None, True),
    ("Pendulum-v1", "sac", None, True),
    ("Pendulum-v1", "ppo", 64, True),
]


def microseconds(predict: Callable[..., object], observation: object, deterministic: bool, calls: int) -> float:
    started = time.thread_time()
    for _ in range(calls):
        predict(observation, deterministic=deterministic)
    return (time.thread_time() - started) / calls * 1e6


def compare(env: str, algo: str, rows: int | None, deterministic: bool) -> list[object]:
    with corral.Trainer(env, algo=algo, net_arch=[64, 64], seed=0, verbose=False) as trainer:
        policy = trainer.policy
    corral.evaluate(policy, episodes=1)  # compiles the kernels, should the cache be cold
    peer = getattr(stable_baselines3, algo.upper())(
        "MlpPolicy", env, policy_kwargs={"net_arch": [64, 64]}, device="cpu"
    )
    space = policy.observation_space
    observation = (gymnasium.vector.utils.batch_space(space, rows) if rows else space).sample()
    contenders = {
        "corral": lambda: microseconds(policy.predict, observation, deterministic, 1000),
        "sb3": lambda: microseconds(peer.predict, observation, deterministic, 100),
    }
    ours, theirs = alternate(contenders, 15).values()
    actions = "best" if deterministic else "sampled"
    return [env, algo, rows or "one", actions, f"{ours:.1f}", f"{theirs:.0f}", f"{ours / theirs:.3f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)  # which is SB3's fastest here
    header = ["Env", "Algorithm", "Observations", "Actions", "Corral, µs", "SB3, µs", "Share of SB3's time"]
    print_table(header, (compare(*case) for case in CASES))
