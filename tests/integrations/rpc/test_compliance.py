"""dm_env_rpc's own five suites, against a served env with nested spaces and against the served tile world."""

from functools import partial

import numpy as np
import pytest
from dm_env_rpc.v1 import compliance, tensor_utils
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from gymnasium import spaces

from tests.integrations.rpc.test_server import Echo

NESTED = spaces.Dict(
    gear=spaces.Discrete(3, start=1),
    keys=spaces.MultiBinary(2),
    pair=spaces.Tuple([spaces.Box(-1, 1, (2, 3)), spaces.MultiDiscrete([2, 5])]),
    uneven=spaces.Box(np.float64([0, -2]), np.float64([1, np.inf]), dtype=np.float64),
    short=spaces.Box(0, 9, (2,), np.int16),
)
INVALID = {"unknown": tensor_utils.pack_tensor(1), "seed": tensor_utils.pack_tensor("text")}


class Served:
    env = partial(Echo, NESTED)
    connection = world_name = specs = None

    @pytest.fixture(autouse=True)
    def _start(self, serve, connect):
        self.connection = connect(serve(type(self).env))
        self.world_name = self.connection.send(pb.CreateWorldRequest()).world_name


class TestCreateDestroyWorld(Served, compliance.CreateDestroyWorld):
    required_world_settings, invalid_world_settings, has_multiple_world_support = {}, INVALID, True


class TestJoinLeaveWorld(Served, compliance.JoinLeaveWorld):
    invalid_join_settings = INVALID


class TestReset(Served, compliance.Reset):
    def join_world(self):
        return self.connection.send(pb.JoinWorldRequest(world_name=self.world_name)).specs


class TestResetWorld(Served, compliance.ResetWorld):
    pass


class TestStep(Served, compliance.Step):
    def setUp(self):
        super().setUp()
        self.specs = self.connection.send(pb.JoinWorldRequest(world_name=self.world_name)).specs


class Tiles:
    env = "corral/Tiles-v0"


class TestTilesCreateDestroyWorld(Tiles, TestCreateDestroyWorld):
    pass


class TestTilesJoinLeaveWorld(Tiles, TestJoinLeaveWorld):
    pass


class TestTilesReset(Tiles, TestReset):
    pass


class TestTilesResetWorld(Tiles, TestResetWorld):
    pass


class TestTilesStep(Tiles, TestStep):
    pass
