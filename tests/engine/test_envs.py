"""The vector env against Gymnasium's own, and each backend against the others."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.core.errors import InputError, SimulatorError
from tests.engine.toys import Echo, Inspector, Sloppy
from tests.envs import Counter, RandomWalk

pytestmark = pytest.mark.legacy

INLINE, SHARED, PROCESS = {"backend": "inline"}, {"workers": 1}, {"backend": "process", "workers": 2}
every_backend = pytest.mark.parametrize("backend", [INLINE, SHARED, PROCESS], ids=str)


def walk():
    return TimeLimit(RandomWalk(), 6)


def plain(value):
    """Nested lists and dicts, which compare with ==."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def step_in_place(envs, steps):
    history = []
    for step in range(steps):
        envs.buffers.actions[0].flat = (np.arange(envs.num_envs) + step // 3) % 2
        envs.step_in_place()
        history.append(plain([envs.buffers.observations, envs.buffers.rewards, envs.buffers.truncated]))
    return history, envs.pop_episodes()


@every_backend
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_steps_resets_and_infos_equal_gymnasiums(backend, mode):
    reference = SyncVectorEnv([walk] * 5, autoreset_mode=mode)
    with corral.make(walk, 5, seed=0, autoreset=mode, **backend) as envs:
        assert envs.metadata["autoreset_mode"] is mode
        ours, theirs = [envs.reset(seed=4)], [reference.reset(seed=4)]
        for step in range(60):
            actions = envs.action_space.sample()
            ours.append(envs.step(actions))
            theirs.append(reference.step(actions))
            if step % 7 == 0:
                mask = np.arange(5) % 3 == step % 3
                ours.append(envs.reset(seed=step, options={"reset_mask": mask}))
                theirs.append(reference.reset(seed=step, options={"reset_mask": mask}))
    assert plain(ours) == plain(theirs)  # compared last, so no step has written over an earlier one


def test_mujoco_and_its_infos_equal_gymnasiums(tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log
    options = {"autoreset_mode": AutoresetMode.SAME_STEP}
    reference = gymnasium.make_vec("Hopper-v5", 2, "sync", vector_kwargs=options)
    with corral.make("Hopper-v5", 2, seed=0, **SHARED) as envs:
        assert plain(envs.reset(seed=1)) == plain(reference.reset(seed=1))
        for _ in range(80):
            actions = envs.action_space.sample()
            assert plain(envs.step(actions)) == plain(reference.step(actions))
        assert envs.pop_episodes()


def test_a_seed_gives_the_same_steps_and_episodes_on_every_backend():
    results = []
    for backend in (INLINE, {}, SHARED, PROCESS):
        with corral.make(walk, 5, seed=7, **backend) as envs:
            envs.reset_in_place()
            results.append(step_in_place(envs, 50))
    assert all(result == results[0] for result in results)
    assert {frozenset(episode.metrics) for episode in results[0][1]} == {
        frozenset(),
        frozenset({"is_success", "height"}),
    }


def test_state_moves_between_backends():
    with corral.make(walk, 5, seed=1, **PROCESS) as first, corral.make(walk, 5, **INLINE) as second:
        first.reset_in_place()
        step_in_place(first, 9)
        state = first.get_state()
        second.set_state(state)
        assert plain(second.buffers.observations) == plain(first.buffers.observations)
        expected = step_in_place(first, 30)
        assert step_in_place(second, 30) == expected
        first.set_state(state)
        assert step_in_place(first, 30) == expected
    with corral.make(walk, 4, **INLINE) as other, pytest.raises(InputError, match="4 envs"):
        other.set_state(state)


@pytest.mark.parametrize("factory", [Counter, lambda: gymnasium.wrappers.NormalizeReward(RandomWalk())])
def test_no_state_where_some_of_it_is_unknown(factory):
    with corral.make(factory, 2, **INLINE) as envs:
        envs.reset()
        assert envs.get_state() is None


def test_counter_episodes_have_length_and_return_three_and_a_reset_reports_none():
    with corral.make(Counter, 1) as envs:
        envs.reset()
        step_in_place(envs, 2)
        envs.reset()
        assert step_in_place(envs, 12)[1] == [(0, 3.0, 3, {}, {})] * 4


def test_an_episode_that_ends_on_its_time_limit_has_both_flags():
    with corral.make(lambda: TimeLimit(Counter(terminate=True), 3)) as envs:
        envs.reset()
        step_in_place(envs, 3)
        assert (envs.buffers.terminated[0], envs.buffers.truncated[0]) == (True, True)


def test_run_seeds_share_no_env_seed_with_each_other_or_with_evaluation():
    seeds = set()
    for seed in (0, 1):
        for evaluation in (False, True):
            with corral.make(Counter, 4, seed=seed, evaluation=evaluation, **INLINE) as envs:
                envs.reset()
                envs.reset()
                for (first, _), (second, _) in envs.get_attr("resets"):
                    seeds.add(first)
                    assert second is None
    assert len(seeds) == 16


@pytest.mark.parametrize("backend", [{}, SHARED], ids=str)
def test_seeds_and_options_arrive_as_given_after_exactly_one_reset(backend):
    with corral.make(Counter, 3, seed=0, **backend) as envs:
        envs.reset(seed=np.array([3, 5, 7]), options={"level": 2})
        resets = envs.get_attr("resets")
    assert resets == tuple([(seed, {"level": 2})] for seed in (3, 5, 7))
    assert type(resets[0][0][0]) is int


def test_calls_attributes_and_frames_reach_only_the_chosen_envs():
    with corral.make(lambda: TimeLimit(Inspector(), 9), 4, **SHARED) as envs:
        envs.reset()
        envs.set_attr("limit", [5, 6], indices=[3, 0])
        assert envs.get_attr("limit") == (6, 3, 3, 5)
        assert len(set(envs.call("process"))) == 2
        assert envs.call("has_imported", module="torch", indices=-1) == (False,)
        assert [frame.shape for frame in envs.render([2])] == [(16, 16, 3)]
        assert envs.get_attr("renders") == (0, 0, 1, 0)
        assert envs.is_wrapped(TimeLimit) == (True,) * 4
        with pytest.raises(AttributeError, match="nothing"):
            envs.get_attr("nothing", 3)
        with pytest.raises(SimulatorError, match=r"env 3.*has_imported\(\)"):
            envs.call("has_imported", indices=3)
        envs.set_attr("cargo", np.arange(500_000))  # far more than a pipe holds
        assert envs.get_attr("cargo", 3)[0][-1] == 499_999
        assert step_in_place(envs, 3)[1] == [(1, 3.0, 3, {}, {}), (2, 3.0, 3, {}, {})]


def test_reused_arrays_and_loose_types():
    with corral.make(Sloppy, 2, **INLINE) as envs:
        envs.reset()
        steps = [envs.step([0, 0]) for _ in range(3)]
    assert [step[0][0, 0] for step in steps] == [1, 2, 0]
    observations, rewards, _, truncated, info = steps[-1]
    assert (observations.dtype, rewards.tolist(), truncated.tolist()) == (np.float32, [1, 1], [True, True])
    assert (info["final_obs"][0], info["final_info"]["seen"][0], info["seen"][0]) == (3, 3, 0)


shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
leaves = st.one_of(
    st.builds(spaces.Box, st.just(0), st.just(9), shapes, st.sampled_from([np.float32, np.float64, np.uint8])),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2, 3], [[2, 3], [4, 5]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([3, (2, 2)])),
)
nested_spaces = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


@pytest.mark.filterwarnings("ignore:.*Casting input")
@given(nested_spaces)
def test_any_space_of_fixed_size_goes_through(space):
    with corral.make(lambda: Echo(space), 3, seed=0, **INLINE) as envs:
        assert envs.observation_space.contains(envs.reset()[0])
        actions = envs.action_space.sample()
        finals = envs.step(actions)[4]["final_obs"]
        assert plain(finals) == plain(list(gymnasium.vector.utils.iterate(envs.action_space, actions)))


def test_a_nested_space_goes_through_shared_memory():
    space = spaces.Dict(a=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 255, (5, 3), np.uint8)]))
    with corral.make(lambda: Echo(space), 2, seed=0, autoreset="next_step", **SHARED) as envs:
        envs.reset()
        actions = envs.action_space.sample()
        assert data_equivalence(envs.step(actions)[0], actions)


def test_a_space_of_no_fixed_size_is_refused():
    with pytest.raises(InputError, match="Text space at 'name' has no fixed size"):
        corral.make(lambda: Echo(spaces.Dict(name=spaces.Text(5))))


def test_an_observation_of_the_wrong_shape_is_not_spread_over_the_buffer():
    class Shrinking(RandomWalk):
        def step(self, action):
            return np.zeros(1), 0, False, False, {}

    with corral.make(Shrinking, 2, **INLINE) as envs:
        envs.reset()
        with pytest.raises(SimulatorError, match=r"env 0.*shape \(1,\); its space says \(2,\)"):
            envs.step([0, 0])


def test_misuse_is_named():
    envs = corral.make(Counter, 2, **INLINE)
    with pytest.raises(InputError, match="Reset the envs"):
        envs.step([0, 0])
    with pytest.raises(InputError, match="2 seeds"):
        envs.reset(seed=[1])
    with pytest.raises(InputError, match="2 booleans"):
        envs.reset(options={"reset_mask": [0, 1]})
    envs.reset()
    with pytest.raises(InputError, match=r"shape \(2,\)"):
        envs.step(1)
    envs.close()
    with pytest.raises(InputError, match="closed"):
        envs.step([0, 0])
