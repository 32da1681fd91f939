"""What curricula achieve on levels that they never saw: python -m benchmarks.curricula CASE

The cases are hard, multi_room, lander, door_key and racer. All curricula get equal env steps, those that score levels
included. `hard` exits with 0 only if it meets its target.
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import corral
from benchmarks.measure import MAPS, print_table
from corral.cli.commands import compare
from corral.cli.options import parse_count, parse_pairs
from corral.curricula import Evolver
from corral.curricula.curriculum_runner import CURRICULA

HARD_LEVELS = Path(__file__).with_name("hard_tiles.jsonl")
LEAST_GAIN, LEAST_SUCCESS = 15, 80
BATCHES = {"activation": "relu", "n_envs": 256, "n_steps": 32, "batch_size": 1024, "n_epochs": 2}
TILES = BATCHES | {
    "env_kwargs": {"obs": "rays"},
    "memory": "gru",
    "memory_size": 128,
    "critic_memory": "shared",
    "net_arch": [128],
    "n_steps": 64,
    "batch_size": 2048,
    "sequence_length": 32,
    "learning_rate": [1.5e-3, 5e-5],
    "gamma": 0.985,
    "gae_lambda": 0.9,
    "round_steps": 256,
}
ROOMS = BATCHES | {
    "learning_rate": 7e-4,
    "ent_coef": 0.01,
    "normalize": "reward",
    "eval_episodes": 300,
    "eval_deterministic": False,
}
ROOM_REPLAYS = {"plr": {"replay_rate": 0.9, "temperature": 1}, "learnability": {"replay_rate": 0.8}}
SINGLE_ENVS = {"activation": "relu", "n_envs": 16, "n_steps": 128, "batch_size": 256}
LANDER = SINGLE_ENVS | {
    "env_kwargs": {"enable_wind": True},
    "ranges": {"gravity": [-11.9, -4], "wind_power": [0, 20], "turbulence_power": [0, 2]},
    "n_epochs": 6,
    "learning_rate": [1.5e-3, 3e-5],
    "gamma": 0.999,
    "gae_lambda": 0.98,
    "ent_coef": [0.01, 0.01, 0],
}
DOOR_KEY = SINGLE_ENVS | {
    "ranges": {"size": [5, 16]},  # from the smallest size that MiniGrid registers to the largest
    "obs_keys": ["image"],
    "threshold": 0,
    "n_epochs": 4,
    "learning_rate": [1e-3, 1e-4],
    "ent_coef": 0.01,
    "eval_deterministic": False,
}
# The reward peaks at 5 m/s, the centreline is true, and starts are askew. For the racer's preset: --set env_kwargs={}
CAREFUL = {"speed_bonus": -0.1, "centerline_noise": 0.0, "start_angle": 1.2}
EPISODES, STARTS = 1500, 100  # on the hard levels together; on each map


def evolver(env, name: str, seed: int, steps: int, settings: dict, out=None) -> Evolver:
    """Nothing is evaluated during the run, so the policy that counts is the last."""
    own = {"curriculum": name, "seed": seed, "total_steps": steps, "eval_every": 0}
    return Evolver(env, out=out, verbose=False, **own | settings)


def own_cost(run: Evolver) -> dict[str, float]:
    seconds = run.progress.seconds
    return {"Own cost, %": 100 * seconds["curriculum"] / sum(seconds[phase] for phase in ("env", "acting", "update"))}


def hard(name: str, seed: int, steps: int, settings: dict, folder: Path) -> dict[str, float]:
    with evolver("corral/Tiles-v0", name, seed, steps, TILES | {"unseen": HARD_LEVELS} | settings) as run:
        return {"Success, %": 100 * run.learn(steps).evaluate(EPISODES).metrics["success_rate"], **own_cost(run)}


def multi_room(name: str, seed: int, steps: int, settings: dict, folder: Path) -> dict[str, float]:
    from benchmarks.multi_room import MultiRoom, PublishedReplay, check_against_minigrid

    check_against_minigrid()
    settings = ROOM_REPLAYS.get(name, {}) | settings
    if is_published := name == "published":
        name, settings = "plr", {"temperature": 0.1, "regret": "value_loss"} | settings
    marks = [steps * part // 6 for part in range(1, 7)]
    with (
        mock.patch.dict(CURRICULA, {"plr": PublishedReplay} if is_published else {}),
        evolver(MultiRoom, name, seed, steps, ROOMS | settings) as run,
    ):
        scores = [100 * run.learn(mark - run.steps).evaluate().mean for mark in marks]
    return {f"At {mark:,}": score for mark, score in zip(marks, scores, strict=True)}


def lander(name: str, seed: int, steps: int, settings: dict, folder: Path) -> dict[str, float]:
    own = LANDER | ({"threshold": 100} if name == "widening" else {}) | settings
    with evolver("LunarLander-v3", name, seed, steps, own, folder / name / f"seed-{seed}") as run:
        return own_cost(run.learn(steps))


def door_key(name: str, seed: int, steps: int, settings: dict, folder: Path) -> dict[str, float]:
    out = folder / name / f"seed-{seed}"
    with evolver("minigrid:MiniGrid-DoorKey-5x5-v0", name, seed, steps, DOOR_KEY | settings, out) as run:
        return own_cost(run.learn(steps))


def racer(name: str, seed: int, steps: int, settings: dict, folder: Path) -> dict[str, float]:
    with evolver("corral/Racer-v0", name, seed, steps, {"env_kwargs": CAREFUL} | settings) as run:
        policy = run.learn(steps).policy
    laps, lap_times = {}, {}
    for path in sorted(MAPS.rglob("*.yaml")):
        result = corral.evaluate(policy, episodes=STARTS, seed=1000, env_kwargs={"map": str(path), "start_angle": 0})
        laps[path.stem.removesuffix("_map")] = 100 * result.metrics["clean_lap"]
        lap_times[path.stem] = result.metrics.get("lap_time", math.nan)
    others = {"Lap of berlin, s": lap_times["berlin"], **own_cost(run)}
    return {"Clean laps, %": statistics.fmean(laps.values()), **laps, **others}


def summarise(names: list[str], seeds: list[int], run) -> dict[str, float]:
    """Print a row for each name, with the mean over the seeds and their range. Returns the first column's means."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for seed in seeds:
        for name in names:
            start = time.process_time()
            results[name].append(figures := run(name, seed))
            shown = ", ".join(f"{column} {value:.1f}" for column, value in figures.items())
            print(f"{name}, seed {seed}, {time.process_time() - start:.0f} CPU seconds: {shown}", flush=True)
    columns = list(dict.fromkeys(column for runs in results.values() for column in runs[0]))

    def cell(runs: list[dict[str, float]], column: str) -> str:
        values = [figures[column] for figures in runs if column in figures]
        return f"{statistics.fmean(values):.1f} ({min(values):.1f} to {max(values):.1f})" if values else ""

    print_table(["Levels", *columns], ([name, *(cell(results[name], one) for one in columns)] for name in names))
    return {name: statistics.fmean(figures[columns[0]] for figures in runs) for name, runs in results.items()}


def judge_hard(success: dict[str, float]) -> bool:
    if "random" not in success or len(success) < 2:
        print("Not judged: that takes `random` and another curriculum.")
        return False
    best = max(success.keys() - {"random"}, key=success.get)
    gain = success[best] - success["random"]
    is_met = gain >= LEAST_GAIN and success[best] >= LEAST_SUCCESS
    print(
        f"{'Met' if is_met else 'Missed'}: {best} solves {success[best]:.1f}% ({LEAST_SUCCESS}), "
        f"{gain:+.1f} points beside random levels (+{LEAST_GAIN})."
    )
    return is_met


CASES = {
    "hard": (hard, "10M", ["random", "learnability"]),
    "multi_room": (multi_room, "3M", ["random", "published", "plr", "learnability"]),
    "lander": (lander, "600k", ["random", "learnability", "plr"]),
    "door_key": (door_key, "200k", ["random", "widening"]),
    "racer": (racer, "3M", ["random"]),
}
COMPARED_LEVELS = {lander: 300, door_key: 100}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--only", nargs="+", choices=[*CURRICULA, "published"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps")
    parser.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="to tune: unseen=benchmarks/unseen_tiles.jsonl"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the runs of `lander` and `door_key`")
    given = parser.parse_args()
    case, usual_steps, usual_names = CASES[given.case]
    steps, names = parse_count(given.steps or usual_steps, "--steps"), given.only or usual_names
    settings = parse_pairs(given.set, "--set")
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.keep or Path(temporary)
        means = summarise(names, given.seeds, lambda name, seed: case(name, seed, steps, settings, folder))
        for worst_tenth in (False, True) if case in COMPARED_LEVELS else ():
            compare.command([str(folder / name) for name in names], COMPARED_LEVELS[case], worst_tenth)
    sys.exit(case is hard and not judge_hard(means))
