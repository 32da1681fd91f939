"""The kernels against autograd, and both against Stable-Baselines3."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from corral.backends.optimizer import Optimizer
from tests.tasks import FewLegal, Flatten, Mixed, Sampler, fill, trainer_for, weights

VECTOR = spaces.Box(-3, 3, (5,))
KEYS = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Box(0, 9, (2, 2), np.float64), c=spaces.MultiBinary(2))


def discrete():
    return Sampler(VECTOR, spaces.Discrete(3))


def continuous():
    return Sampler(VECTOR, spaces.Box(-1, 1, (2,)))


CASES = {
    "discrete": (discrete, {}),
    "continuous": (continuous, {"ent_coef": 0.02}),
    "relu, odd widths": (continuous, {"activation": "relu", "net_arch": {"pi": [7, 130, 20], "vf": [65]}}),
    "no hidden layer": (discrete, {"net_arch": []}),
    "value clipping": (discrete, {"clip_range_vf": 0.05, "ent_coef": 0.1}),
    "KL limit": (continuous, {"target_kl": 0.002, "n_epochs": 10}),
    "several chunks, and a last minibatch of one": (discrete, {"n_envs": 67, "n_steps": 3, "batch_size": 100}),
    "stacked keys, mixed actions": (lambda: Sampler(KEYS, Mixed.action_space), {"frame_stack": 3, "ent_coef": 0.1}),
    "masks": (lambda: FewLegal(9), {"ent_coef": 0.1}),
    **{name: (continuous, {"activation": name}) for name in ("gelu", "elu", "silu")},
    "LayerNorm and residual blocks": (discrete, {"layer_norm": True, "residual": True, "net_arch": [20, 20, 33, 33]}),
    "weight decay": (continuous, {"weight_decay": 5.0}),
    "gSDE": (continuous, {"use_sde": True, "log_std_init": -2}),
    "keys for the critic": (lambda: Sampler(KEYS, spaces.Discrete(3)), {"critic_obs_keys": "b", "frame_stack": 2}),
    "schedules": (discrete, {"clip_range": [0.01, 0.3], "ent_coef": [0.5, 0]}),
    "a2c": (discrete, {"algo": "a2c"}),
    "rmsprop_tf": (discrete, {"optimizer": "rmsprop_tf", "normalize_advantage": False}),
    "LSTM": (discrete, {"memory": "lstm", "memory_size": 21}),
    "shared GRU in shards, a ragged last minibatch": (
        continuous,
        {"memory": "gru", "critic_memory": "shared", "n_envs": 7, "sequence_length": 8, "batch_size": 72},
    ),
    "LSTM in several chunks, masks, LayerNorm, A2C": (
        lambda: FewLegal(9),
        {"algo": "a2c", "memory": "lstm", "memory_size": 8, "critic_memory": "none", "layer_norm": True}
        | {"n_envs": 29, "n_steps": 5, "batch_size": 145},
    ),
    "GRU of one unit and one step, keys for the critic": (
        lambda: Sampler(KEYS, spaces.Discrete(3)),
        {"memory": "gru", "memory_size": 1, "sequence_length": 1, "critic_obs_keys": "b", "frame_stack": 2},
    ),
    "LSTM on one sequence": (continuous, {"memory": "lstm", "critic_memory": "shared", "batch_size": 16}),
}


@pytest.mark.parametrize("case", CASES)
def test_both_paths_give_the_same_rollouts_losses_gradients_and_weights(case):
    env, settings = CASES[case]
    found = []
    for kernels in (True, False):
        with trainer_for(env, kernels=kernels, learning_rate=2e-3, **settings) as trainer:
            assert ("Numba" in trainer.plan) == kernels
            for progress in (0, 0.5):
                rollout = fill(trainer)
                rollout.valid[1, :2] = False
                metrics = trainer._agent.update(progress)
            optimizer = trainer._agent.algorithm.optimizers["optimizer"].state()  # its means are those of the gradients
            arrays = [rollout.actions, rollout.log_probs, rollout.values, weights(trainer)]
            found.append((metrics, [*arrays, *optimizer.values()]))
    assert found[0][0] == pytest.approx(found[1][0], rel=1e-3, abs=1e-5)
    for fast, plain in zip(found[0][1], found[1][1], strict=True):
        np.testing.assert_allclose(fast, plain, rtol=1e-3, atol=5e-5)
    if "target_kl" in settings:
        assert metrics["n_updates"] < 20


def test_the_fused_optimiser_equals_pytorchs_for_a_policy_on_autograd():
    found = []
    for kernels in (True, False):
        with trainer_for(continuous, kernels=kernels, encoder=Flatten, learning_rate=2e-3) as trainer:
            found.append(weights(trainer.learn(128)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("fused_step", [True, False])
def test_weight_decay_equals_adamws_on_the_weight_matrices(fused_step):
    ours = torch.nn.ModuleList([torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.GRU(4, 2)])
    theirs = copy.deepcopy(ours)
    groups = [{"params": [one], "weight_decay": 0.7 if one.ndim > 1 else 0} for one in theirs.parameters()]
    reference = torch.optim.AdamW(groups, 0.1, eps=1e-5)
    optimizer = Optimizer("optimizer", dict(ours.named_parameters()), "adam", 1e-5, weight_decay=0.7, fused=fused_step)
    optimizer.set_learning_rate(0.1)
    for _ in range(3):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = own.grad.normal_().clone()
        reference.step()
        optimizer.step(torch.tensor(1.0), torch.tensor(True))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def sb3_name(name):
    renames = {
        "actor.": "mlp_extractor.policy_net.",
        "critic.": "mlp_extractor.value_net.",
        "head.output.": "action_net.",
        "head.": "",
        "value.": "value_net.",
    }
    prefix = next(prefix for prefix in renames if name.startswith(prefix))
    return renames[prefix] + name.removeprefix(prefix)


@pytest.mark.parametrize(
    ("env", "algo", "kernels", "more"),
    [
        *[(discrete, "ppo", kernels, {"clip_range_vf": 0.1}) for kernels in (True, False)],
        *[(continuous, "ppo", kernels, {}) for kernels in (True, False)],
        (continuous, "ppo", False, {"use_sde": True}),
        (discrete, "a2c", True, {}),
    ],
)
def test_a_whole_update_equals_sb3s(env, algo, kernels, more, monkeypatch):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import Logger

    shared = {"n_steps": 24, "learning_rate": 2e-3, "ent_coef": 0.01, "gae_lambda": 0.9, **more}
    shared |= {"batch_size": 40, "n_epochs": 3} if algo == "ppo" else {}
    whole_batch = {"batch_size": 96, "n_epochs": 1}
    with trainer_for(env, algo=algo, kernels=kernels, normalize=False, **whole_batch | shared) as trainer:
        rollout, network = fill(trainer), trainer.policy.network
        model = getattr(sb3, algo.upper())("MlpPolicy", make_vec_env(env, 4), device="cpu", **shared)
        model.set_logger(Logger(None, []))
        model.policy.load_state_dict({sb3_name(n): v for n, v in network.state_dict().items() if v.numel()})

        # SB3 bootstraps by adding to the reward as it collects.
        cut_short = rollout.truncated & ~rollout.terminated
        assert cut_short.any()
        rewards = rollout.rewards + 0.99 * rollout.final_values * cut_short
        for step in range(24):
            estimates = torch.tensor(rollout.values[step]), torch.tensor(rollout.log_probs[step])
            starts = rollout.ages[step] == 0
            model.rollout_buffer.add(rollout.frames[0][step], rollout.actions[step], rewards[step], starts, *estimates)
        model.rollout_buffer.compute_returns_and_advantage(torch.tensor(rollout.values[-1]), rollout.ages[-1] == 0)

        # The same shuffles, in SB3's env-major numbering.
        twin = np.random.default_rng()
        twin.bit_generator.state = trainer._agent.algorithm.generator.bit_generator.state
        monkeypatch.setattr(np.random, "permutation", lambda n: (rows := twin.permutation(n)) % 4 * 24 + rows // 4)
        before = weights(trainer)
        model.train()
        metrics = trainer._agent.update(0)

    assert (weights(trainer) - before).abs().max() > 1e-3
    for name, value in network.state_dict().items():
        if value.numel():
            torch.testing.assert_close(value, model.policy.state_dict()[sb3_name(name)], atol=2e-5, rtol=1e-4)
    for name in ("value_loss", "entropy_loss", "explained_variance"):
        assert metrics[name] == pytest.approx(model.logger.name_to_value[f"train/{name}"], rel=1e-3, abs=1e-5)
