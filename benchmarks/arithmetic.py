"""The machine's float32 peak, and the arithmetic that each training workload cannot do without.

Only the networks' multiply-adds count. Activations, losses, the optimiser and the simulator are left out.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numba

from benchmarks.workloads import PONG, Workload
from corral.kernels.matrices import ZEROS, by_rows, strided
from corral.kernels.memory import aligned_zeros
from corral.kernels.tile import PLAIN, WIDE_COLUMNS, WIDE_ROWS, wide_tile

DEPTH = 50_000_000
SIZES = {"CartPole-v1": (4, 2), "Pendulum-v1": (3, 1), "Rustoracer": (133, 2), PONG: (512, 6)}  # features, outputs
NATURE_CNN = [20 * 20 * 32 * 8 * 8 * 4, 9 * 9 * 64 * 4 * 4 * 32, 7 * 7 * 64 * 3 * 3 * 64, 3136 * 512]


@numba.njit(nogil=True)
def multiply_in_registers(out, values):
    """One very deep tile whose operands repeat, so that it waits for nothing but the multiply-add units."""
    a, b = (strided(values)[0], 4, 0), (strided(values)[0], 0, 4)
    wide_tile((by_rows(out, 0, WIDE_COLUMNS), ZEROS, a, b), 0, 0, WIDE_ROWS, WIDE_COLUMNS, DEPTH, PLAIN, 0)


def peak(cores: int) -> float:
    """Floating-point operations a second, on that many cores at once."""
    values, outs = aligned_zeros(WIDE_COLUMNS), [aligned_zeros(WIDE_ROWS * WIDE_COLUMNS) for _ in range(cores)]
    values += 0.3
    with ThreadPoolExecutor(cores) as pool:
        start = time.perf_counter()
        list(pool.map(multiply_in_registers, outs, [values] * cores))
        return cores * 2 * WIDE_ROWS * WIDE_COLUMNS * DEPTH / (time.perf_counter() - start)


def forward(layers: list[int]) -> int:
    return 2 * sum(layers)


def training(layers: list[int], on_inputs: bool = True) -> int:
    """A forward pass and two gradients for each layer, but none for the observations."""
    return 3 * forward(layers) - on_inputs * forward(layers[:1])


def operations_per_step(workload: Workload) -> float:
    """For one env step: acting, and its share of the updates."""
    features, outputs = SIZES[workload.env]

    def mlp(first: int, last: int) -> list[int]:
        return [a * b for a, b in pairwise([first, *workload.net_arch, last])]

    if workload.algo == "dqn":  # 32 rows for every fourth step, through the target too
        network = mlp(features, outputs)
        return forward(network) + 32 / 4 * (forward(network) + training(network))
    if workload.algo in ("sac", "tqc"):  # each critic is trained, has a target, and passes a gradient to the actor
        actor, critic = mlp(features, 2 * outputs), mlp(features + outputs, 25 if workload.algo == "tqc" else 1)
        return forward(actor) + 256 * (forward(actor) + training(actor) + 2 * (training(critic) + 3 * forward(critic)))
    if workload.algo == "td3":  # every second update trains the actor, through the first critic
        actor, critic = mlp(features, outputs), mlp(features + outputs, 1)
        critics = forward(actor) + 2 * (training(critic) + forward(critic))
        return forward(actor) + 256 * (critics + (training(actor) + 2 * forward(critic)) / 2)
    encoder = NATURE_CNN if workload.env == PONG else []
    memory = [4 * workload.lstm * features, 4 * workload.lstm**2] if workload.lstm else []
    towers = [memory + mlp(workload.lstm or features, last) for last in (outputs, 1)]
    learning = training(encoder) + sum(training(tower, on_inputs=not encoder) for tower in towers)
    return sum(map(forward, [encoder, *towers])) + workload.settings["n_epochs"] * learning
