"""Long and broken runs: python -m benchmarks.endurance {kills,long}

kills: SIGKILL one run 100 times at random moments, resume it each time, and compare it with an unbroken one.
long: 50M racer steps with default logging and checkpoints.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import corral
from benchmarks.measure import print_table
from corral.runs.storage.logs import STEPS, read_progress

KILLS = 100
RACER = "corral/Racer-v0"
# A checkpoint and a log row after every short update, so that many kills land in the middle of a write.
BUSY = {"n_envs": 16, "n_steps": 16, "batch_size": 256, "n_epochs": 1, "checkpoint_every": 1, "log_every": 1}
QUIET = {"total_steps": 10**7, "eval_every": 0, "verbose": False, "env_kwargs": {"max_steps": 100}}


def resume_for_ever(folder: Path, pipe) -> None:
    trainer = corral.Trainer.resume(folder, verbose=False)
    pipe.send(trainer.steps)
    trainer.learn(10**9)


def kills(folder: Path):
    with corral.Trainer(RACER, out=folder, **BUSY, **QUIET) as trainer:
        trainer.learn(1)
    chance, context, resumed_at, torn = random.Random(0), multiprocessing.get_context("fork"), [], 0
    for _ in range(KILLS):
        ours, theirs = context.Pipe()
        process = context.Process(target=resume_for_ever, args=(folder, theirs))  # a fork has imported all already
        process.start()
        theirs.close()
        resumed_at.append(ours.recv())
        time.sleep(chance.uniform(0, 0.3))
        process.kill()
        process.join()
        torn += any(folder.rglob(".*.partial"))
    with corral.Trainer.resume(folder, verbose=False) as broken, corral.Trainer(RACER, **BUSY, **QUIET) as whole:
        resumed_at.append(broken.steps)
        whole.learn(broken.learn(1).steps)
    pairs = zip(broken.policy.state_dict().values(), whole.policy.state_dict().values(), strict=True)
    steps = list(range(256, whole.steps + 1, 256))
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload().Scalars("train/loss")
    logged = [row[STEPS] for row in read_progress(folder / "progress.csv")], [event.step for event in events]
    episodes = len((folder / "monitor.csv").read_text().splitlines()) - 2
    yield "Resumes that worked and lost no checkpoint", sum(map(int.__le__, resumed_at, resumed_at[1:]))
    yield "Kills that left a half-written file", torn
    yield f"Weights equal an unbroken run's after {whole.steps:,} steps", all(torch.equal(*pair) for pair in pairs)
    yield "Logs have no gap and no double", logged == (steps, steps) and episodes == whole.progress.episodes


class MemoryWatch(corral.Callback):
    def __init__(self) -> None:
        self.megabytes = []

    def on_log(self, trainer, metrics) -> None:
        self.megabytes.append(psutil.Process().memory_info().rss / 1e6)


def long(folder: Path):
    watch = MemoryWatch()
    with corral.Trainer(RACER, out=folder, callbacks=[watch], verbose=False) as trainer:
        start = time.perf_counter()
        trainer.learn(50_000_000)
        seconds = time.perf_counter() - start
    working = sum(spent for phase, spent in trainer.progress.seconds.items() if phase != "logging")
    yield "Steps, and minutes", f"{trainer.steps:,}, {seconds / 60:.1f}"
    yield "Time outside stepping, learning and evaluation (target: under 5%)", f"{1 - working / seconds:.1%}"
    tenth = watch.megabytes[len(watch.megabytes) // 9]
    yield "Memory after 5.5M steps, and at the end", f"{tenth:.0f} MB, {watch.megabytes[-1]:.0f} MB"
    yield "The run folder", f"{sum(path.stat().st_size for path in folder.rglob('*')) / 1e6:.1f} MB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print_table(("What", "Result"), {"kills": kills, "long": long}[sys.argv[1]](Path(temporary)))
