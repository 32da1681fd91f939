"""Several runs at once, against as many with CORRAL_CORES=1: python -m benchmarks.busy [CASE...] [--rounds N]

A run's time is that of opening the trainer and learning. The processes are used again, so imports are left out.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

from benchmarks.measure import HERE, alternate, print_table

# The env, its steps, the runs for every two cores, and settings. With `late`, the load comes after the run has chosen
# its workers: it is shown an idle machine while it opens, and is timed once it has begun.
CASES = {
    "cartpole": ("CartPole-v1", 50_000, 4, {}),
    "cartpole-late": ("CartPole-v1", 50_000, 4, {"late": True}),
    "sac": ("Pendulum-v1", 1500, 4, {"algo": "sac"}),
    "autograd": ("CartPole-v1", 2000, 4, {"kernels": False, "net_arch": [512, 512], "n_epochs": 4, "eval_every": 0}),
    "racer": ("corral/Racer-v0", 150_000, 4, {}),
    "mountaincar": ("MountainCar-v0", 20_000, 10, {"zoo": True}),
    "mountaincar-late": ("MountainCar-v0", 20_000, 10, {"zoo": True, "late": True}),
}


def serve() -> None:
    """Take a run for each line of input."""
    import corral
    from corral.core import load

    for line in sys.stdin:
        env, steps, settings, cores = json.loads(line)
        os.environ["CORRAL_CORES"] = str(cores)
        is_late = settings.pop("late", False)
        if settings.pop("zoo", False):
            zoo = Path(importlib.util.find_spec("rl_zoo3").origin).parent
            settings = corral.read_config_file(zoo / "hyperparams" / "ppo.yml", env) | settings
        started = time.perf_counter()
        with mock.patch.object(load.meter, "spare", return_value=cores) if is_late else nullcontext():
            trainer = corral.Trainer(**{"env": env, **settings, "verbose": False})
        with trainer:
            if is_late:
                trainer.learn(steps // 10)
                started = time.perf_counter()
            before = trainer.steps
            trainer.learn(steps)
            speed = (trainer.steps - before) / (time.perf_counter() - started)
        print(speed, flush=True)


def run_at_once(processes: list[subprocess.Popen], *request: object) -> float:
    """The runs' mean steps a second, as if each had taken the mean time."""
    for process in processes:
        print(json.dumps(request), file=process.stdin, flush=True)
    return len(processes) / sum(1 / float(process.stdout.readline()) for process in processes)


def main() -> None:
    from corral.core.cores import available_cores

    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments, cores, processes = parser.parse_args(), available_cores(), []
    command = [sys.executable, "-c", "from benchmarks.busy import serve; serve()"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": HERE.folder}

    def compare(name: str) -> list[object]:
        env, steps, runs, settings = CASES[name]
        runs = runs * cores // 2
        processes.extend(
            stack.enter_context(subprocess.Popen(command, **options)) for _ in range(runs - len(processes))
        )
        run_at_once(processes[:runs], env, steps // 10, settings, 1)  # loads the kernels
        contenders = {
            count: lambda count=count: run_at_once(processes[:runs], env, steps, settings, count)
            for count in (cores, 1)
        }
        default, single = alternate(contenders, arguments.rounds).values()
        return [name, runs, f"{default:,.0f}", f"{single:,.0f}", f"{default / single:.0%}"]

    with ExitStack() as stack:
        header = ["Case", "Runs", "Steps/s of each", "With CORRAL_CORES=1", "Share"]
        print_table(header, map(compare, arguments.cases))


if __name__ == "__main__":
    main()
