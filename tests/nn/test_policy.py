import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.algorithms.registry import build_policy
from corral.core.errors import InputError
from corral.nn.statistics import RunningMoments
from corral.nn.tensor_files import read_tensors, write_tensors
from tests.strategies import nested_spaces
from tests.tasks import Flatten, Sampler, trainer_for

TWO = spaces.Discrete(2)


def policy_for(observations, actions=TWO, **settings):
    torch.manual_seed(0)
    return build_policy(observations, actions, {"normalize": False, **settings})


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8, seed=0)


@pytest.mark.legacy
@given(nested_spaces, nested_spaces, st.booleans(), st.integers(1, 2))
def test_any_spaces_train_and_predict_inside_the_action_space(observations, actions, kernels, stack):
    settings = {"kernels": kernels, "frame_stack": stack, "log_std_init": 1.5, "normalize": "reward"}
    with trainer_for(lambda: Sampler(observations, actions), n_envs=2, n_steps=4, **settings) as trainer:
        policy, batch = trainer.learn(8).policy, trainer.envs.observation_space.sample()
        assert trainer.envs.action_space.contains(policy.predict(batch, deterministic=False)[0])
    assert actions.contains(policy.predict(observations.sample())[0])


def test_one_picture_in_either_channel_order_is_the_same_input_scaled_once():
    picture = pixels(60, 80, 3).sample()
    first = picture.transpose(2, 0, 1)
    for space in (pixels(60, 80, 3), pixels(3, 60, 80)):
        for shown in (picture, first):
            np.testing.assert_allclose(policy_for(space, encoder="mlp").features(shown), first.ravel() / 255, rtol=1e-6)


def test_frames_that_the_env_stacked_become_channels():
    with trainer_for(lambda: Sampler(pixels(2, 3, 64, 64), TWO)) as trainer:
        assert "CNN on 6 channels of 64x64" in trainer.plan


def test_an_ambiguous_image_asks_for_its_layout():
    with pytest.raises(InputError, match=r"ambiguous\. Set image_layout"):
        policy_for(pixels(3, 64, 3))
    assert policy_for(pixels(3, 64, 3), image_layout="channels_last").preprocessor.images[0].shape == (3, 64, 3)


def test_grey_and_resize_match_pillow():
    from PIL import Image

    picture = pixels(40, 60, 4).sample()
    expected = Image.fromarray(picture[..., :3]).convert("L").resize((20, 10), Image.Resampling.BOX)
    found = policy_for(pixels(40, 60, 4), encoder="mlp", grayscale=True, resize=[10, 20]).features(picture)
    np.testing.assert_allclose(found * 255, np.ravel(expected), atol=1.01)


def test_a_tuple_of_discretes_is_one_hot():
    policy = policy_for(gymnasium.make("Blackjack-v1").observation_space, normalize=True)
    features = policy.features((20, 3, 1))
    assert (len(features), list(np.flatnonzero(features))) == (45, [20, 35, 44])


def test_each_key_is_stacked_and_cleared_with_the_episode():
    policy = policy_for(spaces.Dict(a=spaces.Box(0, 99, (1,)), b=spaces.Box(0, 99, (1,))), frame_stack=3)

    def frame(count):
        return {"a": [count], "b": [10 * count]}

    state = None
    for count in (1, 2, 3):
        _, state = policy.predict(frame(count), state)
    assert policy.features(frame(4), state).tolist() == [2, 3, 4, 20, 30, 40]
    _, state = policy.predict(frame(1), state, episode_start=[True])
    assert policy.features(frame(2), state).tolist() == [0, 1, 2, 0, 10, 20]


@pytest.mark.parametrize(("name", "parameters"), [("nature", 1_684_128), ("impala", 1_089_232)])
def test_the_named_encoders_have_their_published_sizes(name, parameters):
    encoder = policy_for(pixels(84, 84), encoder=name, frame_stack=4).network.encoder
    assert sum(parameter.numel() for parameter in encoder.parameters()) == parameters


@pytest.mark.parametrize("shape", [(8, 8, 1), (210, 160, 3), (3, 24, 500)])
def test_the_small_encoder_fits_any_image(shape):
    assert policy_for(pixels(*shape)).features(pixels(*shape).sample()).shape == (256,)


def test_each_key_can_have_its_own_encoder():
    space = spaces.Dict(a=pixels(16, 16), lidar=spaces.Box(0, 1, (20,)), own=spaces.Box(0, 1, (2, 2)), x=TWO)
    layers = {"a": [{"conv": 4}, {"pool": 2}, {"linear": 9}], "lidar": [{"conv": 2, "kernel": 5, "stride": 5}]}
    policy = policy_for(space, encoder={**layers, "own": Flatten}, encoder_kwargs={"width": 3})
    assert policy.features(space.sample()).shape == (9 + 8 + 3 + 2,)


def test_a_users_encoder_gets_the_preprocessed_space_and_trains_repeatably():
    space = spaces.Dict(view=pixels(10, 12, 3), kind=spaces.Discrete(4), unused=TWO)
    found = []
    for _ in range(2):
        settings = {"encoder": Flatten, "obs_keys": ["view", "kind"], "frame_stack": 2}
        with trainer_for(lambda: Sampler(space, TWO), **settings) as trainer:
            part = trainer.policy.network.encoder.parts[0]
            before = part.layers[0].weight.clone()
            found.append(trainer.learn(64) and part.layers[0].weight)
    assert {key: box.shape for key, box in part.space.items()} == {"view": (6, 10, 12), "kind": (8,)}
    assert torch.equal(*found)
    assert not torch.equal(before, found[1])


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (pixels(20, 20, 3), {"encoder": "nature"}, "layer 3 has a kernel of 3, which does not fit"),
        (pixels(20, 20, 3), {"encoder": "natrue"}, "Did you mean 'nature'"),
        (pixels(20, 20, 3), {"encoder": [{"conv": 4, "kernal": 3}]}, "Did you mean 'kernel'"),
        (pixels(20, 20, 3), {"encoder": torch.nn.ReLU()}, "not an instance"),
        (TWO, {"encoder": "impala"}, "needs an image"),
        (TWO, {"use_sde": True}, "needs continuous actions"),
        (spaces.Dict(lidar=TWO), {"obs_keys": ["lidr"]}, "Did you mean 'lidar'"),
        (spaces.Dict(x=TWO, action_mask=spaces.MultiBinary(3)), {}, "has 3 entries"),
    ],
)
def test_settings_that_do_not_fit_are_refused(space, settings, message):
    with pytest.raises(InputError, match=message):
        policy_for(space, **settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3],), r"shape \(3,\)"),
        (([1, np.nan],), "NaN"),
        (("text",), "no numbers"),
        (([1, 2], {"memory": np.zeros(3)}), "state is not"),
    ],
)
def test_predict_refuses_what_it_cannot_read(arguments, message):
    with pytest.raises(InputError, match=message):
        policy_for(spaces.Box(0, 9, (2,)), memory="gru").predict(*arguments)


def test_an_env_with_other_spaces_is_refused_with_both():
    policy = policy_for(pixels(60, 80, 3))
    with pytest.raises(InputError, match=r"Box\(60x80x3 uint8.*Box\(4 float32"):
        corral.evaluate(policy, "CartPole-v1")
    with pytest.raises(InputError, match=r"Discrete\(2\).*Discrete\(3\)"):
        corral.evaluate(policy, Sampler(pixels(60, 80, 3), spaces.Discrete(3)))
    assert len(corral.evaluate(policy, Sampler(pixels(3, 60, 80), TWO), 2).returns) == 2


def test_sampled_actions_follow_the_distribution():
    policy = policy_for(TWO, spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-np.inf, np.inf, ())]))
    policy.generator, head = np.random.default_rng(0), policy.network.head
    with torch.no_grad():
        head.output.weight.zero_()
        head.output.bias.copy_(torch.tensor([np.e, 0.9, 0.1, 0.2, 0.3, 0.5]).log())
        head.log_std.fill_(np.log(2))
    choices, numbers = policy.predict(np.zeros(20_000, int), deterministic=False)[0]
    shares = np.concatenate([np.bincount(column) for column in choices.T]) / 20_000
    np.testing.assert_allclose([*shares, numbers.mean(), numbers.std()], [0.9, 0.1, 0.2, 0.3, 0.5, 1, 2], rtol=0.05)


def test_gsde_noise_is_held_between_draws():
    network = policy_for(TWO, spaces.Box(-1, 1, (3,)), use_sde=True, sde_sample_freq=4).network
    firsts = [noise[0, 0] for noise in network.noise(np.random.default_rng(0), 100, 10)]
    assert np.flatnonzero(np.diff(firsts)).tolist() == [3, 7]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5))
def test_merged_moments_equal_those_of_all_valid_rows(sizes):
    generator, moments, kept = np.random.default_rng(0), RunningMoments(2), []
    for size in [3, *sizes]:
        rows, valid = generator.normal(1e4, 2, (size, 2)).astype("f"), np.arange(size) % 3 < 2
        moments.observe(rows, valid)
        kept += rows[valid].tolist()
    np.testing.assert_allclose([moments.mean, moments.variance], [np.mean(kept, 0), np.var(kept, 0)], rtol=1e-9)


@pytest.mark.parametrize("shape", [(12, 12), (12, 12, 3)])
def test_a_users_encoder_may_flatten_with_view(shape):
    class Classic(torch.nn.Module):
        def __init__(self, space):
            super().__init__()
            self.convolution = torch.nn.Conv2d(space.shape[0], 2, 3)

        def forward(self, images):
            return self.convolution(images).view(len(images), -1)

    with trainer_for(lambda: Sampler(pixels(*shape), TWO), encoder=Classic) as trainer:
        assert trainer.learn(64).policy.features(pixels(*shape).sample()).shape == (200,)


@pytest.mark.parametrize("shape", [(25, 25), (49, 51), (48, 50)])
def test_the_small_encoder_sees_the_last_row_and_column(shape):
    policy, pictures = policy_for(pixels(*shape)), np.zeros((2, *shape), np.uint8)
    pictures[1, -1, -1] = 255
    assert not np.array_equal(*policy.features(pictures))


@pytest.mark.parametrize(
    ("space", "arguments", "message"),
    [
        (pixels(8, 8, 3), {"observation": np.full((8, 8, 3), 0.5)}, "whole numbers from 0 to 255"),
        (pixels(8, 8, 3), {"observation": np.full((8, 8, 3), 256)}, "whole numbers from 0 to 255"),
        (spaces.Box(0, 1, (16, 16, 3)), {"observation": pixels(16, 16, 3).sample()}, "bytes up to"),
        (TWO, {"observation": 0.7}, "whole numbers"),
        (spaces.Box(0, 1, (1,)), {"observation": [1e300]}, "too large"),
        (TWO, {"observation": 0, "action_masks": [0, 1]}, "action_mask=env"),
        (
            spaces.Dict(x=TWO, action_mask=spaces.MultiBinary(2)),
            {"observation": {"x": [0, 0], "action_mask": [[0, 1], [0, 0]]}},
            "observation 1 allows no action",
        ),
    ],
)
def test_predict_refuses_what_it_would_misread(space, arguments, message):
    with pytest.raises(InputError, match=message):
        policy_for(space).predict(**arguments)


@pytest.mark.parametrize(("shape", "given"), [((1,), 0), ((1, 1), [0.5]), ((3, 1), [1, 2, 3])])
def test_predict_takes_an_observation_without_its_axes_of_one(shape, given):
    policy = policy_for(spaces.Box(-9, 9, shape))
    np.testing.assert_array_equal(policy.features(given), policy.features(np.reshape(given, shape)))


def test_whole_floats_and_numpy_numbers_are_settings(tmp_path):
    given = {
        "net_arch": {"pi": [1e1, np.int64(8)], "vf": np.array([8.0])},
        "n_steps": "8e0",
        "resize": np.float32(8),
        "learning_rate": np.array([1e-3, 1e-4]),
        "clip_range": [np.float32(0.25), 0.125],
        "normalize": np.False_,
        "encoder_kwargs": {"features_dim": np.float32(16)},
        "frame_stack": np.array(2.0),
    }
    with trainer_for(lambda: Sampler(pixels(12, 12, 3), TWO), out=tmp_path, **given) as trainer:
        trainer.learn(32)
    policy = corral.load(tmp_path)
    assert (policy.settings.net_arch, policy.settings.resize) == ({"pi": [10, 8], "vf": [8]}, (8, 8))
    assert policy.features(pixels(12, 12, 3).sample()).shape == (16,)
    for widths in ([64.5], [True], [np.True_]):
        with pytest.raises(InputError, match="net_arch"):
            policy_for(TWO, net_arch=widths)


@pytest.mark.parametrize(
    ("space", "settings", "is_image"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), {}, True),
        (spaces.Box(0, 1, (10, 10, 10), bool), {}, True),
        (spaces.Box(0, 1, (12, 8, 8), np.int8), {}, False),
        (spaces.Box(0, 1, (10, 10, 4), bool), {"encoder": "mlp"}, False),
        (spaces.Box(0, 1, (3, 3, 2), bool), {}, False),
        (pixels(7, 7, 3), {}, False),
    ],
)
def test_grids_of_booleans_are_images(space, settings, is_image):
    policy = policy_for(space, **settings)
    assert [image.shape for image in policy.preprocessor.images] == [space.shape] * is_image
    assert policy.predict(space.sample())[0] in (0, 1)


def test_a_grid_policy_of_format_1_keeps_its_mlp(tmp_path):
    def build():
        return Sampler(spaces.Box(0, 1, (10, 10, 4), bool), TWO)

    with trainer_for(build, grid_images=False, out=tmp_path / "run") as trainer:
        header, arrays = read_tensors(trainer.learn(64).save(tmp_path / "old"), "policy", 2)
    del header["settings"]["grid_images"], arrays["preprocessor.origins"]
    write_tensors(tmp_path / "old", "policy", 1, header, arrays)
    config = tmp_path / "run" / "config.yaml"
    config.write_text(config.read_text().replace("grid_images: false", ""))
    with (
        trainer_for(build, init_from=str(tmp_path / "old")) as child,
        corral.Trainer.resume(config.parent, build) as on,
    ):
        assert not child.learn(64).policy.preprocessor.images
        assert not on.learn(64).policy.preprocessor.images


def test_minatar_trains_through_a_cnn():
    minatar = pytest.importorskip("minatar.gym")
    with trainer_for(lambda: minatar.BaseEnv("breakout")) as trainer:
        assert "small CNN on 4 channels of 10x10" in trainer.learn(64).plan
        assert trainer._agent.rollout.frames[1].dtype == np.uint8


def test_predict_takes_minigrids_observations_with_their_text():
    pytest.importorskip("minigrid")
    with trainer_for("minigrid:MiniGrid-Empty-5x5-v0") as trainer:
        observation, _ = gymnasium.make("MiniGrid-Empty-5x5-v0").reset(seed=0)
        assert trainer.policy.predict(observation)[0] in range(7)


def test_whole_numbers_of_any_type_are_pixels():
    policy, picture = policy_for(pixels(8, 8, 3)), pixels(8, 8, 3).sample()
    np.testing.assert_array_equal(policy.features(picture.astype(float)), policy.features(picture))


def test_another_default_precision_is_refused():
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(InputError, match="float32"):
            policy_for(TWO)
    finally:
        torch.set_default_dtype(torch.float32)
