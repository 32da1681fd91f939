"""What to tell a user whose simulator has hung or crashed."""

from corral.core.processes.system import quote
from corral.envs.resolve import is_instance
from corral.runs.config import Config
from corral.runs.storage.records import Records


def way_on(config: Config, records: Records | None) -> str:
    """What is saved, and how to go on with simulators that are replaced when they fail."""
    wanted = {"backend": "process", "step_timeout": config.step_timeout or 60, "max_restarts": config.max_restarts or 3}
    settings = [f"{name}={value}" for name, value in wanted.items() if getattr(config, name) != value]
    if is_instance(config.env):  # a live env cannot go to a worker
        settings = []
    if records is None:
        return f"With {', '.join(settings)}, a simulator that fails is replaced." if settings else ""
    flags = "".join(f" --set {setting}" for setting in settings)
    command = f"corral resume {quote(str(records.folder.path))}{flags}{records.credential_flags}"
    return f"The run is saved at {records.saved_steps:,} steps. To go on: {command}"
