"""Car steps a second on berlin, against Rustoracer, with the same physics, beams and driver."""

import time
from functools import partial

import numpy as np
from rustoracerpy.env import RustoracerEnv

from benchmarks.measure import BERLIN, alternate, print_table
from corral.sims.racer.env import RacerVectorEnv

TARGET = 3
STEPS = {16: 1500, 1024: 60}


class Driver:
    """Keeps the cars lapping at 4 m/s on lines spread across the track, and times `step` alone."""

    def __init__(self, envs):
        self.envs, self.seen = envs, envs.reset(seed=0)[0]
        self.lines = np.linspace(-0.4, 0.4, envs.num_envs)
        self.rate(60)

    def rate(self, steps: int) -> float:
        seconds = 0.0
        for _ in range(steps):
            steering = np.clip(np.arctan2(self.seen[:, 114], self.seen[:, 113]) + self.lines, -0.5, 0.5)
            actions = np.column_stack([10 * (steering - self.seen[:, 109]), 4 - self.seen[:, 108]]).clip(-1, 1)
            start = time.perf_counter()
            self.seen = self.envs.step(actions)[0]
            seconds += time.perf_counter() - start
        return steps * self.envs.num_envs / seconds


def compare(cars: int) -> list[object]:
    envs = {"ours": RacerVectorEnv(cars, BERLIN), "theirs": RustoracerEnv(str(BERLIN), cars, 10_000, None)}
    rates = alternate({name: partial(Driver(env).rate, STEPS[cars]) for name, env in envs.items()}, rounds=5)
    for env in envs.values():
        env.close()
    ratio = rates["ours"] / rates["theirs"]
    return [f"{cars:,}", f"{rates['ours']:,.0f}", f"{rates['theirs']:,.0f}", f"{TARGET}x", f"{ratio:.1f}x"]


if __name__ == "__main__":
    print_table(["Cars", "Corral, steps/s", "Rustoracer, steps/s", "Target", "Result"], map(compare, STEPS))
