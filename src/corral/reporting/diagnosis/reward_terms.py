"""Finds the numbers in the steps' infos that add up to the reward, and the weight of each."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from corral.core.spaces import Array
from corral.runs.recording import Trace

REST = "the rest"
_TOLERANCE = 1e-4  # of the rewards' norm; float32 terms that cancel lose some digits
_MOST_STEPS = 2000
_COST = re.compile(r"cost|penal|loss", re.IGNORECASE)
_TERM = re.compile(r"rew|cost|penal|bonus|term|^r_", re.IGNORECASE)


def reward_weights(traces: Sequence[Trace]) -> dict[str, float]:
    """Empty unless at least two of the numbers give every reward, or every one but that which ends an episode."""
    names = list({name: None for trace in traces for name in trace.numbers})
    if len(names) < 2 or not any(len(trace.rewards) for trace in traces):
        return {}
    rewards = np.concatenate([trace.rewards for trace in traces])
    table = np.column_stack([_steps_of(name, traces) for name in names])
    is_last = np.concatenate([np.arange(len(trace.rewards)) == trace.episode.length - 1 for trace in traces])
    # A term that is rarely paid must not be lost among the steps that are left out.
    is_chosen = is_last | (np.arange(len(rewards)) % (len(rewards) // _MOST_STEPS + 1) == 0)
    is_chosen[np.concatenate([table.argmin(0), table.argmax(0)])] = True
    for rows in (is_chosen, is_chosen & ~is_last):
        columns = dict(zip(names, table[rows].T, strict=True))
        if rewards[rows].any() and (weights := _weights(columns, rewards[rows])):
            return weights
    return {}


def _steps_of(name: str, traces: Sequence[Trace]) -> Array:
    return np.concatenate([trace.numbers.get(name, np.zeros(len(trace.rewards))) for trace in traces])


def _weights(columns: dict[str, Array], rewards: Array) -> dict[str, float]:
    allowed = _TOLERANCE * np.linalg.norm(rewards)
    for weights in _plain_sums(columns):
        if (
            len(weights) > 1
            and np.linalg.norm(rewards - sum(columns[name] * weights[name] for name in weights)) <= allowed
        ):
            return weights
    # One that is the reward itself would explain it alone.
    varied = {name: one for name, one in columns.items() if one.any() and not np.allclose(one, rewards, 1e-6, 0)}
    return _fitted(varied, rewards, float(allowed))


def _plain_sums(columns: dict[str, Array]) -> Iterator[dict[str, float]]:
    """The usual ways to report terms. Unlike a fit, they keep those that were constant or never paid."""
    by_dict = (list(names) for _, names in itertools.groupby(columns, lambda name: name.rpartition(".")[0]))
    for names in (list(columns), *by_dict, list(filter(_TERM.search, columns))):
        yield dict.fromkeys(names, 1.0)
        yield {name: -1.0 if _COST.search(name) and columns[name].min() >= 0 else 1.0 for name in names}


def _fitted(columns: dict[str, Array], rewards: Array, allowed: float) -> dict[str, float]:
    """Least squares on all, from which the numbers that are not needed are dropped, the least likely terms first."""
    columns = {REST: np.ones(len(rewards))} | dict(
        sorted(columns.items(), key=lambda pair: bool(_TERM.search(pair[0])))
    )
    norms = {name: np.linalg.norm(column) for name, column in columns.items()}
    table = np.column_stack([*(column / norms[name] for name, column in columns.items()), rewards])
    *reduced, target = np.transpose(np.linalg.qr(table, mode="r"))  # it gives the same fits from far fewer rows
    kept = dict(zip(columns, reduced, strict=True))

    def fit(names: list[str]) -> tuple[Array, float]:
        matrix = np.column_stack([kept[name] for name in names])
        solution = np.linalg.lstsq(matrix, target, rcond=1e-10)[0]
        return solution, float(np.linalg.norm(matrix @ solution - target))

    if (least := fit(list(kept))[1]) > allowed:
        return {}
    for name in columns:
        if len(kept) > 1 and fit([other for other in kept if other != name])[1] <= 2 * least + allowed / 1000:
            del kept[name]
    fitted = {name: float(f"{value / norms[name]:.5g}") for name, value in zip(kept, fit(list(kept))[0], strict=True)}
    # Any constant, such as the length of a step, can stand in for a constant reward.
    weights = {
        name: weight
        for name, weight in fitted.items()
        if name != REST and (np.ptp(columns[name]) or abs(weight) == 1 or _TERM.search(name))
    }
    is_by_chance = len(np.unique(table, axis=0)) < 2 * len(columns) and set(map(abs, weights.values())) != {1}
    return weights if len(weights) > 1 and not is_by_chance else {}


def term_steps(traces: Sequence[Trace], weights: dict[str, float]) -> dict[str, Array]:
    """What each term adds to each step's reward."""
    terms = {name: weight * _steps_of(name, traces) for name, weight in weights.items()}
    rewards = np.concatenate([trace.rewards for trace in traces])
    rest = rewards - sum(terms.values())
    return terms | (
        {REST: rest} if weights and np.linalg.norm(rest) > 10 * _TOLERANCE * np.linalg.norm(rewards) else {}
    )


def term_totals(traces: Sequence[Trace], weights: dict[str, float]) -> dict[str, float]:
    """What each term adds to the mean return."""
    totals = {
        name: weight * float(np.mean([trace.total(name) for trace in traces])) + 0.0 for name, weight in weights.items()
    }
    rest = float(np.mean([trace.episode.total_reward for trace in traces])) - sum(totals.values())
    return totals | ({REST: rest} if abs(rest) > 10 * _TOLERANCE * sum(map(abs, totals.values())) else {})
