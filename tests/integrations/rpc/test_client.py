import itertools
import signal
import threading
import time

import numpy as np
import pytest
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1 import tensor_utils
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import corral
from corral.core.errors import InputError, SimulatorError
from corral.integrations.dm_env_rpc.client.tensors import read_tensor, write_tensor
from tests.integrations.rpc.conftest import eventually
from tests.integrations.rpc.servers import Scripted, free_port, listening, spec, unpack
from tests.tasks import fill, trainer_for

GOES_ON = pb.RUNNING, 1


@pytest.fixture
def join(resources):
    def open_envs(servicer, n_envs=1, **kwargs):
        name = resources.enter_context(listening(servicer))
        return resources.enter_context(corral.make(name, n_envs, env_kwargs=kwargs))

    return open_envs


def play(envs, steps):
    envs.reset()
    return [envs.step(envs.action_space.sample()) for _ in range(steps)]


@given(
    st.sampled_from(["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64"]).flatmap(
        lambda dtype: arrays.arrays(dtype, arrays.array_shapes(min_dims=0, max_dims=3, max_side=12))
    )
)
def test_tensors_equal_the_packages_own(array):
    ours = pb.Tensor()
    write_tensor(ours, array)
    np.testing.assert_array_equal(tensor_utils.unpack_tensor(ours), array, strict=True)
    np.testing.assert_array_equal(read_tensor(tensor_utils.pack_tensor(array), array.shape), array, strict=True)


@pytest.mark.parametrize(
    ("last", "has_discount", "terminated"),
    [
        ((pb.TERMINATED, 0), True, True),
        ((pb.TERMINATED, 1), True, False),
        ((pb.INTERRUPTED, 1), True, False),
        ((pb.TERMINATED, 1), False, True),
        ((pb.INTERRUPTED, 0), False, False),
    ],
)
def test_the_last_discount_tells_termination_from_truncation(join, last, has_discount, terminated):
    envs = join(Scripted([GOES_ON, last], has_discount), observations="count")
    middle, end, again = play(envs, 3)
    assert not middle[2] | middle[3]
    assert (end[2][0], end[3][0]) == (terminated, not terminated)
    assert [end[4]["final_obs"][0], end[0][0], again[0][0]] == [2, 0, 1]


def test_a_discount_of_0_ends_the_learners_episode_but_not_the_servers(join):
    envs = join(Scripted([(pb.RUNNING, 0), GOES_ON, (pb.TERMINATED, 0)]), observations="count")
    steps = play(envs, 3)
    assert [(step[0][0, 0], step[2][0]) for step in steps] == [(1, True), (2, False), (0, True)]
    assert [episode.length for episode in envs.pop_episodes()] == [3]


def test_a_server_without_a_reward_is_refused_until_one_is_named(join):
    server = Scripted()
    server.observations[7].name = "score"
    with pytest.raises(InputError, match=r"no observation named reward.*score"):
        join(server)
    assert "score" not in join(server, reward="score").single_observation_space.spaces
    assert "gives no rewards" in "".join(join(server, reward=None).plan)


def test_spaces_come_from_the_specs_and_actions_keep_their_types(join):
    envs = join(server := Scripted())
    camera = spaces.Dict(rgb=spaces.Box(0, 255, (8, 6, 3), np.uint8))
    assert envs.single_observation_space == spaces.Dict(camera=camera, count=spaces.Box(-np.inf, np.inf, (1,)))
    move = spaces.Dict(gear=spaces.Discrete(4, start=-1), steer=spaces.Box(-1, 1, (2,)))
    assert envs.single_action_space == spaces.Dict(move=move)
    assert "mission" in "".join(envs.plan)
    envs.reset()
    envs.step({"move": {"gear": [-1], "steer": [[0.5, -1]]}})
    sent = unpack(server.sent("step")[-1].actions)
    np.testing.assert_array_equal(sent[4], np.int32(-1), strict=True)
    np.testing.assert_array_equal(sent[9], np.float32([0.5, -1]), strict=True)
    assert envs.render()[0].tolist() == np.ones((8, 6, 3)).tolist()


def test_only_chosen_observations_travel(join):
    play(join(server := Scripted(), observations=["count"]), 1)
    assert list(server.sent("step")[-1].requested_observations) == [3, 7, 8]


def test_an_unbounded_whole_number_action_needs_bounds(join):
    server = Scripted()
    server.actions = {1: spec("key", np.int8)}
    with pytest.raises(InputError, match=r"actions=\{key: \[0, 6\]\}"):
        join(server)
    assert join(server, actions={"key": [0, 6]}).single_action_space == spaces.Discrete(7)


def test_a_repeated_action_sums_rewards_and_stops_at_the_end(join):
    envs = join(Scripted([GOES_ON, GOES_ON, (pb.TERMINATED, 0)]), action_repeat=2)
    assert [(step[1][0], step[2][0]) for step in play(envs, 3)] == [(1 + 2, False), (3, True), (1 + 2, False)]


def test_a_time_limit_truncates_and_resets_the_server(join):
    steps = play(join(Scripted([GOES_ON] * 9), max_episode_steps=2, observations="count"), 3)
    assert [(step[0][0, 0], step[3][0]) for step in steps] == [(1, False), (0, True), (1, False)]


def test_settings_come_from_a_file_and_from_arguments(join, tmp_path):
    text = "\ufeffCreate:\r\n  map: {value: [[1, 2]], dtype: int32}\r\n  sky: {hue: red}\r\n\r\njoin:\r\n  team: 1\r\n"
    (tmp_path / "game.yaml").write_text(text, newline="")
    server, cells = Scripted(), np.arange(3, dtype=np.uint8)
    options = {"join": {"team": 2, "cells": cells}, "reset": {"wind": 0.5}, "seed_setting": "rng"}
    envs = join(server, settings=tmp_path / "game.yaml", **options)
    envs.reset(seed=7)
    envs.close()
    create, joined, reset = (unpack(server.sent(kind)[0].settings) for kind in ("create_world", "join_world", "reset"))
    np.testing.assert_array_equal(create.pop("map"), np.int32([[1, 2]]), strict=True)
    np.testing.assert_array_equal(joined.pop("cells"), cells, strict=True)
    assert (create, joined, reset) == ({"sky.hue": "red"}, {"team": 2}, {"wind": 0.5, "rng": 7})
    assert [request.WhichOneof("payload") for request in server.requests[-2:]] == ["leave_world", "destroy_world"]


def test_a_nested_setting_replaces_only_itself_in_the_file(join, tmp_path):
    (tmp_path / "game.yaml").write_text("create:\n  sky: {hue: red, clouds: 3}\n")
    join(server := Scripted(), settings=tmp_path / "game.yaml", create={"sky": {"hue": "blue"}})
    assert unpack(server.sent("create_world")[0].settings) == {"sky.hue": "blue", "sky.clouds": 3}


def test_a_named_world_is_neither_made_nor_destroyed(join):
    join(server := Scripted(), world="theirs").close()
    assert [request.WhichOneof("payload") for request in server.requests] == ["join_world", "leave_world"]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"observations": "cuont"}, "Did you mean 'count'"),
        ({"observations": "mission"}, "not an array of numbers"),
        ({"action_repaet": 2}, "Did you mean 'action_repeat'"),
        ({"create": {"map": [[1], [1, 2]]}}, "create setting 'map'"),
        ({"join": {"n": {"value": 300, "dtype": "int8"}}}, "int8 cannot hold"),
        ({"time_scale": 2}, "with exec:"),
        ({"tls_name": "game"}, "need channel=tls"),
        ({"settings": "absent.yaml"}, "Cannot read absent.yaml"),
        ({"settings": "~no-such-user/game.yaml"}, "Cannot read ~no-such-user"),
        ({"world": "theirs", "create": {"map": 1}}, "create settings would go unsent"),
        ({"actions": {"move.steer": [None, 1]}}, "each must be a number"),
        ({"actions": [["move.gear", 0, 2]]}, "should be a list of names"),
    ],
)
def test_a_mistake_is_named(join, kwargs, message):
    with pytest.raises(InputError, match=message):
        join(Scripted(), **kwargs)


@pytest.mark.parametrize("name", ["rpc://localhost", "rpc://localhost:99999", "rpc://:30051"])
def test_an_address_needs_a_host_and_a_port(name):
    with pytest.raises(InputError, match="a host and a port"):
        corral.make(name)


@pytest.mark.parametrize(("kind", "phase"), [("create_world", "CreateWorld"), ("step", "Step")])
def test_a_stall_is_an_error_with_the_address_and_the_phase(join, kind, phase):
    release, start = threading.Event(), time.monotonic()
    with pytest.raises(SimulatorError, match=rf"127\.0\.0\.1:\d+ did not answer {phase} within 1 s"):
        join(Scripted(before=lambda asked: asked == kind and release.wait(30)), timeout=1).reset()
    release.set()
    assert time.monotonic() - start < 3


def test_a_late_server_is_awaited_and_an_absent_one_is_named(resources):
    port = free_port()
    with pytest.raises(SimulatorError, match=rf"127\.0\.0\.1:{port} took no connection within 0.2 s"):
        corral.make(f"rpc://127.0.0.1:{port}", env_kwargs={"connect_timeout": 0.2})
    threading.Timer(2, resources.enter_context, [listening(Scripted(), port)]).start()
    with corral.make(f"rpc://127.0.0.1:{port}") as envs:
        assert envs.reset()[0]["count"] == 0


def test_envs_step_at_once_and_no_spare_world_is_made(join):
    everyone = threading.Barrier(3)
    server = Scripted(before=lambda kind: kind == "step" and everyone.wait(20))
    assert play(join(server, 3), 1)[0][1].tolist() == [1, 1, 1]
    assert len(server.sent("create_world")) == 3


def test_training_goes_on_in_one_world_while_another_stalls(resources):
    steps, overtaken, waits = itertools.count(1), threading.Event(), []

    def stall_the_first_action(kind):
        number = next(steps) if kind == "step" else 0
        if number == 3:  # the first two are the resets
            waits.append(overtaken.wait(30))
        elif number == 11:
            overtaken.set()

    name = resources.enter_context(listening(Scripted(before=stall_the_first_action)))
    with trainer_for(name, n_envs=2, env_kwargs={"observations": "count"}, normalize=False) as trainer:
        assert fill(trainer).rewards.T.tolist() == [[1, 2] * 8] * 2
    assert waits == [True]


def test_evaluation_and_clips_borrow_the_one_servers_envs(resources, tmp_path):
    name = resources.enter_context(listening(server := Scripted()))
    options = {"n_steps": 8, "batch_size": 8, "video_every": 8, "video_length": 3, "kernels": False}
    with corral.Trainer(name, env_kwargs={"observations": "count"}, out=tmp_path / "run", **options) as trainer:
        trainer.learn(16)
        assert list(trainer.evaluate(episodes=3).returns) == [3, 3, 3]
    assert len(server.sent("create_world")) == 1
    assert list((tmp_path / "run" / "videos").glob("*.mp4"))


def test_a_stalled_env_is_named_under_step_timeout(resources):
    release = threading.Event()
    name = resources.enter_context(listening(Scripted(before=lambda kind: kind == "step" and release.wait(30))))
    with corral.make(name, step_timeout=1) as envs, pytest.raises(SimulatorError, match=f"{name}.*reset.. within 1 s"):
        envs.reset()
    release.set()


@pytest.mark.parametrize("n_envs", [1, 2])
def test_ctrl_c_in_a_stalled_step_leaves_envs_that_close_at_once(join, resources, n_envs):
    resources.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    release, main, first = threading.Event(), threading.get_ident(), threading.Lock()

    def interrupt(kind):
        if kind == "step":
            if first.acquire(blocking=False):
                signal.pthread_kill(main, signal.SIGINT)
            release.wait(30)

    envs, start = join(Scripted(before=interrupt), n_envs), time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        envs.reset()
    envs.close()
    assert time.monotonic() - start < 10
    release.set()


def test_an_env_that_opens_after_ctrl_c_is_closed(join, resources):
    resources.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    release, main = threading.Event(), threading.get_ident()

    def interrupt(kind):
        if kind == "create_world" and len(server.sent(kind)) == 2:
            signal.pthread_kill(main, signal.SIGINT)
            release.wait(30)

    server = Scripted(before=interrupt)
    with pytest.raises(KeyboardInterrupt):
        join(server, 2)
    release.set()
    assert eventually(lambda: len(server.sent("destroy_world")) == 2)
