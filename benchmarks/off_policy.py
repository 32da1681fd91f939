"""What replay costs, and hindsight's success: python -m benchmarks.off_policy memory|checkpoints|goals|hindsight

`benchmarks.training` has DQN's and SAC's speed, and `benchmarks.learning` their scores. FetchReach does not open
on MuJoCo 4, so first: pip install gymnasium-robotics==1.4.2 mujoco==3.3.7
"""

import argparse
import json
import statistics
import time
import timeit
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from gymnasium.wrappers import TimeLimit

from benchmarks.measure import in_new_process, print_table
from benchmarks.workloads import PONG
from tests.tasks import BitFlipping

FILLED = 20_000
FLIPPING = {"gamma": 0.9, "n_envs": 8, "train_freq": 1, "target_update_interval": 500}
GOAL_TASKS = {
    "FetchReach-v4, SAC": ("gymnasium_robotics:FetchReach-v4", "sac", 20_000, {"gamma": 0.95, "net_arch": [64, 64]}),
    "15 bits, DQN": (BitFlipping, "dqn", 150_000, FLIPPING),
}


def filled_replay(library: str) -> float:
    """Bytes that the process grows by for each step, as a replay of Pong with a stack of four fills."""
    warm_up, sizes = 1000, {"buffer_size": FILLED + 1000, "learning_starts": 10**6}
    if library == "corral":
        import corral

        learn = corral.Trainer(PONG, "dqn", frame_stack=4, eval_every=0, verbose=False, **sizes).learn
    else:
        import ale_py  # noqa: F401 (registers the games)
        from stable_baselines3 import DQN
        from stable_baselines3.common.env_util import make_atari_env
        from stable_baselines3.common.vec_env import VecFrameStack

        model = DQN("CnnPolicy", VecFrameStack(make_atari_env(PONG, 1, seed=0), 4), device="cpu", **sizes)

        def learn(steps):
            model.learn(steps, reset_num_timesteps=False)

    learn(warm_up)
    before = psutil.Process().memory_info().rss
    learn(FILLED)
    return (psutil.Process().memory_info().rss - before) / FILLED


def checkpoint_sizes():
    """Megabytes that each checkpoint adds to the disk, for a full replay and then for a hundredth of it more."""
    import corral

    settings = {"n_envs": 16, "train_freq": 125, "learning_starts": 10**9, "checkpoint_every": 10**9, "eval_every": 0}
    with TemporaryDirectory() as out, corral.Trainer("CartPole-v1", "dqn", out=out, verbose=False, **settings) as run:
        seen = set()
        for steps in (200_000, 2000, 2000):
            run.learn(steps)
            sizes = {path: path.stat().st_size / 1e6 for path in Path(out, "checkpoints").rglob("*.safetensors")}
            yield (
                f"{run.steps:,}",
                f"{sum(sizes[new] for new in sizes.keys() - seen):.2f}",
                f"{sum(sizes.values()):.2f}",
            )
            seen |= sizes.keys()


def goal_cost(length: int):
    """Microseconds to draw and relabel a row, in a replay of episodes of that length."""
    import corral

    class Endless(BitFlipping):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            return observation, reward, False, False, {}

    settings = {"n_envs": 4, "train_freq": 100, "gradient_steps": 8, "batch_size": 256, "learning_starts": 10**9}
    with corral.Trainer(
        lambda: TimeLimit(Endless(), length), "dqn", hindsight="future", verbose=False, **settings
    ) as run:
        algorithm = run.learn(40_000)._agent.algorithm
        seconds = timeit.repeat(lambda: algorithm.source.draw(algorithm.draw_options(0), 1), number=20, repeat=7)
        return f"{length:,}", f"{statistics.median(seconds) / 20 / algorithm.source.drawn.rows * 1e6:.2f}"


def success(name: str, hindsight: str, seeds: list[int]):
    import corral

    env, algo, steps, settings = GOAL_TASKS[name]
    rates, start = [], time.perf_counter()
    for seed in seeds:
        with corral.Trainer(env, algo, hindsight=hindsight, seed=seed, verbose=False, **settings) as trainer:
            trainer.learn(steps)
        rates.append(corral.evaluate(trainer.policy, env, 100, seed=1000).metrics["success_rate"])
    each, seconds = ", ".join(f"{rate:.0%}" for rate in rates), (time.perf_counter() - start) / len(seeds)
    return name, hindsight, f"{steps:,}", each, f"**{statistics.fmean(rates):.0%}**", f"{seconds:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "checkpoints", "goals", "hindsight"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(json.dumps({"bytes": filled_replay(options.only)}))
    elif options.what == "memory":
        ours, theirs = (in_new_process(__spec__.name, "memory", "--only", name)["bytes"] for name in ("corral", "sb3"))
        print_table(
            ("Corral, bytes a step", "SB3", "Share"), [(f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.3f}")]
        )
    elif options.what == "checkpoints":
        print_table(("Steps", "MB added", "MB in all"), checkpoint_sizes())
    elif options.what == "goals":
        print_table(("Steps in an episode", "µs a row"), map(goal_cost, (50, 1000, 10_000)))
    else:
        runs = [*((name, "future") for name in GOAL_TASKS), ("15 bits, DQN", "none")]
        header = "Task", "Hindsight", "Steps", "Seeds", "Success", "Seconds a run"
        print_table(header, (success(name, hindsight, options.seeds) for name, hindsight in runs))
