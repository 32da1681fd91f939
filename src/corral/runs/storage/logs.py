"""`progress.csv`, `monitor.csv` and TensorBoard events, all of which a resume truncates to its checkpoint."""

import csv
import io
import json
import math
import os
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from corral.core.credentials import scrubbed
from corral.core.errors import InputError
from corral.core.files import remove_file, sync_file, writing
from corral.core.text import printable
from corral.envs.engine.buffers import Episode
from corral.runs.storage.folder import RunFolder
from corral.runs.storage.log_file import LogFile

STEPS = "time/total_timesteps"
_LONGEST_NAME = 250
_READ_BACK = ("rollout/ep_rew_mean", "eval/mean_reward")  # by reports, also from rows in which Corral has none
_EVENTS = "events.out.tfevents"
_NOT_FOR_TENSORBOARD = (STEPS, "time/iterations", "time/episodes", "time/time_elapsed")


def column_name(metric: str) -> str:
    """A metric's name as one short line of text. A spreadsheet finds no formula in it, even if it splits at `;`."""
    name = printable(metric)
    name = re.sub(r"""((?:^|;)[ "]*)(?=[-+=@])""", r"\1'", name)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 11]}...{zlib.crc32(name.encode()):08x}"


def checked_name(name: Any) -> str:
    """For a value that the user records. It must not pass for one of Corral's own."""
    if not (isinstance(name, str) and name.strip()):
        raise InputError(f"record takes a name and then a number, and {name!r:.80} is no name.")
    return f"recorded/{name}" if name.startswith("time/") or name in _READ_BACK else name


def checked_number(name: str, value: Any) -> float:
    number = value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1 else value
    if not isinstance(number, Real):
        raise InputError(f"record takes one number for {name!r:.80}, not {value!r:.80}.")
    return float(number)


def read_progress(path: Path) -> list[dict[str, float]]:
    """The rows of a `progress.csv`, without empty cells and without a last line that a crash cut off."""
    text = path.read_bytes().decode("utf-8-sig", "replace") if path.exists() else ""
    # The first release wrote a carriage return in a name as it was, so one alone ends a line only if no \n does.
    text = text.replace("\r\n", "\n").replace("\r", r"\r" if "\n" in text else "\n")
    reader, rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])), []
    reader.fieldnames = list(map(column_name, reader.fieldnames or ()))
    for row in reader:
        try:
            rows.append({name: float(cell) for name, cell in row.items() if cell})
        except (TypeError, ValueError):
            continue
    return [row for row in rows if STEPS in row]


class RunLogs:
    def __init__(self, folder: RunFolder, env_name: str, marks: Mapping[str, Any] | None = None) -> None:
        """Open the logs, dropping whatever was written after `marks`, which `sync` returned."""
        self.folder, self.episodes = folder, list[str]()
        marks = marks or {"rows": 0, "sizes": {}}
        self._progress, self._monitor = LogFile(folder.progress), LogFile(folder.monitor)
        with writing(folder.path):
            for path in folder.path.glob(f"{_EVENTS}.*.corral"):
                if path.name not in marks["sizes"]:
                    remove_file(path)
                elif path.exists() and path.stat().st_size > marks["sizes"][path.name]:
                    os.truncate(path, marks["sizes"][path.name])
        if folder.monitor.name in marks["sizes"] and self._monitor.current.exists():
            self._monitor.cut_to(marks["sizes"][folder.monitor.name])
        else:
            header = json.dumps({"t_start": time.time(), "env_id": scrubbed(env_name)})
            self._monitor.rewrite(f"#{header}\nr,l,t\n".encode())
        rows = read_progress(self._progress.current)[: marks["rows"]]
        self.columns = list(dict.fromkeys([STEPS, *(name for row in rows for name in row)]))
        self._rewrite_progress(rows)
        # A new file each time, since a running TensorBoard never rereads what it has passed.
        self.events = folder.path / f"{_EVENTS}.{time.time():.6f}.corral"
        self._append_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add_episodes(self, episodes: Sequence[Episode], seconds: float) -> None:
        ending = f"{seconds:.3f}\n"
        self.episodes += [f"{round(episode.total_reward, 6)},{episode.length},{ending}" for episode in episodes]

    def add_row(self, metrics: Mapping[str, float]) -> None:
        metrics = {name if name in self.columns else column_name(name): value for name, value in metrics.items()}
        if new := [name for name in metrics if name not in self.columns]:
            self.columns += new
            self._rewrite_progress(read_progress(self._progress.current))
        self._progress.append(self._line(metrics))
        self.rows += 1
        event = Event(wall_time=time.time(), step=int(metrics[STEPS]))
        for name, value in metrics.items():
            if name not in _NOT_FOR_TENSORBOARD:
                event.summary.value.add(tag=name, simple_value=value)
        self._append_event(event)
        self._flush_episodes()

    def sync(self) -> dict[str, Any]:
        """Put everything on disk, and return marks for a checkpoint."""
        self._flush_episodes()
        self._progress.sync()
        with writing(self.events), self.events.open("ab") as file:
            sync_file(file)
        sizes = {path.name: path.stat().st_size for path in self.folder.path.glob(f"{_EVENTS}.*.corral")}
        return {"rows": self.rows, "sizes": {self.folder.monitor.name: self._monitor.sync(), **sizes}}

    def _line(self, row: Mapping[str, float]) -> bytes:
        cells = (_number(row[name]) if name in row else "" for name in self.columns)
        return f"{','.join(cells)}\n".encode()

    def _rewrite_progress(self, rows: Sequence[Mapping[str, float]]) -> None:
        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow(self.columns)
        self._progress.rewrite(header.getvalue().encode() + b"".join(map(self._line, rows)))
        self.rows = len(rows)

    def _flush_episodes(self) -> None:
        self._monitor.append("".join(self.episodes).encode())
        self.episodes.clear()

    def _append_event(self, event: Event) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        with writing(self.events), self.events.open("ab") as file:
            file.write(record.getvalue())


def _number(value: float) -> str:
    return str(int(value)) if float(value).is_integer() and abs(value) < 1e15 else f"{value:.8g}"
