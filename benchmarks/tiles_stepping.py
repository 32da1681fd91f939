"""Frames a second against EnvPool's CoinRun and ViZDoom, and the cost of a level: python -m benchmarks.tiles_stepping

Everyone takes random actions, draws a frame for each, and may use every core.
"""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import envpool
import numpy as np
import vizdoom

import corral
from benchmarks.measure import alternate, print_table
from corral.core.cores import available_cores
from corral.sims.tiles import Level

ENVS = 32
SECONDS = 1.0
ROUNDS = 5
CORES = available_cores()


def rate(work: Callable[[], object], count: int = 1) -> float:
    work()
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < SECONDS:
        work()
        calls += 1
    return count * calls / spent


def batched(envs, actions: int) -> Callable[[], float]:
    envs.reset()
    choices = itertools.cycle(np.random.default_rng(0).integers(actions, size=(1000, ENVS)))
    return partial(rate, lambda: envs.step(next(choices)), ENVS)


def doom_game(stack: contextlib.ExitStack) -> Callable[[], object]:
    """Its navigation scenario, at its smallest resolution."""
    game = vizdoom.DoomGame()
    game.load_config(f"{vizdoom.scenarios_path}/my_way_home.cfg")
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    game.set_window_visible(False)
    game.init()
    stack.callback(game.close)
    buttons = np.eye(game.get_available_buttons_size())
    choices = itertools.cycle(np.random.default_rng(0).choice(buttons, 1000).tolist())

    def step():
        game.make_action(next(choices))
        if game.is_episode_finished():
            game.new_episode()
        return game.get_state().screen_buffer

    return step


def doom(stack: contextlib.ExitStack, count: int) -> Callable[[], float]:
    """Each game is a process, and has a thread here that never waits for the others."""
    games, pool = [doom_game(stack) for _ in range(count)], stack.enter_context(ThreadPoolExecutor(count))
    return lambda: sum(pool.map(rate, games))


def measure() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.ExitStack() as stack:
        ours = partial(corral.make, "corral/Tiles-v0", ENVS, seed=0)
        coinrun = envpool.make("CoinrunEasy-v0", "gymnasium", num_envs=ENVS, num_threads=CORES)
        seeds, parent = itertools.count(), Level.generate(0)
        contenders = {
            "pixels": batched(stack.enter_context(ours()), 7),
            "rays": batched(stack.enter_context(ours(env_kwargs={"obs": "rays"})), 7),
            "coinrun": batched(coinrun, coinrun.action_space.n),
            "doom": doom(stack, CORES),
            "doom, two a core": doom(stack, 2 * CORES),
            "generate": partial(rate, lambda: Level.generate(next(seeds)).largest_region()),
            "mutate": partial(rate, lambda: parent.mutate(next(seeds)).largest_region()),
        }
        return alternate(contenders, ROUNDS)


if __name__ == "__main__":
    rates = measure()
    frames = rates["pixels"]
    print(f"{ENVS} envs on {CORES} cores, with a new level in each episode")
    print(f"{frames:,.0f} steps/s with 84x84 frames, and {rates['rays']:,.0f} with rays\n")
    peers = [
        ("EnvPool CoinRun, 64x64", rates["coinrun"], 2),
        ("ViZDoom, 160x120", max(rates["doom"], rates["doom, two a core"]), 5),
    ]
    rows = [(name, f"{theirs:,.0f}", f"{target}x", f"{frames / theirs:.1f}x") for name, theirs, target in peers]
    print_table(["Peer", "Steps/s", "Target", "Result"], rows)
    print()
    costs = [(name, f"{1e6 / rates[name]:.0f}", 100, f"{frames / rates[name]:.0f}") for name in ("generate", "mutate")]
    print_table(["A 9x9 level and its largest region", "Microseconds", "Target, in env steps", "Result"], costs)
