"""An algorithm of your own: quantile regression DQN (Dabney et al. 2018, arXiv:1710.10044).

corral train CartPole-v1 --algo examples/own_algorithm.py:QRDQN --steps 30k --set n_atoms=16 --out runs/quantiles
corral eval runs/quantiles
"""

import torch

import corral
from corral.algorithms import OffPolicy, OffPolicyNetwork


class QuantileNetwork(OffPolicyNetwork):
    def __init__(self, spec):
        super().__init__(spec)  # makes self.encoder and self.settings
        self.hidden = spec.critic_mlp(self.encoder.width)
        self.output = spec.output_layer(self.hidden.width, spec.choices * self.settings.n_atoms)

    def forward(self, features):
        """Quantiles of the return, as (rows, actions, atoms)."""
        return self.output(self.hidden(features)).unflatten(1, (-1, self.settings.n_atoms))

    def act(self, features, mask, noise):
        values = self(features).mean(2)
        if mask is not None:
            values = values.masked_fill(~mask, -torch.inf)
        return values.argmax(1, keepdim=True)


class QRDQN(OffPolicy):
    class Settings(OffPolicy.Settings):
        n_atoms: int = 8

    Network = QuantileNetwork
    network_settings = ("n_atoms",)  # the policy file stores these
    actions = "discrete"
    defaults = {"net_arch": [64, 64], "learning_rate": 1e-3, "batch_size": 64, "n_steps": 5, "learning_starts": 500}

    def setup(self):
        self.target = self.add_target(self.network)
        self.add_loss(self.loss, self.add_optimizer())

    def exploration_rate(self, progress):
        return max(1 - 5 * progress, 0.02)

    def loss(self, batch):
        atoms = self.settings.n_atoms

        def of_actions(quantiles, actions):
            return quantiles.gather(1, actions.long()[:, :, None].expand(-1, -1, atoms)).squeeze(1)

        with torch.no_grad():
            features = self.target.encoder(batch.next_observations)
            following = of_actions(self.target(features), self.target.act(features, batch.next_mask, None))
            targets = batch.rewards[:, None] + batch.discounts[:, None] * following
        quantiles = of_actions(self.network(self.network.encoder(batch.observations)), batch.actions)
        errors = targets[:, None, :] - quantiles[:, :, None]
        levels = (torch.arange(atoms, device=errors.device)[:, None] + 0.5) / atoms
        huber = torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        self.log(q_value=quantiles.mean())
        return ((levels - (errors < 0).float()).abs() * huber).mean()


if __name__ == "__main__":
    with corral.Trainer("CartPole-v1", QRDQN) as trainer:
        print(trainer.learn(20_000).evaluate())
