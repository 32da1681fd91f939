import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from corral.core.errors import SimulatorError
from corral.data.network_inputs import InputGatherer
from tests.envs import Counter
from tests.tasks import FewLegal, Sampler, fill, trainer_for


class Bare(gymnasium.vector.VectorEnv):
    """A batched env with no masked reset and no final observation."""

    def __init__(self, mode):
        self.inner = SyncVectorEnv([Counter] * 4, autoreset_mode=mode)
        self.num_envs, self.metadata = 4, {"autoreset_mode": mode}
        self.single_observation_space = self.inner.single_observation_space
        self.single_action_space = self.inner.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, actions):
        return *self.inner.step(actions)[:4], {}


def value_of(trainer, *stack):
    network = trainer.policy.network
    with torch.no_grad():
        return network.value(network.critic(torch.tensor([stack], dtype=torch.float32))).item()


@pytest.mark.legacy
@pytest.mark.parametrize(
    "source",
    [
        Counter,
        *[lambda mode=mode: SyncVectorEnv([Counter] * 4, autoreset_mode=mode) for mode in AutoresetMode],
        lambda: Bare(AutoresetMode.NEXT_STEP),
    ],
)
def test_no_transition_crosses_an_episodes_end(source):
    with trainer_for(source) as trainer:
        batch = trainer.collect(64)
    pairs = np.concatenate([batch.observations, batch.next_observations], axis=2)[batch.valid]
    assert set(map(tuple, pairs.tolist())) == {(0, 1), (1, 2), (2, 3)}
    assert (batch.truncated[batch.valid] == (pairs[:, 1] == 3)).all()


def test_filler_steps_count_nowhere():
    with trainer_for(lambda: Bare(AutoresetMode.NEXT_STEP)) as trainer:
        assert trainer.learn(1).steps == 48
        assert trainer.policy.preprocessor.moments.mean == pytest.approx(1)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_time_limit_bootstraps_from_the_final_stack(kernels):
    def from_one():
        return gymnasium.wrappers.TransformObservation(Counter(), lambda count: count + 1, None)

    with trainer_for(from_one, frame_stack=3, normalize=False, kernels=kernels) as trainer:
        rollout = fill(trainer)
        assert rollout.truncated[2].all()
        assert rollout.final_values[2] == pytest.approx(value_of(trainer, 2, 3, 4), abs=1e-5)
        assert rollout.values[2] == pytest.approx(value_of(trainer, 1, 2, 3), abs=1e-5)
        assert rollout.values[3] == pytest.approx(value_of(trainer, 0, 0, 1), abs=1e-5)
        assert fill(trainer).values[0] == pytest.approx(value_of(trainer, 0, 1, 2), abs=1e-5)


def test_a_hidden_final_observation_bootstraps_from_the_last_one_seen():
    with trainer_for(lambda: Bare(AutoresetMode.SAME_STEP), normalize=False) as trainer:
        assert fill(trainer).final_values[2] == pytest.approx(value_of(trainer, 2), abs=1e-5)
        batch = trainer.collect(40)
    assert (batch.has_final == ~batch.truncated).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((9, 11), np.uint8, {"frame_stack": 4}),
        ((9, 11, 3), np.uint8, {}),
        ((9, 11, 3), np.uint8, {"frame_stack": 2, "normalize_images": True, "clip_obs": 1}),
        ((2, 3, 9, 11), np.uint8, {"frame_stack": 2}),
        ((20, 30, 4), np.uint8, {"frame_stack": 3, "grayscale": True, "resize": (8, 12)}),
        ((1, 16, 16), np.float32, {"frame_stack": 2}),
    ],
)
def test_stored_frames_give_the_inputs_that_predict_builds(shape, dtype, settings):
    view = spaces.Box(0, 255, shape, dtype) if dtype == np.uint8 else spaces.Box(-2, 6, shape)
    space = spaces.Dict(view=view, x=spaces.Box(0, 1, (2,)), y=spaces.MultiDiscrete([2, 3], start=[4, -1]))
    with trainer_for(lambda: Sampler(space, spaces.Discrete(2)), encoder="mlp", **settings) as trainer:
        trainer._agent.begin_episodes()
        rollout, policy, state, seen = trainer._agent.rollout, trainer.policy, None, []

        def record():
            seen.append(
                trainer.envs.observation_layout.unflatten([x.copy() for x in trainer.envs.buffers.observations])
            )

        record()
        trainer._agent.collector.fill(rollout, record)
    assert rollout.frames[1].dtype == dtype
    gather = InputGatherer(policy.preprocessor, rollout)
    for step in range(16):
        starts = rollout.ages[step] == 0
        state = state and {name: (value.T * ~starts).T.astype(value.dtype) for name, value in state.items()}
        stored = policy.network.encoder(gather(torch.arange(4) + 4 * step))
        np.testing.assert_allclose(stored, policy.features(seen[step], state), atol=1e-6)
        state = policy.predict(seen[step], state)[1]


@pytest.mark.parametrize("settings", [{"memory": "lstm", "memory_size": 8}, {}])
def test_no_illegal_action_is_drawn(settings):
    with trainer_for(FewLegal, n_envs=20, n_steps=50, n_epochs=1, batch_size=500, **settings) as trainer:
        batch = trainer.learn(1000).collect(10_000)
        assert np.take_along_axis(batch.observations["action_mask"], batch.actions[..., None], 2).all()
        first = {key: values[0] for key, values in batch.observations.items()}
        for deterministic in (True, False):
            actions, _ = trainer.policy.predict(first, deterministic=deterministic)
            assert first["action_mask"][np.arange(20), actions].all()


def test_an_empty_mask_names_the_env():
    with trainer_for(lambda: FewLegal(5), normalize=False) as trainer:
        trainer.envs.set_attr("empty_at", 3, indices=[2])
        with pytest.raises(SimulatorError, match=r"Env 2 allows no action.* step 3"):
            trainer.learn(64)


def test_a_mask_can_come_from_the_info():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    with trainer_for(taxi, action_mask="env") as trainer:
        batch = trainer.learn(64).collect(400)
    assert batch.rewards.min() == -1  # an illegal pick-up or drop-off costs 10
    assert trainer.policy.predict(0, action_masks=[0, 0, 0, 1, 0, 0])[0] == 3


class Glitch(Sampler):
    fault = None

    def __init__(self):
        space = spaces.Dict(lidar=spaces.Box(0, 1, (3,)), gear=spaces.Discrete(2))
        super().__init__(space, spaces.Discrete(2))
        self.total = 0

    def step(self, action):
        observation, reward, *_ = super().step(action)
        self.total += 1
        fault = self.fault if self.total == 17 else None
        observation["lidar"][1] = np.inf if fault in ("lidar", "final") else 0
        observation["gear"] = 2 * (fault == "gear")
        return observation, np.nan if fault == "reward" else reward, False, fault == "final", {}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("lidar", r"Env 2 returned inf \(entry 1\) in observation key 'lidar' at step 17"),
        ("final", r"Env 2 returned inf \(entry 1\) in observation key 'lidar' at step 17"),
        ("gear", r"Env 2 returned a value outside Discrete\(2\) in observation key 'gear' at step 17"),
        ("reward", "Env 2 returned the reward nan at step 17"),
    ],
)
def test_a_bad_value_names_env_key_and_step(fault, message):
    with trainer_for(Glitch) as trainer:
        trainer.envs.set_attr("fault", fault, indices=[2])
        with pytest.raises(SimulatorError, match=message):
            trainer.learn(640)
        assert weights_are_finite(trainer)


def weights_are_finite(trainer):
    return all(value.isfinite().all() for value in trainer.policy.state_dict().values())
