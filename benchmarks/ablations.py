"""Short runs that compare settings, all in one process: python -m benchmarks.ablations [TASK...]

Each result is appended to ablations.jsonl, which holds the runs behind the algorithms' `propose` methods. Without
--steps it only prints what that file has on the tasks. A task is a factory of `benchmarks.task_envs`, or any env name:
EnvPool's copies of dm_control's tasks step several times faster than the originals.

    python -m benchmarks.ablations door_key --steps 300000 --set algo=ppo --variants "" "novelty=[0.03,0,0]"

In the file, a row with `prototype` used parts that were not kept, or not in that form, and so cannot be run again.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import corral
from benchmarks.measure import print_table
from benchmarks.task_envs import GROUPS, LEVELS, reference
from corral.cli.options import parse_pairs

RESULTS = Path(__file__).with_suffix(".jsonl")
POINTS = 5  # on a learning curve


def run(task: str, steps: int, seed: int, settings: dict, episodes: int) -> dict:
    """The last policy's score, the training return at even intervals, and the CPU time of training."""
    env, curve = reference(task) if task in LEVELS else task, []
    fixed = {"seed": seed, "total_steps": steps, "eval_every": 0, "backend": "inline", "preset": False}
    with corral.Trainer(env, verbose=False, **fixed | settings) as trainer:
        started = time.process_time()
        for point in range(1, POINTS + 1):
            if (left := steps * point // POINTS - trainer.steps) > 0:
                trainer.learn(left)
            latest = list(trainer.progress.recent)[-max(trainer.config.n_envs, 8) :]
            curve.append(round(statistics.fmean(episode.total_reward for episode in latest), 2) if latest else None)
        seconds = time.process_time() - started
    score = corral.evaluate(trainer.policy, env, episodes, seed=1000, max_episode_steps=1000, backend="inline").mean
    return {"score": round(score, 2), "curve": curve, "cpu_seconds": round(seconds, 1)}


def print_results(tasks: list[str]) -> None:
    """For each task and algorithm, a row names only the settings in which its runs differ."""
    groups: dict[tuple[str, str], list[dict]] = {}
    for one in map(json.loads, RESULTS.read_text().splitlines()):
        if one["task"] in tasks or not tasks:
            groups.setdefault((one["task"], one["settings"].get("algo", "ppo")), []).append(one)
    rows = []
    for (task, algo), runs in sorted(groups.items()):
        for one in runs:
            own = one["settings"] | one.get("prototype", {})
            others = [other["settings"] | other.get("prototype", {}) for other in runs]
            differing = [f"{name}={value}" for name, value in own.items() if any(o.get(name) != value for o in others)]
            figures = f"{one['steps']:,}", one["seed"], one["score"], one["curve"], one["cpu_seconds"]
            rows.append((task, algo, " ".join(differing), *figures))
    print_table(("Task", "Algorithm", "Settings", "Steps", "Seed", "Score", "Curve", "CPU seconds"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="what all variants share")
    parser.add_argument("--variants", nargs="+", default=[""], help="for each, KEY=VALUE pairs with spaces between")
    options = parser.parse_args()
    if held_out := set(options.tasks) & set(GROUPS["held-out"]):
        parser.error(f"no setting may be chosen on a held-out task: {', '.join(sorted(held_out))}")
    for seed in options.seeds if options.steps else ():
        for task in options.tasks:
            for variant in options.variants:
                settings = parse_pairs([*options.set, *variant.split()], "--set")
                result = {"task": task, "steps": options.steps, "seed": seed, "settings": settings}
                result |= run(task, options.steps, seed, settings, options.episodes)
                with RESULTS.open("a") as file:
                    print(json.dumps(result), file=file)
    print_results(options.tasks)
