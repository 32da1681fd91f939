"""From the command to a clean lap of berlin, in our racer and in Rustoracer: python -m benchmarks.racing"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from scipy.spatial import KDTree

import corral
from benchmarks.measure import BERLIN, print_table
from corral.sims.racer.tracks import load_track

STARTS = 100


def laps_in_rustoracer(policy, starts: int) -> tuple[int, float]:
    """Clean laps from standing starts, and their mean time. Progress is read from the cars' positions."""
    from rustoracerpy.env import RustoracerEnv

    env, line = RustoracerEnv(yaml=str(BERLIN), num_envs=starts), load_track(BERLIN).centerline
    tree, points = KDTree(line), len(line)
    observations, info = env.reset(seed=1000)
    last = tree.query(np.reshape(info["state"], (starts, -1))[:, :2])[1]
    driven, racing, times = np.zeros(starts), np.ones(starts, bool), []
    for step in range(1, 30 * 60):
        observations, _, crashed, _, info = env.step(policy.predict(observations)[0].astype(np.float64))
        nearest = tree.query(np.reshape(info["state"], (starts, -1))[:, :2])[1]
        driven, last = driven + (nearest - last + points // 2) % points - points // 2, nearest
        racing &= ~crashed
        times += [step / 60] * np.count_nonzero(racing & (driven >= points))
        racing &= driven < points
        if not racing.any():
            break
    return len(times), statistics.fmean(times or [np.nan])


def run(seed: int):
    with tempfile.TemporaryDirectory() as folder:
        arguments = "train", "corral/Racer-v0", "--env-arg", f"map={BERLIN}", "--seed", str(seed), "--out", folder
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-u", "-m", "corral", *arguments], stdout=subprocess.PIPE) as command:
            # Only an evaluation with a clean lap has a lap time.
            laps = [time.perf_counter() - start for line in command.stdout if b"lap_time" in line and b"eval" in line]
        seconds, policy = time.perf_counter() - start, corral.load(folder)
    ours = corral.evaluate(policy, episodes=STARTS, seed=1000).metrics
    clean, lap_time = laps_in_rustoracer(policy, STARTS)
    here = round(STARTS * ours["clean_lap"]), f"{ours.get('lap_time', np.nan):.2f}"
    return seed, f"{min(laps, default=np.nan):.0f}", f"{seconds:.0f}", *here, clean, f"{lap_time:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    header = "Seed", "First clean lap, s", "Command, s (20)", "Clean laps (95)", "Lap, s (12)"
    print_table((*header, "Clean in Rustoracer (98)", "Lap there, s"), map(run, parser.parse_args().seeds))
