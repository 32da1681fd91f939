"""What each curriculum achieves on levels that it never saw, and what it costs: python -m benchmarks.curricula

unseen_tiles.jsonl holds 100 generated levels with a start and a food cell, drawn as `level="random"` draws them, whose
shortest route is at least ten cells long and climbs two ramps or more. Figures are of the last policy, not the best.
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import corral
from benchmarks.measure import MAPS, print_table
from corral.cli.options import parse_count, parse_pairs
from corral.curricula import Evolver
from corral.runs.storage.policy_file import write_policy

TILES, RACER = "corral/Tiles-v0", "corral/Racer-v0"
UNSEEN = Path(__file__).with_name("unseen_tiles.jsonl")
CURRICULA = ["random", "threshold", "plr", "accel"]
WITHOUT_CURRICULUM = {"flat": "flat", "each-episode": "random"}  # `corral train`, and its `level`
# The reward peaks at 5 m/s, the centreline is true, and starts are askew. For the racer's preset: --set env_kwargs={}
CAREFUL = {"speed_bonus": -0.1, "centerline_noise": 0.0, "start_angle": 1.2}
EPISODES, STARTS = 1000, 100  # on the unseen levels together; on each map


def evolve(env: str, steps: int, **settings):
    """The policy, and the curriculum's share of the training time. Storing the levels is a part of it."""
    with tempfile.TemporaryDirectory() as out, Evolver(env, out=out, verbose=False, eval_every=0, **settings) as run:
        seconds = run.learn(steps).progress.seconds
        return run.policy, 100 * seconds["curriculum"] / sum(seconds[phase] for phase in ("env", "acting", "update"))


def tile_run(name: str, seed: int, steps: int, unseen: Path, settings: dict) -> dict[str, float]:
    figures, rays = {}, {"obs": "rays"}
    if name in WITHOUT_CURRICULUM:
        kwargs = rays | {"level": WITHOUT_CURRICULUM[name]}
        with corral.Trainer(TILES, env_kwargs=kwargs, seed=seed, verbose=False, **settings) as trainer:
            policy = trainer.learn(steps).policy
    else:
        own = {"curriculum": name, "unseen": unseen, "seed": seed, **settings}
        policy, figures["Own cost, %"] = evolve(TILES, steps, env_kwargs=rays, **own)
    with tempfile.TemporaryDirectory() as folder:
        write_policy(file := Path(folder, "policy.safetensors"), policy)
        with Evolver(TILES, env_kwargs=rays, unseen=unseen, init_from=file, seed=1000, verbose=False) as examiner:
            return {"Success, %": 100 * examiner.evaluate(EPISODES).metrics["success_rate"], **figures}


def racer_run(name: str, seed: int, steps: int, settings: dict) -> dict[str, float]:
    policy, cost = evolve(RACER, steps, curriculum=name, seed=seed, **({"env_kwargs": CAREFUL} | settings))
    laps, lap_times = {}, {}
    for path in sorted(MAPS.rglob("*.yaml")):
        result = corral.evaluate(policy, episodes=STARTS, seed=1000, env_kwargs={"map": str(path), "start_angle": 0})
        laps[path.stem.removesuffix("_map")] = 100 * result.metrics["clean_lap"]
        lap_times[path.stem] = result.metrics.get("lap_time", math.nan)
    others = {"Lap of berlin, s": lap_times["berlin"], "Own cost, %": cost}
    return {"Clean laps, %": statistics.fmean(laps.values()), **laps, **others}


def summarise(names: list[str], seeds: list[int], run) -> None:
    """A row for each name: the mean over the seeds, then the lowest and the highest."""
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["tiles", "racer"])
    parser.add_argument("--only", nargs="+", choices=[*WITHOUT_CURRICULUM, *CURRICULA])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", default="3M")
    parser.add_argument("--unseen", type=Path, default=UNSEEN, help="other tile levels, to tune on")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    given = parser.parse_args()
    steps = parse_count(given.steps, "--steps")
    settings = parse_pairs(given.set, "--set")
    if given.task == "tiles":
        names = given.only or [*WITHOUT_CURRICULUM, *CURRICULA]
        summarise(names, given.seeds, lambda name, seed: tile_run(name, seed, steps, given.unseen, settings))
    else:
        summarise(given.only or ["random"], given.seeds, lambda name, seed: racer_run(name, seed, steps, settings))
