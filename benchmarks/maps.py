"""Loading maps: time against Rustoracer, lengths against the published centrelines, and peak memory."""

import json
import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import MAPS, alternate, in_new_process, print_table

CIRCUITS = sorted((MAPS / "f1tenth_racetracks").glob("*/*_map.yaml"))
TIMED_CIRCUIT = MAPS / "f1tenth_racetracks" / "Spielberg" / "Spielberg_map.yaml"


def load_once(loader: str, path: str) -> dict:
    """The first load in a new process, with imports left out for both."""
    if loader == "corral":
        from corral.sims.racer.tracks import load_track as load
    else:
        from rustoracerpy.env import RustoracerEnv

        load = partial(RustoracerEnv, num_envs=1, max_steps=1000, render_mode=None)
    start = time.perf_counter()
    load(path)
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    return {"seconds": seconds, "bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}


def speed_row() -> tuple[str, str, str]:
    def seconds(loader: str) -> float:
        return in_new_process("benchmarks.maps", loader, TIMED_CIRCUIT)["seconds"]

    times = alternate({loader: partial(seconds, loader) for loader in ("corral", "rustoracer")}, rounds=2)
    ours, theirs = times["corral"], times["rustoracer"]
    result = f"{theirs / ours:.1f}x ({ours:.2f} s against {theirs:.1f} s)"
    return "loading Spielberg, 2000x2000", "5x Rustoracer", result


def length_row(path: Path) -> tuple[str, str, str]:
    from corral.sims.racer.tracks import load_track

    name = path.name.removesuffix("_map.yaml")
    points = np.loadtxt(path.with_name(f"{name}_centerline.csv"), delimiter=",")[:, :2]
    published = np.linalg.norm(points - np.roll(points, 1, axis=0), axis=1).sum()
    found = load_track(path).length
    result = f"{found / published - 1:+.1%} ({found:.1f} m against {published:.1f} m)"
    return f"length of {name}", "within 3%", result


def memory_row() -> tuple[str, str, str]:
    """A hard case: colour with alpha, speckle, and a gap through which the whole image can be reached."""
    pixels = np.array(Image.open(TIMED_CIRCUIT.with_suffix(".png")).resize((4096, 4096)))
    pixels[:, 2040:2050] = 255
    pixels[tuple(np.random.default_rng(0).integers(4096, size=(2, 20_000)))] = 0
    with tempfile.TemporaryDirectory() as folder:
        Image.fromarray(pixels).convert("RGBA").save(Path(folder, "map.png"), compress_level=1)
        Path(folder, "map.yaml").write_text("image: map.png\nresolution: 0.0283\norigin: [0, 0, 0]\n")
        run = in_new_process("benchmarks.maps", "corral", Path(folder, "map.yaml"))
    return "peak memory, 4096x4096", "under 1 GB", f"{run['bytes'] / 1e9:.2f} GB, in {run['seconds']:.1f} s"


def generation_row() -> tuple[str, str, str]:
    from corral.sims.racer.tracks import generate_track

    times = []
    for seed in range(30):
        start = time.perf_counter()
        generate_track(seed)
        times.append(time.perf_counter() - start)
    result = f"{statistics.median(times):.3f} s (slowest of 30: {max(times):.3f} s)"
    return "generating a circuit", "under 0.2 s", result


def main() -> None:
    rows = [speed_row(), memory_row(), *map(length_row, CIRCUITS), generation_row()]
    print_table(("What", "Target", "Result"), rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(load_once(*sys.argv[1:])))
    else:
        main()
