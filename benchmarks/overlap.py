"""Learning while the envs step: python -m benchmarks.overlap speed|scores

speed: SAC at SB3's defaults, on a Pendulum whose step waits for as long as an update takes. Alone, the env is stepped
with no policy, and the learner updates from its replay with no env. The run has the default `overlap=auto`.
scores: what the lag costs in return, for the same number of steps.
"""

import argparse
import statistics
import time
from dataclasses import replace

import gymnasium
from gymnasium.envs.classic_control import PendulumEnv

import corral
from benchmarks.measure import print_table
from benchmarks.workloads import WORKLOADS, corral_trainer

STEPS = 200  # in one sample
TASKS = [("CartPole-v1", "ppo", 25_000), ("Pendulum-v1", "ppo", 100_000), ("Pendulum-v1", "sac", 6_000)]


class WaitingPendulum(PendulumEnv):
    """A step ends `seconds` after it began, as far as a sleep can be timed."""

    seconds = 0.0

    def step(self, action):
        end = time.perf_counter() + self.seconds
        result = super().step(action)
        time.sleep(max(end - time.perf_counter(), 0))
        return result


def waiting_pendulum():
    return gymnasium.wrappers.TimeLimit(WaitingPendulum(), 200)


def rate(take_steps) -> float:
    start = time.perf_counter()
    take_steps(STEPS)
    return STEPS / (time.perf_counter() - start)


def speed(rounds: int) -> None:
    workload = replace(WORKLOADS["sac"], env=waiting_pendulum)
    with corral_trainer(workload, overlap=False) as in_turn, corral_trainer(workload) as automatic:
        algorithm, envs = in_turn.learn(STEPS)._agent.algorithm, corral.make(waiting_pendulum)
        envs.reset(seed=0)
        turns = {
            "learner alone": lambda steps: [algorithm.update(0) for _ in range(steps)],
            "env alone": lambda steps: [envs.step_in_place() for _ in range(steps)],
            "in turn": in_turn.learn,
            "auto": automatic.learn,
        }
        samples = []
        for _ in range(1 + rounds):  # the first warms up, and lets `auto` choose
            samples.append({"learner alone": rate(turns["learner alone"])})
            WaitingPendulum.seconds = 1 / samples[-1]["learner alone"]
            WaitingPendulum.seconds -= 1 / rate(turns["env alone"]) - WaitingPendulum.seconds  # a sleep overshoots
            samples[-1] |= {name: rate(turns[name]) for name in ("env alone", "auto", "in turn")}
        envs.close()

    def row(name):
        shares = (one[name] / max(one["learner alone"], one["env alone"]) for one in samples[1:])
        title = f"auto, which chose overlap={automatic.config.overlap}" if name == "auto" else name
        steps = statistics.median(one[name] for one in samples[1:])
        return title, f"{steps:,.0f}", f"**{statistics.median(shares):.0%}**", "90%" if name == "auto" else ""

    print_table(("SAC on an env that waits", "Steps a second", "Share of the faster alone", "Target"), map(row, turns))


def scores(seeds: int) -> None:
    def summary(env, algo, steps, overlap):
        returns = []
        for seed in range(seeds):
            with corral.Trainer(env, algo, overlap=overlap, seed=seed, verbose=False) as trainer:
                returns.append(trainer.learn(steps).evaluate(20).mean)
        return f"{statistics.fmean(returns):,.0f} ({min(returns):,.0f} to {max(returns):,.0f})"

    rows = ((*task, *(summary(*task, overlap) for overlap in (False, True))) for task in TASKS)
    print_table(("Env", "Algorithm", "Steps", "Return in turn", "Return with overlap"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "scores"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    speed(options.rounds) if options.what == "speed" else scores(options.seeds)
