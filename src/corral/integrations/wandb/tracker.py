"""What a run sends to Weights & Biases. The client has a process of its own, where it can do no harm."""

import atexit
import importlib.util
import math
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from corral.core.errors import InputError, import_extra, suggestion
from corral.core.files import write_atomically
from corral.core.notices import notice
from corral.integrations.wandb.client_process import ClientProcess
from corral.nn.policy import Policy
from corral.nn.tensor_files import read_tensors, write_tensors
from corral.runs.callbacks import Callback, TrainerView
from corral.runs.config import Config
from corral.runs.storage import stored_config
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.logs import STEPS, column_name
from corral.runs.storage.policy_file import VERSION, write_policy

ID_FILE = "wandb-id.txt"
_SECONDS_BETWEEN_HISTOGRAMS = 30
_BINS = 64
# A run folder stores these, so none may name a server, a key, a file or a program. `settings` could.
_ARGUMENTS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("entity", "name", "id", "group", "job_type", "notes", "mode"), (str, int, float)),
    "tags": (list, tuple),
    "config": dict,
}


def _checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    checked = {name: value for name, value in arguments.items() if value is not None}
    for name, value in checked.items():
        if name not in _ARGUMENTS:
            raise InputError(
                f"wandb_kwargs takes {', '.join(_ARGUMENTS)}, and not {name!r}."
                f"{suggestion(name, _ARGUMENTS)} Set anything else with W&B's environment variables."
            )
        if not isinstance(value, _ARGUMENTS[name]):
            wanted = {"tags": "a list", "config": "a mapping"}.get(name, "text")
            raise InputError(f"In wandb_kwargs, {name} must be {wanted}, not {value!r}.")
    if checked.get("mode", "online") not in ("online", "offline", "disabled"):
        raise InputError(f"In wandb_kwargs, mode must be online, offline or disabled, not {checked['mode']!r}.")
    return checked


class Tracker(Callback):
    def __init__(self, config: Config, folder: RunFolder | None) -> None:
        _checked(config.wandb_kwargs)
        if importlib.util.find_spec("wandb") is None:  # importing it takes a second
            import_extra("wandb", "wandb")
        self.folder, self.is_resumed = folder, folder is not None and folder.config.exists()
        self.client: ClientProcess | None = None
        self.has_started = False
        self.histograms_at = -math.inf

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """An error stops the logging, and never the run."""
        try:
            yield
        except Exception as error:
            if self.client:
                self.client.give_up(str(error))
            else:
                notice(f"Weights & Biases did not start, and the run is not affected: {error}")

    def on_start(self, trainer: TrainerView) -> None:
        if self.has_started:
            return
        self.has_started = True
        with self._stopping_on_error():
            start = {"arguments": self._arguments(trainer.config), "axis": STEPS, "program": sys.argv[0]}
            # W&B obeys a wandb/settings file in its working folder, and a run may be someone else's.
            here = Path.cwd()
            if self.folder and here.is_relative_to(run := self.folder.path.resolve()):
                here = run.parent
            self.client = ClientProcess(here)
            atexit.register(self.on_close, trainer)
            self.client.send("start", start)

    def _arguments(self, config: Config) -> dict[str, Any]:
        settings = stored_config.to_data(config)
        given = _checked(settings.pop("wandb_kwargs"))
        settings |= given.pop("config", {})
        given = {name: list(map(str, value)) if name == "tags" else str(value) for name, value in given.items()}
        if given.get("mode") == "online":  # the default, which must not undo the user's WANDB_MODE
            del given["mode"]
        arguments = {"project": config.wandb, "id": self._run_id(), "resume": "allow", "config": settings}
        if self.folder and not self.is_resumed and "WANDB_NAME" not in os.environ:
            arguments["name"] = self.folder.path.name
        if self.folder and "WANDB_DIR" not in os.environ:
            arguments["dir"] = str(self.folder.path)
        return arguments | given

    def _run_id(self) -> str:
        run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        if self.folder:
            path = self.folder.path / ID_FILE
            with suppress(OSError):
                stored = path.read_text("utf-8-sig", "replace").strip() if path.is_file() else ""
                if self.is_resumed and not path.is_symlink() and re.fullmatch(r"[\w.-]{1,128}", stored):
                    return stored
            write_atomically(path, f"{run_id}\n".encode())
        return run_id

    def on_log(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        if not (self.client and self.client.is_up):
            return
        with self._stopping_on_error():
            row: dict[str, Any] = {"values": {column_name(name): value for name, value in metrics.items()}}
            if time.monotonic() - self.histograms_at > _SECONDS_BETWEEN_HISTOGRAMS:
                self.histograms_at = time.monotonic()
                row["histograms"] = _gradient_histograms(trainer.policy)
            self.client.send("row", row)

    def on_video(self, trainer: TrainerView, path: Path) -> None:
        if self.client:
            self.client.send("row", {"values": {STEPS: trainer.steps}, "video": str(path)})

    def on_close(self, trainer: TrainerView) -> None:
        if not self.client:
            return
        atexit.unregister(self.on_close)
        with self._stopping_on_error(), tempfile.TemporaryDirectory() as staging:
            if self.client.is_up:
                files = [Path(staging, "policy.safetensors")]
                write_policy(files[0], trainer.policy)
                if self.folder and self.folder.best.is_file() and not self.folder.best.is_symlink():
                    files.append(_copy_without_credentials(self.folder.best, Path(staging)))
                metadata = {"steps": trainer.steps, "best_evaluation": trainer.progress.best}
                self.client.send("policy", {"files": list(map(str, files)), "metadata": metadata})
            self.client.finish(int(trainer.stop_reason == "failed"))


def _copy_without_credentials(file: Path, folder: Path) -> Path:
    """The first release stored them, and a resumed run may still have a best policy from then."""
    header, arrays = read_tensors(file, "policy", VERSION)
    cleaned = header | {part: stored_config.without_credentials(header[part]) for part in ("env", "settings")}
    if cleaned == header:
        return file
    write_tensors(folder / file.name, "policy", VERSION, cleaned, arrays)
    return folder / file.name


def _gradient_histograms(policy: Policy) -> dict[str, list[list[float]]]:
    """Counts and bin edges of the last minibatch's gradient, for each parameter."""
    histograms = {}
    for name, parameter in policy.network.named_parameters():
        if parameter.grad is not None and parameter.numel():
            values = parameter.grad.detach().cpu().double().numpy()
            counts, edges = np.histogram(values[np.isfinite(values)], _BINS)
            histograms[f"gradients/{name}"] = [counts.tolist(), edges.tolist()]
    return histograms
