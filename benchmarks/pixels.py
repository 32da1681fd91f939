"""Learning from pixels on the CPU, against the clock: python -m benchmarks.pixels {pong,starpilot} FOLDER"""

import argparse
import statistics

import numpy as np

import corral
from benchmarks.measure import print_table
from benchmarks.workloads import PONG
from corral.runs.storage.logs import read_progress

STARPILOT = "envpool:StarpilotEasy-v0"


def print_curve(trainer: corral.Trainer) -> None:
    rows = [row for row in read_progress(trainer.out / "progress.csv") if "rollout/ep_rew_mean" in row]
    shown = [rows[round(index)] for index in np.linspace(0, len(rows) - 1, 9)]
    cells = [(row["time/time_elapsed"] / 60, row["time/total_timesteps"], row["rollout/ep_rew_mean"]) for row in shown]
    header = "Minutes", "Steps", "Mean score of the last 100 training games"
    print_table(header, [(f"{minutes:.1f}", f"{steps:,.0f}", f"{score:.1f}") for minutes, steps, score in cells])


def pong(folder: str) -> None:
    """The preset as it is, for an hour or until an evaluation is clearly positive."""
    stopping = {"time_limit": "1h", "stop_reward": 5, "eval_every": 150_000, "eval_episodes": 4}
    with corral.Trainer(PONG, out=folder, **stopping) as trainer:
        trainer.learn(10_000_000)
    print_curve(trainer)
    print(
        f"Fresh games: {corral.evaluate(trainer.policy, episodes=10, seed=1000, deterministic=False)} (target: above 0)"
    )


def random_score(episodes: int) -> float:
    with corral.make(STARPILOT, episodes, seed=1000, evaluation=True) as envs:
        envs.reset()
        firsts = {}
        while len(firsts) < episodes:
            envs.step(envs.action_space.sample())
            firsts = {episode.env: episode.total_reward for episode in reversed(envs.pop_episodes())} | firsts
    return statistics.fmean(firsts.values())


def starpilot(folder: str) -> None:
    with corral.Trainer(STARPILOT, out=folder, encoder="small", time_limit="20m", eval_every=0) as trainer:
        trainer.learn(25_000_000)
    print_curve(trainer)
    ours = corral.evaluate(trainer.policy, episodes=200, seed=1000, deterministic=False).mean
    chance = random_score(200)
    print(f"200 unseen levels: {ours:.2f}, against {chance:.2f} at random: {ours / chance:.1f}x (target: 2x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=["pong", "starpilot"])
    parser.add_argument("folder")
    options = parser.parse_args()
    {"pong": pong, "starpilot": starpilot}[options.game](options.folder)
