"""Recording and reading datasets, against Minari itself."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings

import corral
from corral.core.errors import InputError
from corral.core.spaces import Layout
from corral.integrations.minari.reading import read_demonstrations

minari, h5py = pytest.importorskip("minari"), pytest.importorskip("h5py")


def lean(observation):
    return int(observation[2] > 0)


class Sampled(gymnasium.Env):
    """Three steps of random observations, which it remembers."""

    def __init__(self, space):
        self.observation_space, self.action_space, self.shown = space, space, []

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        self.steps = 0
        return self.step(None)[0], {}

    def step(self, action):
        self.steps += 1
        self.shown.append(self.observation_space.sample())
        return self.shown[-1], 1.0, False, self.steps == 4, {}


def test_minari_reads_ours_and_the_episodes_replay_in_the_env(tmp_path, monkeypatch):
    result = corral.record(
        lean, "CartPole-v1", tmp_path / "demos", episodes=3, env_kwargs={"sutton_barto_reward": True}
    )
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset("demos")
    assert (dataset.spec.dataset_id, dataset.total_steps) == ("demos-v0", sum(result.lengths))
    env = dataset.recover_environment().unwrapped
    for episode in dataset:
        env.reset()
        assert episode.actions.tolist() == list(map(lean, episode.observations[:-1]))
        for step, action in enumerate(episode.actions):
            env.state = episode.observations[step].astype(float)
            observation, *outcome, _ = env.step(action)
            np.testing.assert_allclose(observation, episode.observations[step + 1], atol=1e-5)
            assert outcome == [episode.rewards[step], episode.terminations[step], episode.truncations[step]]


@settings(max_examples=10)
@given(space=pytest.importorskip("tests.strategies").nested_spaces)
def test_any_space_comes_back_as_it_was_recorded(space, tmp_path_factory):
    env, folder = Sampled(space), tmp_path_factory.mktemp("dataset")
    corral.record(lambda observation: observation, env, folder, episodes=1)
    (episode,) = read_demonstrations(str(folder)).episodes
    for leaf in Layout(space).leaves:
        np.testing.assert_array_equal(episode.observations[leaf.name], [leaf.pick(one) for one in env.shown[:4]])
        np.testing.assert_array_equal(episode.actions[leaf.name], episode.observations[leaf.name][:-1])


def test_pixels_are_stored_exactly(tmp_path):
    env = Sampled(spaces.Box(0, 255, (32, 32, 3), np.uint8))
    env.action_space = spaces.Discrete(2)
    corral.record("random", env, tmp_path, episodes=1)
    np.testing.assert_array_equal(minari.MinariDataset(tmp_path / "data")[0].observations, env.shown[:4])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_dataset_that_minari_wrote_is_cloned(tmp_path, monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seen = np.random.default_rng(0).normal(size=(301, 4)).astype(np.float32)
    steps = {"rewards": [1.0] * 300, "terminations": [False] * 300, "truncations": [False] * 300, "infos": {}}
    buffer = minari.data_collector.EpisodeBuffer(observations=list(seen), actions=list(map(lean, seen[:-1])), **steps)
    with pytest.warns(UserWarning, match="is set to None"):
        minari.create_dataset_from_buffers("pole/lean-v0", [buffer], "CartPole-v1", data_format=data_format)
    with corral.Trainer(
        "CartPole-v1", "bc", demonstrations=tmp_path / "pole/lean-v0", net_arch=[], learning_rate=0.03, verbose=False
    ) as trainer:
        assert (trainer.learn().policy.predict(seen)[0] == (seen[:, 2] > 0)).mean() > 0.97


def test_a_failure_keeps_the_whole_episodes_and_no_dataset_is_overwritten(tmp_path):
    class Tiring:
        episodes = 0

        def reset(self):
            self.episodes += 1

        def predict(self, observation):
            return 0 if self.episodes < 3 else None

    with pytest.raises(InputError, match="no action of"):
        corral.record(Tiring(), "CartPole-v1", tmp_path)
    with pytest.raises(InputError, match="Name a new"):
        corral.record(lean, "CartPole-v1", tmp_path)
    assert len(read_demonstrations(str(tmp_path)).episodes) == 2


def overwrite(name, change):
    def damage(data):
        with h5py.File(data / "main_data.hdf5", "a") as file:
            file[f"episode_1/{name}"] = change(file.pop(f"episode_1/{name}")[()])

    return damage


def edit_metadata(**changes):
    def damage(data):
        values = json.loads((data / "metadata.json").read_text()) | changes
        (data / "metadata.json").write_text(json.dumps({key: one for key, one in values.items() if one is not None}))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: (data / "metadata.json").unlink(), "has no data/metadata.json"),
        (lambda data: (data / "metadata.json").write_text("{"), "Cannot read the dataset"),
        (
            lambda data: (data / "main_data.hdf5").write_bytes((data / "main_data.hdf5").read_bytes()[:3000]),
            "truncated",
        ),
        (edit_metadata(total_episodes=3), "in episode 2"),
        (edit_metadata(total_episodes=0), "no steps"),
        (edit_metadata(action_space=None), "does not give the spaces"),
        (overwrite("observations", lambda values: values * np.nan), "episode 1, the observations hold NaN"),
        (overwrite("observations", lambda values: values[:-1]), "episode 1, the observations have shape"),
        (overwrite("actions", lambda values: values + 2), r"actions hold a value outside Discrete\(2\)"),
        (overwrite("rewards", lambda values: values * np.inf), "rewards are not one finite number"),
    ],
)
def test_a_damaged_dataset_is_refused_with_the_cause(tmp_path, damage, message):
    corral.record(lean, "CartPole-v1", tmp_path, episodes=2)
    damage(tmp_path / "data")
    with pytest.raises(InputError, match=message):
        read_demonstrations(str(tmp_path))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Acrobot-v1", r"observations in .* are Box\(2 float32.*env gives Box\(6"),
        ("MountainCarContinuous-v0", r"actions in .* are Discrete\(3\)"),
    ],
)
def test_a_dataset_of_another_env_is_refused_before_anything_is_written(tmp_path, env, message):
    corral.record("random", "MountainCar-v0", tmp_path / "demos", episodes=1, max_episode_steps=5)
    with pytest.raises(InputError, match=message):
        corral.Trainer(env, demonstrations=tmp_path / "demos", n_envs=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("wrapper", [gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward])
def test_values_that_training_would_not_see_are_not_recorded(wrapper, tmp_path):
    with pytest.raises(InputError, match="has a wrapper that normalises"):
        corral.record(lean, lambda: wrapper(gymnasium.make("CartPole-v1")), tmp_path)


@pytest.mark.parametrize("key", ["arm/angle", 3])
def test_a_key_that_hdf5_cannot_hold_is_refused(key, tmp_path):
    with pytest.raises(InputError, match="cannot hold the key"):
        corral.record("random", Sampled(spaces.Dict({key: spaces.Discrete(2)})), tmp_path)
