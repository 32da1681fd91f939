"""Finding the food, with the presets as they are: python -m benchmarks.tiles_learning {pixels,rays}

From pixels on the flat level, and from rays on random levels. Scores are on 1,000 fresh episodes.
"""

import argparse
import statistics
import tempfile
import time

import corral
from benchmarks.measure import print_table

ENV = "corral/Tiles-v0"
EPISODES = 1000
TASKS = {"pixels": {"level": "flat"}, "rays": {"level": "random", "obs": "rays"}}
STEPS = {"pixels": 1_000_000, "rays": 10_000_000}


def random_success(env_kwargs: dict) -> float:
    with corral.make(ENV, EPISODES, seed=1000, env_kwargs={**env_kwargs, "obs": "rays"}) as envs:
        envs.reset()
        envs.action_space.seed(0)
        firsts = {}
        while len(firsts) < EPISODES:
            envs.step(envs.action_space.sample())
            firsts = {episode.env: episode.metrics["is_success"] for episode in envs.pop_episodes()} | firsts
    return statistics.fmean(firsts.values())


def run(task: str, seed: int, minutes: float):
    """From pixels, training stops at the first evaluation that finds the food in 97% of episodes."""
    stopping = {"eval_every": 25_000, "stop_reward": 0.97} if task == "pixels" else {"eval_every": 0}
    start = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        corral.Trainer(
            ENV, out=folder, env_kwargs=TASKS[task], seed=seed, time_limit=60 * minutes, **stopping
        ) as trainer,
    ):
        trainer.learn(STEPS[task])
    spent = (time.perf_counter() - start) / 60
    scores = [
        corral.evaluate(trainer.policy, episodes=EPISODES, seed=1000, deterministic=greedy) for greedy in (False, True)
    ]
    rates = [f"{rate:.1%}" for rate in (*(score.mean for score in scores), random_success(TASKS[task]))]
    return seed, f"{spent:.1f}", f"{trainer.steps:,}", *rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    rows = [run(options.task, seed, options.minutes) for seed in options.seeds]
    print_table(["Seed", "Minutes", "Steps", "Success", "With greedy actions", "With random actions"], rows)
    if options.task == "pixels":
        print("Target: 90% within 20 minutes")
