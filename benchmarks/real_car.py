"""From `obs=lidar` to laps through the exported driver.py: python -m benchmarks.real_car [berlin obstacles unseen]

Each seed is one `corral train` and one `corral export --ros`. benchmarks/league_car.py has the cars, the 1,080-beam
scans with 1% dropped, and the 75 ms of delay.
"""

import argparse
import functools
import itertools
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.league_car import BEAMS, FIELD_OF_VIEW, drive_laps
from benchmarks.measure import BERLIN, HERE, MAPS, print_table
from benchmarks.tasks import corral

CASES = {"berlin": (BERLIN, 0), "obstacles": (BERLIN, 3), "unseen": (None, 0)}  # the map to train on, and the boxes
follow_the_gap = runpy.run_path(str(HERE.folder / "examples/follow_the_gap.py"))["follow_the_gap"]


def exported_driver(run: Path) -> type:
    corral(sys.executable, "export", run, "--ros", run / "car")
    return runpy.run_path(str(run / "car/car/driver.py"))["Driver"]


def gap_follower(driver: type, **settings: float) -> type:
    """It gets the scans as the policy does, with the dropped beams mended."""

    class GapFollower(driver):
        def drive(self, ranges, angle_min, angle_increment, speed):
            return follow_the_gap({"scan": self.resample(ranges, angle_min, angle_increment)}, **settings)

    return GapFollower


def tuned_gap_follower(driver: type, obstacles: int) -> type:
    """The settings with the most clean laps of berlin, and then the quickest, on other starts than those that count."""
    names, grid = ("lookahead", "cornering", "braking"), itertools.product((1.0, 1.5, 2.5), (3, 6, 9), (1.5, 2.5, 4))
    followers = [gap_follower(driver, **dict(zip(names, values, strict=True))) for values in grid]
    results = [drive_laps(follower, BERLIN, 16, obstacles, seed=0) for follower in followers]
    return followers[min(range(len(results)), key=lambda index: (-results[index][0], results[index][1]))]


def microseconds(driver) -> float:
    ranges, times = np.random.default_rng(0).uniform(0.5, 10, BEAMS).tolist(), []
    for _ in range(1000):
        started = time.perf_counter()
        driver.drive(ranges, -FIELD_OF_VIEW / 2, FIELD_OF_VIEW / (BEAMS - 1), 3.0)
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.median(times)


def rows(case: str, seeds: list[int], folder: Path):
    track, obstacles = CASES[case]
    arguments = ["obs=lidar", *([f"map={track}"] if track else []), *([f"obstacles={obstacles}"] if obstacles else [])]
    for seed in seeds:
        run, started = folder / f"{case}-{seed}", time.perf_counter()
        flags = itertools.chain(*(("--env-arg", argument) for argument in arguments))
        corral(sys.executable, "train", "corral/Racer-v0", *flags, "--seed", seed, "--out", run)
        seconds, driver = time.perf_counter() - started, exported_driver(run)
        laps = functools.partial(drive_laps, obstacles=obstacles)
        for judged in [track] if track else sorted(MAPS.rglob("*.yaml")):
            clean, lap = laps(driver, judged)
            yield case, seed, f"{seconds:.0f}", judged.stem, clean, f"{lap:.2f}", f"{microseconds(driver()):.0f}"
    if track:
        clean, lap = laps(tuned_gap_follower(driver, obstacles), track)
        yield case, "follow the gap", "", track.stem, clean, f"{lap:.2f}", ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        found = (row for case in options.cases for row in rows(case, options.seeds, options.keep or Path(temporary)))
        print_table(("Case", "Seed", "Command, s", "Map", "Clean laps of 100", "Lap, s", "`drive`, µs"), found)
