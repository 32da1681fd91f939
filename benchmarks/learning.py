"""Scores with default settings, over three seeds: python -m benchmarks.learning [TASK...]

Each is the mean of 50 deterministic episodes of the last policy, on seeds that training never evaluated. Where a task
evaluates as it trains, it is the best policy by those evaluations.
"""

import argparse
import statistics
import tempfile
import time

import gymnasium
import numpy as np

import corral
from benchmarks.measure import print_table
from benchmarks.workloads import sb3_defaults


class HideVelocities(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation * np.array([1, 0, 1, 0], np.float32)


BLIND = {"wrappers": [HideVelocities]}
TASKS = {
    "cartpole": ("CartPole-v1", 100_000, {}, "500"),
    "pendulum": ("Pendulum-v1", 300_000, {}, "-200"),
    "no-velocity-lstm": ("CartPole-v1", 100_000, {**BLIND, "memory": "lstm"}, "500"),
    "no-velocity-feed-forward": ("CartPole-v1", 100_000, BLIND, "fails"),
    "dqn-cartpole": ("CartPole-v1", 50_000, {"algo": "dqn", "eval_every": 5000}, "500"),
    "dqn-lander": ("LunarLander-v3", 100_000, {"algo": "dqn"}, "150"),
    "sac-pendulum": ("Pendulum-v1", 20_000, {"algo": "sac"}, "-170"),
    "td3-pendulum": ("Pendulum-v1", 20_000, {"algo": "td3"}, "-200"),
    "tqc-pendulum": ("Pendulum-v1", 20_000, {"algo": "tqc"}, "-200"),
    "td3-pendulum-sb3-defaults": ("Pendulum-v1", 20_000, sb3_defaults("td3"), "-200"),
    "tqc-pendulum-sb3-defaults": ("Pendulum-v1", 20_000, sb3_defaults("tqc"), "-200"),
}


def run(name: str, seeds: list[int]):
    env, steps, settings, target = TASKS[name]
    scores, seconds = [], []
    for seed in seeds:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            out = folder if "eval_every" in settings else None
            with corral.Trainer(env, out=out, seed=seed, verbose=False, **settings) as trainer:
                trainer.learn(steps)
            policy = corral.load(out) if out else trainer.policy
        seconds.append(time.perf_counter() - start)
        wrappers = settings.get("wrappers", [])
        scores.append(corral.evaluate(policy, env, 50, seed=1000, wrappers=wrappers).mean)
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
