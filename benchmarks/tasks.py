"""Untuned training on other people's simulators: python -m benchmarks.tasks [TASK_OR_GROUP...]

Each run is `corral train FACTORY --time 60s`, and then 20 episodes of its best policy. A result goes into tasks.jsonl
as soon as it exists, and runs that the file already holds are skipped, so a long comparison can be made in parts. After
a change to Corral, delete its rows or name another file with --results.

    python -m benchmarks.tasks fourteen held-out --contenders corral other sb3-ppo --checkout ../release
    python -m benchmarks.tasks breakout cheetah_run half_cheetah --time 60 600
    python -m benchmarks.tasks half_cheetah hopper ant --steps 100000 --contenders corral plain-sac
    python -m benchmarks.tasks parking --time 600 --episodes 100
    python -m benchmarks.tasks highway_fast --time 300 --contenders corral sb3-dqn
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.measure import HERE, in_new_process, print_table
from benchmarks.task_envs import GROUPS, LEVELS, reference

CONTENDERS = {
    "corral": "this checkout",
    "other": "the checkout of --checkout",
    "plain-sac": "this checkout's SAC at SB3's settings",
    "sb3-ppo": "SB3's PPO at its defaults, with VecNormalize",
    "sb3-sac": "SB3's SAC at its defaults",
    "sb3-dqn": "SB3's DQN at highway-env's settings",
}
PLAIN_SAC = ["--algo", "sac", "--set", "normalize=false", "--set", "eval_every=0"]  # the rest of its defaults are SB3's
KEY = ("contender", "task", "seed", "budget")


def corral(python: str, *arguments: object, module: str = "corral") -> str:
    command = [python, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


def train_and_score(
    python: str, task: str, seed: int, budget: dict, options: argparse.Namespace, more: list[str]
) -> dict:
    module, episodes = "benchmarks.verdict_cost" if options.verdict_cost else "corral", options.episodes
    limit = ["--time", f"{budget['time']}s"] if "time" in budget else ["--steps", budget["steps"]]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        said = corral(python, "train", reference(task), *limit, "--seed", seed, "--out", folder, *more, module=module)
        seconds = time.perf_counter() - started
        played = json.loads(corral(python, "eval", folder, "--episodes", episodes, "--seed", 1000, "--json", "--trust"))
        result = {
            "score": played["mean"],
            "seconds": round(seconds, 1),
            "success": played["metrics"].get("success_rate"),
        }
        if (verdict := Path(folder, "verdict.json")).exists():
            findings = json.loads(verdict.read_text())["findings"]
            result["findings"] = {one["kind"]: "problem" if one["is_problem"] else "note" for one in findings}
    return result | (json.loads(said.splitlines()[-1]) if options.verdict_cost else {})


def run(contender: str, task: str, seed: int, budget: dict, options: argparse.Namespace) -> dict:
    if contender.startswith("sb3-"):
        return in_new_process("benchmarks.task_peers", json.dumps([contender, task, seed, budget, options.episodes]))
    python = str(options.checkout.absolute() / ".venv/bin/python") if contender == "other" else HERE.python
    return train_and_score(python, task, seed, budget, options, PLAIN_SAC if contender == "plain-sac" else [])


def mean_share(task: str, runs: list[dict]) -> float:
    return statistics.fmean(LEVELS[task].share(one["score"]) for one in runs)


def cell(task: str, runs: list[dict]) -> str:
    """The mean share, or the mean score of a task without levels; then each seed's score, and the median time."""
    if not runs:
        return ""
    scores = [one["score"] for one in runs]
    headline = f"{mean_share(task, runs):.2f}" if LEVELS[task] else f"{statistics.fmean(scores):,.1f}"
    parts = [", ".join(f"{score:,.0f}" if abs(score) >= 100 else f"{score:.3g}" for score in scores)]
    if all(one.get("success") is not None for one in runs):
        parts.append(f"{statistics.fmean(one['success'] for one in runs):.0%} success")
    parts.append(f"{statistics.median(one['seconds'] for one in runs):.0f} s")
    return f"**{headline}** ({'; '.join(parts)})"


def rows(tasks: list[str], columns: list[list[dict]]):
    """A row for each task, and a summary of each group that has levels. A column is one contender's results."""
    for group, members in GROUPS.items():
        chosen = [task for task in members if task in tasks]
        runs = [{task: [one for one in column if one["task"] == task] for task in chosen} for column in columns]
        for task in chosen:
            yield task, *(cell(task, by_task[task]) for by_task in runs)
        if len(chosen) > 1 and all(LEVELS[task] for task in chosen):
            shares = [[mean_share(task, found) for task, found in by_task.items() if found] for by_task in runs]
            yield f"**Mean share, {group}**", *(summary(column, len(chosen)) for column in shares)


def summary(shares: list[float], wanted: int) -> str:
    if len(shares) < wanted:
        return f"{wanted - len(shares)} not run"
    return f"**{statistics.fmean(shares):.2f}** ({sum(share < 0.7 for share in shares)} under 0.7)"


def main(options: argparse.Namespace) -> None:
    tasks = [task for name in options.tasks for task in GROUPS.get(name, [name])]
    budgets = [{"steps": options.steps}] if options.steps else [{"time": seconds} for seconds in options.time]
    results = list(map(json.loads, options.results.read_text().splitlines())) if options.results.exists() else []
    for seed, task, budget, contender in itertools.product(options.seeds, tasks, budgets, options.contenders):
        key = dict(zip(KEY, (contender, task, seed, budget), strict=True))
        if options.table_only or any(all(one[name] == key[name] for name in KEY) for one in results):
            continue
        results.append(key | run(contender, task, seed, budget, options))
        options.results.parent.mkdir(parents=True, exist_ok=True)
        with options.results.open("a") as file:
            print(json.dumps(results[-1]), file=file)
        print(json.dumps(results[-1]), flush=True)

    pairs = list(itertools.product(options.contenders, budgets))
    header = [f"{name}, {one['time']} s" if "time" in one else f"{name}, {one['steps']:,} steps" for name, one in pairs]
    results = [one for one in results if one["seed"] in options.seeds]
    columns = [[one for one in results if (one["contender"], one["budget"]) == pair] for pair in pairs]
    print_table(["Task", *header], rows(tasks, columns))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*GROUPS, *LEVELS]
    parser.add_argument("tasks", nargs="*", default=["fourteen"], help=f"any of {', '.join(names)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--time", type=int, nargs="+", default=[60], metavar="SECONDS")
    parser.add_argument("--steps", type=int, help="a budget of env steps, in place of the time")
    parser.add_argument("--episodes", type=int, default=20)
    meanings = "; ".join(f"{name}: {meaning}" for name, meaning in CONTENDERS.items())
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["corral"], help=meanings)
    parser.add_argument("--checkout", type=Path, help="with a .venv that has its own Corral, and the simulators")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    parser.add_argument("--verdict-cost", action="store_true", help="also record the share of time in the verdict")
    parser.add_argument("--table-only", action="store_true", help="print what the results hold, and run nothing")
    given = parser.parse_args()
    if unknown := set(given.tasks) - set(names):
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    if "other" in given.contenders and not (given.checkout or given.table_only):
        parser.error("the contender `other` needs --checkout")
    main(given)
