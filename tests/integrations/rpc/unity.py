"""A stand-in for the Unity tile game that departs from the protocol as the game does. It also runs as a program.

An agent touches the food after `FOOD_AT` moves forward, and falls when it moves back. The picture's top row is
white, its left column has the forward moves in red, and the rest of it is dark.
"""

import argparse
import subprocess
import threading
from dataclasses import dataclass, field

import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from dm_env_rpc.v1 import tensor_utils

from tests.integrations.rpc.servers import listening, spec, unpack
from tests.systems import SLEEPER

FOOD_AT = 3
SPECS = {
    "actions": {1: spec("paddle", np.int8, (1,)), 2: spec("jump", np.int8, (1,))},
    "observations": {
        1: spec("RGBA_INTERLEAVED", np.uint8, (4, 84, 84)),
        2: spec("reward", np.float32),
        3: spec("done", np.int8),
    },
}
TYPES = {"seed": np.int32, "agent_pos_space": np.int32, "object_pos_space": np.int32, "max_steps": np.int64}


def picture(forward):
    image = np.zeros((84, 84, 4), np.uint8)
    image[..., 3], image[:, 0, 0], image[0] = 255, forward, 255
    return image


@dataclass
class World:
    tiles: object
    join: dict = field(default_factory=dict)
    forward: int = 0
    counter: int = 0  # only a timeout clears it
    done: bool = False
    actions: list = field(default_factory=list)


def error(message):
    return pb.EnvironmentResponse(error={"code": 3, "message": message})


class Unity:
    def __init__(self):
        self.worlds, self._lock = {}, threading.Lock()

    def Process(self, requests, context):  # noqa: N802
        latest = joined = None
        for request in requests:
            kind, reply = request.WhichOneof("payload"), {}
            body = getattr(request, kind)
            settings = unpack(getattr(body, "settings", {}))
            known = {"seed"} if kind in ("create_world", "reset_world") else set(TYPES) - {"seed"}
            if any(name not in known or value.dtype != TYPES[name] for name, value in settings.items()):
                yield from [error("Unsupported setting")] * 3
                continue
            if kind in ("reset_world", "destroy_world") and body.world_name != latest:
                yield error("Not this stream's world")
                continue
            if kind in ("leave_world", "step", "reset") and not joined:
                yield error("Not joined")
                continue
            if kind == "create_world":
                with self._lock:
                    latest = reply["world_name"] = f"World_{len(self.worlds)}"
                    self.worlds[latest] = World(settings.get("seed"))
            elif kind == "join_world":
                if joined or not {"agent_pos_space", "object_pos_space"} <= set(settings):
                    yield from [error("No room")] * 2
                    continue
                joined, reply = self.worlds[body.world_name], {"specs": SPECS}
                joined.join = settings
            elif kind == "reset":
                joined.done, reply = True, {"specs": SPECS}
            elif kind == "reset_world":
                joined, self.worlds[latest] = None, World(settings.get("seed"))
            elif kind == "leave_world":
                joined = None
            elif kind == "destroy_world":
                del self.worlds[latest]
            else:
                reply = {"state": pb.RUNNING, "observations": step(joined, unpack(body.actions))}
            yield pb.EnvironmentResponse(**{kind: reply})


def step(world, actions):
    reward = 0
    if world.done or not actions:
        world.forward, world.done = 0, False
    elif world.counter > world.join.get("max_steps", 10):
        world.counter, world.done = 0, True
    else:
        move = actions[1][0]
        world.actions.append([move, actions[2][0]])
        world.counter, world.forward = world.counter + 1, world.forward + (move == 0)
        reward = world.forward == FOOD_AT
        world.done = reward or move == 1
    values = {1: picture(world.forward)[::-1].reshape(4, 84, 84)}
    if all(action.dtype == np.int8 for action in actions.values()):
        values |= {2: np.float32(reward), 3: np.int8(world.done)}
    return {uid: tensor_utils.pack_tensor(value) for uid, value in values.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--Port", type=int)
    parser.add_argument("--Tag")
    options, rest = parser.parse_known_args()
    print("Started with", *rest, flush=True)
    subprocess.Popen([*SLEEPER, options.Tag])  # as Unity starts one
    with listening(Unity(), options.Port):
        threading.Event().wait(100)
