"""Deep Q-learning (Mnih et al. 2015), with double targets (van Hasselt et al. 2016, arXiv:1509.06461)."""

import math

import torch
from pydantic import Field
from torch import Tensor

from corral.algorithms import recipes
from corral.algorithms.base import Preset
from corral.algorithms.off_policy import OffPolicy, OffPolicySettings
from corral.algorithms.proposals import Choice, Proposal, Survey
from corral.data.replay_batches import ReplayBatch
from corral.nn.heads import MASKED_LOGIT
from corral.nn.network import NetworkSpec
from corral.nn.off_policy_network import OffPolicyNetwork, best_allowed

_MARGIN = 0.2  # about how far imitation lifts the demonstrated action's value above the others'


class DQNSettings(OffPolicySettings):
    dueling: bool = False
    """The last layer gives the state's value and each action's advantage."""
    double_q: bool = True
    """The trained network chooses the next action, and the target network values it."""
    exploration_initial_eps: float = Field(1.0, ge=0, le=1)
    """The share of random actions at first."""
    exploration_final_eps: float = Field(0.05, ge=0, le=1)
    """The share that it falls to."""
    exploration_fraction: float = Field(0.1, ge=0, le=1)
    """The part of `total_steps` over which it falls."""


class QNetwork(OffPolicyNetwork):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.hidden = spec.critic_mlp(self.encoder.width)
        self.output = spec.output_layer(self.hidden.width, spec.choices + self.settings.dueling)
        self.exploration_rate.fill_(0.05)

    def forward(self, features: Tensor) -> Tensor:
        """Q(s, a) as (rows, actions), or V(s) + A(s, a) - mean A(s, ·) (Wang et al. 2016, arXiv:1511.06581)."""
        outputs: Tensor = self.output(self.hidden(features)).float()
        if not self.settings.dueling:
            return outputs
        advantages, value = outputs[:, :-1], outputs[:, -1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def act(self, features: Tensor, mask: Tensor | None, noise: Tensor | None) -> Tensor:
        return best_allowed(self(features), mask)

    def imitation_loss(
        self,
        inputs: dict[str, Tensor],
        mask: Tensor | None,
        actions: Tensor,
        memory: tuple[Tensor | None, Tensor | None] = (None, None),
        ent_coef: Tensor | float = 0.0,
    ) -> Tensor:
        return choice_errors(self(self.encoder(inputs)), mask, actions)

    def describe_layers(self) -> list[str]:
        widths = self.describe_widths(Q=self.settings.hidden_widths("vf"))
        return [f"{widths}, duelling" if self.settings.dueling else widths]


def choice_errors(values: Tensor, mask: Tensor | None, actions: Tensor) -> Tensor:
    """A smooth form of the margin loss of DQfD (Hester et al. 2018, arXiv:1704.03732), for each row."""
    logits = values / _MARGIN if mask is None else torch.where(mask, values / _MARGIN, MASKED_LOGIT)
    return -_MARGIN * logits.log_softmax(1).gather(1, actions.long()).squeeze(1)


class DQN(OffPolicy):
    Settings = DQNSettings
    Network = QNetwork
    network_settings = ("dueling",)
    settings: DQNSettings
    network: QNetwork
    actions = "discrete"
    unused_settings = (*OffPolicy.unused_settings, "critic_obs_keys")

    def setup(self) -> None:
        self.target = self.add_target(self.network, every=None)  # it moves with env steps: see `after_rollout`
        self.add_loss(self.loss, self.add_optimizer())

    def loss(self, batch: ReplayBatch) -> Tensor:
        """huber(Q(s, a) - y), with y = r + discount * Q_target(s', a') and a' the best allowed action in s'."""
        network, target = self.network, self.target
        with torch.no_grad():
            next_values = target(target.encoder(batch.next_observations))
            ranking = network(network.encoder(batch.next_observations)) if self.settings.double_q else next_values
            next_value = next_values.gather(1, best_allowed(ranking, batch.next_mask)).squeeze(1)
            targets = batch.rewards + batch.discounts * next_value
        all_values = network(network.encoder(batch.observations))
        values = all_values.gather(1, batch.actions.long()).squeeze(1)
        self.log(q_value=values.mean())
        loss = torch.nn.functional.huber_loss(values, targets)
        return self.with_imitation(loss, batch, lambda: choice_errors(all_values, batch.mask, batch.actions))

    def after_rollout(self, steps: int) -> None:
        interval = self.settings.target_update_interval
        if moves := self.steps // interval - (self.steps - steps) // interval:
            self.update_target(1 - (1 - self.settings.tau) ** moves)

    def exploration_rate(self, progress: float) -> float:
        settings = self.settings
        fallen = min(progress / settings.exploration_fraction, 1) if settings.exploration_fraction else 1
        return (1 - fallen) * settings.exploration_initial_eps + fallen * settings.exploration_final_eps

    @classmethod
    def propose(cls, survey: Survey) -> Proposal | None:
        if survey.continuous_actions or len(survey.discrete_actions) > 1:
            return None
        n_envs = survey.n_envs or 4
        steps = survey.affordable_steps(1e-4, n_envs)
        updates = max(round(n_envs * min(max(30_000 / steps, 1 / 8), 1)), 1)
        exploration = {"exploration_fraction": 0.3, "exploration_final_eps": 0.02}
        choices = [
            Choice("few envs, since replay already mixes their steps", n_envs=n_envs),
            Choice("as many updates as the budget allows", train_freq=1, gradient_steps=updates),
            Choice("a short start at random", learning_starts=round(min(steps / 40, 1000)), **exploration),
            *recipes.flat_grids(survey),
        ]
        if not survey.sees_pictures:
            network = {"dueling": True, "layer_norm": True, "batch_size": 64}
            interval = math.ceil(100 * n_envs / updates)
            choices.append(Choice("LayerNorm keeps a quick target stable", **network, target_update_interval=interval))
        if survey.has_goals:
            choices.append(Choice("the env has goals, so every episode reaches some", hindsight="future", gamma=0.95))
        else:
            choices.append(recipes.discount(survey, steps, share=0.5))
        merit = 0.7 if survey.has_goals or steps < (200_000 if survey.has_demonstrations else 50_000) else 0.1
        reason = "replay learns the most from few steps"
        return Proposal(merit, reason, choices, [recipes.frame_stack(survey)], patience=round(min(steps / 2, 40_000)))

    defaults = {
        "net_arch": [128, 128],
        "learning_rate": [1e-3, 1e-4],
        "batch_size": 128,
        "n_steps": 3,
        "learning_starts": 1000,
        "train_freq": 4,
        "gradient_steps": 2,
        "tau": 1.0,
        "target_update_interval": 250,
        "exploration_fraction": 0.15,
        "max_grad_norm": 10,
    }
    defaults_with = {
        "images": {
            "net_arch": [128],
            "learning_rate": 2e-4,
            "batch_size": 32,
            "gradient_steps": 1,
            "target_update_interval": 1000,
        },
        "demonstrations": {"exploration_initial_eps": 0.1, "imitation_weight": [1.0, 0.0, 0.0, 0.0]},
    }
    presets = {
        "CartPole": Preset(50_000, n_steps=10, gamma=0.995),
        "LunarLander": Preset(100_000, dueling=True),
        "Atari": Preset(
            10_000_000, frame_stack=4, learning_starts=20_000, exploration_final_eps=0.01, on_cuda={"encoder": "nature"}
        ),
    }
    search_space = {
        **{name: values for name, values in OffPolicy.search_space.items() if name != "tau"},
        "batch_size": [32, 64, 128, 256],
        "buffer_size": [10_000, 50_000, 200_000],
        "learning_starts": [200, 1000, 2000],
        "train_freq": [1, 2, 4, 8],
        "target_update_interval": [100, 250, 1000, 4000],
        "exploration_fraction": {"low": 0.05, "high": 0.5},
        "exploration_final_eps": {"low": 0.005, "high": 0.15, "log": True},
        "n_steps": [1, 3, 5],
        "double_q": [False, True],
        "dueling": [False, True],
    }
    search_space_with = {
        "images": {
            "learning_rate": {"low": 3e-5, "high": 1e-3, "log": True},
            "batch_size": [32, 64],
            "buffer_size": [50_000, 100_000],
            "learning_starts": [2000, 5000, 20_000],
            "target_update_interval": [1000, 4000, 10_000],
        }
    }
