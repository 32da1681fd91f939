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
    from corral.data.experience import Experience
    from corral.envs.engine.buffers import Episode
    from corral.envs.engine.envs import Envs
    from corral.envs.make import make
    from corral.integrations.minari.recording import record
    from corral.integrations.onnx_export import export_onnx
    from corral.integrations.ray.rllib import to_rllib
    from corral.integrations.sb3.importing import import_sb3
    from corral.integrations.sb3.to_vec_env import to_sb3
    from corral.nn.policy import Policy
    from corral.reporting.diagnosis.verdict import Verdict
    from corral.runs.callbacks import Callback
    from corral.runs.evaluation import Evaluation, evaluate
    from corral.runs.storage.loading import load
    from corral.sims.racer.parallel_race import RaceEnv as RaceEnv  # not in __all__, since it needs PettingZoo
    from corral.training.config_files import read_config_file
    from corral.training.trainer import Trainer

__version__ = "0.2.0"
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
    "Verdict",
    "curricula",
    "evaluate",
    "export_onnx",
    "import_sb3",
    "load",
    "make",
    "read_config_file",
    "record",
    "to_rllib",
    "to_sb3",
]

_HOMES = {
    "Callback": "corral.runs.callbacks",
    "Envs": "corral.envs.engine.envs",
    "Episode": "corral.envs.engine.buffers",
    "Evaluation": "corral.runs.evaluation",
    "Experience": "corral.data.experience",
    "Policy": "corral.nn.policy",
    "RaceEnv": "corral.sims.racer.parallel_race",
    "Trainer": "corral.training.trainer",
    "Verdict": "corral.reporting.diagnosis.verdict",
    "evaluate": "corral.runs.evaluation",
    "export_onnx": "corral.integrations.onnx_export",
    "import_sb3": "corral.integrations.sb3.importing",
    "load": "corral.runs.storage.loading",
    "make": "corral.envs.make",
    "read_config_file": "corral.training.config_files",
    "record": "corral.integrations.minari.recording",
    "to_rllib": "corral.integrations.ray.rllib",
    "to_sb3": "corral.integrations.sb3.to_vec_env",
}

for _name in ("Racer", "Tiles"):
    if f"corral/{_name}-v0" not in gymnasium.registry:
        gymnasium.register(
            f"corral/{_name}-v0",
            entry_point=f"corral.sims.{_name.lower()}.env:{_name}Env",
            vector_entry_point=f"corral.sims.{_name.lower()}.env:{_name}VectorEnv",
        )
if "corral/Race-v0" not in gymnasium.registry:
    gymnasium.register("corral/Race-v0", vector_entry_point="corral.sims.racer.race:RaceVectorEnv")


def __getattr__(name: str) -> Any:
    if name == "curricula":
        return import_module("corral.curricula")
    if name not in _HOMES:
        raise AttributeError(f"module 'corral' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
