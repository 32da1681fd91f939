"""What every benchmark shares: alternating runs, medians and a Markdown table."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

MAPS = Path(__file__).parents[2] / "shared" / "maps"
BERLIN = MAPS / "f1tenth_gym" / "berlin.yaml"


class Checkout(NamedTuple):
    """A copy of the repository, and a Python that has that copy's Corral installed."""

    folder: Path
    python: str


HERE = Checkout(Path(__file__).parents[1], sys.executable)


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median figure of each contender. They take turns, so a noisy minute hurts all alike."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            figures[name].append(contender())
    return {name: statistics.median(values) for name, values in figures.items()}


def in_new_process(module: str, *arguments: object) -> dict:
    """Run `python -m module ARGUMENTS`, and return the JSON on its last line."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=HERE.folder)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def peak_megabytes() -> float:
    """This process's peak resident memory, plus what its descendants hold that is theirs alone."""
    status = Path("/proc/self/status").read_text()
    own = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return (own + sum(child.memory_full_info().uss for child in psutil.Process().children(recursive=True))) / 1e6
