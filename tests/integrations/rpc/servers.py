"""Servers that are not Corral's, written with dm_env_rpc's own helpers."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1 import dm_env_rpc_pb2_grpc, tensor_spec_utils, tensor_utils


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def listening(servicer, port=0):
    server = grpc.server(ThreadPoolExecutor(8), options=[("grpc.max_send_message_length", -1)])
    dm_env_rpc_pb2_grpc.add_EnvironmentServicer_to_server(servicer, server)
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    try:
        yield f"rpc://127.0.0.1:{port}"
    finally:
        server.stop(None)


def spec(name, dtype, shape=(), low=None, high=None):
    result = pb.TensorSpec(name=name, shape=shape, dtype=tensor_utils.np_type_to_data_type(dtype))
    if low is not None:
        tensor_spec_utils.set_bounds(result, low, high)
    return result


def unpack(tensors):
    return {key: tensor_utils.unpack_tensor(tensor) for key, tensor in tensors.items()}


class Scripted:
    """Every episode plays `steps`: the state and the discount of each. It keeps all requests."""

    def __init__(self, steps=((pb.RUNNING, 1), (pb.TERMINATED, 0)), discount=True, before=lambda kind: None):
        self.steps, self.before, self.requests = steps, before, []
        self.actions = {4: spec("move.gear", np.int32, (), -1, 2), 9: spec("move.steer", np.float32, (2,), -1.0, 1.0)}
        self.observations = {
            3: spec("count", np.float32, (1,)),
            5: spec("camera.rgb", np.uint8, (8, 6, 3)),
            6: spec("mission", np.str_),
            7: spec("reward", np.float32),
        } | ({8: spec("discount", np.float64)} if discount else {})

    def sent(self, kind):
        return [getattr(request, kind) for request in self.requests if request.HasField(kind)]

    def Process(self, requests, context):  # noqa: N802
        count = None
        for request in requests:
            self.requests.append(request)
            kind, reply = request.WhichOneof("payload"), {}
            self.before(kind)
            if kind == "create_world":
                reply = {"world_name": "only"}
            elif kind in ("join_world", "reset"):
                count, reply = None, {"specs": {"actions": self.actions, "observations": self.observations}}
            elif kind == "step":
                count = 0 if count is None else count + 1
                state, discount = self.steps[count - 1] if count else (pb.RUNNING, 1)
                values = {3: np.float32([count]), 5: np.full((8, 6, 3), count, np.uint8), 7: np.float32(count)}
                values[8] = float(discount)
                wanted = {uid: tensor_utils.pack_tensor(values[uid]) for uid in request.step.requested_observations}
                count, reply = count if state == pb.RUNNING else None, {"state": state, "observations": wanted}
            yield pb.EnvironmentResponse(**{kind: reply})
