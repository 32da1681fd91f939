"""A search on LunarLander beside RL Zoo's optimiser: python -m benchmarks.search [--minutes 10] [--seeds 3]

Both use PPO and TPE, with pruning off, one process for each core, and the same steps and evaluation episodes for each
trial. A trial counts if it is complete within the time, from the command's start. Each searches its own default
space, and the zoo's holds slower settings, so --zoo-ranges adds Corral on the zoo's ranges. With --side-by-side the
searches run at the same time, each pinned to an equal share of the cores.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from benchmarks.measure import print_table
from corral.core.cores import available_cores, worker_environment
from corral.core.yaml_files import format_yaml

ENV, EPISODES = "LunarLander-v3", 10
STEPS = 131_072  # a whole number of every rollout in both spaces, so no trial is rounded up
ZOO_RANGES = {
    "batch_size": [2**power for power in range(2, 11)],
    "n_steps": [2**power for power in range(5, 13)],
    "gamma": [0.97, 0.99, 0.997, 0.999, 0.9997, 0.9999],  # the zoo's are even in log(1 - x)
    "gae_lambda": [0.9, 0.97, 0.99, 0.997, 0.999, 0.9997, 0.9999],
    "learning_rate": {"low": 1e-5, "high": 2e-3, "log": True},
    "ent_coef": {"low": 1e-8, "high": 0.1, "log": True},
    "clip_range": [0.1, 0.2, 0.3, 0.4],
    "n_epochs": [1, 5, 10, 20],
    "max_grad_norm": {"low": 0.3, "high": 2.0},
    "net_arch": [[64], [64, 64], [256, 256]],
    "activation": ["tanh", "relu"],
}


def storage_in(folder: Path) -> JournalStorage:
    return JournalStorage(JournalFileBackend(str(folder / "study.log")))


def scores_by(deadline: float, folder: Path, name: str) -> list[float]:
    study = optuna.load_study(study_name=name, storage=storage_in(folder))
    trials = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    trained = (trial for trial in trials if "repeat_of" not in trial.user_attrs.get("result", {}))
    return [trial.value for trial in trained if trial.datetime_complete.timestamp() <= deadline]


def corral(folder: Path, seconds: float, steps: int, seed: int, *options: str) -> list[float]:
    command = [sys.executable, "-m", "corral", "search", ENV, f"--out={folder}", f"--time={seconds}", *options]
    command += [f"--steps={steps}", f"--seed={seed}", f"--set=eval_episodes={EPISODES}", "--no-prune"]
    deadline = time.time() + seconds
    result = subprocess.run([*command, "--fresh-seeds=0"], capture_output=True, text=True)
    if result.returncode and "Give more --time" not in result.stderr:
        raise RuntimeError(result.stderr)
    return scores_by(deadline, folder, "corral")


def corral_on_zoo_ranges(folder: Path, seconds: float, steps: int, seed: int) -> list[float]:
    (folder / "space.yaml").write_text(format_yaml(ZOO_RANGES))
    return corral(folder, seconds, steps, seed, f"--space={folder / 'space.yaml'}")


def zoo(folder: Path, seconds: float, steps: int, seed: int) -> list[float]:
    """Processes that share a journal, which is faster than its --n-jobs threads."""
    optuna.create_study(study_name="zoo", storage=storage_in(folder), direction="maximize")
    command = [sys.executable, "-m", "rl_zoo3.train", "--algo=ppo", f"--env={ENV}", f"--n-timesteps={steps}"]
    command += ["--optimize-hyperparameters", "--sampler=tpe", "--pruner=none", "--n-trials=100000", "--device=cpu"]
    command += ["--n-evaluations=1", f"--eval-episodes={EPISODES}", f"--n-eval-envs={EPISODES}", "--num-threads=1"]
    command += ["--storage=./study.log", "--study-name=zoo"]
    deadline, cores = time.time() + seconds, available_cores()
    with (folder / "output").open("w") as output:
        options = {"cwd": folder, "env": os.environ | worker_environment(), "stdout": output, "stderr": output}
        processes = [subprocess.Popen([*command, f"--seed={seed * cores + job}"], **options) for job in range(cores)]
    try:
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.time()))
        if any(process.poll() is not None for process in processes):
            raise RuntimeError(f"RL Zoo ended early:\n{(folder / 'output').read_text()[-2000:]}")
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return scores_by(deadline, folder, "zoo")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})" if values else "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="for each search")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=STEPS, help="for each trial")
    parser.add_argument("--zoo-ranges", action="store_true")
    parser.add_argument("--side-by-side", action="store_true")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    contenders = {"RL Zoo": zoo, "Corral": corral}
    contenders |= {"Corral, on the zoo's ranges": corral_on_zoo_ranges} if options.zoo_ranges else {}
    compiling = f"import corral; corral.Trainer({ENV!r}, verbose=False).learn(1).evaluate(1)"
    subprocess.run([sys.executable, "-c", compiling], check=True, env=os.environ | worker_environment())

    searches: dict[str, list[list[float]]] = {name: [] for name in contenders}
    cores, at_once = sorted(os.sched_getaffinity(0)), len(contenders) if options.side_by_side else 1
    if len(cores) % at_once:
        parser.error(f"{len(cores)} cores do not divide among {at_once} searches")

    def search(index: int, name: str, seed: int) -> None:
        os.sched_setaffinity(0, cores[index % at_once :: at_once])  # of this thread, and of what it starts
        with tempfile.TemporaryDirectory() as folder:
            scores = contenders[name](Path(folder), options.minutes * 60, options.steps, seed)
        searches[name].append(scores)
        best = f"{max(scores):.1f}" if scores else "none"
        print(f"{name}, seed {seed}: {len(scores)} trials, best {best}", file=sys.stderr, flush=True)

    for seed in range(options.seeds):
        with ThreadPoolExecutor(at_once) as threads:
            list(threads.map(search, itertools.count(), contenders, itertools.repeat(seed)))

    peer = statistics.median(map(len, searches["RL Zoo"]))
    rows = []
    for name, found in searches.items():
        counts, bests = [len(scores) for scores in found], [max(scores) for scores in found if scores]
        ratio = f"**{statistics.median(counts) / peer:.1f}x**" if peer and name != "RL Zoo" else ""
        rows.append((name, spread(counts), ratio, "4x" * (name == "Corral"), spread(bests)))
    print_table(("Search", "Trials, median (range)", "Over RL Zoo", "Target", "Best score, median (range)"), rows)


if __name__ == "__main__":
    main()
