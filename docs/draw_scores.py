"""Draws the README's chart from benchmarks/tasks.jsonl: python -m docs.draw_scores"""

import json
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.task_envs import GROUPS, LEVELS

DOCS = Path(__file__).parent
INK, BAR, PEER = "#1f2933", "#2a6fdb", "#e8890c"
TITLES = {"fourteen": "Tasks on which the rules were chosen", "held-out": "Held-out tasks"}
LEGEND = "Corral, three seeds, two cores", "each seed", "SB3's default PPO, one seed, one core\n(left-hand tasks only)"


def shares(contender: str, group: str) -> dict[str, list[float]]:
    """Each seed's share of a good score after a minute, for the tasks that the contender has run."""
    found: dict[str, list[float]] = {}
    for run in map(json.loads, (DOCS.parent / "benchmarks/tasks.jsonl").read_text().splitlines()):
        if (run["contender"], run["budget"]) == (contender, {"time": 60}) and run["task"] in GROUPS[group]:
            found.setdefault(run["task"], []).append(LEVELS[run["task"]].share(run["score"]))
    return found


def mean_share(contender: str, group: str) -> float:
    return fmean(map(fmean, shares(contender, group).values()))


def draw() -> Figure:
    figure = Figure(figsize=(9.6, 4.6), layout="constrained")
    for axes, (group, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        ours, peers = shares("corral", group), shares("sb3-ppo", group)
        tasks = sorted(ours, key=lambda task: -fmean(ours[task]))
        for row, task in enumerate(tasks):
            bar = axes.barh(row - 0.14 * bool(peers), fmean(ours[task]), 0.46, color=BAR)
            (seeds,) = axes.plot(ours[task], [row - 0.14 * bool(peers)] * len(ours[task]), ".", color=INK, ms=4)
            if peers:
                peer_bar = axes.barh(row + 0.24, fmean(peers[task]), 0.26, color=PEER)
        axes.set_yticks(range(len(tasks)), [task.replace("_", " ") for task in tasks])
        axes.set_xticks([0, 0.5, 1], ["random play", "", "a good score"])
        axes.set(xlim=(0, 1.03), ylim=(len(GROUPS["fourteen"]) - 0.4, -0.7), axisbelow=True)
        axes.set_title(f"{title}: {mean_share('corral', group):.2f}", loc="left", color=INK, fontsize=10.5)
        axes.grid(axis="x", color="#d9dee3")
        axes.tick_params(length=0, labelcolor=INK)
        axes.spines[:].set_visible(False)
    axes.legend([bar, seeds, peer_bar], LEGEND, loc="lower center", framealpha=1, edgecolor="none", labelcolor=INK)
    figure.suptitle("After 60 seconds of training, with no GPU", color=INK, fontweight="bold")
    return figure


if __name__ == "__main__":
    draw().savefig(DOCS / "scores.png", dpi=130)
