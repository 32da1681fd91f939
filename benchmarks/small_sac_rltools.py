"""RLtools' side of `benchmarks.small_sac`. It runs in RLtools' own environment, and times one sample for each line."""

import os
import sys
import time

import gymnasium
from gymnasium.wrappers import RescaleAction


def pendulum():
    """As RLtools' README makes it."""
    env = RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1)
    env.reset(seed=0)
    return env


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # its C++ code prints too
    from rltools import SAC

    # Its defaults are the workload: two hidden layers of 64, batches of 100, and an update for each step.
    state = SAC(pendulum, enable_evaluation=False, STEP_LIMIT=1_000_000, interface_name="corral").State(0)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            state.step()
        print(int(line) / (time.perf_counter() - start), file=answers, flush=True)


if __name__ == "__main__":
    main()
