"""Corral trains reinforcement-learning agents on the simulator that you already have.

docs/api.md lists what is promised. Names load on first use, so importing the package brings in neither PyTorch
nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

from corral.core.errors import (
    CorralError,
    ExportError,
    InputError,
    MissingExtraError,
    SimulatorError,
    StorageError,
    TrainingError,
)

if TYPE_CHECKING:
    from corral import curricula
    from corral.bridges.onnx_export import export_onnx
    from corral.bridges.rllib import to_rllib
    from corral.bridges.sb3_env import to_sb3
    from corral.bridges.sb3_import import import_sb3
    from corral.collect.experience import Experience
    from corral.policy.policy import Policy
    from corral.runs.callbacks import Callback
    from corral.runs.config_files.reading import read_config_file
    from corral.runs.evaluation import Evaluation, evaluate
    from corral.runs.storage.loading import load
    from corral.runs.trainer import Trainer
    from corral.sources.make import make
    from corral.vector.buffers import Episode
    from corral.vector.envs import Envs

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "CorralError",
    "Envs",
    "Episode",
    "Evaluation",
    "Experience",
    "ExportError",
    "InputError",
    "MissingExtraError",
    "Policy",
    "SimulatorError",
    "StorageError",
    "Trainer",
    "TrainingError",
    "curricula",
    "evaluate",
    "export_onnx",
    "import_sb3",
    "load",
    "make",
    "read_config_file",
    "to_rllib",
    "to_sb3",
]

_HOMES = {
    "Callback": "corral.runs.callbacks",
    "Envs": "corral.vector.envs",
    "Episode": "corral.vector.buffers",
    "Evaluation": "corral.runs.evaluation",
    "Experience": "corral.collect.experience",
    "Policy": "corral.policy.policy",
    "Trainer": "corral.runs.trainer",
    "evaluate": "corral.runs.evaluation",
    "export_onnx": "corral.bridges.onnx_export",
    "import_sb3": "corral.bridges.sb3_import",
    "load": "corral.runs.storage.loading",
    "make": "corral.sources.make",
    "read_config_file": "corral.runs.config_files.reading",
    "to_rllib": "corral.bridges.rllib",
    "to_sb3": "corral.bridges.sb3_env",
}

for _name in ("Racer", "Tiles"):
    if f"corral/{_name}-v0" not in gymnasium.registry:
        gymnasium.register(
            f"corral/{_name}-v0",
            entry_point=f"corral.sims.{_name.lower()}.env:{_name}Env",
            vector_entry_point=f"corral.sims.{_name.lower()}.env:{_name}VectorEnv",
        )


def __getattr__(name: str) -> Any:
    if name == "curricula":
        return import_module("corral.curricula")
    if name not in _HOMES:
        raise AttributeError(f"module 'corral' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
