"""PPO on envs of uneven pace, as a share of the rate of the same envs when none ever waits. It takes about a minute.

python -m benchmarks.uneven [--steps 40000] [--rounds 1] [--n-steps 128]

Each run is timed from its first step to its last, so the default one pays for the rollouts in which `auto` decides.
"""

import argparse
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import corral
from benchmarks.measure import alternate, print_table
from benchmarks.stepping_envs import Uneven

ENVS = 16


def never_waiting(seconds: float = 5.0) -> float:
    """The steps a second of envs that each run in a thread, with no policy and no learning."""

    def play(index: int) -> float:
        env, steps, started = Uneven(), 0, time.perf_counter()
        env.reset(seed=index)
        while (elapsed := time.perf_counter() - started) < seconds:
            env.step(0)
            steps += 1
        return steps / elapsed

    with ThreadPoolExecutor(ENVS) as threads:
        return sum(threads.map(play, range(ENVS)))


def in_lock_step(steps: int = 100) -> float:
    with corral.make(Uneven, ENVS, seed=0) as envs:
        envs.reset()
        started = time.perf_counter()
        for _ in range(steps):
            envs.step_in_place()
        return ENVS * steps / (time.perf_counter() - started)


def learning(steps: int, **settings: object) -> float:
    with corral.Trainer(Uneven, n_envs=ENVS, eval_every=0, verbose=False, **settings) as trainer:
        trainer.collect(ENVS)  # the workers boot and the normaliser warms up
        started = time.perf_counter()
        return trainer.learn(steps).steps / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--n-steps", type=int, default=128)
    arguments = parser.parse_args()
    learning(1, n_steps=16)  # compiles the kernels
    ppo = functools.partial(learning, arguments.steps, n_steps=arguments.n_steps)
    contenders = {
        "never waiting, without learning": never_waiting,
        "in lock-step, without learning": in_lock_step,
        "PPO": ppo,
        "PPO with overlap=false": functools.partial(ppo, overlap=False),
    }
    rates = alternate(contenders, arguments.rounds)
    most = next(iter(rates.values()))
    rows = [(name, f"{rate:,.0f}", f"{rate / most:.0%}") for name, rate in rates.items()]
    print_table([f"{ENVS} uneven envs", "Steps a second", "Share"], rows)


if __name__ == "__main__":
    main()
