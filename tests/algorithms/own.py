"""Algorithms as a user would write them, in a file that a run can name."""

import torch
from torch import nn

from corral.algorithms import PPO, OffPolicy, OffPolicyNetwork, OnPolicy, Schedule


class Predicting(PPO):
    """Also predicts the return from the observation, with a module of its own."""

    def setup(self):
        self.head = self.add_module("head", nn.Linear(self.network.encoder.width, 1))
        super().setup()

    def extra_loss(self, batch, distribution, values):
        return (self.head(self.network.encoder(batch.observations))[:, 0] - batch.returns).square()


class AdvantageWeighted(OnPolicy):
    class Settings(OnPolicy.Settings):
        temperature: Schedule = 1.0

    def loss(self, batch):
        distribution, values = self.evaluate(batch)
        shares = (batch.advantages / self.scheduled("temperature")).exp().clamp(max=20)
        return batch.mean((values - batch.returns).square() - shares * distribution.log_prob(batch.actions))


class SoftQ(OffPolicy):
    actions = "discrete"
    network_settings = ("alpha",)

    class Settings(OffPolicy.Settings):
        alpha: float = 0.1

    class Network(OffPolicyNetwork):
        def __init__(self, spec):
            super().__init__(spec)
            self.hidden = spec.critic_mlp(self.encoder.width)
            self.output = spec.output_layer(self.hidden.width, spec.choices)
            self.noise_size = spec.choices
            self.register_buffer("scale", torch.tensor(1.0))

        def forward(self, features):
            return self.output(self.hidden(features)) * self.scale

        def act(self, features, mask, noise):
            values = self(features)
            return (values if noise is None else values + self.settings.alpha * noise).argmax(1, keepdim=True)

    def setup(self):
        self.target = self.add_target(self.network)
        self.add_loss(self.loss, self.add_optimizer())

    def after_rollout(self, steps):
        self.network.scale *= 0.99

    def loss(self, batch):
        alpha = self.settings.alpha
        with torch.no_grad():
            following = alpha * (self.target(self.target.encoder(batch.next_observations)) / alpha).logsumexp(1)
        values = self.network(self.network.encoder(batch.observations)).gather(1, batch.actions.long())[:, 0]
        return (values - batch.rewards - batch.discounts * following).square().mean()
