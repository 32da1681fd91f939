"""How an update scales with cores, measured and on paper: python -m benchmarks.cores [WORKLOAD...]

Every count that this machine has the cores for is measured. The paper figure for T threads is the sum of:

- each stage's slowest thread, from timing on one core the tasks that each of T threads would take;
- the time that two threads take to meet, times T / 2, for each stage that is shared;
- the traffic between cores: (T - 1) / T of the weights and partial sums that a thread reads, at the rate at which one
  core reads what another has just written. None of that is taken to overlap with arithmetic.

It takes every core to be as fast as one of these alone, and the shared cache to keep up. The figure for two threads
shows how far that holds. The loop's figure leaves all that is not the update on one core.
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
from corral.kernels import interpreter as ops
from corral.kernels.convolution.threads import share
from corral.kernels.update import UpdateProgram, UpdateRunner

COUNTS = 1, 2, 4, 8, 16
MEASURED = [count for count in COUNTS if count <= available_cores()]
USERS_OF_SHARE = "kernels.convolution.passes", "kernels.convolution.layers", "data.network_inputs"


def seconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def timing(owner, name: str, times: list[float]):
    """A context in which the time of each call of that method is added to `times`."""
    method = getattr(owner, name)

    def timed(*arguments):
        start, result = time.perf_counter(), method(*arguments)
        times.append(time.perf_counter() - start)
        return result

    return mock.patch.object(owner, name, timed)


def seconds_a_step(code: TaskCode, threads: int, steps: int) -> float:
    runner, order = UpdateRunner(code.program()), np.zeros((steps, 1), np.int64)
    return statistics.median(seconds(runner.run, order, 0, threads) for _ in range(5)) / steps


def add_stage(code: TaskCode, *tasks: tuple[int, ...]) -> None:
    code.begin_stage(1)
    for instruction in tasks:
        with code.task():
            code.emit(*instruction)


@functools.cache
def meeting_seconds() -> float:
    code = TaskCode(2)
    add_stage(code, (ops.ZERO, 0, 0), (ops.ZERO, 0, 0))
    return seconds_a_step(code, 2, 20_000)


@functools.cache
def fetch_seconds(size: int = 2**16) -> float:
    """For one float: the time to write it and have the other core read it, beyond that to read it on the same core."""
    times = []
    for order in (1, -1):
        code = TaskCode(2)
        buffers = [code.allocate(size) for _ in range(2)]
        add_stage(code, *((ops.ZERO, buffer, size) for buffer in buffers))
        add_stage(code, *((ops.SQUARED_NORM, code.allocate(1), buffer, size) for buffer in buffers[::order]))
        times.append(seconds_a_step(code, 2, 300))
    return max(times[1] - times[0], 1e-9) / size


def floats_fetched(program: UpdateProgram, tasks: np.ndarray) -> dict[int, int]:
    """By address, what these tasks read of the data that all threads write."""
    found, instructions = {}, program.instructions[0].reshape(-1, ops.INSTRUCTION_SIZE).tolist()
    for first, end, first_move, end_move, *_ in program.tasks[tasks]:
        is_shard = end_move > first_move
        for start, stop, *_ in program.blocks[first:end]:
            for code, _, a, b, c, d, e, rows, stride in instructions[start:stop]:
                if code == ops.MATMUL and is_shard:
                    found[b] = d * e
                elif code == ops.OUTER_SUM and not stride:
                    found |= {a: rows * e, b: rows * d}
                elif code == ops.MERGE_SHARDS:
                    found[a] = b * c
    return found


class CompiledUpdate:
    """Seconds for one gradient step."""

    def __init__(self, fused) -> None:
        self.runner, self.most_threads, order = fused.runner, fused.threads, fused.source.fill_tables()
        self.order = np.resize(order, (2 * max(int(3e9 / fused.stages.work), 5), order.shape[1]))
        self.entry = self.runner, "run"
        self.call = min(seconds(self.runner.run, self.order[:0], 0, 1) for _ in range(100))

    def measure(self, threads: int) -> float:
        return seconds(self.runner.run, self.order, 0, min(threads, self.most_threads)) / len(self.order)

    def traffic(self, threads: int) -> float:
        program, floats = self.runner.program, {}
        for first, count, every in program.stages[::-1]:  # a weight that two losses read is fetched once
            parts = np.array_split(np.arange(first, first + count), min(threads, count))
            most = max((floats_fetched(program, part) for part in parts), key=lambda found: sum(found.values()))
            floats |= {address: size / every for address, size in most.items()}
        return sum(floats.values()) * (threads - 1) / threads * fetch_seconds()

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
                total += (slowest + (len(runners) > 1) * meeting_seconds() * len(runners) / 2) / every
            return total

        return statistics.median(step(self.order[index:][:1]) for index in range(min(len(self.order) // 2, 100)))


class CnnUpdate:
    """The same for a CNN, whose jobs are shared out from Python. Each thread that is started counts as a meeting."""

    def __init__(self, agent) -> None:
        self.agent, self.entry = agent, (agent, "update")
        self.start = statistics.median(seconds(share, abs, [0, 0], 2) for _ in range(50))

    def measure(self, threads: int) -> float:
        self.agent.update_threads = threads
        return seconds(self.agent.update, 0.0)

    def traffic(self, threads: int) -> float:
        """Each job finds its data outside its core's cache on one thread too."""
        return 0.0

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
        update = CnnUpdate(agent) if one_minibatch else CompiledUpdate(agent.algorithm.backend.fused)
        before, inside = agent.algorithm.gradient_steps, []
        with timing(*update.entry, inside):
            rest = (seconds(trainer.learn, steps) - sum(inside)) / (agent.algorithm.gradient_steps - before)
        if one_minibatch:  # the workload trains on each rollout for several epochs
            rest /= workload.settings["n_epochs"]

        def relative(function, count: int) -> float:
            """Over a neighbouring sample on one thread, since the machine's speed drifts."""
            return function(count) / update.measure(1)

        turns = {("real", count): functools.partial(relative, update.measure, count) for count in MEASURED[1:]}
        turns |= {("paper", count): functools.partial(relative, update.without_traffic, count) for count in COUNTS[1:]}
        shares = alternate({**turns, "alone": functools.partial(update.measure, 1)}, rounds)
        alone = shares.pop("alone")
        times = {key: alone * share for key, share in shares.items()}
        traffic = {count: update.traffic(count) for count in COUNTS[1:]}
    paper = {count: times["paper", count] + traffic[count] for count in traffic}
    return (
        name,
        f"{alone * 1e6:,.0f}",
        *(f"**{alone / times['real', count]:.1f}x**" for count in MEASURED[1:]),
        *(f"{alone / paper[count]:.1f}x" for count in COUNTS[1:]),
        f"{times['paper', 16] * 1e6:,.0f} + {traffic[16] * 1e6:,.0f}",
        f"{(alone + rest) / (paper[16] + rest):.1f}x",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["sac", "td3", "small-racer", "large-racer", "pixel"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if len(MEASURED) < 2:
        parser.error("this needs two cores")
    meeting, rate = meeting_seconds() * 1e6, 4e-9 / fetch_seconds()
    print(f"Two threads meet in {meeting:.2f} µs, and data passes between them at {rate:.0f} GB/s.\n")
    header = (
        *("Workload", "µs a step on 1", *(f"Measured on {count}" for count in MEASURED[1:])),
        *(*(f"Paper, {count}" for count in COUNTS[1:]), "µs on 16: work + traffic", "Whole loop on 16"),
    )
    print_table(header, (scaling(name, options.rounds) for name in options.workloads))
