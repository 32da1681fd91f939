"""Evaluation's share of short default runs, and how much of it is the simulator's: python -m benchmarks.evaluating"""

import time

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

import corral
from benchmarks.measure import print_table


class OwnCartPole(CartPoleEnv):
    """As a user's simulator, of which Corral knows nothing in advance."""


def own_cart_pole() -> gymnasium.Env:
    return gymnasium.wrappers.TimeLimit(OwnCartPole(), 500)


RUNS = [
    ("CartPole-v1", "ppo", 100_000),
    ("Pendulum-v1", "ppo", 100_000),
    ("CartPole-v1", "dqn", 50_000),
    (own_cart_pole, "dqn", 50_000),
]


class CountSteps(corral.Callback):
    steps = 0

    def on_evaluation(self, trainer: corral.Trainer, result: corral.Evaluation) -> None:
        self.steps += sum(result.lengths)


def seconds_of_a_bare_step(env: gymnasium.Env, steps: int = 2000) -> float:
    actions, _ = [env.action_space.sample() for _ in range(steps)], env.reset(seed=0)
    started = time.perf_counter()
    for action in actions:
        if env.step(action)[2]:
            env.reset()
    return (time.perf_counter() - started) / steps


def measure(env: object, algo: str, steps: int) -> list[object]:
    settings = {"algo": algo, "seed": 0, "verbose": False}
    with corral.Trainer(env, **settings) as trainer:  # loads the kernels
        trainer.learn(2000).evaluate(1)
    with corral.Trainer(env, callbacks=[counter := CountSteps()], **settings) as trainer:
        progress = trainer.learn(steps).progress
    seconds = progress.seconds["evaluation"]
    bare = seconds_of_a_bare_step((env() if callable(env) else gymnasium.make(env)).unwrapped)
    figures = f"{progress.elapsed:.2f}", f"{seconds:.2f}", f"{seconds / progress.elapsed:.0%}"
    return [getattr(env, "__name__", env), algo, *figures, f"{seconds / counter.steps * 1e6:.1f}", f"{bare * 1e6:.1f}"]


if __name__ == "__main__":
    header = ["Env", "Algorithm", "Run, s", "Evaluation, s", "Share", "µs for each step", "µs in a bare env"]
    print_table(header, (measure(*run) for run in RUNS))
