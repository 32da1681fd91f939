"""A comparison as plain data, which `--json` prints, and as text."""

import itertools
import math
import statistics
import textwrap
from typing import Any

import numpy as np

from corral.core.text import count_text, printable, score_text
from corral.reporting.comparison.scoring import ScoredGroup
from corral.reporting.comparison.statistics import (
    Difference,
    interquartile_interval,
    interquartile_mean,
    interval_text,
    mean_interval,
    probability_of_improvement,
)
from corral.reporting.report.groups import OF_THE_TASK, Trait, labels_for
from corral.runs.controllers import RANDOM_PLAY

_OTHER_SIMULATORS = (
    "These two were scored with different env arguments or wrappers, so their returns may not measure the same thing. "
    "Put them on one simulator with --env-arg."
)


def comparison_data(groups: list[ScoredGroup], episodes: int, seed: int, worst_tenth: bool = False) -> dict[str, Any]:
    return {
        "episodes": episodes,
        "seed": seed,
        "score": "worst_tenth" if worst_tenth else "mean",
        "groups": [_group_data(one) for one in groups],
        "comparisons": list(_pairs(groups)),
        "across_envs": _across_envs(groups),
    }


def _group_data(scored: ScoredGroup) -> dict[str, Any]:
    return {
        "name": scored.group.label,
        "mean": statistics.fmean(scored.values),
        "interval": mean_interval(scored.values),
        "seeds": len(scored.scores),
        "scores": scored.values,
        "env": scored.env,
        "levels": scored.levels or None,
        "baselines": scored.baselines,
        "runs": [str(run.folder.path) for run in scored.group.runs],
    }


def _pairs(groups: list[ScoredGroup]) -> list[dict[str, Any]]:
    pairs, found = [pair for pair in itertools.combinations(groups, 2) if pair[0].env == pair[1].env], []
    for one, other in pairs:
        difference, names = (
            Difference.between(one.values, other.values, len(pairs)),
            [one.group.label, other.group.label],
        )
        is_same = one.simulator == other.simulator
        found.append(
            {
                "groups": names,
                "difference": difference.mean,
                "interval": difference.interval,
                "probability": difference.probability,
                "is_clear": difference.is_clear,
                "same_simulator": is_same,
                "text": difference.in_words(*names) + ("" if is_same else f" {_OTHER_SIMULATORS}"),
            }
        )
    return found


def _method_of(scored: ScoredGroup) -> dict[Trait, Any]:
    """Its algorithm, and the settings that the user gave it. Defaults and budgets may differ from env to env."""
    provenance = scored.group.runs[0].provenance
    given = {"algo", *(provenance.given if provenance else ())} - set(OF_THE_TASK)
    return {
        trait: value
        for trait, value in scored.group.traits.items()
        if trait[0] in ("task", "setting") and trait[1] in given
    }


def _methods(groups: list[ScoredGroup], envs: list[str]) -> list[list[ScoredGroup]]:
    """Those that have one group on each env: all that one path holds, or else groups with the same settings."""
    by_path: dict[int, list[ScoredGroup]] = {}
    for one in groups:
        by_path.setdefault(one.argument, []).append(one)

    def is_whole(members: list[ScoredGroup]) -> bool:
        return sorted(one.env for one in members) == sorted(envs)

    by_settings: dict[str, list[ScoredGroup]] = {}
    for one in groups:
        if not is_whole(by_path[one.argument]):
            by_settings.setdefault(repr(sorted(_method_of(one).items())), []).append(one)
    methods = filter(is_whole, (*by_path.values(), *by_settings.values()))
    return [sorted(members, key=lambda one: envs.index(one.env)) for members in methods]


def _across_envs(groups: list[ScoredGroup]) -> list[dict[str, Any]]:
    """On each env, 0 is random play, or the worst run if no run beats that, and 1 is the best run."""
    envs = list(dict.fromkeys(one.env for one in groups))
    if len(envs) < 2 or not (methods := _methods(groups, envs)):
        return []
    scales = []
    for env in envs:
        scores = [score for one in groups if one.env == env for score in one.values]
        random = next(one.baselines.get(RANDOM_PLAY, math.inf) for one in groups if one.env == env)
        floor = random if random < max(scores) else min(scores)
        scales.append((floor, max(scores) - floor or 1))
    floors, spans = np.array(scales).T
    tables = [
        (np.array(list(zip(*(one.values for one in members), strict=False))) - floors) / spans for members in methods
    ]
    names = labels_for([members[0].group for members in methods], [_method_of(members[0]) for members in methods])
    return [
        {
            "name": name if len(methods) > 1 else "all",
            "iqm": float(interquartile_mean(table)),
            "interval": interquartile_interval(table),
            "envs": envs,
            "scores": table.tolist(),
            "probability": {
                other_name: statistics.fmean(map(probability_of_improvement, table.T, other.T))
                for other_name, other in zip(names, tables, strict=True)
                if other is not table
            },
        }
        for name, table in zip(names, tables, strict=True)
    ]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def comparison_text(data: dict[str, Any]) -> str:
    groups = data["groups"]
    rows = [["group", "seeds", "mean", "95% interval", "each seed"]]
    for index, one in enumerate(groups):
        scores = ", ".join(map(score_text, one["scores"]))
        rows.append([one["name"], str(one["seeds"]), score_text(one["mean"]), interval_text(one["interval"]), scores])
        if all(one["baselines"] != later["baselines"] for later in groups[index + 1 : index + 2]):
            rows += [[f"  {name}", "", score_text(mean), "", ""] for name, mean in one["baselines"].items()]
    levels = next((f", on {one['levels']}" for one in groups if one["levels"]), "")
    score = " Its score is the mean of its worst tenth." if data["score"] == "worst_tenth" else ""
    lines = [
        f"Each run's best policy played the same {count_text(data['episodes'], 'fresh episode')}{levels}.{score}",
        "",
        *_table(rows),
    ]
    for pair in data["comparisons"]:
        lines += ["", *textwrap.wrap(pair["text"], 110, break_long_words=False, break_on_hyphens=False)]
    if len(groups) > 1 and not data["comparisons"]:
        lines += ["", "Returns on different envs cannot be compared. To score the groups on one, give --env."]
    if methods := data["across_envs"]:
        rows = [["", "interquartile mean", "95% interval", "probability that a run beats one of"]]
        for one in methods:
            chances = ", ".join(f"{name}: {chance:.2f}" for name, chance in one["probability"].items())
            rows.append([one["name"], f"{one['iqm']:.3f}", interval_text(one["interval"]), chances])
        lines += [
            "",
            f"Over {len(methods[0]['envs'])} envs, with 0 for random play and 1 for the best run:",
            *_table(rows),
        ]
    return "\n".join(map(printable, lines))
