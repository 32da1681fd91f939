"""This checkout beside another, such as a release: python -m benchmarks.baseline CHECKOUT [WORKLOAD...]

The other checkout needs a `.venv` with its own Corral in it, as `make demo` leaves there. The workloads are those of
`benchmarks.training`, and `startup`. Each figure is the median of the ratios of neighbouring samples.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measure import HERE, Checkout, print_table
from benchmarks.startup import ENVS, first_update
from benchmarks.training import CORES, Contender
from benchmarks.workloads import WORKLOADS

IN_EVERY_RELEASE = [name for name in WORKLOADS if name not in ("td3", "tqc", "extra-loss")]


def side_by_side(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> tuple[float, float, str]:
    """Both medians, and the ratio with its range. The two swap places in each round, in case going first matters."""
    pairs = [(ours(), theirs()) if turn % 2 else (theirs(), ours())[::-1] for turn in range(rounds)]
    ratios = [mine / other for mine, other in pairs]
    ratio = f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
    return *map(statistics.median, zip(*pairs, strict=True)), ratio


def training_rows(name: str, other: Checkout, rounds: int):
    for library in WORKLOADS[name].targets:
        with ExitStack() as stack:
            contenders = (Contender(name, library, CORES, stack, checkout) for checkout in (HERE, other))
            ours, theirs, ratio = side_by_side(*(functools.partial(each.sample, CORES) for each in contenders), rounds)
        yield f"{name}, {library}: steps a second", f"{ours:,.0f}", f"{theirs:,.0f}", ratio


def startup_rows(other: Checkout, rounds: int):
    for name, env in ENVS.items():
        for checkout in (HERE, other):
            first_update(env, False, checkout.python)  # warms the kernel cache
        for cold in (True, False):
            commands = (functools.partial(first_update, env, cold, checkout.python) for checkout in (HERE, other))
            ours, theirs, ratio = side_by_side(*commands, min(rounds, 3) if cold else rounds)
            yield f"{name}, {'cold' if cold else 'warm'} cache: seconds", f"{ours:.1f}", f"{theirs:.1f}", ratio


def rows(names: list[str], other: Checkout, rounds: int):
    for name in names:
        yield from startup_rows(other, rounds) if name == "startup" else training_rows(name, other, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("workloads", nargs="*", default=[*IN_EVERY_RELEASE, "startup"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    baseline = Checkout(options.checkout, str(options.checkout.absolute() / ".venv/bin/python"))
    print_table(("What", "This checkout", "The other", "Ratio"), rows(options.workloads, baseline, options.rounds))
