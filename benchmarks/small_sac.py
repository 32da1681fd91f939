"""Small SAC beside RLtools, on one core each: python -m benchmarks.small_sac RLTOOLS_PYTHON

RLtools does not work beside PyTorch, so it needs an environment of its own. It also needs g++, and its first run
compiles for about 20 s:

    python -m venv /tmp/rltools && /tmp/rltools/bin/pip install "rltools[mkl]==2.2.1" gymnasium
    python -m benchmarks.small_sac /tmp/rltools/bin/python
"""

import argparse
import functools
import os
import subprocess
import time

from benchmarks.measure import HERE, alternate, print_table
from benchmarks.workloads import WORKLOADS, corral_trainer

STEPS, ROUNDS = 500, 19  # with the first sample, which warms up, a run of 10,000 steps
AS_RLTOOLS = {
    "net_arch": [64, 64],
    "batch_size": 100,
    "learning_rate": 1e-3,
    "ent_coef": "auto_0.5",
    "total_steps": 10_000,
}


def corral_rate(trainer) -> float:
    start = time.perf_counter()
    trainer.learn(STEPS)
    return STEPS / (time.perf_counter() - start)


def rltools_rate(process: subprocess.Popen) -> float:
    print(STEPS, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rltools_python", help="an interpreter that has rltools[mkl] and gymnasium")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # the peer inherits it
    command, pipe = [options.rltools_python, "-m", "benchmarks.small_sac_rltools"], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=HERE.folder) as peer,
        corral_trainer(WORKLOADS["sac"], **AS_RLTOOLS) as plain,
        corral_trainer(WORKLOADS["sac"], **AS_RLTOOLS, normalize="obs") as normalizing,
    ):
        turns = {
            "the same settings": functools.partial(corral_rate, plain),
            "RLtools": functools.partial(rltools_rate, peer),
            "Corral also normalises observations": functools.partial(corral_rate, normalizing),
        }
        alternate(turns, 1)
        rates = alternate(turns, options.rounds)
    theirs, targets = rates.pop("RLtools"), {"the same settings": "1.3x"}
    print_table(
        ("SAC, Pendulum, 64x64, batch 100", "Corral", "RLtools", "Over RLtools", "Target"),
        [
            (name, f"{ours:,.0f}", f"{theirs:,.0f}", f"**{ours / theirs:.2f}x**", targets.get(name, ""))
            for name, ours in rates.items()
        ],
    )


if __name__ == "__main__":
    main()
