"""A CNN with an LSTM on six game processes: python examples/six_games.py [--build path/to/Game.x86_64]

Without a Unity build, each game is `corral serve corral/Tiles-v0`.
"""

import argparse

import corral

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--build")
parser.add_argument("--games", type=int, default=6)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--steps", type=int, default=25_000, help="in each round")
parser.add_argument("--episodes", type=int, default=12)
parser.add_argument("--out", default="runs/six-games")
options = parser.parse_args()

env_kwargs = {"profile": "unity-tiles", "level": "flat", "max_episode_steps": 200}
if not options.build:
    env_kwargs["flags"] = "serve corral/Tiles-v0 --port {port}"

with corral.Trainer(
    f"exec:{options.build or 'corral'}",
    env_kwargs=env_kwargs,
    n_envs=options.games,
    max_restarts=10,  # a game that crashes or hangs is replaced
    memory="lstm",  # pictures get a CNN by themselves
    total_steps=options.rounds * options.steps,
    eval_env="shared",  # start no more games to evaluate
    eval_every=0,
    out=options.out,
) as trainer:
    for _ in range(options.rounds):
        trainer.learn(options.steps)
        print(f"{trainer.steps:,} steps: {trainer.evaluate(options.episodes)}")
        trainer.save()
