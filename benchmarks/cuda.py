"""The whole training loop on a GPU, beside SB3 on the same one: python -m benchmarks.cuda [WORKLOAD...]

Each contender has a process of its own, which is warmed up and then sleeps until its turn. On Pong SB3 steps
its envs both in one process and in one each, and its better median counts.
"""

import argparse
import functools
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import alternate, print_table
from benchmarks.workloads import PONG, SMALL, WORKLOADS, corral_trainer, peer_model

ROWS = {
    **{name: replace(WORKLOADS[name], rollouts=1) for name in ("pixel", "pixel-lstm", "recurrent")},
    # The same gradient steps for each env step, in rollouts that SB3 finishes in seconds.
    "small-cartpole": replace(WORKLOADS["small-cartpole"], settings=SMALL | {"n_steps": 128}),
    "dqn": replace(WORKLOADS["dqn"], rollouts=400),
    "sac": replace(WORKLOADS["sac"], rollouts=120),
}
OURS = {"graphs": {"device": "cuda", "cuda_graphs": True}, "plain": {"device": "cuda"}, "cpu": {"device": "cpu"}}
THEIRS = {"sb3": {"device": "cuda"}, "sb3 workers": {"device": "cuda", "workers": True}, "sb3 cpu": {"device": "cpu"}}
SAMPLE_SECONDS = 1


def serve(name: str, contender: str) -> None:
    """Warm up, and then answer each line on standard input with the steps a second of one sample."""
    answers, sys.stdout, workload = sys.stdout, sys.stderr, ROWS[name]
    import torch

    torch.set_num_threads(1)  # the fastest for SB3's small networks; Corral sets its own
    if contender in OURS:
        learn = corral_trainer(workload, **OURS[contender]).learn
    else:
        learn = functools.partial(peer_model(workload, "sb3", **THEIRS[contender]).learn, reset_num_timesteps=False)
    learn(workload.steps)
    print(0, file=answers, flush=True)
    for _ in sys.stdin:
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < SAMPLE_SECONDS:
            learn(workload.steps)
            steps += workload.steps
        print(steps / (time.perf_counter() - start), file=answers, flush=True)


def start(name: str, stack: ExitStack) -> dict[str, subprocess.Popen]:
    contenders = ["graphs", "plain", "sb3", *(["sb3 workers"] if ROWS[name].env == PONG else ["cpu", "sb3 cpu"])]
    command = [sys.executable, "-m", "benchmarks.cuda", name, "--serve"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[1]}
    return {one: stack.enter_context(subprocess.Popen([*command, one], **options)) for one in contenders}


def sample(process: subprocess.Popen) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare(name: str, processes: dict[str, subprocess.Popen], rounds: int) -> list[str]:
    rates = alternate({one: functools.partial(sample, process) for one, process in processes.items()}, rounds)
    rates["sb3"] = max(rates["sb3"], rates.get("sb3 workers", 0))
    cells = [f"{rates[one]:,.0f}" if one in rates else "" for one in ("graphs", "sb3", "plain", "cpu", "sb3 cpu")]
    return [ROWS[name].title, *cells[:2], f"**{rates['graphs'] / rates['sb3']:.1f}x**", *cells[2:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.workloads[0], options.serve)
    with ExitStack() as stack:
        rows = {name: start(name, stack) for name in options.workloads or ROWS}
        for processes in rows.values():
            for process in processes.values():
                process.stdout.readline()
        header = "Workload", "Corral, GPU", "SB3, GPU", "Over SB3", "Without graphs", "Corral, CPU", "SB3, CPU"
        return print_table(header, (compare(name, processes, options.rounds) for name, processes in rows.items()))


if __name__ == "__main__":
    main()
