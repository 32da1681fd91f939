"""`corral train --seeds 5` against five commands, one after another: python -m benchmarks.seeds [ENV]"""

import argparse
import statistics
import tempfile
import time

from benchmarks.measure import HERE
from benchmarks.tasks import corral

SEEDS = 5


def seconds_for(commands: list[list[object]], shared: list[object]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        for number, own in enumerate(commands):
            corral(HERE.python, "train", *shared, *own, "--out", f"{folder}/{number}")
        return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", nargs="?", default="LunarLander-v3")
    parser.add_argument("--steps", default="200k")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    ratios, shared = [], [options.env, "--steps", options.steps]
    for _ in range(options.repeats):
        together = seconds_for([["--seeds", SEEDS]], shared)
        apart = seconds_for([["--seed", seed] for seed in range(SEEDS)], shared)
        ratios.append(together / apart)
        print(f"as a group {together:.1f} s, one after another {apart:.1f} s", flush=True)
    print(f"The group takes {statistics.median(ratios):.2f} of the time.")
