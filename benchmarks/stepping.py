"""How fast the engine steps, beside other vector envs, and how much memory it takes.

    python -m benchmarks.stepping [cartpole cheetah atari sleep memory scaling kills] [--no-peers]

SB3's and Gymnasium's workers are forked, which is their quickest and smallest form. PufferLib needs
an environment of its own: name its interpreter with --puffer-python.
"""

import argparse
import functools
import json
import logging
import math
import multiprocessing
import random
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import gymnasium
import psutil

from benchmarks import stepping_envs
from benchmarks.measure import alternate, in_new_process, print_table
from benchmarks.stepping_envs import random_batches, timed


class Workload(NamedTuple):
    title: str
    factory: Callable
    count: int
    envpool: dict | None  # the nearest that EnvPool has: the same task in C++


ATARI_FRAMES = {"img_height": 210, "img_width": 160, "gray_scale": False, "stack_num": 1}
WORKLOADS = {
    "cartpole": Workload("CartPole, 64 envs", stepping_envs.cartpole, 64, {"task_id": "CartPole-v1"}),
    "cheetah": Workload("HalfCheetah, 16 envs", stepping_envs.cheetah, 16, {"task_id": "HalfCheetah-v4"}),
    "atari": Workload("Atari frames, 16 envs", stepping_envs.atari, 16, {"task_id": "Pong-v5", **ATARI_FRAMES}),
    "sleep": Workload("5 ms sleep, 32 envs", stepping_envs.Sleeper, 32, None),
}
ROWS = [*WORKLOADS, "memory", "scaling", "kills"]
KILLS = 200
PEERS = ("Gymnasium sync", "Gymnasium async", "SB3 dummy", "SB3 subproc")
AUTO, AUTO_STEP, BARE = "Corral auto", "Corral auto, step()", "bare processes"


def open_peer(name, factory, count):
    factories = [factory] * count
    if name == "Gymnasium sync":
        return gymnasium.vector.SyncVectorEnv(factories)
    if name == "Gymnasium async":
        return gymnasium.vector.AsyncVectorEnv(factories, context="fork")
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    return DummyVecEnv(factories) if name == "SB3 dummy" else SubprocVecEnv(factories, "fork")


def in_place(envs):
    """The way that Corral's learners step."""

    def step(actions):
        envs.buffers.actions[0][...] = actions
        envs.step_in_place()
        envs.pop_episodes()

    return step


def loop_over_bare_envs(pipe, factory, batches, seconds):
    """No wrappers, no copies and no waiting for anyone."""
    envs = [factory() for _ in batches[0]]
    limit = envs[0].spec.max_episode_steps or math.inf
    envs, lengths = [env.unwrapped for env in envs], [0] * len(envs)
    for env in envs:
        env.reset(seed=0)

    def step(actions):
        for index, env in enumerate(envs):
            _, _, terminated, truncated, _ = env.step(actions[index])
            lengths[index] += 1
            if terminated or truncated or lengths[index] >= limit:
                env.reset()
                lengths[index] = 0

    while pipe.recv():
        pipe.send(timed(step, batches, len(envs), seconds))


def open_bare_processes(stack, factory, batches, seconds, processes):
    context, pipes = multiprocessing.get_context("fork"), []
    for part in range(processes):
        ours, theirs = context.Pipe()
        share = [batch[part::processes] for batch in batches]
        context.Process(target=loop_over_bare_envs, args=(theirs, factory, share, seconds)).start()
        stack.callback(ours.send, False)
        pipes.append(ours)

    def run():
        for pipe in pipes:
            pipe.send(True)
        return sum(pipe.recv() for pipe in pipes)

    return run


def manual_choices(name, count, cores):
    choices = {"inline": {"backend": "inline"}, f"workers={cores - 1}": {"workers": cores - 1}}
    for workers in (cores, count) if name == "sleep" else (cores,):
        choices[f"process, workers={workers}"] = {"backend": "process", "workers": workers}
    return {label: options for label, options in choices.items() if options.get("workers") != 0}


def measure_workload(name, arguments):
    import corral
    from corral.core.cores import available_cores

    _, factory, count, pool_settings = WORKLOADS[name]
    batches, cores, contenders = random_batches(factory, count), available_cores(), {}

    def enter(label, envs, step):
        stack.callback(envs.close)
        envs.reset()
        contenders[label] = functools.partial(timed, step, batches, count, arguments.seconds)

    with ExitStack() as stack:
        if name in ("cheetah", "atari"):
            contenders[BARE] = open_bare_processes(stack, factory, batches, arguments.seconds, cores)
        for peer in PEERS if arguments.peers else ():
            enter(peer, envs := open_peer(peer, factory, count), envs.step)
        choices = manual_choices(name, count, cores)
        for label, options in {**choices, AUTO: {}}.items():
            enter(label, envs := corral.make(factory, count, seed=0, **options), in_place(envs))
        enter(AUTO_STEP, envs, envs.step)
        if pool_settings and arguments.peers:
            import envpool

            enter(
                "EnvPool",
                pool := envpool.make(env_type="gymnasium", num_envs=count, **pool_settings),
                pool.step,
            )
        alternate(contenders, 1)
        rates = alternate(contenders, arguments.rounds)
    rates["best manual"] = max(rates[label] for label in choices)
    if arguments.puffer_python:
        command = [arguments.puffer_python, "-m", "benchmarks.stepping_puffer", factory.__name__, str(count)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
        if result.returncode == 0:
            rates["PufferLib"] = float(result.stdout.split()[-1])
    return rates


def speed_targets(name, rates):
    """(what, target, result) for the in-place path and for Gymnasium's `step`, which also builds infos."""
    title, _, count, _ = WORKLOADS[name]
    if name == "cartpole":
        what, target, base = "the best of the four peers", 1.4, max(rates.get(peer, 0) for peer in PEERS)
    elif name == "sleep":
        what, target, base = "ideal", 0.85, count / stepping_envs.SLEEP_SECONDS
    else:
        what, target, base = "independent processes over bare envs", 0.85, rates[BARE]
    if base:
        yield f"{title}, against {what}", target, rates[AUTO] / base
        yield f"{title}, the same through step()", target, rates[AUTO_STEP] / base
    yield f"{title}, auto against the best manual choice", 0.9, rates[AUTO] / rates["best manual"]


def footprint(contender, count):
    """Runs in a new process. Memory is the proportional set size of that process and all below it."""
    factory = stepping_envs.cartpole
    if contender == "Corral":
        import corral

        step = in_place(envs := corral.make(factory, count, seed=0))
    else:
        step = (envs := open_peer(contender, factory, count)).step
    envs.reset()
    batches = random_batches(factory, count)
    rate = sorted(timed(step, batches, count, 0.2) for _ in range(5))[2]
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    megabytes = sum(process.memory_full_info().pss for process in family) / 1e6
    envs.close()
    return {"megabytes": megabytes, "milliseconds": 1000 * count / rate}


def size_targets(rows):
    @functools.cache
    def measure(contender, count):
        figures = in_new_process("benchmarks.stepping", "--footprint", contender, count)
        print(f"{contender}, {count} envs: {figures['megabytes']:.0f} MB, {figures['milliseconds']:.2f} ms")
        return figures

    if "memory" in rows:
        ratio = measure("Corral", 64)["megabytes"] / measure("SB3 subproc", 64)["megabytes"]
        yield "CartPole, 64 envs, memory against SubprocVecEnv's", 0.25, ratio
    if "scaling" in rows:
        for figure, what in (("milliseconds", "time"), ("megabytes", "memory")):
            ratio = measure("Corral", 640)[figure] / measure("Corral", 64)[figure]
            yield f"CartPole, {what} for 640 envs against 64", 10, ratio


def train_through_kills():
    """SIGKILL a random worker at a random moment, 200 times over one run. Returns restarts and the score."""
    import corral

    logging.getLogger("corral").setLevel(logging.ERROR)
    chance, steps = random.Random(0), 200_000
    options = {"n_envs": 16, "backend": "process", "workers": 2, "max_restarts": 2 * KILLS, "eval_every": 0}

    def kill_workers():
        for kill in range(KILLS):
            while trainer.steps < kill * steps / KILLS or envs.restarts < kill:
                if finished.wait(0.002):
                    return
            finished.wait(chance.uniform(0, 0.02))
            while envs.restarts <= kill and not finished.is_set():
                with suppress(psutil.Error):
                    psutil.Process(chance.choice(envs.engine.pool.workers).process.pid).kill()
                finished.wait(0.15)

    with (
        tempfile.TemporaryDirectory() as folder,
        corral.Trainer("CartPole-v1", out=Path(folder, "run"), seed=0, **options) as trainer,
    ):
        envs, finished = trainer.envs, threading.Event()
        threading.Thread(target=kill_workers, daemon=True).start()
        trainer.learn(steps)
        while envs.restarts < KILLS:
            trainer.learn(1)
        finished.set()
        return envs.restarts, trainer.evaluate(episodes=20).mean


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of one timing")
    parser.add_argument("--rounds", type=int, default=13)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--puffer-python")
    parser.add_argument("--footprint", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.footprint:
        print(json.dumps(footprint(arguments.footprint[0], int(arguments.footprint[1]))))
        return
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")

    rates = {name: measure_workload(name, arguments) for name in WORKLOADS if name in arguments.rows}
    labels = dict.fromkeys(label for row in rates.values() for label in row)
    if rates:
        print_table(
            ["Env steps a second", *(WORKLOADS[name].title for name in rates)],
            ([label, *(f"{row[label]:,.0f}" if label in row else "" for row in rates.values())] for label in labels),
        )
        print()
    results = [
        (what, f"at least {target}x", f"{ratio:.2f}x", "yes" if ratio >= target else "no")
        for name, row in rates.items()
        for what, target, ratio in speed_targets(name, row)
    ]
    for what, target, ratio in size_targets(arguments.rows):
        results.append((what, f"at most {target}x", f"{ratio:.2f}x", "yes" if ratio <= target else "no"))
    if "kills" in arguments.rows:
        restarts, score = train_through_kills()
        what = f"CartPole's score after {restarts} random kills in one training run"
        results.append((what, "at least 475", f"{score:.0f}", "yes" if score >= 475 else "no"))
    print()
    print_table(["What", "Target", "Result", "Met"], results)


if __name__ == "__main__":
    main()
