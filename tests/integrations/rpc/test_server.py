import contextlib
import re
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial

import gymnasium
import hypothesis
import numpy as np
import pytest
from dm_env_rpc.v1 import dm_env_adaptor, tensor_utils
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1.error import DmEnvRpcError
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.core.errors import InputError, SimulatorError
from corral.core.space_json import space_to_json
from corral.integrations.dm_env_rpc.server import server as rpc_server
from corral.integrations.dm_env_rpc.server.server import Server
from tests.adapters.dm_envs import Fork, learner_return
from tests.envs import Counter, RandomWalk
from tests.integrations.rpc.conftest import eventually
from tests.strategies import nested_spaces
from tests.tasks import trainer_for


class Echo(gymnasium.Env):
    """Observes its action, or `first`."""

    def __init__(self, space, first=None):
        self.observation_space = self.action_space = space
        self.first = space.sample() if first is None else first

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        return action, 0.0, False, False, {}


def enter(stream, **settings):
    return dm_env_adaptor.create_and_join_world(stream, create_world_settings=settings, join_world_settings={})


def batch_of(mode, num_envs):
    return gymnasium.vector.SyncVectorEnv([Counter] * num_envs, autoreset_mode=mode)


def unmasked(num_envs):
    env = batch_of("NextStep", num_envs)
    env.metadata = {**env.metadata, "masked_reset": False}
    return env


def test_a_served_env_plays_as_the_local_one_does(serve):
    with (
        corral.make(serve(RandomWalk), 2, seed=3) as remote,
        corral.make(RandomWalk, 2, seed=3) as local,
    ):
        np.testing.assert_array_equal(remote.reset()[0], local.reset()[0], strict=True)
        for _ in range(60):
            actions = local.action_space.sample()
            np.testing.assert_equal(remote.step(actions)[:4], local.step(actions)[:4])
        assert len(remote.pop_episodes()) == len(local.pop_episodes()) > 2


@pytest.mark.parametrize(
    ("env", "discount"),
    [(Counter, 1), (partial(Counter, terminate=True), 0), (partial(batch_of, "SameStep"), 1), (unmasked, 1)],
)
def test_the_stock_adaptor_drives_it(serve, connect, env, discount):
    adaptor, _ = enter(connect(serve(env)))
    assert adaptor.action_spec()["action"].num_values == 2
    steps = [adaptor.reset(), *(adaptor.step({"action": 1}) for _ in range(7))]
    assert [step.observation["observation"][0] for step in steps] == [0, 1, 2, 3] * 2
    assert [step.last() for step in steps] == [False, False, False, True] * 2
    assert [(step.reward, step.discount) for step in steps[2:4]] == [(1, 1), (1, discount)]


def test_nested_spaces_cross_the_wire(serve):
    inner = spaces.Dict(keys=spaces.MultiBinary(3), wide=spaces.Box(-1, 1, (9, 9), np.float64))
    space = spaces.Dict(gear=spaces.Discrete(3, start=-1), reward=spaces.Box(np.float32([0, -np.inf]), 1), inner=inner)
    with corral.make(serve(partial(Echo, space)), seed=0) as envs:
        assert envs.single_action_space == space
        assert envs.single_observation_space == space
        envs.reset()
        action = envs.action_space.sample()
        np.testing.assert_equal(envs.step(action)[0], action)


def keyed(inner):
    keys = st.lists(st.sampled_from(["move", "fire", "a b", "x.y", "reward", "é", "", 7]), min_size=1, unique=True)
    return st.builds(lambda names, parts: spaces.Dict(list(zip(names, parts, strict=False))), keys, inner)


unusual_leaves = st.sampled_from(
    [
        *(spaces.Box(0, 1, (2,), dtype) for dtype in (bool, np.float16, np.int16, np.uint8, np.uint64)),
        spaces.Box(0, 10**6, (), np.int64),
        spaces.Box(0, 1, (0,)),
        spaces.Discrete(5000, start=3),
        spaces.MultiBinary([3]),
        spaces.MultiDiscrete([2, 3], np.int8),
    ]
)
parts = st.lists(nested_spaces | unusual_leaves, min_size=1, max_size=12)


@hypothesis.settings(max_examples=15)
@given(nested_spaces | keyed(parts) | parts.map(spaces.Tuple))
def test_a_served_space_arrives_as_it_was(space):
    with (
        contextlib.closing(Server(partial(Echo, space))) as server,
        corral.make(f"rpc://{server.address}", seed=0) as envs,
    ):
        for arrived in (envs.single_observation_space, envs.single_action_space):
            assert arrived == space
            assert space_to_json(arrived) == space_to_json(space)  # with the order of keys
        envs.reset()
        action = envs.action_space.sample()
        np.testing.assert_equal(envs.step(action)[0], action)


class Shooter(gymnasium.Env):
    """Allows one random choice for each part of its action, and pays for those alone."""

    action_space = spaces.Dict([("move", spaces.Discrete(3)), ("fire", spaces.Discrete(2))])
    observation_space = spaces.Dict(reward=spaces.Discrete(1))  # a name that the protocol has taken

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed = {"move": self.np_random.integers(3), "fire": self.np_random.integers(2)}
        return {"reward": 0}, {}

    def action_masks(self):
        return [np.arange(part.n) == self.allowed[key] for key, part in self.action_space.items()]

    def step(self, action):
        return {"reward": 0}, float(action == self.allowed), True, False, {}


@pytest.mark.parametrize("chosen", [{}, {"actions": "fire, move"}])
def test_a_served_mask_holds(serve, chosen):
    with trainer_for(serve(Shooter, action_mask="env"), n_envs=1, n_steps=32, env_kwargs=chosen) as trainer:
        assert trainer.evaluate(episodes=20, deterministic=False).returns == [1] * 20


def test_tensor_names_stay_plain_and_a_client_may_go_by_them_alone(serve, connect):
    name = serve(Shooter)
    adaptor, _ = enter(connect(name))
    assert (set(adaptor.action_spec()), set(adaptor.observation_spec())) == ({"move", "fire"}, {"observation"})
    with corral.make(name, env_kwargs={"profile": "none"}) as envs:
        assert list(envs.single_action_space) == ["fire", "move"]


@pytest.mark.parametrize(("kwargs", "unseen"), [({}, False), ({"unseen_levels": True}, True)])
def test_procgen_is_served_with_its_training_levels(kwargs, unseen):
    pytest.importorskip("envpool")
    server = Server("envpool:CoinrunEasy-v0", env_kwargs={"num_levels": 5, **kwargs})
    with contextlib.closing(server), contextlib.closing(server._open_world()) as world:
        levels = {world.envs.reset()[1]["level_seed"][0] for _ in range(40)}
    assert min(levels) >= 5 if unseen else levels == set(range(5))


def test_a_served_dm_env_keeps_its_discounts(serve, connect):
    name = serve(partial(Fork, 0.25))
    adaptor, _ = enter(connect(name))
    adaptor.reset()
    assert [adaptor.step({"action": 1}).discount for _ in range(2)] == [0.25, 0]
    with corral.make(name, seed=0) as envs:
        assert learner_return(envs, 400) == pytest.approx(2.5, abs=0.8)


def test_a_full_hd_frame_arrives_whole(serve):
    frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)

    def build():
        env = Echo(spaces.Box(0, 255, frame.shape, np.uint8), frame)
        env.action_space = spaces.Discrete(2)
        return env

    with corral.make(serve(build)) as envs:
        assert np.array_equal(envs.reset()[0][0], frame)


def test_pictures_are_offered_on_request(serve):
    with corral.make(serve(Counter, render=True), render_mode="rgb_array") as envs:
        envs.reset()
        envs.step([0])
        assert envs.single_observation_space.shape == (1,)
        assert np.array_equal(envs.render()[0], np.ones((16, 16, 3)))
    with pytest.raises(InputError, match="cannot render"):
        serve(RandomWalk, render=True)


def test_a_last_step_never_shows_the_next_episodes_picture(serve, connect):
    adaptor, _ = enter(connect(serve(Counter, render=True)))
    steps = [adaptor.reset(), *(adaptor.step({}) for _ in range(5))]
    assert [step.observation["render"].max() for step in steps] == [0, 1, 2, 2, 0, 1]


def test_a_dropped_client_frees_its_world_and_the_limit_holds(serve, connect):
    closed = []

    class Watched(Counter):
        def close(self):
            closed.append(self)

    name = serve(Watched, max_worlds=1)
    closed.clear()
    maker, guest = connect(name), connect(name)
    world = maker.send(pb.CreateWorldRequest()).world_name
    guest.send(pb.JoinWorldRequest(world_name=world))
    for request in (pb.JoinWorldRequest(world_name=world), pb.DestroyWorldRequest(world_name=world)):
        with pytest.raises(DmEnvRpcError, match="An agent is joined"):
            maker.send(request)
    maker.close()
    with pytest.raises(SimulatorError, match="refused CreateWorld: The server is at its limit of 1 world"):
        corral.make(name)
    assert guest.send(pb.StepRequest()).state == pb.RUNNING
    assert not closed
    guest.close()
    assert eventually(lambda: len(closed) == 1)
    corral.make(name).close()
    assert len(closed) == 2


def test_a_client_that_goes_during_a_step_frees_its_world(serve):
    release, closed = threading.Event(), threading.Event()

    class Slow(Counter):
        def step(self, action):
            release.wait(30)
            return super().step(action)

        def close(self):
            closed.set()

    with corral.make(serve(Slow), env_kwargs={"timeout": 0.5}) as envs:
        closed.clear()
        envs.reset()
        with pytest.raises(SimulatorError, match="did not answer Step"):
            envs.step([0])
    release.set()
    assert closed.wait(5)


def test_resetting_a_world_waits_until_its_agent_has_heard(serve, connect):
    name = serve(Counter)
    adaptor, world = enter(connect(name))
    adaptor.reset()
    resetter = threading.Thread(target=connect(name).send, args=[pb.ResetWorldRequest(world_name=world)])
    resetter.start()
    resetter.join(0.5)
    assert resetter.is_alive()
    cut, first = adaptor.step({}), adaptor.step({})
    resetter.join(5)
    assert (cut.last(), cut.discount, first.first(), resetter.is_alive()) == (True, 1, True, False)


def test_no_setting_reaches_the_constructor_or_names_a_file(serve, connect, tmp_path):
    stream = connect(serve(Counter, max_worlds=1))
    for settings in ({"limit": 5}, {"env": "tests.envs:RandomWalk"}, {"seed": str(tmp_path)}, {"seed": -1}):
        with pytest.raises(DmEnvRpcError, match="setting"):
            enter(stream, **settings)
    assert enter(stream, seed=1)[0].reset().first()


def test_a_bad_action_changes_nothing(serve, connect):
    adaptor, _ = enter(stream := connect(serve(partial(Echo, spaces.Box(-1, 1, (2,))))))
    adaptor.reset()
    vast = tensor_utils.pack_tensor(np.float32(0))
    vast.shape[:] = [2**30, 2**30]
    for tensor in (vast, tensor_utils.pack_tensor(np.float32([0, np.nan])), pb.Tensor()):
        with pytest.raises(DmEnvRpcError, match="The action"):
            stream.send(pb.StepRequest(actions={1: tensor}))
    assert adaptor.step({"action": [0.5, 1]}).mid()


def test_a_large_request_ends_only_its_own_stream(serve):
    name = serve(Counter, max_message_bytes=1000)
    with corral.make(name) as other:
        with pytest.raises(SimulatorError, match="larger than max"):
            corral.make(name, env_kwargs={"create": {"seed": np.zeros(2000, np.uint8)}})
        assert other.reset()[0] == 0


def test_an_envs_error_reaches_the_client_and_its_traceback_the_log(serve, connect, caplog):
    class Faulty(Counter):
        def step(self, action):
            raise ValueError("no fuel")

    adaptor, _ = enter(connect(serve(Faulty)))
    adaptor.reset()
    with pytest.raises(DmEnvRpcError, match="no fuel") as caught:
        adaptor.step({})
    assert __file__ in caplog.text
    assert __file__ not in str(caught.value)
    assert adaptor.reset().first()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificates")
def test_channels_may_be_local_or_tls(serve, tmp_path, monkeypatch, caplog):
    from corral.integrations.dm_env_rpc.server.server import tls_credentials

    for who in ("game", "client"):
        command = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={who} -keyout {who}.key"
        subprocess.run(["openssl", *command.split(), "-out", f"{who}.pem"], cwd=tmp_path, check=True)
    game, game_key, client, client_key = (
        tmp_path / name for name in ("game.pem", "game.key", "client.pem", "client.key")
    )
    corral.make(serve(Counter), env_kwargs={"channel": "local"}).close()
    name = serve(Counter, credentials=tls_credentials(game, game_key, client))
    anonymous = {"channel": "tls", "tls_ca": game, "tls_name": "game"}
    known = anonymous | {"tls_cert": client, "tls_key": client_key}
    with corral.make(name, env_kwargs=known) as envs:
        assert envs.reset()[0] == 0
    for kwargs in ({}, anonymous, known | {"tls_ca": client}):
        with pytest.raises(SimulatorError, match="took no dm_env_rpc stream with channel="):
            corral.make(name, env_kwargs=kwargs)
    with pytest.raises(InputError, match="not the unencrypted private key"):
        tls_credentials(game, client_key, None)

    monkeypatch.setattr(rpc_server, "_check_address", lambda host, port: False)  # as if others could reach loopback
    for files, admits_anyone in [
        ((None,) * 3, True),
        ((game, game_key, None), True),
        ((game, game_key, client), False),
    ]:
        caplog.clear()
        serve(Counter, credentials=tls_credentials(*files))
        assert ("Anyone who can reach" in caplog.text) == admits_anyone


def test_the_command_listens_on_loopback_and_stops_cleanly(resources, run_corral):
    command = [sys.executable, "-m", "corral", "serve", "CartPole-v1", "--port", "0"]
    server = resources.enter_context(
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    )
    resources.callback(server.kill)
    name = re.search(r"rpc://127\.0\.0\.1:(\d+)", server.stdout.readline())
    second = run_corral("serve", "CartPole-v1", "--port", name[1])
    assert second.stderr == f"error: Cannot listen on 127.0.0.1:{name[1]}: Address already in use.\n"
    with corral.make(name[0]) as envs:
        envs.reset()
        server.send_signal(signal.SIGTERM)
        assert (server.wait(10), server.stderr.read()) == (0, "")
        with pytest.raises(SimulatorError, match="was lost during Step"):
            envs.step([0])
