"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from corral.algorithms import recipes
from corral.algorithms.base import Preset, Task
from corral.algorithms.on_policy import OnPolicy, OnPolicySettings
from corral.algorithms.proposals import Choice, Proposal, Remedy, Survey
from corral.algorithms.schedules import Schedule
from corral.data.rollout_batches import RolloutBatch
from corral.nn.heads import Distribution

_MANY_ENVS = 256  # of a tensor simulator


class PPOSettings(OnPolicySettings):
    clip_range: Schedule = 0.2
    """How far a probability ratio may move from 1. Takes a schedule."""
    clip_range_vf: Schedule | None = None
    """How far a value may move from its rollout's estimate. Takes a schedule."""
    vf_coef: float = Field(0.5, ge=0)
    """The weight of the value loss."""
    target_kl: float | None = Field(None, gt=0)
    """An update stops at the first minibatch whose KL divergence is over 1.5 times this."""
    normalize_advantage: bool = True
    """Standardise the advantages of each minibatch."""


class PPO(OnPolicy):
    Settings = PPOSettings
    settings: PPOSettings

    def loss(self, batch: RolloutBatch) -> Tensor:
        """With the probability ratio r = exp(log_prob - old log_prob), advantages A and returns R:

        policy loss = -mean(min(r * A, clip(r, 1 - c, 1 + c) * A))
        value loss = mean((V_old + clip(V - V_old, -c_v, c_v) - R)^2)
        """
        settings = self.settings
        distribution, values = self.evaluate(batch)

        advantages = batch.advantages
        if settings.normalize_advantage:
            count, centered = batch.weights.sum(), advantages - batch.mean(advantages)
            variance = batch.mean(centered.square()) * count / (count - 1).clamp(min=1)
            advantages = torch.where(count > 1, centered / (variance.sqrt() + 1e-8), advantages)

        log_ratio = (distribution.log_prob(batch.actions) - batch.log_probs) * (batch.weights > 0)
        ratio, clip_range = log_ratio.exp(), self.scheduled("clip_range")
        clipped_ratio = ratio.clamp(1 - clip_range, 1 + clip_range)
        policy_loss = -batch.mean(torch.minimum(advantages * ratio, advantages * clipped_ratio))

        estimates = values
        if settings.clip_range_vf is not None:
            limit = self.scheduled("clip_range_vf")
            estimates = batch.values + (values - batch.values).clamp(-limit, limit)
            self.log(clip_range_vf=limit)
        value_loss = batch.mean((estimates - batch.returns).square())

        entropy_loss = -batch.mean(distribution.entropy())
        loss = policy_loss + settings.vf_coef * value_loss + self.scheduled("ent_coef") * entropy_loss
        if (extra := self.extra_loss(batch, distribution, values)) is not None:
            extra_loss = self.mean_of_term(batch, extra)
            self.log(extra_loss=extra_loss)
            loss = loss + extra_loss

        kl = batch.mean(ratio - 1 - log_ratio)  # Schulman's estimator, which is never negative
        if settings.target_kl is not None:
            self.stop_update_if(kl > 1.5 * settings.target_kl)
        self.log(policy_gradient_loss=policy_loss, value_loss=value_loss, entropy_loss=entropy_loss, approx_kl=kl)
        self.log(clip_fraction=batch.mean((ratio != clipped_ratio).float()), clip_range=clip_range)
        return loss

    def extra_loss(self, batch: RolloutBatch, distribution: Distribution, values: Tensor) -> Tensor | None:
        """Override this to add a term to the loss: one value for each row, or one in all.

        Args:
            batch: The minibatch.
            distribution: The policy's distribution over actions for each row, as the weights are now.
            values: The critic's value of each row.
        """
        return None

    @classmethod
    def propose(cls, survey: Survey) -> Proposal | None:
        steps = survey.affordable_steps(learning_seconds=2e-5)
        # Seating several agents costs as much for one game as for many, and that is most of what the survey timed.
        is_batched = survey.is_batched or (survey.has_several_agents and steps > 5000 and survey.steps > 20_000)
        n_envs = survey.n_envs or (64 if is_batched else 16 if steps > 20_000 else 4)
        n_steps = 2 ** round(math.log2(max(min(max(steps / 200, 256), 8192) / n_envs, 16)))
        while n_steps * n_envs < (survey.batch_size or 0):
            n_steps *= 2
        is_large_batch = survey.tensor_device is not None and n_envs >= _MANY_ENVS
        horizon = recipes.discount(survey, steps, share=1, longest=_longest_horizon(survey, steps))
        choices = [
            Choice("enough envs to act in batches", n_envs=n_envs),
            Choice("rollouts that leave room for some hundred updates", n_steps=n_steps),
            horizon,
            *recipes.flat_grids(survey),
        ]
        if survey.terminates and horizon.settings["gamma"] > 0.995:
            choices.append(Choice("credit that reaches back from the end of a long episode", gae_lambda=0.98))
        if not survey.sees_pictures:  # those keep the defaults for images
            choices += [*_updates(survey, n_envs * n_steps, is_large_batch), *_exploration(survey)]
        reason = "it learns the most in a second where steps are cheap"
        # Replay would keep steps against others who have changed, and could not learn from most of a large batch.
        merit = 0.9 if survey.has_several_agents or (is_large_batch and not survey.has_goals) else 0.5
        return Proposal(merit, reason, choices, _remedies(survey, n_steps), patience=round(min(steps / 5, 150_000)))

    @classmethod
    def default_settings(cls, task: Task) -> dict[str, Any]:
        values, n_envs = super().default_settings(task), task.n_envs or 0
        if not task.tensor_device or n_envs < _MANY_ENVS:
            return values
        n_steps = task.given.get("n_steps", 24)
        updates = {} if task.images else _large_updates(n_envs * n_steps, task.tensor_device)
        return values | {"n_steps": n_steps} | updates

    # With a short horizon, a walker's clone learns to lunge and fall.
    defaults_with = {
        "demonstrations": {
            "gamma": 0.997,
            "n_steps": 64,
            "batch_size": 128,
            "learning_rate": [1e-3, 3e-5],
            "activation": "relu",
        }
    }
    # Falling schedules end above zero, so that learning goes on when `learn` is called again.
    _LIDAR_RACING = {
        "encoder": {"scan": "ranges"},
        "activation": "relu",
        "n_envs": 128,
        "n_steps": 32,
        "batch_size": 512,
        "n_epochs": 3,
        "gamma": 0.985,
        "gae_lambda": 0.9,
        "learning_rate": [1e-3, 7e-4, 3e-5],
        "log_std_init": -0.8,
        "clip_reward": 20,
        "eval_episodes": 128,
    }
    _RACING = {
        "n_envs": 128,
        "batch_size": 512,
        "n_epochs": 4,
        "learning_rate": [1e-3, 7e-4, 3e-5],
        "log_std_init": 0.0,
        "clip_reward": [2, 10, 20, 20],  # a crash is cheap at first, or the car learns to stand still
        "eval_episodes": 64,
    }
    _TILES = {"eval_episodes": 64, "eval_deterministic": False}  # a greedy walker can stay stuck on a wall
    presets = {
        "CartPole": Preset(
            100_000,
            n_envs=8,
            n_steps=32,
            n_epochs=20,
            gae_lambda=0.9,
            learning_rate=[1e-3, 5e-5],
            clip_range=[0.2, 0.02],
        ),
        "Pendulum": Preset(300_000, gamma=0.95, learning_rate=[1e-3, 1e-4]),
        "racer": Preset(1_100_000, **_RACING, n_steps=32, gamma=0.99, gae_lambda=0.9),
        "lidar racer": Preset(7_000_000, **_LIDAR_RACING),
        # Two scans show how fast a rival closes.
        "race": Preset(
            12_000_000,
            **_LIDAR_RACING | {"n_envs": 256, "n_steps": 16, "batch_size": 1024, "gamma": 0.99},
            frame_stack=2,
        ),
        "fixed-rate racer": Preset(5_000_000, **_RACING, n_steps=64, gamma=0.997),
        "tile rays": Preset(
            10_000_000,
            **_TILES,
            n_envs=128,
            n_steps=64,
            batch_size=512,
            n_epochs=3,
            gamma=0.98,
            ent_coef=0.01,
            learning_rate=[1e-3, 1e-4],
        ),
        "tile pixels": Preset(
            1_000_000,
            **_TILES,
            memory="gru",  # an LSTM's gates often saturate for good before the rare rewards have taught it anything
            critic_memory="shared",
            n_envs=32,
            n_steps=32,
            n_epochs=2,
            gamma=0.97,
            gae_lambda=0.9,
            normalize_images=True,
            clip_obs=5,
            learning_rate=[7e-4, 1e-4],
        ),
        "Atari": Preset(
            10_000_000,
            frame_stack=4,
            normalize=False,
            normalize_images=True,
            clip_obs=5,
            n_steps=64,
            learning_rate=[4e-4, 5e-5],
            clip_range=0.1,
            ent_coef=0.02,
            vf_coef=1.0,
            eval_deterministic=False,
            on_cuda={"encoder": "nature"},
        ),
        "Procgen": Preset(
            25_000_000,
            encoder="impala",
            n_envs=64,
            n_steps=64,
            batch_size=256,
            n_epochs=2,
            normalize="reward",
            clip_range_vf=0.2,
            eval_deterministic=False,
            eval_episodes=64,
            on_cuda={"n_steps": 256, "batch_size": 2048, "n_epochs": 3, "gamma": 0.999},
        ),
    }
    search_space = {**OnPolicy.search_space, "clip_range": [0.1, 0.2, 0.3]}


# The parts of PPO's proposal.

_LASTING_NOISE = Choice("wide, lasting noise, which explores further", noise_correlation=0.8, log_std_init=0.0)


def _has_many_motors(survey: Survey) -> bool:
    return survey.continuous_actions > 0 and not recipes.has_few_motors(survey)


def _longest_horizon(survey: Survey, steps: float) -> int:
    """A long one credits how an episode ends, but first teaches a walker that can fall to stand still."""
    if survey.has_demonstrations:
        return 300
    if survey.continuous_actions:
        return 100 if _has_many_motors(survey) and steps < 1e6 else 200
    return 1000 if survey.terminates else 100


def _updates(survey: Survey, rollout_steps: int, is_large_batch: bool) -> list[Choice]:
    if is_large_batch:
        return [
            Choice("updates that suit many envs and the device", **_large_updates(rollout_steps, survey.tensor_device))
        ]
    row_seconds = 2e-8 * (survey.inputs + 64)  # about what one row takes in one epoch
    epochs = min(max(round((survey.step_seconds or 3e-5) / row_seconds), 3), 10)
    batch_size = min(max(rollout_steps // 8, 64), 256 if rollout_steps < 8192 else 512)
    return [
        Choice("updates that cost at most as much as the simulator", n_epochs=epochs, batch_size=batch_size),
        Choice("large steps at first, and small ones to finish", learning_rate=[round(0.01 / epochs, 4), 3e-5]),
    ]


def _large_updates(rollout_steps: int, device: str | None) -> dict[str, Any]:
    """On a GPU, a gradient step takes about as long for thousands of rows as for a few."""
    batch_size = max(rollout_steps // 32, 512) if device == "cpu" else rollout_steps // 4
    return {"n_epochs": 5, "batch_size": batch_size, "learning_rate": [2e-3, 1e-4]}


def _exploration(survey: Survey) -> list[Choice]:
    if survey.has_demonstrations:
        return [Choice("a clone needs no help to explore", activation="relu")]
    choices = [_LASTING_NOISE] if recipes.has_few_motors(survey) else []
    if survey.discrete_actions and survey.is_self_play:
        mixed = {"ent_coef": [0.06, 0.06, 0.03], "net_arch": [128, 128], "learning_rate": [2e-3, 2e-4]}
        choices.append(Choice("play that stays varied, or its weak spots would never show", activation="relu", **mixed))
    elif survey.discrete_actions:
        choices.append(Choice("every choice stays open until late", activation="relu", ent_coef=[0.01, 0.01, 0.0]))
    elif _has_many_motors(survey):
        motors = survey.continuous_actions
        noise = {"log_std_init": round(math.log(max(3 / motors, 0.3)), 2), "ent_coef": [round(0.03 / motors, 4), 0.0]}
        choices.append(Choice("noise that narrows slowly, which avoids the first gait that works", **noise))
        choices.append(Choice("short credit, as many motors make returns noisy", gae_lambda=0.93, activation="relu"))
    # Where random play already scores, the bonus only distracts.
    if not survey.has_several_agents and survey.reward_rate < (0.01 if survey.lowest_reward >= 0 else 0.5):
        choices.append(Choice("most steps pay the same, so new observations pay too at first", novelty=[0.03, 0, 0]))
    return choices


def _remedies(survey: Survey, n_steps: int) -> list[Remedy]:
    remedies = recipes.longer_horizon(survey, gae_lambda=0.98)
    if survey.continuous_actions:
        remedies.append(Remedy(_LASTING_NOISE, 0.6, 0.0))
    memory = {"memory": "gru", "critic_memory": "shared", "sequence_length": min(n_steps, 32)}
    if survey.sees_pictures:
        remedies.append(recipes.frame_stack(survey))
    else:
        remedies.append(recipes.frame_stack(survey)._replace(if_flat=0.05, if_levelled=0.05))  # should memory be set
        memory |= {"memory_size": 64, "net_arch": [64]} | recipes.small_stack(survey)
        remedies.append(Remedy(Choice("a strong bonus for new observations", novelty=[0.2, 0.1, 0, 0]), 0.7, 0.0))
    remembering = Choice("a view of the past, in case the observation hides something", **memory)
    return [*remedies, Remedy(remembering, 0.8 if survey.reward_rate else 0.3, 0.4)]
