"""What simulators return, save and do that does not fit the buffers as it is."""

import signal
import sys

import numpy as np
import pytest
from gymnasium import Wrapper, spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import FlattenObservation, TimeLimit
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import corral
from corral.core.errors import InputError, SimulatorError, Terminated
from corral.envs.engine.attributes import read_attributes, require_attributes, restore_attributes, save_attributes
from corral.envs.engine.packing import pack, unpack
from tests.engine.test_envs import step_in_place
from tests.engine.toys import BatchedCounter
from tests.envs import Counter, RandomWalk


class Shows(Counter):
    def __init__(self, space, first, later):
        super().__init__(limit=1)
        self.observation_space, self.first, self.later = space, first, later

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        return self.later, 0.0, False, True, {}


BYTES = spaces.Box(0, 255, (1,), np.uint8)


@pytest.mark.parametrize(
    ("space", "good", "bad", "message"),
    [
        (BYTES, np.array([3.0]), np.array([0.5]), "0.5, .* uint8"),
        (BYTES, np.array([255]), np.array([256]), "256, .* uint8"),
        (BYTES, [1], [-1], "-1, .* uint8"),
        (BYTES, np.array([0.0]), np.array([np.nan]), "nan, .* uint8"),
        (spaces.Discrete(3), 2.0, 1.5, "1.5, .* int64"),
        (spaces.Dict(grid=BYTES), {"grid": [2.0]}, {"grid": [0.25]}, "0.25 in key 'grid', .* uint8"),
    ],
)
def test_a_value_that_an_integer_space_cannot_hold_is_an_error(space, good, bad, message):
    with corral.make(lambda: Shows(space, good, bad)) as envs:
        assert space.contains(
            envs.observation_layout.unflatten([x[0] for x in envs.observation_layout.flatten(envs.reset()[0])])
        )
        with pytest.raises(SimulatorError, match=message + r".* step\(\)"):
            envs.step([0])
    with corral.make(lambda: Shows(space, bad, good)) as envs, pytest.raises(SimulatorError, match=message):
        envs.reset()


@pytest.mark.parametrize("final_only", [False, True])
def test_fractions_from_a_batched_env_are_an_error(final_only):
    class Halves(BatchedCounter):
        def step(self, actions):
            counts, *rest, _ = super().step(actions)
            return counts if final_only else counts / 2, *rest, {"final_obs": np.full((2, 1), 0.5)}

    source = Halves(2, "SameStep")
    source.single_observation_space = BYTES
    with corral.make(source) as envs:
        envs.reset()
        with pytest.raises(SimulatorError, match=r"0\.5, .* uint8"):
            step_in_place(envs, 3)


def test_a_fractional_action_for_a_discrete_space_is_refused():
    with corral.make(Counter, 2, backend="inline") as envs:
        envs.reset()
        assert envs.step([1.0, 0.0])[1].tolist() == [1, 1]
        with pytest.raises(InputError, match=r"int64 cannot hold 0\.7"):
            envs.step([0.7, 0.0])


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_tensors_count_as_numbers():
    torch = pytest.importorskip("torch")

    class Single(Counter):
        def step(self, action):
            result = map(torch.tensor, super().step(action)[:4])
            metrics = {"lap": torch.tensor(2.0, requires_grad=True)}
            return *result, {"episode_metrics": metrics, "is_success": torch.tensor(True)}

    class Batched(BatchedCounter):
        def step(self, actions):
            *result, _ = super().step(actions)
            info = {"episode_metrics": {"lap": torch.tensor(2.0)}, "is_success": torch.tensor([True, False])}
            return *map(torch.tensor, result), info

    with corral.make(Single) as single, corral.make(Batched(2, "SameStep")) as batched:
        for envs in (single, batched):
            envs.reset()
            episodes = step_in_place(envs, 3)[1]
            assert episodes[0] == (0, 3.0, 3, {"lap": 2.0, "is_success": 1.0}, {})
        assert episodes[1].metrics["is_success"] == 0


class Quits(Counter):
    def __init__(self, place):
        super().__init__()
        if place == "its constructor":
            sys.exit(0)
        setattr(self, place, lambda *_, **__: sys.exit(0))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("place", ["its constructor", "reset", "step", "render", "close"])
def test_a_simulator_that_exits_is_an_error(place, batched):
    def use():
        with corral.make(lambda: SyncVectorEnv([lambda: Quits(place)]) if batched else Quits(place)) as envs:
            envs.reset()
            envs.step([0])
            envs.render()

    with pytest.raises(SimulatorError, match=rf"lambda.* in {place}.* sys.exit with status 0"):
        use()


def test_an_exit_for_a_signal_is_not_the_simulators():
    def terminate(_):
        raise Terminated(signal.SIGTERM)

    previous = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    try:
        for step, status in ((terminate, 143), (lambda _: signal.raise_signal(signal.SIGUSR1), 7)):
            with corral.make(Counter, backend="inline", max_restarts=1) as envs:
                envs.reset()
                envs.set_attr("step", step)
                with pytest.raises(SystemExit, match=str(status)):
                    envs.step([0])
    finally:
        signal.signal(signal.SIGUSR1, previous)


hashable = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
data = st.recursive(
    hashable | st.floats() | arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), (2,)),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(hashable, inner, max_size=3),
    max_leaves=4,
)


@given(data)
def test_packed_data_comes_back_as_it_was(value):
    assert repr(unpack(pack(value))) == repr(value)


def test_state_with_text_and_nested_data_goes_through_wrappers():
    class Cave(RandomWalk):
        extra = None

        def get_state(self):
            return super().get_state() | {"place": np.array("cave"), "bag": {"keys": [1, (2, "b")]}}

        def set_state(self, state):
            self.extra = state.pop("place"), state.pop("bag")
            super().set_state(state)

    class Tally(Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            observation, _, *rest = super().step(action)
            return observation, self.steps, *rest

        def get_wrapper_state(self):
            return {"steps": self.steps}

        def set_wrapper_state(self, state):
            self.steps = int(state["steps"])

    def build():
        return Tally(FlattenObservation(TimeLimit(Cave(), 6)))

    with corral.make(build, 2, seed=0, backend="inline") as first, corral.make(build, 2, backend="inline") as second:
        first.reset()
        step_in_place(first, 9)
        state = first.get_state()
        assert {array.dtype.kind for array in state.values()} <= set("biuf")
        second.set_state(state)
        assert second.get_attr("extra", 0) == (("cave", {"keys": [1, (2, "b")]}),)
        assert step_in_place(second, 20) == step_in_place(first, 20)


@pytest.mark.parametrize(("count", "lost"), [(1, ["rule"]), (2, ["rule"]), (3, ["lane", "rule"])])
def test_attributes_are_set_again_or_asked_for(count, lost):
    with corral.make(Counter, 2, backend="inline") as envs:
        envs.set_attr("limit", 5)
        envs.set_attr("goal", {"at": np.arange(2)}, indices=0)
        envs.set_attr("lane", ["left", "right"])
        envs.set_attr("rule", len)
        state = save_attributes(envs.engine)
    with corral.make(Counter, count, backend="inline") as envs:
        restore_attributes(envs.engine, read_attributes(state), 2)
        assert envs.get_attr("limit") == (5,) * count
        assert envs.get_attr("goal", 0)[0]["at"].tolist() == [0, 1]
        assert "lane" in lost or envs.get_attr("lane") == ("left", "right")[:count]
        assert read_attributes(save_attributes(envs.engine))["rule"] is None
        for name in lost:
            with pytest.raises(InputError, match=f"set_attr\\('{name}'"):
                require_attributes(envs.engine)
            envs.set_attr(name, 0)
        require_attributes(envs.engine)
