"""How an update scales with cores, measured and on paper: python -m benchmarks.cores [WORKLOAD...]

Every count that this machine has the cores for is measured. The paper figure for T threads is the sum of:

- each stage's slowest thread, from timing on one core the tasks that each of T threads would take;
- the time that two threads take to meet, times T / 2, for each stage that is shared;
- the traffic between cores. That is what two cores really take beyond the first two terms, times 2 (T - 1) / T,
  since a core fetches all that it did not write itself.

It takes every core to be as fast as these, and the shared cache to keep up. The loop's figure leaves all that is
not the update on one core.
"""

import argparse
import contextlib
import functools
import statistics
import time
from unittest import mock

import numpy as np

from benchmarks.measure import alternate, print_table
from benchmarks.workloads import PONG, WORKLOADS, corral_trainer
from corral.backends.tasks import TaskCode
from corral.core.cores import available_cores
from corral.kernels.convolution.threads import share
from corral.kernels.update import UpdateRunner

COUNTS = 1, 2, 4, 8, 16
MEASURED = [count for count in COUNTS if count <= available_cores()]
USERS_OF_SHARE = "kernels.convolution.passes", "kernels.convolution.layers", "data.network_inputs"


def seconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


@functools.cache
def empty_stage(threads: int) -> float:
    """The seconds that a stage of two empty tasks takes."""
    code, order = TaskCode(2), np.zeros((20_000, 1), np.int64)
    code.begin_stage(1)
    for _ in range(2):
        with code.task():
            pass
    runner = UpdateRunner(code.program())
    return statistics.median(seconds(runner.run, order, 0, threads) for _ in range(5)) / len(order)


class CompiledUpdate:
    """Seconds for one gradient step."""

    def __init__(self, fused) -> None:
        self.runner, self.most_threads, order = fused.runner, fused.threads, fused.source.fill_tables()
        self.order = np.resize(order, (2 * max(int(3e9 / fused.stages.work), 5), order.shape[1]))
        self.call = min(seconds(self.runner.run, self.order[:0], 0, 1) for _ in range(100))

    def measure(self, threads: int) -> float:
        return seconds(self.runner.run, self.order, 0, min(threads, self.most_threads)) / len(self.order)

    def without_traffic(self, threads: int) -> float:
        program, stages = self.runner.program, []
        for first, count, every in program.stages:
            parts = np.array_split(np.arange(first, first + count), min(threads, count))
            runners = [UpdateRunner(program._replace(stages=np.array([[part[0], len(part), 1]]))) for part in parts]
            stages.append((runners, every))

        def step(order: np.ndarray) -> float:
            total = 0.0
            for runners, every in stages:
                slowest = max(seconds(runner.run, order, 0, 1) for runner in runners) - self.call
                total += (slowest + (len(runners) > 1) * empty_stage(2) * len(runners) / 2) / every
            return total

        return statistics.median(step(self.order[index:][:1]) for index in range(min(len(self.order) // 2, 100)))


class CnnUpdate:
    """The same for a CNN, whose jobs are shared out from Python. Each thread that is started counts as a meeting."""

    def __init__(self, agent) -> None:
        self.agent = agent
        self.start = statistics.median(seconds(share, abs, [0, 0], 2) for _ in range(50))

    def measure(self, threads: int) -> float:
        self.agent.update_threads = threads
        return seconds(self.agent.update, 0.0)

    def without_traffic(self, threads: int) -> float:
        saved = 0.0

        def in_turn(work, jobs, _):
            nonlocal saved
            results, loads = [], [0.0] * min(threads, len(jobs))
            for job in jobs:
                loads[loads.index(min(loads))] += seconds(lambda job=job: results.append(work(job)))
            saved += sum(loads) - max(loads) - (len(loads) - 1) * self.start
            return results

        with contextlib.ExitStack() as stack:
            for module in USERS_OF_SHARE:
                stack.enter_context(mock.patch(f"corral.{module}.share", in_turn))
            return self.measure(threads) - saved


def scaling(name: str, rounds: int) -> tuple[str, ...]:
    workload = WORKLOADS[name]
    one_minibatch = {"n_steps": 32, "n_epochs": 1} if workload.env == PONG else {}
    with corral_trainer(workload, own_racer=workload.env == "Rustoracer", **one_minibatch) as trainer:
        steps = 256 if one_minibatch or workload.algo != "ppo" else workload.steps // workload.rollouts
        agent = trainer.learn(steps)._agent
        before, loop = agent.algorithm.gradient_steps, seconds(trainer.learn, steps)
        loop /= agent.algorithm.gradient_steps - before
        update = CnnUpdate(agent) if one_minibatch else CompiledUpdate(agent.algorithm.backend.fused)
        turns = {("real", count): functools.partial(update.measure, count) for count in MEASURED}
        turns |= {("paper", count): functools.partial(update.without_traffic, count) for count in COUNTS}
        times = alternate(turns, rounds)
    alone, traffic = times["real", 1], max(times["real", 2] - times["paper", 2], 0)
    paper = {count: times["paper", count] + traffic * 2 * (count - 1) / count for count in COUNTS}
    rest = max(loop - times["real", MEASURED[-1]], 0) / (workload.settings["n_epochs"] if one_minibatch else 1)
    return (
        name,
        f"{alone * 1e6:,.0f}",
        *(f"**{alone / times['real', count]:.1f}x**" for count in MEASURED[1:]),
        *(f"{alone / paper[count]:.1f}x" for count in COUNTS[2:]),
        f"{times['paper', 16] * 1e6:,.0f} + {traffic * 2 * 15 / 16 * 1e6:,.0f}",
        f"{(alone + rest) / (paper[16] + rest):.1f}x",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["sac", "td3", "small-racer", "large-racer", "pixel"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if len(MEASURED) < 2:
        parser.error("this needs two cores")
    print(f"Two threads meet in {empty_stage(2) * 1e6:.2f} µs.\n")
    header = (
        *("Workload", "µs a step on 1", *(f"Measured on {count}" for count in MEASURED[1:])),
        *(*(f"Paper, {count}" for count in COUNTS[2:]), "µs on 16: work + traffic", "Whole loop on 16"),
    )
    print_table(header, (scaling(name, options.rounds) for name in options.workloads))
