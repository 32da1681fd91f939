"""The racer on a ROS map, with videos and offline W&B: python examples/racer_on_a_map.py path/to/map.yaml

It needs the `wandb` extra. `wandb sync` uploads the run later.
"""

import argparse

import corral

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("map")
parser.add_argument("--steps", type=int, default=1_100_000)
parser.add_argument("--frames", type=int, default=900, help="in each video")
parser.add_argument("--out", default="runs/racer")
options = parser.parse_args()

with corral.Trainer(
    "corral/Racer-v0",
    env_kwargs={"map": options.map},
    video_every=options.steps // 2,
    video_length=options.frames,
    wandb="racer",
    wandb_kwargs={"mode": "offline"},
    out=options.out,
) as trainer:
    trainer.learn(options.steps)
    print(f"{trainer.evaluate(episodes=64).metrics['clean_lap']:.0%} of standing starts lap cleanly")
