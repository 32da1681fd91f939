import contextlib
import importlib.util
import inspect
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import corral
from corral.core.errors import InputError
from corral.core.yaml_files import read_yaml
from corral.integrations.zoo.files import zoo_settings
from corral.runs.config import Config
from corral.runs.python_literals import parse_expression
from corral.training.config_files import read_config_file


@pytest.fixture(scope="module")
def zoo():
    spec = importlib.util.find_spec("rl_zoo3")
    if spec is None:
        pytest.skip("rl-zoo3 is not installed")
    return Path(spec.origin).parent / "hyperparams"


@pytest.fixture(autouse=True)
def undo_the_zoos_patches(monkeypatch):
    """Importing rl_zoo3 replaces Gymnasium's TimeLimit, under the other tests' feet."""
    for module in (gymnasium.wrappers, gymnasium.wrappers.common, gymnasium.envs.registration):
        monkeypatch.setattr(module, "TimeLimit", gymnasium.wrappers.TimeLimit, raising=False)


def translate(entry, name="ppo.yml", env="CartPole-v1", algo=None):
    return zoo_settings({env: {"policy": "MlpPolicy", **entry}}, Path(name), env, algo, {})


def sb3_model(name, entry):
    """What the zoo builds from an entry, on an env that has only spaces."""
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import A2C, PPO
    from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

    algorithm = {"ppo": PPO, "a2c": A2C, "ppo_lstm": RecurrentPPO}[name]
    arguments = {key: entry[key] for key in entry.keys() & inspect.signature(algorithm).parameters.keys()}
    arguments = {key: float(value[4:]) if "lin_" in str(value) else value for key, value in arguments.items()}
    names = {"nn": torch.nn, "RMSpropTFLike": RMSpropTFLike}
    arguments["policy_kwargs"] = eval(entry.get("policy_kwargs", "{}"), names)
    env = gymnasium.Env()
    env.observation_space = spaces.Box(0, 255, (1, 36, 36) if "Cnn" in entry["policy"] else (3,), np.uint8)
    env.action_space = spaces.Box(-1, 1, (2,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.init, "orthogonal_", lambda *_, **__: None)  # slow, and only shapes matter
        return algorithm(env=env, **arguments)


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize("name", ["ppo", "a2c", "ppo_lstm"])
def test_every_entry_gives_what_sb3_builds_from_it(zoo, name):
    path = zoo / f"{name}.yml"
    entries, refused = read_yaml(path), {}
    for key, entry in yaml.safe_load(path.read_text()).items():
        env = {"atari": "PongNoFrameskip-v4", "default": "Unlisted-v0"}.get(key, key)
        try:
            config = Config.parse(zoo_settings(entries, path, env, None, {}))
        except InputError as error:
            refused[key] = str(error)
            continue
        model = sb3_model(name, entry)
        policy, optimizer = model.policy, model.policy.optimizer
        expected = {
            setting: getattr(model, setting)
            for setting in Config.model_fields.keys() - {"env", "seed", "device", "n_envs"}
            if hasattr(model, setting)
        }
        for setting, value in expected.items():
            first = value(1) if callable(value) else value
            expected[setting] = [first, 0] if "lin_" in str(entry.get(setting)) else first
        arch = policy.net_arch if isinstance(policy.net_arch, dict) else dict.fromkeys(("pi", "vf"), policy.net_arch)
        expected |= {
            "total_steps": entry["n_timesteps"],
            "n_envs": entry.get("n_envs", 1),
            "frame_stack": entry.get("frame_stack", 1),
            "normalize": "reward" if isinstance(entry.get("normalize"), str) else entry.get("normalize", False),
            "scale_actions": False,
            "activation": policy.activation_fn.__name__.lower(),
            "ortho_init": policy.ortho_init,
            "log_std_init": policy.log_std_init,
            "encoder": "nature" if "Cnn" in entry["policy"] else "mlp",
            "optimizer": type(optimizer).__name__.lower().replace("tflike", "_tf"),
            "optimizer_eps": optimizer.defaults["eps"],
            "memory": "lstm" if name == "ppo_lstm" else "none",
        }
        if name == "ppo_lstm":
            expected["memory_size"] = policy.lstm_actor.hidden_size
            expected["critic_memory"] = "separate" if policy.lstm_critic else "none"
        assert {setting: getattr(config, setting) for setting in expected} == expected, key
        assert {side: config.hidden_widths(side) for side in arch} == arch, key
        assert {*expected, "net_arch"} <= config.model_fields_set, key  # so that no preset can step in
    # The zoo itself cannot run this one: RecurrentPPO has no MlpPolicy.
    assert list(refused) == (["default"] if name == "ppo_lstm" else [])
    assert all("policy:" in reason for reason in refused.values())


@pytest.mark.parametrize("name", ["dqn", "sac", "td3", "ddpg", "tqc"])
def test_every_off_policy_entry_gives_what_sb3_builds_from_it(zoo, name):
    import sb3_contrib
    import stable_baselines3

    algorithm, path = getattr(sb3_contrib if name == "tqc" else stable_baselines3, name.upper()), zoo / f"{name}.yml"
    for key, entry in yaml.safe_load(path.read_text()).items():
        env = {"atari": "PongNoFrameskip-v4", "default": "Unlisted-v0"}.get(key, key)
        if "MultiInput" in entry["policy"]:  # its env is opened, and this version of it is gone
            entry["policy"] = "MlpPolicy"
        replay = eval(entry.get("replay_buffer_kwargs", "{}"))
        config = Config.parse(zoo_settings({key: entry}, path, env, None, {}))
        config.check_algorithm()
        assert config.hindsight == replay.get("goal_selection_strategy", "none")
        if name in ("td3", "ddpg"):
            assert (config.noise_type, config.noise_std) == (
                entry.get("noise_type", "normal"),
                entry.get("noise_std", 0),
            )
        if name == "ddpg":
            assert (config.algo, config.ddpg) == ("td3", True)
        known = inspect.signature(algorithm).parameters
        expected = {
            setting: entry.get(setting, known[setting].default) for setting in known.keys() & Config.model_fields
        }
        expected = {
            k: [float(v[4:]), 0] if "lin_" in str(v) else v for k, v in expected.items() if k not in ("env", "seed")
        }
        if isinstance(expected["train_freq"], list):
            expected["train_freq"] = tuple(expected["train_freq"])
        assert {setting: getattr(config, setting) for setting in expected} == expected, key

        shape, options = (1, 36, 36) if "Cnn" in entry["policy"] else (3,), eval(entry.get("policy_kwargs", "{}"))
        actions = spaces.Discrete(2) if name == "dqn" else spaces.Box(-1, 1, (2,))
        policy = algorithm.policy_aliases[entry["policy"]](
            spaces.Box(0, 255, shape, np.uint8), actions, float, **options
        )
        assert (config.net_arch, config.activation) == (policy.net_arch, policy.activation_fn.__name__.lower()), key
        assert config.optimizer_eps == getattr(policy, "actor", policy).optimizer.defaults["eps"]
        if name != "dqn":
            assert config.n_critics == (1 if name == "ddpg" else len(policy.critic.q_networks)), key


@pytest.mark.parametrize(
    ("name", "env", "needs", "network"),
    [
        ("ppo", "Pendulum-v1", "gymnasium", "actor 64x64, critic 64x64 tanh"),
        ("a2c", "CartPole-v1", "gymnasium", "actor 64x64, critic 64x64 tanh"),
        ("a2c", "PongNoFrameskip-v4", "ale_py", "nature CNN on 4 channels of 84x84; actor linear"),
        ("ppo", "minigrid:MiniGrid-Unlock-v0", "minigrid", "actor 64x64"),
        ("ppo", "CarRacing-v3", "Box2D", "nature CNN on 2 channels of 64x64; actor 256, critic 256 gelu"),
        ("ppo_lstm", "rl_zoo3.import_envs:CartPoleNoVel-v1", "rl_zoo3", "LSTM of 64, each"),
    ],
)
def test_entries_train(zoo, name, env, needs, network):
    pytest.importorskip(needs)
    small = {"n_envs": 1, "n_steps": 8, "n_epochs": 1, "backend": "inline", "verbose": False}
    with corral.Trainer(**read_config_file(zoo / f"{name}.yml", env) | small) as trainer:
        before = trainer.policy.network.value.weight.clone()
        assert trainer.learn(8).steps == 8
        assert network in trainer.plan
        assert not trainer.policy.network.value.weight.equal(before)


def test_atari_wrapper_becomes_arguments_of_the_env(zoo):
    found = read_config_file(zoo / "ppo_lstm.yml", "BreakoutNoFrameskip-v4")
    assert found["wrappers"] == []
    assert found["env_kwargs"] == {
        "noop_max": 30,
        "frame_skip": 4,
        "screen_size": 84,
        "terminal_on_life_loss": False,
        "clip_reward": True,
    }


def keyed_env(side=40):
    image = spaces.Box(0, 255, (side, side, 3), np.uint8)
    space = spaces.Dict({"speed": spaces.Box(-1, 1, (2,)), **({"camera": image} if side else {})})
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda _: space.sample(), space)


@pytest.mark.parametrize(("side", "encoder"), [(40, "nature"), (0, "mlp")])
def test_multi_input_has_a_cnn_only_for_images(side, encoder):
    entry = {"policy": "MultiInputPolicy", "env_kwargs": {"side": side}}
    with corral.Trainer(**translate(entry, env=f"{__file__}:keyed_env"), backend="inline") as trainer:
        assert trainer.config.encoder == encoder
        assert trainer.policy.network.encoder.width == 2 + 256 * bool(side)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"callback": "my.Callback"}, "callback: SB3's callbacks"),
        ({"vec_env_wrapper": "my.Wrapper"}, "vec_env_wrapper:"),
        ({"gama": 0.9}, "gama: .*Did you mean 'gamma'"),
        ({"use_rms_prop": True}, "use_rms_prop: SB3's ppo has no"),
        ({"n_timesteps": "many"}, "n_timesteps: 'many'"),
        ({"policy": "my.MlpPolicy"}, "policy: Corral has"),
        ({"policy": "CnnPolicy", "normalize": True}, "normalize: .*images"),
        ({"normalize": {"epsilon": 1e-3}}, "normalize: epsilon"),
        ({"env_wrapper": [3]}, "env_wrapper: should be"),
        ({"policy_kwargs": "dict(squash_output=True)"}, "policy_kwargs: squash_output"),
        ({"policy_kwargs": "dict(activation_fn=nn.LeakyReLU)"}, "activation_fn: .*LeakyReLU"),
        ({"policy_kwargs": "dict(features_extractor_class=Mine)"}, "features_extractor_class"),
        ({"policy_kwargs": "dict(lstm_hidden_size=8)"}, "lstm_hidden_size"),
        (
            {"policy_kwargs": "dict(optimizer_kwargs=dict(weight_decay=0.1))"},
            "optimizer_kwargs: weight_decay",
        ),
        ({"policy_kwargs": "dict(net_arch=len('ab'))"}, r"len\('ab'\) would have to be run"),
        ({"policy_kwargs": "[" * 100 + "]" * 100}, "nests deeper"),
        ({"policy_kwargs": "-" * 3999 + "1"}, "policy_kwargs:"),
        ({"policy_kwargs": " " * 5000}, "longer than the limit"),
    ],
)
def test_what_cannot_be_mapped_is_refused_by_its_key(entry, cause):
    with pytest.raises(InputError, match=cause):
        translate(entry)


def test_the_algorithm_comes_from_the_flag_then_the_name_then_the_keys(caplog):
    assert translate({}, "my-A2C.yml")["algo"] == translate({"rms_prop_eps": 1e-4}, "x.yml")["algo"] == "a2c"
    assert translate({"n_epochs": 3}, "x.yml")["algo"] == "ppo"
    assert translate({"tau": 0.1, "ent_coef": "auto"}, "x.yml")["algo"] == "sac"
    assert translate({"policy_delay": 3}, "x.yml")["algo"] == translate({}, "td3_her.yml")["algo"] == "td3"
    assert translate({"top_quantiles_to_drop_per_net": 1}, "x.yml")["algo"] == "tqc"
    assert not caplog.text
    assert translate({}, "a2c.yml", algo="ppo")["n_steps"] == 2048
    assert "is for a2c, and is read as ppo" in caplog.text
    with pytest.raises(InputError, match="is for trpo"):
        translate({}, "trpo.yml")


def test_lookup(tmp_path, caplog):
    path = tmp_path / "ppo.yml"
    path.write_text("cartpole-V1: {Policy: mlppolicy, N_Steps: 7}\ndefault: {policy: MlpPolicy, verbose: 1}")
    assert read_config_file(path, "CartPole-v1")["n_steps"] == 7
    assert read_config_file(path, "CartPole-v0")["n_steps"] == 2048
    assert "no entry for CartPole-v0" in caplog.text
    assert "verbose is not used" in caplog.text
    path.write_text("CartPole-v1: {policy: MlpPolicy}")
    assert read_config_file(path)["env"] == "CartPole-v1"
    with pytest.raises(InputError, match="no entry for Acrobot-v1, and no default"):
        read_config_file(path, "Acrobot-v1")
    path.write_text("CartPole-v1: {policy: MlpPolicy}\ngamma: 0.5")
    with pytest.raises(InputError, match="gamma stands outside every entry"):
        read_config_file(path, "CartPole-v1")
    path.write_text("usual: &gamma 0.5\nCartPole-v1: {policy: MlpPolicy, gamma: *gamma}")
    assert read_config_file(path, "CartPole-v1")["gamma"] == 0.5


def save_as_the_zoo_does(folder, entry, **arguments):
    from rl_zoo3.exp_manager import ExperimentManager

    folder.mkdir(parents=True)
    manager = SimpleNamespace(params_path=folder, save_path=folder, args=SimpleNamespace(**arguments))
    ExperimentManager._save_config(manager, OrderedDict(sorted(entry.items())))
    return folder / "config.yml"


@pytest.mark.parametrize("name", ["ppo", "a2c", "ppo_lstm", "dqn", "sac", "td3", "ddpg", "tqc"])
def test_a_saved_config_gives_what_its_entry_does(zoo, tmp_path, name):
    entries = yaml.safe_load((zoo / f"{name}.yml").read_text())
    for env in [key for key, entry in entries.items() if "-v" in key and "MultiInput" not in entry["policy"]][::3]:
        expected = zoo_settings(entries, zoo / f"{name}.yml", env, None, {})
        path = save_as_the_zoo_does(tmp_path / name / f"{env}_1" / env, entries[env], algo=name, env=env)
        assert read_config_file(path) == expected
        path.with_name("args.yml").unlink()  # the folders name both too
        assert read_config_file(path) == expected


def test_a_saved_config_with_tuples_classes_and_flags_trains(zoo, tmp_path):
    import torch

    options = {"net_arch": (8, 8), "activation_fn": torch.nn.Tanh, "optimizer_kwargs": {"betas": (0.9, 0.999)}}
    entry = {"policy": "MlpPolicy", "policy_kwargs": options, "train_freq": (1, "episode"), "n_timesteps": 1e6}
    flags = {"algo": "sac", "env": "Pendulum-v1", "n_timesteps": 200, "env_kwargs": {"g": 3.0}}
    settings = read_config_file(save_as_the_zoo_does(tmp_path / "model", entry, **flags))
    with corral.Trainer(**settings, backend="inline", verbose=False) as trainer:
        assert trainer.learn(trainer.config.total_steps)._agent.algorithm.updates == 1
        assert trainer.envs.get_attr("g") == (3.0,)
        assert (list(trainer.config.net_arch), trainer.config.activation) == ([8, 8], "tanh")


def test_text_in_the_zoos_saved_flags_is_not_taken_unseen(zoo, tmp_path):
    entry = {"policy": "MlpPolicy"}
    with pytest.raises(InputError, match="Name the env"):
        read_config_file(save_as_the_zoo_does(tmp_path / "a", entry, algo="ppo", env="some_module:Game-v0"))
    path = save_as_the_zoo_does(tmp_path / "b", entry, algo="ppo", env="Game-v0", env_kwargs={"build": ["game"]})
    with pytest.raises(InputError, match="--env-arg"):
        read_config_file(path)
    assert read_config_file(path, env_kwargs={"build": "mine"})["env"] == "Game-v0"


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=8,
)


@given(LITERALS)
def test_literals_read_as_python_reads_them(value):
    assert parse_expression(repr(value)) == value


@settings(max_examples=200)
@given(
    st.sampled_from(
        [
            "policy",
            "policy_kwargs",
            "normalize",
            "env_wrapper",
            "env_kwargs",
            "n_timesteps",
            "gamma",
            "clip_range",
        ]
    ),
    LITERALS
    | st.lists(st.sampled_from(["dict(", ")", "net_arch=", "**", "[", "]", "{", "}", "1", ",", "nn.", "x", "\0"])).map(
        "".join
    ),
)
def test_any_value_is_mapped_or_refused_plainly(key, value):
    with contextlib.suppress(InputError):
        assert Config.parse(translate({key: value})).scale_actions is False
