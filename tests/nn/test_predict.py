"""`predict` on the kernels, against `predict_in_torch`."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, vector_to_parameters

from corral.algorithms.registry import build_policy
from corral.core.errors import InputError
from corral.kernels import interpreter, predicting
from corral.nn import compiled_policy
from tests.strategies import nested_spaces

BOX = spaces.Box(-5, 5, (3,), seed=0)
SEEN = np.array([0.5, -1, 2], np.float32)


@pytest.fixture(scope="module", autouse=True)
def warm_cache():
    interpreter.interpreter_address()


def policy_for(observations=BOX, actions=BOX, **options):
    torch.manual_seed(0)
    policy = build_policy(observations, actions, {"net_arch": [8, 8], "normalize": True, **options})
    for parameter in policy.parameters():
        nn.init.normal_(parameter, std=0.4)
    policy.preprocessor.moments.mean.normal_()
    policy.preprocessor.moments.variance.uniform_(0.01, 2)
    return policy


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(tuple(ours.values()), tuple(theirs.values()))
    elif isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif ours is not None:
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


def on_kernels(policy, observation, state=None, starts=None, deterministic=True):
    """Their answer, which must be PyTorch's."""
    ours = policy.programs.predict(policy, observation, state, starts, deterministic, copy.deepcopy(policy.generator))
    assert_same(ours, policy.predict_in_torch(observation, state, starts, deterministic))
    return ours


@settings(max_examples=25)
@given(nested_spaces, nested_spaces, st.integers(1, 3), st.sampled_from(["none", "lstm", "gru"]), st.booleans())
def test_any_spaces_and_state_give_what_pytorch_gives(observations, actions, stack, memory, deterministic):
    policy = policy_for(observations, actions, frame_stack=stack, memory=memory, memory_size=4)
    policy.generator = np.random.default_rng(0)
    for space, starts in ((observations, True), (batch_space(observations, 67), np.arange(67) % 2)):
        space.seed(0)
        state = None
        for start in (None, False, starts, None):
            state = on_kernels(policy, space.sample(), state, start, deterministic)[1]


@pytest.mark.parametrize(
    ("actions", "options"),
    [
        (BOX, {"algo": "sac"}),
        (BOX, {"algo": "td3", "layer_norm": True}),
        (BOX, {"use_sde": True, "activation": "gelu"}),
        (spaces.MultiDiscrete([2, 3]), {"algo": "dqn"}),
    ],
    ids=["sac", "td3", "sde", "table"],
)
def test_each_kind_of_network_compiles(actions, options):
    policy = policy_for(actions=actions, **options)
    for deterministic in (True, False):
        on_kernels(policy, batch_space(BOX, 5).sample(), deterministic=deterministic)


def test_masks_origins_and_keys_of_the_critic():
    time, mask = spaces.Box(0, 2**62, (1,), np.int64), spaces.MultiBinary(5)
    observations = spaces.Dict(time=time, secret=BOX, action_mask=mask)
    policy = policy_for(observations, spaces.MultiDiscrete([2, 3]), critic_obs_keys=["secret"], frame_stack=2)
    policy.preprocessor.origins[policy.preprocessor.wide_vectors[0].columns] = 10**12
    seen = {"time": [10**12 + 1], "action_mask": [0, 1, 0, 0, 1]}
    assert on_kernels(policy, seen)[0].tolist() == [1, 2]
    with pytest.raises(InputError, match="allows no action"):
        policy.predict({**seen, "action_mask": [0, 0, 1, 1, 1]})
    policy.preprocessor.origins[policy.preprocessor.wide_vectors[0].columns] = 2**60
    assert policy.predict({**seen, "time": [2**60 + 1]})[1]["frames_0"].max() == 1  # float64 would have lost it


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([([0, np.nan, 0], 1)], "NaN"),
        ([([0, 1e300, 0], 1)], "too large"),
        ([([0, 0], 1)], "has shape"),
        ([(["1", "2", "3"], 1)], "no numbers"),
        ([(SEEN,)], "missing"),
        ([(SEEN, 3)], "outside"),
        ([(SEEN, 0.5)], "whole"),
        ([(SEEN, 1), {}], "state is not"),
        ([(SEEN, 1), {"age": np.zeros(2), "frames_0": np.zeros((2, 1, 6))}], "state is not"),
        ([(SEEN, 1), {"age": np.zeros(1), "frames_0": np.zeros((1, 1, 6))}, [True, True]], "episode_start"),
    ],
)
def test_bad_input_is_refused_after_good_input_too(arguments, message):
    policy = policy_for(spaces.Tuple([BOX, spaces.Discrete(3)]), frame_stack=2)
    before = on_kernels(policy, (SEEN, 1))
    with pytest.raises(InputError, match=message):
        policy.predict(*arguments)
    assert_same(policy.predict((SEEN, 1)), before)


class Scaled(nn.Module):
    factor = 2.0

    def forward(self, values):
        return Scaled.factor * values


def actor(policy):
    return policy.network.actor


CHANGES = {
    "weights": lambda policy: actor(policy)[0].weight.data.mul_(2),
    "data": lambda policy: vector_to_parameters(torch.linspace(-1, 1, 32), actor(policy)[0].parameters()),
    "parameter": lambda policy: setattr(actor(policy)[2], "bias", nn.Parameter(torch.ones(8))),
    "no bias": lambda policy: setattr(actor(policy)[2], "bias", None),
    "assigned": lambda policy: policy.load_state_dict(policy_for(net_arch=[8, 8]).state_dict() | MEAN, assign=True),
    "statistics": lambda policy: policy.preprocessor.observe([np.ones((9, 3), np.float32)], np.ones(9, bool)),
    "shared": lambda policy: actor(policy.share_memory())[0].weight.data.mul_(2),
    "replaced": lambda policy: actor(policy).__setitem__(2, nn.Linear(8, 8)),
    "appended": lambda policy: actor(policy).append(nn.Sigmoid()),
    "unknown operation": lambda policy: actor(policy).append(nn.Softshrink()),
    "removed": lambda policy: actor(policy).__delitem__(3),
    "setting": lambda policy: setattr(actor(policy)[1], "alpha", 3.0),
    "method": lambda policy: setattr(actor(policy)[0], "forward", lambda values: values.new_ones(len(values), 8)),
    "hook": lambda policy: actor(policy).register_forward_hook(lambda *seen: 2 * seen[2]),
    "parametrized": lambda policy: parametrize.register_parametrization(actor(policy)[0], "weight", nn.Tanh()),
    "network": lambda policy: setattr(policy, "network", policy_for(activation="relu").network),
}
MEAN = {"preprocessor.moments.mean": torch.ones(3, dtype=torch.float64)}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_takes_effect(change):
    policy = policy_for(activation="elu", actions=spaces.Box(-np.inf, np.inf, (3,)))
    before = on_kernels(policy, SEEN)[0]
    CHANGES[change](policy)
    assert_same(policy.predict(SEEN), policy.predict_in_torch(SEEN))
    assert not np.allclose(policy.predict(SEEN)[0], before)


def test_a_users_module_runs_in_every_call(monkeypatch):
    policy = policy_for()
    actor(policy).append(Scaled())
    before = policy.predict(SEEN)[0]
    monkeypatch.setattr(Scaled, "factor", 0.5)
    assert not np.allclose(policy.predict(SEEN)[0], before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))], ids=["copy", "pickle"])
def test_a_copy_has_its_own_weights_and_the_original_is_freed(clone):
    policy = policy_for()
    before, other = on_kernels(policy, SEEN), clone(policy)
    actor(policy)[0].weight.data.zero_()
    weights = weakref.ref(actor(policy)[0].weight)
    del policy
    assert_same(on_kernels(other, SEEN), before)
    assert weights() is None


def test_threads_and_later_calls_leave_an_answer_alone():
    policy, seen = policy_for(net_arch=[128, 128], frame_stack=2), [batch_space(BOX, 40).sample() for _ in range(4)]
    expected = [on_kernels(policy, batch) for batch in seen]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda batch: [policy.predict(batch) for _ in range(100)], seen))
    for own, wanted in zip(answers, expected, strict=True):
        assert all(np.array_equal(actions, wanted[0]) for actions, _ in own)
        assert_same(own[0], wanted)


def test_weights_that_move_before_each_call_are_not_compiled_each_time(monkeypatch):
    policy, compiled, build = policy_for(), [], compiled_policy.CompiledPolicy
    monkeypatch.setattr(compiled_policy, "CompiledPolicy", lambda *given: compiled.append(1) or build(*given))
    for _ in range(40):
        vector_to_parameters(torch.randn(32), actor(policy)[0].parameters())
        assert_same(policy.predict(SEEN), policy.predict_in_torch(SEEN))
    assert len(compiled) < 10


def test_with_a_cold_cache_pytorch_answers_until_another_process_has_compiled(monkeypatch):
    on_kernels(policy_for(), SEEN)
    assert predicting.are_kernels_at_hand()
    policy, events = policy_for(), []
    monkeypatch.setattr(compiled_policy, "_PAUSE", 2)
    monkeypatch.setattr(predicting, "is_interpreter_at_hand", lambda: "compiling" in events)
    monkeypatch.setattr(predicting, "start_compiling", lambda: events.append("compiling"))
    monkeypatch.setattr(type(policy), "predict_in_torch", lambda *_: events.append("torch"))
    for _ in range(20):
        policy.predict(SEEN)
    assert events == [*["torch"] * 3, "compiling", *["torch"] * 3]
