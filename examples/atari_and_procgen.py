"""Pong until it is won or time is up, then StarPilot: python examples/atari_and_procgen.py

It needs the `atari` and `envpool` extras.
"""

import argparse

import corral

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--time", default="20m", help="for each game")
parser.add_argument("--steps", type=int, default=2_000_000)
parser.add_argument("--envs", type=int, default=16)
parser.add_argument("--episodes", type=int, default=10)
options = parser.parse_args()
shared = {"time_limit": options.time, "n_envs": options.envs, "eval_episodes": options.episodes}

with corral.Trainer(
    "PongNoFrameskip-v4",  # frame skip, grey 84x84 frames and reward clipping come by themselves
    frame_stack=4,
    checkpoint_every=100_000,
    stop_reward=18,
    out="runs/pong",
    **shared,
) as trainer:
    trainer.learn(options.steps)
    print(f"Pong: {trainer.stop_reason or 'took all its steps'}, best score {trainer.progress.best}")

with corral.Trainer("envpool:StarpilotEasy-v0", encoder="small", out="runs/starpilot", **shared) as trainer:
    trainer.learn(options.steps)
    print(f"StarPilot, on levels that it never trained on: {trainer.evaluate()}")
