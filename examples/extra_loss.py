"""PPO with one more loss term: corral train Pendulum-v1 --algo examples/extra_loss.py:BoundedPPO"""

import corral
from corral.algorithms import PPO


class BoundedPPO(PPO):
    """Penalises a mean action beyond the bounds, where clipping hides it from the reward."""

    class Settings(PPO.Settings):
        bounds_coef: float = 0.1  # a setting like any other: --set bounds_coef=0.5

    def extra_loss(self, batch, distribution, values):
        excess = (distribution.mean.abs() - 1).clamp(min=0)
        return self.settings.bounds_coef * excess.square().sum(1)  # one value for each row


if __name__ == "__main__":
    with corral.Trainer("Pendulum-v1", BoundedPPO) as trainer:
        print(trainer.learn(100_000).evaluate())
