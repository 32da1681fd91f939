"""PPO on envs of uneven pace, as a share of the rate of the same envs when none ever waits. It takes about 40 s.

python -m benchmarks.uneven [--rollouts 8] [--rounds 3] [--n-steps 128]
"""

import argparse
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import corral
from benchmarks.measure import alternate, print_table
from benchmarks.stepping_envs import Uneven

ENVS = 16


def never_waiting(seconds: float = 3.0) -> float:
    """The steps a second of envs that each run in a thread, with no policy and no learning."""

    def play(index: int) -> float:
        env, steps, started = Uneven(), 0, time.perf_counter()
        env.reset(seed=time.time_ns() + index)
        while (elapsed := time.perf_counter() - started) < seconds:
            env.step(0)
            steps += 1
        return steps / elapsed

    with ThreadPoolExecutor(ENVS) as threads:
        return sum(threads.map(play, range(ENVS)))


def learning(trainer: corral.Trainer, steps: int) -> float:
    started = time.perf_counter()
    trainer.learn(steps)
    return steps / (time.perf_counter() - started)


def in_lock_step(trainer: corral.Trainer, steps: int = 50) -> float:
    started = time.perf_counter()
    trainer.collect(ENVS * steps)
    return ENVS * steps / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rollouts", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--n-steps", type=int, default=128)
    arguments = parser.parse_args()
    rollout = ENVS * arguments.n_steps
    with corral.Trainer(Uneven, n_envs=ENVS, n_steps=arguments.n_steps, eval_every=0, verbose=False) as trainer:
        print(trainer.learn(rollout).plan)
        contenders = {
            "never waiting": never_waiting,
            "lock-step, without learning": functools.partial(in_lock_step, trainer),
            "PPO": functools.partial(learning, trainer, arguments.rollouts * rollout),
        }
        rates = alternate(contenders, arguments.rounds)
    rows = [(name, f"{rate:,.0f}", f"{rate / rates['never waiting']:.1%}") for name, rate in rates.items()]
    print_table(["16 envs", "Steps a second", "Share"], rows)


if __name__ == "__main__":
    main()
