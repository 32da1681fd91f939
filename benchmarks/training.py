"""The whole training loop beside SB3, sb3-contrib and SBX: python -m benchmarks.training [WORKLOAD...]

Each library has a process of its own, which is warmed up and then sleeps until its turn. A peer is timed on
one thread and on all, and its better median counts.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from contextlib import ExitStack

from benchmarks.measure import HERE, Checkout, alternate, peak_megabytes, print_table
from benchmarks.workloads import WORKLOADS, Workload, corral_trainer, peer_model

CORES = len(os.sched_getaffinity(0))
SHORTEST_SAMPLE = 3.0  # seconds, since a process that has slept is slow for a moment


def serve(workload: Workload, library: str, cores: int) -> None:
    """Answer each thread count on standard input with the steps a second of one sample, and peak memory."""
    answers, sys.stdout = sys.stdout, sys.stderr
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])  # XLA sizes its pools from this
    import torch

    if library in ("corral", "racer"):
        learn = corral_trainer(workload, own_racer=library == "racer").learn
    else:
        learn = functools.partial(peer_model(workload, library).learn, reset_num_timesteps=False)
    for line in sys.stdin:
        torch.set_num_threads(int(line))
        start, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < SHORTEST_SAMPLE:
            learn(workload.steps)
            steps += workload.steps
        print(steps / seconds, peak_megabytes(), file=answers, flush=True)


class Contender:
    def __init__(self, name: str, library: str, cores: int, stack: ExitStack, checkout: Checkout = HERE) -> None:
        command = [checkout.python, "-m", "benchmarks.training", name, "--serve", library, str(cores)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, cwd=checkout.folder, **pipes))
        self.sample(1)

    def sample(self, threads: int) -> float:
        print(threads, file=self.process.stdin, flush=True)
        rate, self.megabytes = map(float, self.process.stdout.readline().split())
        return rate


def compare(name: str, rounds: int):
    from benchmarks.arithmetic import operations_per_step, peak  # here, to keep Numba out of the peers' processes

    workload = WORKLOADS[name]
    with ExitStack() as stack:
        processes = {library: Contender(name, library, CORES, stack) for library in (*workload.targets, "sb3")}
        turns = {library: functools.partial(processes[library].sample, CORES) for library in workload.targets}
        for threads in {1, CORES}:
            turns[f"sb3 {threads}"] = functools.partial(processes["sb3"].sample, threads)
            if workload.sbx:
                turns[f"sbx {threads}"] = functools.partial(Contender(name, "sbx", threads, stack).sample, 1)
        peak(CORES)  # compiles
        rates = alternate({**turns, "peak": functools.partial(peak, CORES)}, rounds)
    sb3, sbx = (max((rate for key, rate in rates.items() if peer in key), default=0) for peer in ("sb3", "sbx"))
    for library, target in workload.targets.items():
        title, ours = workload.title, rates[library]
        if workload.env == "Rustoracer":
            title += ", our racer (peers on Rustoracer)" if library == "racer" else ", Rustoracer"
        memory = f"{processes[library].megabytes:.0f} / {processes['sb3'].megabytes:.0f}"
        ratios = f"**{ours / sb3:.1f}x**", f"{target}x", f"{ours / sbx:.1f}x" if sbx else ""
        share = f"{ours * operations_per_step(workload) / rates['peak']:.0%} of {rates['peak'] / 1e9:.0f} GFLOP/s"
        yield title, f"{ours:,.0f}", f"{sb3:,.0f}", *ratios, memory, share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(WORKLOADS[options.workloads[0]], options.serve[0], int(options.serve[1]))
    header = "Workload", "Corral", "SB3", "Over SB3", "Target", "Over SBX", "Peak MB, Corral / SB3", "Share of peak"
    rows = (row for name in options.workloads or WORKLOADS for row in compare(name, options.rounds))
    return print_table(header, rows)


if __name__ == "__main__":
    main()
