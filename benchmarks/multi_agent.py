"""Several agents, with default settings: python -m benchmarks.multi_agent [tic_tac_toe spread tag stepping race]"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import corral
from benchmarks.measure import BERLIN, alternate, in_new_process, print_table
from benchmarks.tasks import corral as run_command

SPREAD, TAG = "mpe2.simple_spread_v4", "mpe2.simple_tag_v4"
EQUAL = {"n_steps": 256, "batch_size": 64, "n_epochs": 10}
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def train(env: str, run: Path, seed: int, *flags: object) -> corral.Policy:
    """A run that `--keep` has kept is not trained again."""
    if not run.exists():
        run_command(sys.executable, "train", env, *flags, "--seed", seed, "--out", run)
    return corral.load(run)


def moves(board: tuple) -> dict[int, tuple]:
    """A board has 1 for the mover's marks and -1 for the other's. Each move gives the board as the other sees it."""
    return {
        cell: tuple(-1 if at == cell else -mark for at, mark in enumerate(board))
        for cell in range(9)
        if not board[cell]
    }


def is_lost(board: tuple) -> bool:
    return any(all(board[cell] == -1 for cell in line) for line in LINES)


@functools.cache
def value(board: tuple) -> int:
    return -1 if is_lost(board) else max((-value(after) for after in moves(board).values()), default=0)


def chance_of_losing(policy: corral.Policy, is_first: bool, is_perfect: bool) -> float:
    """Exact, over the whole game tree. The opponent draws among all its moves, or among all the best ones."""

    @functools.cache
    def chance(board: tuple, is_ours: bool) -> float:
        if is_lost(board) or not (options := moves(board)):
            return float(is_ours and is_lost(board))
        if is_ours:
            marks = np.reshape(board, (3, 3))
            seen = {
                "observation": np.int8(np.dstack([marks == 1, marks == -1])),
                "action_mask": np.int8(marks.ravel() == 0),
            }
            return chance(options[int(policy.predict(seen)[0])], False)
        drawn = [after for after in options.values() if not is_perfect or -value(after) == value(board)]
        return statistics.fmean(chance(after, True) for after in drawn)

    return chance((0,) * 9, is_first)


def tic_tac_toe(folder: Path, seeds: list[int]) -> None:
    def row(seed: int) -> tuple:
        policy = train("pettingzoo.classic.tictactoe_v3", folder / f"tic-{seed}", seed, "--time", "60s")
        losses = (chance_of_losing(policy, first, perfect) for perfect in (True, False) for first in (True, False))
        return seed, f"{policy.steps:,}", *(f"{loss:.2%}" for loss in losses)

    header = (
        "Seed",
        "Steps",
        "Lost to perfect play, first (0)",
        "Second (0)",
        "To random play, first (1%)",
        "Second (1%)",
    )
    print_table(header, map(row, seeds))


def sb3_on_spread(seed: int, seconds: float) -> dict:
    """SB3's defaults but for shorter rollouts, on eight games."""
    import stable_baselines3
    import supersuit
    import torch
    from mpe2 import simple_spread_v4

    torch.set_num_threads(1)  # faster than two, for networks this small
    stable_baselines3.common.utils.set_random_seed(seed)  # its own `seed` fails on SuperSuit's batch
    one = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    model = stable_baselines3.PPO(
        "MlpPolicy", supersuit.concat_vec_envs_v1(one, 8, base_class="stable_baselines3"), **EQUAL
    )
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        model.learn(1, reset_num_timesteps=False)
    rate = model.num_timesteps / (time.perf_counter() - started)
    return {"rate": rate, "return": corral.evaluate(model, SPREAD, 100, seed=1000).mean}


def our_rate_on_spread(seconds: float) -> float:
    with corral.Trainer(SPREAD, "ppo", n_envs=8, normalize=False, eval_every=0, verbose=False, **EQUAL) as trainer:
        before, started = trainer.learn(1).steps, time.perf_counter()
        return (trainer.learn(time=seconds).steps - before) / (time.perf_counter() - started)


def spread(folder: Path, seeds: list[int]) -> None:
    def row(seed: int) -> tuple:
        theirs, rate = in_new_process("benchmarks.multi_agent", "--sb3", seed), our_rate_on_spread(8)
        ours = corral.evaluate(train(SPREAD, folder / f"spread-{seed}", seed, "--time", "30s"), episodes=100, seed=1000)
        rates = f"{rate:,.0f}", f"{theirs['rate']:,.0f}", f"{rate / theirs['rate']:.1f}x"
        return seed, *rates, f"{ours.mean:.1f}", f"{theirs['return']:.1f}"

    print_table(("Seed", "Agent steps/s", "SB3's", "Ratio (5x)", "Return after 30 s", "SB3's"), map(row, seeds))


def tag(folder: Path, seeds: list[int]) -> None:
    """Each side and its random version play the trained other side, from the same starts."""

    def row(seed: int) -> tuple:
        policy = train(TAG, folder / f"tag-{seed}", seed, "--time", "40s")
        results = [corral.evaluate(one, TAG, 400, against=policy).metrics for one in (policy, "random")]
        return seed, *(f"{one[f'{role}_return']:.1f}" for role in ("adversary", "agent") for one in results)

    print_table(("Seed", "Chasers", "Random ones", "Runner", "A random one"), map(row, seeds))


def stepping(folder: Path, seeds: list[int]) -> None:
    def rate(env: str, count: int, cars: int) -> float:
        with corral.make(env, count, env_kwargs={"map": str(BERLIN), "obs": "lidar"}, seed=0) as envs:
            envs.reset()
            for actions in envs.buffers.actions:
                actions[:] = 0.0, 1.5
            envs.step_in_place()
            started, steps = time.perf_counter(), 200_000 // (count * cars)
            for _ in range(steps):
                envs.step_in_place()
            return steps * count * cars / (time.perf_counter() - started)

    def row(cars: int) -> tuple:
        contenders = {
            "solo": lambda: rate("corral/Racer-v0", cars, 1),
            "race": lambda: rate("corral/Race-v0", cars // 2, 2),
        }
        rates = alternate(contenders, 5)
        return cars, f"{rates['race']:,.0f}", f"{rates['solo']:,.0f}", f"{rates['race'] / rates['solo']:.0%}"

    print_table(("Cars", "Car steps/s in races", "Alone", "Share (50%)"), map(row, (32, 256)))


def race(folder: Path, seeds: list[int]) -> None:
    def row(seed: int) -> tuple:
        track, solo = ("--env-arg", f"map={BERLIN}"), folder / f"berlin-{seed}"  # as benchmarks.real_car keeps it
        rival = train("corral/Racer-v0", solo, seed, *track, "--env-arg", "obs=lidar")
        policy = train("corral/Race-v0", folder / f"race-{seed}", seed, *track, "--time", "5m")
        ours, theirs = (
            corral.evaluate(one, against=other, episodes=200).metrics
            for one, other in ((policy, rival), (rival, policy))
        )
        shares = (f"{ours[name]:.1%}" for name in ("win_rate", "success_rate", "contact", "crashed"))
        return seed, f"{policy.steps:,}", *shares, f"{ours['lap_time']:.2f}", f"{theirs['lap_time']:.2f}"

    print_table(
        ("Seed", "Steps", "Won (65%)", "Finished first", "Contact (15%)", "Crashed", "Lap, s", "The rival's"),
        map(row, seeds),
    )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (tic_tac_toe, spread, tag, stepping, race)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=f"any of {', '.join(cases)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--sb3", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.sb3 is not None:
        sys.exit(print(json.dumps(sb3_on_spread(options.sb3, 30))))
    with tempfile.TemporaryDirectory() as temporary:
        for case in options.cases:
            cases[case](options.keep or Path(temporary), options.seeds)
