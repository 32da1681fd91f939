"""The off-policy algorithms: against SB3, the kernels against autograd, and through a whole run."""

import csv

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import corral
from corral.core.errors import InputError, TrainingError
from corral.integrations.sb3.importing import import_sb3
from corral.nn.weights import to_arrays
from tests.tasks import (
    FewLegal,
    Flatten,
    Mixed,
    Sampler,
    Seeing,
    drawn_from_replay,
    figures_without_values,
    replaying,
    trainer_for,
    weights,
)

VECTOR, TORQUE = spaces.Box(-3, 3, (5,)), spaces.Box(-1, 3, (2,))
KEYS = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Box(0, 9, (2, 2), np.float64))
SCREEN = spaces.Dict(eye=spaces.Box(0, 255, (12, 12, 3), np.uint8), speed=VECTOR)


def discrete():
    return Sampler(VECTOR, spaces.Discrete(3))


def continuous():
    return Sampler(VECTOR, TORQUE)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("name", "more", "own"),
    [
        ("DQN", {"max_grad_norm": 0.3}, {"double_q": False}),
        ("SAC", {"ent_coef": "auto_0.3", "tau": 0.2}, {}),
        ("SAC", {"ent_coef": 0.1, "tau": 0.2, "use_sde": True}, {}),
        ("TD3", {"tau": 0.2, "target_policy_noise": 0.6}, {}),
        ("DDPG", {"tau": 0.2}, {"ddpg": True}),
        ("TQC", {"ent_coef": "auto_0.3", "tau": 0.2, "top_quantiles_to_drop_per_net": 3}, {}),
    ],
)
def test_an_update_equals_sb3s(name, more, own, kernels, tmp_path, monkeypatch):
    peer = getattr(pytest.importorskip("sb3_contrib" if name == "TQC" else "stable_baselines3"), name)
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.type_aliases import ReplayBufferSamples

    env, algo = discrete if name == "DQN" else continuous, "td3" if name == "DDPG" else name.lower()
    shared = {"learning_rate": 3e-3, "gamma": 0.9, "batch_size": 150, "buffer_size": 500, **more}
    model = peer("MlpPolicy", env(), seed=0, policy_kwargs={"net_arch": [20, 9]}, **shared)
    model.set_logger(Logger(None, []))

    def imported():
        model.save(tmp_path / "model")
        return to_arrays(import_sb3(tmp_path / "model.zip", tmp_path / "policy"))

    before = imported()
    own = own | {"init_from": tmp_path / "policy", "net_arch": [20, 9], "learning_starts": 1000, "kernels": kernels}
    with replaying(env, algo, **shared | own) as trainer:
        algorithm = trainer.learn(200)._agent.algorithm
        assert ("Numba" in trainer.plan) == kernels
    source, batch = algorithm.source, algorithm.source.drawn
    algorithm.follow_schedules(0)
    for step in range(4):  # so that the optimiser's averages, the delay and the target network count too
        source.draw(algorithm.draw_options(0), np.inf)
        seen, following = (part[:150] for part in torch.tensor(batch.frames[0][0]).chunk(2))
        actions, rewards, discounts = (
            torch.tensor(part[:150]) for part in (batch.actions, batch.rewards, batch.discounts)
        )
        samples = ReplayBufferSamples(seen, actions, following, (discounts == 0).float()[:, None], rewards[:, None])
        monkeypatch.setattr(model.replay_buffer, "sample", lambda *_, samples=samples, **__: samples)
        if "use_sde" in more:  # SB3 draws one matrix for both
            source.noise[1] = source.noise[0]
        noise = torch.tensor(source.noise[:, : 1 if "use_sde" in more else 150])
        with monkeypatch.context() as patched:
            draws = iter(noise)
            patched.setattr(
                torch.distributions.normal, "_standard_normal", lambda shape, d=draws, **_: next(d).view(shape)
            )
            patched.setattr(torch.Tensor, "normal_", lambda _, mean, std, noise=noise: mean + std * noise[1])
            model.train(1, 150)
        totals = algorithm.train_minibatches(1, batch.rewards, batch.frames[0]).totals
        assert ("actor_loss" in totals) == (name != "DQN" and (name != "TD3" or step % 2 == 1))
        for figure in {"loss", "critic_loss", "actor_loss", "ent_coef"} & totals.keys():
            assert totals[figure][0] == pytest.approx(model.logger.name_to_value[f"train/{figure}"], rel=1e-3)

    ours = to_arrays(trainer.policy)
    for key, value in imported().items():
        if key.endswith(("weight", "bias", "log_std")):
            assert np.abs(value - before[key]).max() > 1e-3
            np.testing.assert_allclose(ours[key], value, atol=5e-5, err_msg=key)


PATHS = {
    "dqn": ("dqn", discrete, {"double_q": False, "batch_size": 70, "target_update_interval": 16}),
    "duelling": (
        "dqn",
        lambda: Sampler(KEYS, TORQUE),
        {"dueling": True, "action_grid": 3, "n_steps": 3, "frame_stack": 2},
    ),
    "masked": ("dqn", lambda: FewLegal(9), {"activation": "tanh", "normalize": True}),
    "sac": ("sac", continuous, {"batch_size": 141, "gradient_steps": 3, "target_update_interval": 2, "tau": 0.3}),
    "fixed": (
        "sac",
        lambda: Sampler(KEYS, TORQUE),
        {"ent_coef": 0.2, "net_arch": [], "max_grad_norm": 0.1, "batch_size": 2},
    ),
    "gSDE": ("sac", continuous, {"use_sde": True, "n_critics": 3}),
    "td3": ("td3", continuous, {"noise_type": "ornstein-uhlenbeck", "layer_norm": True, "weight_decay": 1.0}),
    "tqc": ("tqc", lambda: Sampler(KEYS, TORQUE), {"critic_obs_keys": "b", "n_quantiles": 9, "batch_size": 100}),
}


@pytest.mark.parametrize("case", PATHS.values(), ids=list(PATHS))
def test_both_paths_act_and_learn_alike(case):
    (algo, env, settings), results = case, []
    for kernels in (True, False):
        with replaying(env, algo, kernels=kernels, **settings) as trainer:
            algorithm = trainer.learn(60)._agent.algorithm
            assert ("Numba" in trainer.plan) == kernels
            vectors = [*(one.mean for one in algorithm.optimizers.values()), *algorithm.targets["target"].parameters]
            results.append((weights(trainer), vectors, torch.tensor(algorithm.replay.ring.actions)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("algo", "env"), [("dqn", discrete), *((algo, continuous) for algo in ("sac", "td3", "tqc"))])
def test_a_gradient_step_never_waits_for_the_device(algo, env):
    with replaying(env, algo) as trainer:
        assert figures_without_values(trainer, next(drawn_from_replay(trainer.learn(20), 1).minibatches())).is_meta


class SeeingAndSteering(Seeing):
    action_space = spaces.Box(10, 20, (1,))

    def score(self, action):
        return (action[0] > 15) == self.secret


@pytest.mark.parametrize(("algo", "env"), [("dqn", Seeing), ("sac", SeeingAndSteering)])
def test_learns_from_pixels(algo, env):
    small = {"encoder": [{"pool": 8}], "learning_rate": 1e-2, "batch_size": 32, "train_freq": 1}
    with replaying(env, algo, **small | ({"ent_coef": 0.01} if algo == "sac" else {})) as trainer:
        assert trainer.learn(400).evaluate(20).mean == 1


def test_dqn_takes_mixed_actions_through_a_grid():
    with replaying(
        Mixed, "dqn", action_grid=2, learning_rate=2e-2, batch_size=32, exploration_fraction=0.8, buffer_size=5000
    ) as trainer:
        assert "as a choice of 144" in trainer.plan
        assert trainer.learn(5000).evaluate(10).mean == 1


@pytest.mark.parametrize("make", [lambda *a, **k: replaying(*a, "dqn", **k), trainer_for], ids=["dqn", "ppo"])
def test_only_listed_actions_are_taken(make, tmp_path):
    listed = np.float32([[-1, 0.1], [3, 2]])
    with make(continuous, action_list=listed) as trainer:
        taken = trainer.collect(60).actions.reshape(-1, 2)
        trainer.learn(40).save(tmp_path / "policy")
    assert np.array_equal(np.unique(taken, axis=0), listed)
    assert corral.load(tmp_path / "policy").predict(np.zeros(5))[0].tolist() in listed.tolist()


@pytest.mark.parametrize(
    ("algo", "actions", "settings", "cause"),
    [
        ("sac", spaces.Dict(gear=spaces.Discrete(3), steer=TORQUE), {}, r"SAC takes only .*Use algo=ppo or a2c\."),
        ("sac", spaces.Discrete(3), {}, "Use algo=ppo or a2c or dqn"),
        ("sac", spaces.Box(0, np.inf, (1,)), {}, "with bounds"),
        ("sac", TORQUE, {"memory": "lstm"}, "is for algo=ppo or a2c.*frame_stack"),
        ("sac", TORQUE, {"n_epochs": 3}, "n_epochs=3 is for algo=ppo or a2c, not sac"),
        ("ppo", TORQUE, {}, "buffer_size=1000 is for algo=dqn or sac or td3 or tqc, not ppo"),
        ("dqn", TORQUE, {}, "Use algo=ppo or a2c or sac or td3 or tqc, or .*action_grid"),
        ("dqn", TORQUE, {"action_grid": 100}, "limit of 4,096"),
        ("dqn", spaces.MultiBinary(10**5), {}, "limit of 4,096"),
        ("dqn", TORQUE, {"action_list": [[0, 0], [0, 4]]}, r"\[0, 4\] is outside"),
        ("dqn", TORQUE, {"action_list": [0]}, "does not have the form"),
    ],
)
def test_refusals_come_before_any_step(algo, actions, settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        replaying(lambda: Sampler(VECTOR, actions), algo, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run" / "config.yaml").exists()


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(("algo", "env"), [("dqn", discrete), ("sac", continuous)])
def test_a_loss_that_overflows_is_named(algo, env, kernels):
    trainer = replaying(env, algo, kernels=kernels, learning_rate=1e30)
    with trainer, pytest.raises(TrainingError, match="learning_rate"):
        trainer.learn(100)


@pytest.mark.parametrize(("algo", "env"), [("dqn", discrete), ("sac", continuous)])
def test_autograd_goes_on_when_a_part_is_frozen_later(algo, env):
    with replaying(env, algo, kernels=False) as trainer:
        frozen = next(trainer.policy.parameters()).requires_grad_(False)
        before, all_before = frozen.clone(), weights(trainer)
        assert not torch.equal(weights(trainer.learn(100)), all_before)
        assert torch.equal(frozen, before)


def test_a_resume_keeps_epsilon_and_replay_and_skips_the_warm_up(tmp_path):
    schedule = {"total_steps": 1000, "exploration_fraction": 1, "exploration_final_eps": 0.1, "learning_starts": 100}
    with replaying("CartPole-v1", "dqn", out=tmp_path, n_envs=1, **schedule) as trainer:
        updates = trainer.learn(500)._agent.algorithm.updates
    with (tmp_path / "progress.csv").open() as file:
        assert float(list(csv.DictReader(file))[-1]["rollout/exploration_rate"]) == pytest.approx(0.55)
    with corral.Trainer.resume(tmp_path, verbose=False, n_envs=3, buffer_size=2000) as trainer:
        algorithm = trainer._agent.algorithm
        assert trainer.policy.network.exploration_rate == pytest.approx(0.55)
        assert len(algorithm.replay) == 500
        trainer.learn(1)
        assert algorithm.updates > updates
        assert len(algorithm.replay) == 512


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", {"action_grid": 3, "frame_stack": 2, "normalize": True}),
        ("sac", {}),
        ("sac", {"encoder": Flatten}),
        ("td3", {"noise_type": "ornstein-uhlenbeck", "policy_delay": 3}),
        ("tqc", {}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(algo, settings, tmp_path):
    settings |= {"total_steps": 160, "buffer_size": 50}
    with replaying("corral/Racer-v0", algo, **settings) as unbroken:
        unbroken.learn(160)
    with replaying("corral/Racer-v0", algo, out=tmp_path, **settings) as trainer:
        trainer.learn(80)
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert weights(trainer.learn(80)).equal(weights(unbroken))


def test_without_its_replay_a_resumed_run_fills_a_new_one_first(tmp_path):
    with replaying("Pendulum-v1", "sac", out=tmp_path, save_replay=False) as trainer:
        updates = trainer.learn(40)._agent.algorithm.updates
    with corral.Trainer.resume(tmp_path, verbose=False) as trainer:
        assert trainer.learn(8)._agent.algorithm.updates == updates < trainer.learn(2)._agent.algorithm.updates


@pytest.mark.parametrize(("algo", "actions"), [("dqn", spaces.MultiDiscrete([2, 3], start=[4, 0])), ("sac", TORQUE)])
def test_dicts_with_images_train_and_load(algo, actions, tmp_path):
    with replaying(lambda: Sampler(SCREEN, actions), algo, frame_stack=2) as trainer:
        before = weights(trainer)
        trainer.learn(24).save(tmp_path / "policy")
    assert not weights(trainer).equal(before)
    observation, loaded = SCREEN.sample(), corral.load(tmp_path / "policy")
    assert np.array_equal(loaded.predict(observation)[0], trainer.policy.predict(observation)[0])
    assert actions.contains(loaded.predict(observation, deterministic=False)[0])


@pytest.mark.parametrize(
    ("actions", "entries", "settings"),
    [
        (spaces.MultiDiscrete([2, 2]), 4, {}),
        (spaces.MultiDiscrete([2, 3]), 5, {}),
        (spaces.Discrete(3), 3, {"action_list": [2, 1, 0]}),
    ],
)
def test_a_mask_of_the_envs_choices_is_not_read_as_one_of_a_table(actions, entries, settings):
    seen = spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(entries))
    with pytest.raises(InputError, match=r"The mask .*Use an on-policy"):
        replaying(lambda: Sampler(seen, actions), "dqn", **settings)


def test_a_mask_holds_for_a_table_in_the_envs_order():
    with replaying(lambda: FewLegal(3), "dqn", action_list=[0, 1, 2]) as trainer:
        assert trainer.learn(16).steps == 16


def test_widths_for_the_actor_alone_do_not_leave_the_critics_linear():
    with pytest.raises(InputError, match="needs qf"):
        replaying(continuous, "sac", net_arch={"pi": [8]})


@pytest.mark.parametrize(
    ("algo", "env", "more"), [("dqn", discrete, {"exploration_initial_eps": 0}), ("sac", continuous, {})]
)
def test_a_run_from_a_trained_policy_takes_no_random_steps(algo, env, more, tmp_path):
    with replaying(env, algo, **more) as trainer:
        assert trainer.policy.network.exploration_rate == 1
        trainer.save(tmp_path / "policy")
    with replaying(env, algo, init_from=tmp_path / "policy", **more) as trainer:
        assert trainer.policy.network.exploration_rate == 0


def test_settings_without_effect_are_pointed_out(caplog):
    with replaying(discrete, "dqn", total_steps=100, learning_starts=20) as trainer:
        trainer.learn(8)
    assert not caplog.text
    with replaying(discrete, "dqn", learning_starts=20) as trainer:
        trainer.learn(8)
    assert "will change no weight" in caplog.text


@pytest.mark.parametrize(("settings", "largest"), [({}, 100), ({"clip_reward": 2}, 2)])
def test_raw_rewards_are_clipped_only_on_request(settings, largest):
    env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: 100 * reward)
    with replaying(env, "dqn", n_envs=1, **settings) as trainer:
        assert drawn_from_replay(trainer.learn(8), 1).drawn.rewards.max() == largest


class AskedForMasks(Sampler):
    def __init__(self):
        super().__init__(VECTOR, spaces.Discrete(3))

    def action_masks(self):
        return np.array([False, True, True])


@pytest.mark.parametrize(("before", "after"), [("env", "none"), ("none", "env")])
def test_a_resume_refuses_a_replay_with_other_masks(before, after, tmp_path):
    with replaying(AskedForMasks, "dqn", out=tmp_path, action_mask=before) as trainer:
        trainer.learn(8)
    with pytest.raises(InputError, match="replay holds other observations or masks"):
        corral.Trainer.resume(tmp_path, AskedForMasks, action_mask=after)
