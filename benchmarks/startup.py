"""Whole processes: to the first update, to CartPole's first score of 500, and memory: python -m benchmarks.startup"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.measure import BERLIN, alternate, in_new_process, peak_megabytes, print_table
from benchmarks.workloads import WORKLOADS, corral_trainer

# RL Zoo's settings for CartPole-v1.
SB3_SCRIPT = """
import sys, torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
seed = int(sys.argv[1])
torch.set_num_threads(int(sys.argv[2]))
model = PPO(
    "MlpPolicy", make_vec_env("CartPole-v1", 8, seed=seed), n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98,
    n_epochs=20, learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left, seed=seed,
)
stop = StopTrainingOnRewardThreshold(500)
evaluation = EvalCallback(make_vec_env("CartPole-v1", 10), stop, n_eval_episodes=10, eval_freq=10_000 // 8, verbose=0)
model.learn(100_000, evaluation)
assert evaluation.best_mean_reward == 500
"""

ENVS = {"CartPole": ["CartPole-v1"], "the racer on berlin": ["corral/Racer-v0", "--env-arg", f"map={BERLIN}"]}
SB3_FIRST_UPDATE = 'from stable_baselines3 import PPO; PPO("MlpPolicy", "CartPole-v1", n_steps=64).learn(1)'


def seconds(*arguments: str, python: str = sys.executable, **variables: str) -> float:
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run([python, *arguments], check=True, env=os.environ | variables, **quiet)
    return time.perf_counter() - start


def first_update(env: list[str], cold: bool, python: str = sys.executable) -> float:
    """A command that takes one rollout and one update, saves and ends."""
    with tempfile.TemporaryDirectory() as folder:
        command = "-m", "corral", "train", *env, "--steps", "1", "--set", "eval_every=0", "--out", f"{folder}/run"
        return seconds(*command, python=python, **({"CORRAL_CACHE": folder} if cold else {}))


def first_update_rows():
    for env in ENVS.values():
        first_update(env, cold=False)  # warms the kernel cache
    turns = {(name, cold): functools.partial(first_update, ENVS[name], cold) for name in ENVS for cold in (True, False)}
    times = alternate({**turns, "sb3": functools.partial(seconds, "-c", SB3_FIRST_UPDATE)}, rounds=3)
    for name, cold in turns:
        sb3 = f"{times['sb3']:.1f} s" if name == "CartPole" else ""
        yield f"One update of {name}, {'cold' if cold else 'warm'} cache", f"{times[name, cold]:.1f} s", sb3


def ours(seeds) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = "--set", "eval_every=10000", "--set", "stop_reward=500", "--seed", str(next(seeds))
        return seconds("-m", "corral", "train", "CartPole-v1", "--out", folder, *settings)


def theirs(seeds, threads: int) -> float:
    return seconds("-c", SB3_SCRIPT, str(next(seeds)), str(threads))


def memory_over_time() -> dict:
    workload = WORKLOADS["small-cartpole"]
    with tempfile.TemporaryDirectory() as folder, corral_trainer(workload, out=folder) as trainer:
        return {trainer.learn(steps).steps: peak_megabytes() for steps in (4 * workload.steps, 36 * workload.steps)}


def main() -> None:
    rows = list(first_update_rows())
    contenders = {threads: functools.partial(theirs, iter(range(5)), threads) for threads in (1, 2)}
    times = alternate({"corral": functools.partial(ours, iter(range(5))), **contenders}, rounds=5)
    sb3 = min(times[1], times[2])
    rows.append(("To the first 500, median of five seeds", f"{times['corral']:.1f} s", f"{sb3:.1f} s"))
    for steps, megabytes in in_new_process("benchmarks.startup", "memory").items():
        rows.append((f"Peak memory after {int(steps):,} small-batch steps", f"{megabytes:.0f} MB", ""))
    print_table(("What", "Corral", "SB3"), rows)


if __name__ == "__main__":
    print(json.dumps(memory_over_time())) if sys.argv[1:] == ["memory"] else main()
