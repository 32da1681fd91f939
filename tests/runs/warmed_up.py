"""Importing this loads the kernels of a small run, so that forks of the importing process start at once."""

from tests.envs import Counter
from tests.tasks import trainer_for

with trainer_for(Counter, normalize=False) as trainer:
    trainer.learn(64)
