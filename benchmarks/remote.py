"""Envs behind dm_env_rpc: python -m benchmarks.remote {waiting,games}"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from functools import partial

import psutil
from dm_env_rpc.v1 import connection, dm_env_adaptor

import corral
from benchmarks.measure import alternate, print_table
from benchmarks.stepping import in_place
from benchmarks.stepping_envs import Sleeper, random_batches, timed
from benchmarks.tiles_learning import ENV, EPISODES, TASKS, random_success

COUNT, WAIT_SECONDS = 8, 0.02
GAMES, GAME_STEPS = 6, 1_000_000


def waiting(seconds: float, rounds: int) -> None:
    """Eight worlds on one server, each of which waits 20 ms a step."""
    env = "benchmarks.stepping_envs:Sleeper", "--env-arg", f"seconds={WAIT_SECONDS}"
    command = [sys.executable, "-m", "corral", "serve", *env, "--port", "0"]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        name, address = re.search(r"(rpc://(\S+:\d+))", server.stdout.readline()).groups()
        envs = stack.enter_context(corral.make(name, COUNT))
        streams = [stack.enter_context(connection.create_secure_channel_and_connect(address)) for _ in range(COUNT)]
        adaptors = [dm_env_adaptor.create_and_join_world(stream, {}, {}).env for stream in streams]
        for each in (envs, *adaptors):
            each.reset()

        def loop(actions):
            return [adaptor.step({"action": action}) for adaptor, action in zip(adaptors, actions, strict=True)]

        batches = random_batches(Sleeper, COUNT)
        steps = {"corral": in_place(envs), "loop": loop}
        rates = alternate({key: partial(timed, step, batches, COUNT, seconds) for key, step in steps.items()}, rounds)
    ours, theirs, ideal = rates["corral"], rates["loop"], COUNT / WAIT_SECONDS
    header = "Corral, steps/s", "Of ideal (target: 85%)", "Loop over DmEnvAdaptor", "Ratio (target: 3x)"
    print_table(header, [(f"{ours:.0f}", f"{ours / ideal:.1%}", f"{theirs:.0f}", f"{ours / theirs:.1f}x")])


class Saboteur(corral.Callback):
    """Kills one game halfway, by the clock or by the score, and notes every process that the run starts."""

    def __init__(self, seconds: float) -> None:
        self.due, self.killed_at, self.seen = time.monotonic() + seconds / 2, None, set()

    def on_log(self, trainer, metrics) -> None:
        if metrics.get("rollout/ep_rew_mean", 0) > 0.5:
            self.due = 0

    def on_update(self, trainer) -> None:
        descendants = psutil.Process().children(recursive=True)
        self.seen.update(descendants)
        if self.killed_at is None and time.monotonic() > self.due:
            next(process for process in descendants if "serve" in process.cmdline()).kill()
            self.killed_at = trainer.steps


def games(seed: int, minutes: float) -> None:
    """The flat level from pixels, on six processes of `corral serve`, until an evaluation reaches 97%."""
    env_kwargs = {"profile": "unity-tiles", "max_episode_steps": 200, "flags": f"serve {ENV} --port {{port}}"}
    settings = {"n_envs": GAMES, "max_restarts": 1, "eval_env": "shared", "eval_every": 50_000, "stop_reward": 0.97}
    saboteur, start = Saboteur(60 * minutes), time.perf_counter()
    settings |= {"seed": seed, "time_limit": 60 * minutes, "callbacks": [saboteur]}
    with (
        tempfile.TemporaryDirectory() as folder,
        corral.Trainer("exec:corral", out=folder, env_kwargs=env_kwargs, **settings) as trainer,
    ):
        trainer.learn(GAME_STEPS)
        restarts = trainer.envs.restarts
    spent = (time.perf_counter() - start) / 60
    left = [process for process in psutil.wait_procs(saboteur.seen, 5)[1] if process.status() != psutil.STATUS_ZOMBIE]
    score = corral.evaluate(trainer.policy, ENV, EPISODES, seed=1000, deterministic=False, env_kwargs=TASKS["pixels"])
    figures = {
        "Minutes": f"{spent:.1f}",
        "Steps": f"{trainer.steps:,}",
        "A game killed at step": saboteur.killed_at,
        "Restarts": restarts,
        "Success": f"{score.mean:.1%}",
        "With random actions": f"{random_success(TASKS['pixels']):.1%}",
        "Processes left": f"{len(left)} of {len(saboteur.seen)}",
    }
    print_table(list(figures), [figures.values()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["waiting", "games"])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    if options.task == "waiting":
        waiting(options.seconds, options.rounds)
    else:
        games(options.seed, options.minutes)
