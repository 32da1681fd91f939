import base64
import collections
import contextlib
import io
import json
import pickle
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import corral
from corral.core.cores import torch_threads
from corral.core.errors import InputError
from corral.integrations.sb3 import files as sb3_files
from corral.integrations.sb3.importing import import_sb3
from corral.integrations.sb3.inert_pickle import read_pickle, to_array

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")

VECTOR, GRID, TORQUE = Box(-3, 9, (4,)), Box(-1, 1, (2, 3)), Box(-0.5, 2, (2,))
IMAGE, PLANES = Box(0, 255, (40, 44, 3), np.uint8), Box(0, 255, (2, 40, 40), np.uint8)
MIXED = Dict([("speed", VECTOR), ("camera", IMAGE), ("gear", Discrete(3)), ("action_mask", MultiBinary(2))])


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """SB3's tiny batches gain nothing from more, and crawl on a busy machine."""
    with torch_threads(1):
        yield


class Noise(gymnasium.Env):
    """Random observations, in episodes of seven steps."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = pickle.loads(pickle.dumps((observations, actions)))
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 1.0, self.steps == 7, False, {}


class Tap(vec_env.VecEnvWrapper):
    """Keeps the observations as they are before SB3's other wrappers."""

    def reset(self):
        self.raw = self.venv.reset()
        return self.raw

    def step_wait(self):
        self.raw, *rest = self.venv.step_wait()
        return self.raw, *rest


def saved_model(folder, observations=VECTOR, actions=TORQUE, algorithm=sb3.PPO, policy="MlpPolicy", **options):
    envs = tap = Tap(vec_env.DummyVecEnv([lambda: Noise(observations, actions)] * 2))
    normalize, stack, late = (
        options.pop("normalize", None),
        options.pop("stack", 1),
        options.pop("late", False),
    )
    if late:
        envs = tap = Tap(vec_env.VecFrameStack(envs, stack))
    if normalize is not None:
        envs = normalizer = vec_env.VecNormalize(envs, **normalize)
    envs = vec_env.VecFrameStack(envs, stack) if stack > 1 and not late else envs
    sizes = {} if algorithm is sb3.A2C else {"n_steps": 8, "batch_size": 16, "n_epochs": 1}
    policy_kwargs = options.pop("policy_kwargs", {})
    if algorithm in (sb3.DQN, sb3.SAC, sb3.TD3, sb3.DDPG, contrib.TQC, contrib.CrossQ):
        sizes = {"buffer_size": 50, "learning_starts": 8, "batch_size": 4}
    else:
        policy_kwargs = policy_kwargs | {"ortho_init": False}
    model = algorithm(
        policy, envs, seed=0, learning_rate=lambda left: 1e-3, policy_kwargs=policy_kwargs, **sizes, **options
    )
    model.learn(16).save(folder / "model")
    if normalize is not None:
        normalizer.training = False
        normalizer.save(folder / "vecnormalize.pkl")
    return model, tap


def assert_same_actions(policy, model, tap):
    observation, starts, theirs, ours = model.env.reset(), np.ones(2, bool), None, None
    for _ in range(20):
        if policy.settings.memory == "none" and policy.settings.frame_stack == 1 and not policy.network.off_policy:
            with torch.no_grad():
                expected = model.policy.predict_values(model.policy.obs_to_tensor(observation)[0])[:, 0]
                values = policy.network.value(policy.network.critic(torch.tensor(policy.features(tap.raw))))[:, 0]
            assert not model.policy.share_features_extractor or torch.allclose(values, expected, atol=1e-5)
        expected, theirs = model.predict(observation, theirs, starts, deterministic=True)
        actions, ours = policy.predict(tap.raw, ours, starts)
        np.testing.assert_allclose(actions, expected, atol=1e-5)
        observation, _, starts, _ = model.env.step(expected)


LSTM = {"algorithm": contrib.RecurrentPPO, "policy": "MlpLstmPolicy"}
CASES = {
    "plain": {},
    "a2c": {"algorithm": sb3.A2C, "observations": Discrete(5), "actions": Discrete(3)},
    "choices": {"observations": MultiDiscrete([3, 4]), "actions": MultiDiscrete([2, 5, 3])},
    "bits": {"observations": MultiBinary(6), "actions": MultiBinary(4)},
    "shape": {
        "actions": GRID,
        "policy_kwargs": {"net_arch": {"pi": [8, 9, 7], "vf": []}, "activation_fn": torch.nn.ELU},
    },
    "normalised": {"normalize": {"clip_obs": 1.2, "epsilon": 0.1}},
    "normalised stack": {"observations": GRID, "normalize": {}, "stack": 3},
    "stack, then normalised": {"normalize": {}, "stack": 3, "late": True},
    "cnn": {"observations": IMAGE, "policy": "CnnPolicy", "normalize": {"norm_obs": False}, "stack": 2},
    "two cnns": {
        "observations": PLANES,
        "policy": "CnnPolicy",
        "policy_kwargs": {"share_features_extractor": False},
    },
    "dqn": {"algorithm": sb3.DQN, "observations": GRID, "actions": Discrete(4), "normalize": {}},
    "dqn, cnn": {
        "algorithm": sb3.DQN,
        "observations": IMAGE,
        "actions": Discrete(4),
        "policy": "CnnPolicy",
        "stack": 2,
    },
    "td3": {"algorithm": sb3.TD3, "observations": GRID, "stack": 3},
    "ddpg": {"algorithm": sb3.DDPG, "observations": GRID},
    "tqc": {"algorithm": contrib.TQC, "observations": GRID, "policy_kwargs": {"n_critics": 3, "n_quantiles": 5}},
    "sac": {"algorithm": sb3.SAC, "observations": GRID, "stack": 3, "policy_kwargs": {"n_critics": 1}},
    "sac, gsde": {"algorithm": sb3.SAC, "use_sde": True, "policy_kwargs": {"net_arch": {"pi": [7], "qf": [5, 6]}}},
    "sac, keys": {"algorithm": sb3.SAC, "observations": MIXED, "policy": "MultiInputPolicy"},
    "mlp on pixels": {"observations": PLANES},
    "keys": {"observations": MIXED, "policy": "MultiInputPolicy", "normalize": {"norm_obs_keys": ["speed"]}},
    "stacked keys": {
        "observations": Dict(a=GRID, b=IMAGE, c=VECTOR),
        "policy": "MultiInputPolicy",
        "stack": 2,
    },
    "lstm": {**LSTM, "observations": GRID, "stack": 2, "policy_kwargs": {"lstm_hidden_size": 8}},
    "actor's lstm": {**LSTM, "policy_kwargs": {"lstm_hidden_size": 8, "enable_critic_lstm": False}},
    "shared lstm": {
        **LSTM,
        "policy_kwargs": {"lstm_hidden_size": 8, "enable_critic_lstm": False, "shared_lstm": True},
    },
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_same_actions_as_sb3(tmp_path, case):
    model, tap = saved_model(tmp_path, **case)
    statistics = tmp_path / "vecnormalize.pkl" if "normalize" in case else None
    stack = None if statistics else case.get("stack")
    import_sb3(tmp_path / "model", tmp_path / "policy", vecnormalize=statistics, frame_stack=stack)
    assert_same_actions(corral.load(tmp_path / "policy"), model, tap)


@pytest.mark.parametrize("options", [{}, {"use_expln": True, "log_std_init": 0.7}, {"full_std": False}])
def test_gsde_explores_as_widely(tmp_path, options):
    model, tap = saved_model(tmp_path, use_sde=True, policy_kwargs=options)
    policy = import_sb3(tmp_path / "model.zip")
    assert_same_actions(policy, model, tap)
    observations = torch.tensor(tap.raw)
    spread = policy.network.head(policy.network.actor(observations), None).log_std.exp()
    assert torch.allclose(spread, model.policy.get_distribution(observations).distribution.scale, rtol=1e-4)


def test_the_env_gives_the_stack_and_must_fit(tmp_path):
    model, tap = saved_model(tmp_path, IMAGE, policy="CnnPolicy", stack=3)
    assert_same_actions(import_sb3(tmp_path / "model.zip", env=lambda: Noise(IMAGE, TORQUE)), model, tap)
    with pytest.raises(InputError, match=r"model observes .* which is not Box"):
        import_sb3(tmp_path / "model.zip", env="CartPole-v1")
    with pytest.raises(InputError, match="acts in"):
        import_sb3(tmp_path / "model.zip", env=lambda: Noise(IMAGE, Discrete(2)))
    with pytest.raises(InputError, match="in a stack of 2"):
        import_sb3(tmp_path / "model.zip", frame_stack=2)


def test_an_atari_model_plays_on_corrals_frames(tmp_path):
    pytest.importorskip("ale_py")
    model, _ = saved_model(tmp_path, Box(0, 255, (84, 84, 1), np.uint8), Discrete(6), policy="CnnPolicy", stack=4)
    policy = import_sb3(tmp_path / "model.zip", env="PongNoFrameskip-v4")
    frames = np.random.default_rng(0).integers(256, size=(4, 84, 84), dtype=np.uint8)
    state = None
    for frame in frames[:3]:
        _, state = policy.predict(frame, state)
    expected = model.policy.extract_features(torch.tensor(frames[None]))[0].detach()
    np.testing.assert_allclose(policy.features(frames[3], state), expected, atol=1e-5)


FAR = Box(90, 110, (4,))


@pytest.mark.parametrize(
    "case",
    [{}, {"algorithm": sb3.SAC}, {"stack": 2}, {"observations": Box(1e9, 1e9 + 1, (2,), np.float64)}],
)
def test_statistics_are_found_beside_the_zip_or_missed(tmp_path, case):
    model, tap = saved_model(tmp_path, **{"observations": FAR, "normalize": {}} | case)
    assert_same_actions(import_sb3(tmp_path / "model.zip"), model, tap)
    (tmp_path / "vecnormalize.pkl").unlink()
    with pytest.raises(InputError, match="statistics are not beside it"):
        import_sb3(tmp_path / "model.zip", tmp_path / "policy")
    assert not (tmp_path / "policy").exists()
    assert not import_sb3(tmp_path / "model.zip", vecnormalize="none").settings.normalize


def test_each_checkpoint_gets_its_own_statistics(tmp_path):
    from stable_baselines3.common.callbacks import CheckpointCallback

    def mean_of(name, **given):
        return import_sb3(tmp_path / name, **given).preprocessor.moments.mean.tolist()

    model, _ = saved_model(tmp_path, FAR, normalize={})
    model.env.training = True
    model.learn(32, CheckpointCallback(6, tmp_path, save_vecnormalize=True)).save(tmp_path / "best_model")
    first = mean_of("rl_model_12_steps.zip")
    assert first == mean_of("model.zip", vecnormalize=tmp_path / "rl_model_vecnormalize_12_steps.pkl")
    assert len({tuple(first), tuple(mean_of("rl_model_24_steps.zip")), tuple(mean_of("model.zip"))}) == 3

    (tmp_path / "rl_model_12_steps.zip").unlink()
    with pytest.raises(InputError, match=r"Several files .* rl_model_vecnormalize_12_steps\.pkl, vecnormalize\.pkl"):
        mean_of("best_model.zip")
    model.env.save(tmp_path / "saved with it.pkl")
    assert mean_of("best_model.zip") == model.env.obs_rms.mean.tolist()


@pytest.mark.parametrize("name", ["Noise-v0.zip", "best_model.zip"])
def test_statistics_are_found_in_the_zoos_layout(tmp_path, name):
    model, tap = saved_model(tmp_path, FAR, normalize={})
    (tmp_path / "Noise-v0").mkdir()
    (tmp_path / "Noise-v0" / "config.yml").touch()
    (tmp_path / "vecnormalize.pkl").rename(tmp_path / "Noise-v0" / "vecnormalize.pkl")
    assert_same_actions(import_sb3((tmp_path / "model.zip").rename(tmp_path / name)), model, tap)


def test_another_models_statistics_are_not_taken(tmp_path):
    saved_model(tmp_path, FAR, normalize={})
    saved_model(tmp_path, FAR)
    assert not import_sb3(tmp_path / "model.zip").settings.normalize
    saved_model(tmp_path, FAR, algorithm=sb3.SAC)
    with pytest.raises(InputError, match="does not show whether"):
        import_sb3(tmp_path / "model.zip")


def test_an_env_whose_own_statistics_are_lost_is_refused(tmp_path):
    sb3.PPO("MlpPolicy", "CartPole-v1").save(tmp_path / "model")
    with pytest.raises(InputError, match="running statistics"):
        import_sb3(tmp_path / "model.zip", env="CartPole-v1", wrappers=[gymnasium.wrappers.NormalizeObservation])


def test_the_command_needs_no_sb3_and_its_file_evaluates_and_trains_on(tmp_path, run_corral):
    sb3.PPO("MlpPolicy", "CartPole-v1", seed=0).save(tmp_path / "cartpole.zip")
    script = "import sys; sys.modules['stable_baselines3'] = None; from corral.cli.app import main; main()"
    command = [sys.executable, "-c", script, "import", "cartpole.zip", "--env", "CartPole-v1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    file = tmp_path / "cartpole.safetensors"
    assert corral.evaluate(corral.load(file), episodes=2, backend="inline").mean >= 8
    with corral.Trainer("CartPole-v1", init_from=file, backend="inline", verbose=False) as trainer:
        assert trainer.policy.network.value.weight.equal(corral.load(file).network.value.weight)
    assert "name it with --out" in run_corral("import", "cartpole.zip").stderr
    with pytest.raises(InputError, match="a file to be imported"):
        import_sb3(tmp_path / "cartpole.zip", tmp_path / "cartpole.zip")


class OwnExtractor(sb3.common.torch_layers.FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"algorithm": contrib.CrossQ}, "CrossQPolicy"),
        ({"use_sde": True, "policy_kwargs": {"squash_output": True}}, "squash_output"),
        ({"policy_kwargs": {"activation_fn": torch.nn.LeakyReLU}}, "LeakyReLU"),
        ({"policy_kwargs": {"features_extractor_class": OwnExtractor}}, "features_extractor_class"),
        ({**LSTM, "policy_kwargs": {"lstm_hidden_size": 4, "n_lstm_layers": 2}}, "lstm_actor.weight_ih_l1"),
        (
            {"observations": PLANES, "policy": "CnnPolicy", "policy_kwargs": {"normalize_images": False}},
            "scales the image",
        ),
        (
            {
                "observations": Dict(a=GRID, b=VECTOR),
                "policy": "MultiInputPolicy",
                "normalize": {"norm_obs_keys": ["a"]},
            },
            "treats b",
        ),
    ],
)
def test_what_cannot_be_mapped_is_refused(tmp_path, case, cause):
    saved_model(tmp_path, **case)
    with pytest.raises(InputError, match=cause):
        import_sb3(
            tmp_path / "model.zip",
            vecnormalize=tmp_path / "vecnormalize.pkl" if "normalize" in case else None,
        )


class Marker:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def replace_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, change(data) if member == name else data)


@pytest.mark.parametrize(
    "place",
    ["policy_class", "observation_space", "policy_kwargs", "lr_schedule", "policy.pth", "vecnormalize"],
)
def test_nothing_that_the_files_name_runs(tmp_path, place):
    saved_model(tmp_path, normalize={})
    marker, model, statistics = tmp_path / "marker", tmp_path / "model.zip", tmp_path / "vecnormalize.pkl"
    payload = pickle.dumps(Marker(marker))
    if place == "vecnormalize":
        statistics.write_bytes(payload)
    elif place == "policy.pth":
        torch.save({"log_std": Marker(marker)}, weights := io.BytesIO())
        replace_member(model, place, lambda _: weights.getvalue())
    else:
        entry = {place: {":serialized:": base64.b64encode(payload).decode()}}
        replace_member(model, "data", lambda data: json.dumps(json.loads(data) | entry))
    with contextlib.nullcontext() if place == "lr_schedule" else pytest.raises(InputError):
        import_sb3(model, vecnormalize=statistics)
    assert not marker.exists()
    pickle.loads(payload)
    assert marker.exists()


def test_damaged_and_oversized_files(tmp_path, monkeypatch):
    saved_model(tmp_path, normalize={})
    model, statistics = tmp_path / "model.zip", tmp_path / "vecnormalize.pkl"
    with pytest.raises(InputError, match="Cannot read"):
        import_sb3(tmp_path / "absent.zip")
    with pytest.raises(InputError, match="not an SB3 model"):
        import_sb3(statistics)
    with pytest.raises(InputError, match="not a saved VecNormalize"):
        import_sb3(model, vecnormalize=model)
    for limit in ("MAX_WEIGHT_BYTES", "MAX_DATA_BYTES"):
        monkeypatch.setattr(sb3_files, limit, 100)
        with pytest.raises(InputError, match="larger than the limit"):
            import_sb3(model)
    with pytest.raises(InputError, match="larger than the limit"):
        sb3_files.read_normalizer(statistics)


@given(
    arrays.arrays(arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes(min_dims=0)),
    st.sampled_from([3, 4, 5]),
    st.booleans(),
)
def test_pickled_arrays_read_back(array, protocol, turned):
    array = array.swapaxes(0, -1).swapaxes(0, array.ndim // 2) if turned and array.ndim else array
    saved = read_pickle(pickle.dumps(collections.OrderedDict(a=array, b=[{1}, array[()]]), protocol))
    np.testing.assert_array_equal(to_array(saved.items["a"]), array)
    np.testing.assert_array_equal(to_array(saved.items["b"][1]), array)


@pytest.fixture(scope="module")
def statistics_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("statistics")
    saved_model(folder, normalize={})
    return folder / "vecnormalize.pkl"


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.floats(0, 1, exclude_max=True), st.binary(max_size=2))
def test_an_altered_pickle_is_read_or_refused_plainly(statistics_file, place, replacement):
    data = statistics_file.read_bytes()
    start, altered = int(place * len(data)), statistics_file.with_name("altered.pkl")
    altered.write_bytes(data[:start] + replacement + data[start + 1 :])
    with contextlib.suppress(InputError):
        assert isinstance(sb3_files.read_normalizer(altered).clip, float)


def test_a_dqn_zip_is_not_said_to_be_normalised(tmp_path, caplog):
    sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=10).learn(4).save(tmp_path / "model")
    import_sb3(tmp_path / "model.zip")
    assert "shows no trace of a VecNormalize" in caplog.text
