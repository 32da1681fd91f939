"""Scores with default settings, over three seeds: python -m benchmarks.learning [TASK...]

Each is the mean of 50 deterministic episodes of the last policy, on seeds that training never evaluated.
"""

import argparse
import statistics
import time

import gymnasium
import numpy as np

import corral
from benchmarks.measure import print_table


class HideVelocities(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation * np.array([1, 0, 1, 0], np.float32)


BLIND = {"wrappers": [HideVelocities]}
TASKS = {
    "cartpole": ("CartPole-v1", 100_000, {}, "500"),
    "pendulum": ("Pendulum-v1", 300_000, {}, "-200"),
    "lander": ("LunarLander-v3", 1_000_000, {}, "240"),
    "hopper": ("Hopper-v5", 1_000_000, {}, "2,400"),
    "no-velocity-lstm": ("CartPole-v1", 100_000, {**BLIND, "memory": "lstm"}, "500"),
    "no-velocity-feed-forward": ("CartPole-v1", 100_000, BLIND, "fails"),
}


def run(name: str, seeds: list[int]):
    env, steps, settings, target = TASKS[name]
    scores, seconds = [], []
    for seed in seeds:
        start = time.perf_counter()
        with corral.Trainer(env, seed=seed, verbose=False, **settings) as trainer:
            trainer.learn(steps)
        seconds.append(time.perf_counter() - start)
        wrappers = settings.get("wrappers", [])
        scores.append(corral.evaluate(trainer.policy, env, 50, seed=1000, wrappers=wrappers).mean)
    each = ", ".join(f"{score:,.0f}" for score in scores)
    mean = f"**{statistics.fmean(scores):,.0f}**"
    return f"{name} ({env})", f"{steps:,}", each, mean, target, f"{statistics.median(seconds):.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    header = "Task", "Steps", "Seeds", "Mean", "Target", "Seconds a run"
    print_table(header, (run(name, options.seeds) for name in options.tasks or TASKS))
