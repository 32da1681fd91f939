import json

import torch

from corral.curricula import Evolver

LADDER = "tests.curricula.ladder:Ladder"
CURRICULA = ["random", "learnability", "threshold", "plr", "accel"]
SMALL = {"n_envs": 4, "n_steps": 4, "n_epochs": 1, "net_arch": [4], "backend": "inline", "eval_episodes": 3}
LEVELS = {"levels_at_once": 2, "threshold": 0.3, "stage_steps": 32, "level_episodes": 2, "level_buffer": 6}


def evolver(curriculum, env=LADDER, **settings):
    return Evolver(env, curriculum=curriculum, verbose=False, **(SMALL | LEVELS | settings))


def lines(run, name="kept"):
    return [json.loads(line) for line in (run / "levels" / f"{name}.jsonl").read_text().splitlines()]


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.policy.parameters()]).tolist()
