"""Soft actor-critic, with an automatic temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

import math
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from corral.algorithms import recipes
from corral.algorithms.base import Preset
from corral.algorithms.off_policy import ActorCriticSettings, OffPolicy, action_errors
from corral.algorithms.proposals import Choice, Proposal, Remedy, Survey
from corral.data.replay_batches import ReplayBatch
from corral.nn.critics import Critics
from corral.nn.heads import HALF_LOG_TWO_PI, drift, sde_log_std
from corral.nn.network import Exploration, NetworkSpec
from corral.nn.off_policy_network import OffPolicyNetwork

_LOG_STD_LIMITS = (-20.0, 2.0)
_SDE_MEAN_LIMIT = 2.0


class _Size(NamedTuple):
    """A network that `propose` may choose."""

    width: int
    batch_size: int
    seconds: float  # about what a gradient step takes on one core


_SIZES = (_Size(256, 256, 8e-3), _Size(128, 256, 2.5e-3), _Size(128, 128, 1.4e-3), _Size(64, 128, 6e-4))
_ENOUGH_UPDATES = 100_000  # with fewer, a smaller network would get further
_SECONDS_OF_UPDATES = 250  # for a budget in steps


class SACSettings(ActorCriticSettings):
    target_entropy: float | Literal["auto"] = "auto"
    """What `ent_coef=auto` aims at. `auto` is minus the number of action values."""
    use_sde_at_warmup: bool = False
    """With `use_sde`, explore with gSDE before `learning_starts` too, in place of uniform actions."""


class SACNetwork(OffPolicyNetwork):
    """A Gaussian actor that is squashed by tanh, and its critics, which give `critic_outputs` values each."""

    def __init__(self, spec: NetworkSpec, critic_outputs: int = 1) -> None:
        super().__init__(spec)
        settings, size = self.settings, spec.action_size
        self.actor = spec.actor_mlp(self.encoder.width)
        self.output = spec.output_layer(self.actor.width, size if settings.use_sde else 2 * size, gain=0.01)
        self.critic = Critics(spec, settings.n_critics, critic_outputs)
        self.state_size = size if settings.noise_correlation else 0
        self.log_std = None
        if settings.use_sde:  # Raffin et al. 2021, arXiv:2005.05719: the noise is a matrix of weights
            self.log_std = nn.Parameter(torch.full((self.actor.width, size), settings.log_std_init))
            self.noise_size = self.log_std.numel()

    def forward(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Sampled actions in [-1, 1] and their log-probabilities, both differentiable.

        a = tanh(mean + std * noise)
        log p(a) = sum(log N(mean + std * noise; mean, std) - log(1 - a^2))
        """
        latent = self.actor(features)
        mean, log_std = self._mean_and_log_std(latent)
        if self.log_std is None:
            log_std = log_std.clamp(*_LOG_STD_LIMITS)
            z_scores, offsets = noise, noise * log_std.exp()
        else:
            std = sde_log_std(self.log_std, self.settings).exp()
            offsets = (latent[:, :, None] * noise.unflatten(1, std.shape) * std).sum(1)
            log_std = 0.5 * (latent.square() @ std.square() + 1e-6).log()
            z_scores = offsets * (-log_std).exp()
        actions = torch.tanh(mean + offsets)
        terms = 0.5 * z_scores.square() + log_std + HALF_LOG_TWO_PI + (1 - actions.square() + 1e-6).log()
        return actions, -terms.sum(1)

    def _mean_and_log_std(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.output(latent).float()
        mean, log_std = outputs[:, : self.action_size], outputs[:, self.action_size :]
        return mean if self.log_std is None else mean.clamp(-_SDE_MEAN_LIMIT, _SDE_MEAN_LIMIT), log_std

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        if noise is None:
            return self._mean_and_log_std(self.actor(features))[0].tanh()
        actions: Tensor = self(features, noise)[0]
        return actions

    def limit_noise(self, deviation: float) -> None:
        if self.log_std is None:
            self.output.weight.data[self.action_size :] = 0
            self.output.bias.data[self.action_size :] = math.log(deviation)

    def explore(self, inputs: dict[str, Tensor], state: Tensor, mask: Tensor | None, noise: Tensor) -> Exploration:
        """Correlated noise is the state, since it must outlast a rollout of one step. Each episode starts it at 0."""
        if self.state_size:
            state = drift(state, noise[:, : self.noise_size], self.settings.noise_correlation)
            noise = torch.cat([state, noise[:, self.noise_size :]], dim=1)
        return super().explore(inputs, state, mask, noise)


class SAC(OffPolicy):
    Settings: ClassVar[type[SACSettings]] = SACSettings
    Network: ClassVar[type[SACNetwork]] = SACNetwork
    network_settings: ClassVar[tuple[str, ...]] = ("n_critics",)
    settings: SACSettings
    network: SACNetwork
    unused_settings = ("memory",)
    tunes_ent_coef = True

    def setup(self) -> None:
        settings = self.settings
        self.target = self.add_target(self.network.critic, every=settings.target_update_interval)
        self.add_loss(self.critic_loss, self.add_optimizer("critic", self.network.critic))

        start = settings.ent_coef.partition("_")[2] if isinstance(settings.ent_coef, str) else ""
        logarithm = nn.Parameter(torch.tensor([math.log(float(start or 1))]))
        temperature = self.add_module("temperature", nn.ParameterDict({"logarithm": logarithm}))
        self.log_temperature: Tensor = temperature["logarithm"]
        temperature_optimizer = self.add_optimizer("temperature", temperature, clipped=False)
        self.add_loss(self.actor_loss, self.add_optimizer("actor"), temperature_optimizer, every=settings.policy_delay)

    def temperature(self) -> Tensor:
        """The weight of the entropy: tuned with `ent_coef=auto`, and otherwise that setting."""
        is_tuned = isinstance(self.settings.ent_coef, str)
        return self.log_temperature[0].detach().exp() if is_tuned else self.scheduled("ent_coef")

    def critic_loss(self, batch: ReplayBatch) -> Tensor:
        """mean((Q_i(s, a) - y)^2), with y = r + discount * (min_i Q_target_i(s', a') - temperature * log p(a'))."""
        with torch.no_grad():
            next_actions, next_log_probs = self.network(self.network.encoder(batch.next_observations), batch.next_noise)
            next_values = self.target(batch.next_observations, next_actions).amin(1)
            targets = batch.rewards + batch.discounts * (next_values - self.temperature() * next_log_probs)
        errors: Tensor = self.network.critic(batch.observations, batch.actions) - targets[:, None]
        return 0.5 * errors.square().sum(1).mean()

    def actor_loss(self, batch: ReplayBatch) -> Tensor:
        """mean(temperature * log p(a) - Q(s, a)) for sampled actions, and the temperature's own loss."""
        actions, log_probs = self.network(self.network.encoder(batch.observations), batch.noise)
        values = self.value_for_actor(self.network.critic(batch.observations, actions))
        loss: Tensor = (self.temperature() * log_probs - values).mean()
        entropy, wanted = -log_probs.detach().mean(), self.settings.target_entropy
        self.log(actor_loss=loss, entropy=entropy, ent_coef=self.temperature())
        loss = self.with_imitation(loss, batch, lambda: action_errors(actions, batch.actions, values))
        if not isinstance(self.settings.ent_coef, str):
            return loss
        excess: Tensor = entropy - (-self.network.action_size if wanted == "auto" else wanted)
        return loss + self.log_temperature[0] * excess

    def value_for_actor(self, outputs: Tensor) -> Tensor:
        """One value for each row, from all the critics' outputs."""
        return outputs.amin(1)

    @property
    def warms_up_at_random(self) -> bool:
        settings = self.settings
        has_lasting_noise = settings.noise_correlation or (settings.use_sde_at_warmup and settings.use_sde)
        return super().warms_up_at_random and not has_lasting_noise

    @classmethod
    def propose(cls, survey: Survey) -> Proposal | None:
        if survey.discrete_actions:
            return None
        n_envs = survey.n_envs or (8 if survey.affordable_steps(1e-4) > 100_000 else 4)
        steps, actions = survey.affordable_steps(1e-4, n_envs), survey.continuous_actions
        # A small network that is updated often beats a large one that is updated rarely.
        seconds = survey.seconds if survey.step_seconds else _SECONDS_OF_UPDATES
        fitting = (size for size in _SIZES if seconds / size.seconds >= _ENOUGH_UPDATES)
        size = next(fitting, _SIZES[-1])
        per_step = min(max(seconds / size.seconds / steps, 1 / 16), 2 if survey.step_seconds else 1)
        train_freq = math.ceil(8 / (per_step * n_envs))
        updates, rate = round(per_step * n_envs * train_freq), round(0.16 / size.width, 5)
        first_steps = round(min(steps / 20, 500 if survey.has_demonstrations else 4000))
        choices = [
            Choice("few envs, since replay already mixes their steps", n_envs=n_envs),
            Choice("a short start without learning", learning_starts=first_steps),
            Choice(
                "as many updates as the budget allows", train_freq=train_freq, gradient_steps=updates, policy_delay=2
            ),
            Choice(
                "slow cooling, which avoids the first gait that works",
                ent_coef="auto_0.02",
                target_entropy=-actions / (4 if recipes.has_few_motors(survey) else 2),
            ),
            *recipes.flat_grids(survey),
        ]
        if not survey.sees_pictures:
            network = {"net_arch": [size.width] * 2, "layer_norm": True, "batch_size": size.batch_size}
            tau = 0.02 if per_step * steps < 100_000 else 0.01
            choices += [
                Choice("the largest network that the budget can train", **network),
                Choice("large steps, which LayerNorm keeps stable", learning_rate=[rate, rate / 8], tau=tau),
            ]
        if survey.has_goals:
            choices.append(Choice("the env has goals, so every episode reaches some", hindsight="future", gamma=0.97))
        else:
            choices.append(recipes.discount(survey, steps, share=0.2))
            summed = 5 if recipes.has_few_motors(survey) else 3
            choices.append(Choice("targets that sum several scaled rewards", normalize=True, n_steps=summed))
        if recipes.has_few_motors(survey) and not (survey.has_goals or survey.has_demonstrations):
            choices.append(Choice("lasting noise, which explores further", noise_correlation=0.9))
        wide_noise = Choice("wide, lasting noise, which explores further", noise_correlation=0.95, target_entropy=0.0)
        remedies = [Remedy(wide_noise, 0.9, 0.0), recipes.frame_stack(survey), *recipes.longer_horizon(survey)]

        # PPO is as good sooner where a fall ends the episode, or where a step costs next to nothing.
        enough_for_ppo = 250_000 if survey.terminates or survey.is_batched else 3_000_000
        suits = survey.has_goals or survey.affordable_steps(2e-5) < (50_000 if survey.has_images else enough_for_ppo)
        reason = "replay learns the most from few steps"
        return Proposal(0.7 if suits else 0.2, reason, choices, remedies, patience=round(min(steps / 4, 40_000)))

    defaults = {"ent_coef": "auto"}
    defaults_with = {"use_sde": {"log_std_init": -3}, "demonstrations": {"ent_coef": "auto_0.02"}}
    presets = {"Pendulum": Preset(20_000, learning_rate=1e-3, net_arch=[64, 64])}
