"""Training from 20 demonstrated episodes: python -m benchmarks.demonstrations [mountain_car hopper]"""

import argparse
import tempfile
from pathlib import Path

import corral
from benchmarks.measure import print_table

HOPPER, GOOD_HOPPER = "Hopper-v5", 3000


def push_along(observation):
    return 2 if observation[1] >= 0 else 0


def score(policy, env: str | None = None) -> float:
    return corral.evaluate(policy, env, episodes=100, seed=1000).mean


def mountain_car(folder: Path, seeds: list[int]) -> None:
    corral.record(push_along, "MountainCar-v0", folder / "demos")

    def cell(algo: str, seed: int) -> str:
        settings = {"demonstrations": folder / "demos", "seed": seed, "out": folder / f"{algo}-{seed}"}
        with corral.Trainer("MountainCar-v0", algo, verbose=False, **settings) as trainer:
            return f"{score(trainer.learn(50_000).policy):.1f} / {score(corral.load(trainer.out)):.1f}"

    print(f"The script scores {score(push_along, 'MountainCar-v0'):.1f}. The last policy / the best one (-115):")
    rows = ((algo, *(cell(algo, seed) for seed in seeds)) for algo in ("bc", "auto", "ppo"))
    print_table(["Algorithm", *(f"Seed {seed}" for seed in seeds)], rows)


def train_hopper(goal: float, steps: int, seed: int, **settings) -> corral.Trainer:
    """`auto`, until an evaluation reaches the goal."""
    settings |= {"stop_reward": goal, "total_steps": steps, "seed": seed, "verbose": False}
    with corral.Trainer(HOPPER, "auto", eval_every=2400, eval_episodes=5, **settings) as trainer:
        return trainer.learn(steps)


def hopper(folder: Path, seeds: list[int]) -> None:
    """Both runs have a budget of 120,000 steps, for which `auto` chooses SAC."""
    half_trained = train_hopper(GOOD_HOPPER / 2, 1_000_000, 100)
    shown = corral.record(half_trained.policy, None, folder / "hops")
    print(f"The demonstrator scores {shown.mean:,.0f} after {half_trained.steps:,} steps. Steps to {GOOD_HOPPER:,}:")

    def cell(trainer: corral.Trainer) -> str:
        fresh = corral.evaluate(trainer.policy, episodes=20, seed=1000).mean
        steps = f"{'' if trainer.stop_reason else 'over '}{trainer.steps:,}"
        return f"{steps} ({trainer.config.algo}; {fresh:,.0f} on fresh episodes)"

    def row(seed: int) -> tuple:
        helped = train_hopper(GOOD_HOPPER, 120_000, seed, demonstrations=folder / "hops")
        alone = train_hopper(GOOD_HOPPER, 120_000, seed)
        return (
            seed,
            cell(helped),
            cell(alone),
            f"{'' if alone.stop_reason else 'under '}{helped.steps / alone.steps:.2f}",
        )

    print_table(["Seed", "With demonstrations", "Without", "Ratio (0.33)"], map(row, seeds))


if __name__ == "__main__":
    cases = {"mountain_car": mountain_car, "hopper": hopper}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=f"any of {', '.join(cases)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for case in options.cases:
            cases[case](Path(temporary), options.seeds)
