"""One small run for each part that the GPU computes in a way of its own."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.tasks import BitFlipping, FewLegal, Flatten, Mixed, Sampler, replaying, trainer_for

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

VECTOR, SCREEN = spaces.Box(-3, 3, (5,)), spaces.Box(0, 255, (40, 40, 3), np.uint8)
KEYS = spaces.Dict(eye=SCREEN, speed=VECTOR, gear=spaces.Discrete(4))
CHOICE, TORQUE = spaces.Discrete(3), spaces.Box(-1, 3, (2,))
FALLING = {"learning_rate": [2e-3, 1e-4], "total_steps": 192}


class Capturable(Flatten):
    capturable = True


def sampling(observations, actions):
    return lambda: Sampler(observations, actions)


CASES = {
    "schedules": (
        sampling(VECTOR, CHOICE),
        {"clip_range": [0.01, 0.3], "clip_range_vf": [0.5, 0.01], "ent_coef": [0, 0.5], "batch_size": 24},
    ),
    "KL limit": (sampling(VECTOR, TORQUE), {"target_kl": 0.002, "n_epochs": 10}),
    "a2c": (sampling(VECTOR, CHOICE), {"algo": "a2c"}),
    "masks": (lambda: FewLegal(9), {"optimizer": "rmsprop_tf"}),
    "gSDE": (sampling(VECTOR, TORQUE), {"use_sde": True, "sde_sample_freq": 4, "log_std_init": -2}),
    "nature": (sampling(SCREEN, CHOICE), {"encoder": "nature", "frame_stack": 2, "normalize_images": True}),
    "impala": (sampling(SCREEN, TORQUE), {"encoder": "impala", "resize": [20, 20], "grayscale": True}),
    "lstm": (sampling(KEYS, Mixed.action_space), {"memory": "lstm", "memory_size": 16, "frame_stack": 3}),
    "gru": (sampling(VECTOR, CHOICE), {"memory": "gru", "memory_size": 12, "critic_memory": "shared"}),
    "dqn": (lambda: FewLegal(9), {"algo": "dqn", "dueling": True, "n_steps": 3, "target_update_interval": 16}),
    "dqn, pixels": (sampling(SCREEN, CHOICE), {"algo": "dqn", "frame_stack": 2}),
    "hindsight": (lambda: BitFlipping(4), {"algo": "dqn", "hindsight": "future"}),
    "sac": (sampling(VECTOR, TORQUE), {"algo": "sac", "gradient_steps": 3, "target_update_interval": 2, "tau": 0.3}),
    "sac, keys": (sampling(KEYS, TORQUE), {"algo": "sac", "use_sde": True, "ent_coef": [0.2, 0.01]}),
}
# Dropout draws other numbers on the GPU than on the CPU.
WITH_DROPOUT = {"dropout": (sampling(KEYS, CHOICE), {"encoder": Capturable})}


def trainer_of(case, **more):
    env, settings = (CASES | WITH_DROPOUT)[case]
    make = replaying if settings.get("algo") in ("dqn", "sac") else trainer_for
    return make(env, **FALLING | settings | {"device": "cuda", "cuda_graphs": True} | more)


def graphs_of(trainer):
    return *trainer._agent.algorithm.backend.autograd.graphs.values(), trainer._agent.collector.actor.graph
