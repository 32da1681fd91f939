"""The `info` of each step, from the envs to replay, for a `compute_reward` that reads it (`copy_info_dict`).

Infos are kept as JSON, so that they can cross processes and go into checkpoints with no pickle.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.core.spaces import Array
from corral.data.rollout import Rollout
from corral.envs.engine.block import Info
from corral.envs.engine.envs import Envs
from corral.envs.engine.infos import row_of
from corral.nn.policy import Policy

EMPTY = b"{}"
_ARRAY = "<array>"


class RolloutWithInfos(Rollout):
    def __init__(self, policy: Policy, steps: int, envs: int, sequence_length: int = 1) -> None:
        super().__init__(policy, steps, envs, sequence_length)
        self.infos = np.full((steps, envs), EMPTY, object)

    def step_envs(self, envs: Envs, step: int) -> None:
        """As `envs.step_in_place()`, but it keeps the infos. A step that ends an episode keeps its own."""
        batched = envs.engine.step(True) or {}
        for env in range(self.envs):
            info = row_of(batched, env, self.envs)
            if envs.buffers.terminated[env] or envs.buffers.truncated[env]:
                info = info.get("final_info") or info
            self.infos[step, env] = encode_info(info)


def encode_info(info: Mapping[str, Any]) -> bytes:
    """Numbers, text, arrays and containers of them survive. Any other object becomes None."""
    return json.dumps(info, default=_as_json, skipkeys=True, separators=(",", ":")).encode()


def decode_infos(encoded: Array) -> list[Info]:
    infos: list[Info] = json.loads(b"[" + b",".join(encoded) + b"]", object_hook=_from_json)
    return infos


def _as_json(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biufU":
        return None
    return {_ARRAY: value.tolist(), "dtype": value.dtype.str} if isinstance(value, np.ndarray) else value.item()


def _from_json(mapping: dict[str, Any]) -> Any:
    return np.array(mapping[_ARRAY], mapping["dtype"]) if _ARRAY in mapping else mapping


def join_infos(encoded: Array) -> Array:
    """One array of bytes, for a checkpoint. JSON holds no raw line breaks."""
    return np.frombuffer(b"\n".join(encoded), np.uint8)


def split_infos(joined: Array) -> Array:
    return np.array(joined.tobytes().split(b"\n"), object)
