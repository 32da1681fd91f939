"""What LayerNorm costs PPO's whole training loop: python -m benchmarks.layers [WORKLOAD...]"""

import argparse
import functools
import time

from benchmarks.measure import alternate, print_table
from benchmarks.workloads import WORKLOADS, corral_trainer

DEFAULT_WORKLOADS = ["small-cartpole", "large-cartpole", "small-racer", "large-racer"]


def steps_per_second(trainer, steps: int) -> float:
    start = time.perf_counter()
    trainer.learn(steps)
    return steps / (time.perf_counter() - start)


def compare(name: str, rounds: int):
    workload = WORKLOADS[name]
    make = functools.partial(corral_trainer, workload, own_racer="racer" in workload.targets)
    with make() as plain, make(layer_norm=True) as normalized:
        trainers = {"plain": plain.learn(workload.steps), "layer_norm": normalized.learn(workload.steps)}
        turns = {key: functools.partial(steps_per_second, trainer, workload.steps) for key, trainer in trainers.items()}
        rates = alternate(turns, rounds)
    share = rates["layer_norm"] / rates["plain"]
    return name, f"{rates['plain']:,.0f}", f"{rates['layer_norm']:,.0f}", f"**{share:.0%}**", "80%"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    header = "Workload", "Steps a second", "With LayerNorm", "Share", "Target"
    print_table(header, (compare(name, options.rounds) for name in options.workloads))
