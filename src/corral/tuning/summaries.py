"""A search in words, for the terminal and the report."""

import statistics
import textwrap
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.core.processes.system import quote
from corral.core.text import count_text, duration_text, score_text
from corral.reporting.comparison.statistics import interval_text, mean_interval
from corral.runs.storage.given_again import flags_for
from corral.tuning.plan import Plan, SearchFolder
from corral.tuning.space import as_text
from corral.tuning.study import Study
from corral.tuning.trials import Point, Trial, pareto_front, winner

_SAMPLERS = {"tpe": "TPE", "nsga2": "NSGA-II", "random": "random draws"}


def _rows(rows: list[tuple[str, str]], width: int = 13) -> str:
    return "\n".join(f"{label:<{width}} {text}" for label, text in rows)


def method_text(plan: Plan) -> str:
    goal = "score against training time" if plan.objective == "pareto" else "score"
    return f"{plan.config.algorithm_name} on {plan.settings.get('env')}, for {goal}, by {_SAMPLERS[plan.sampler]}"


def plan_text(study: Study, jobs: int, cores_each: int, folder: Path) -> str:
    plan, config = study.plan, study.plan.config
    limits = [plan.trials and f"{plan.trials} trials", plan.time and duration_text(plan.time)]
    each = [] if "total_steps" in plan.space else [f"{config.total_steps:,} steps"]
    each += [duration_text(config.time_limit)] if config.time_limit else []
    cores = f"{jobs} at once, on {count_text(cores_each, 'core')} each"
    width = max(map(len, plan.space))
    ranges = [f"{name:<{width}}  {node}" for name, node in plan.tree.nodes.items()]
    rows = [
        ("search", method_text(plan)),
        ("budget", f"{' or '.join(str(limit) for limit in limits if limit)}; {cores}"),
        ("trials", (" or ".join(each) or "of searched length") + ("; weak ones are pruned" if plan.prune else "")),
        *(("" if index else "space", line) for index, line in enumerate(ranges)),
        ("folder", str(folder)),
    ]
    if study.trials:
        rows.append(("resuming", counts_text(study)))
    return _rows(rows)


def point_text(point: Point) -> str:
    return f"score {score_text(point.score)} after {point.steps:,} steps in {duration_text(point.seconds)}"


def trial_line(trial: Trial, study: Study) -> str:
    result = trial.result
    text = point_text(result.last) if result.last else result.cause
    is_best = trial is winner(study.trials, study.plan.objective == "pareto")
    return f"trial {trial.number:<7} {result.outcome:<9} {text}" + ("  (best)" if is_best else "")


def counts_text(study: Study) -> str:
    results = [trial.result for trial in study.trials]
    counts = Counter(result.outcome if result.repeat_of is None else "repeated" for result in results)
    kinds = ("complete", "pruned", "failed", "unfit", "repeated")
    return ", ".join(f"{counts[kind]} {kind}" for kind in kinds if counts[kind]) or "no trials"


def ending_line(study: Study, reason: str) -> str:
    return f"{f'Stopped ({reason})' if reason else 'Done'}: {counts_text(study)} in {duration_text(study.seconds)}"


def fresh_text(study: Study, candidate: Mapping[str, Any]) -> str:
    """The mean on fresh seeds, and its 95% interval; empty before any has been run."""
    scores = study.fresh_scores(candidate)
    failed = study.fresh_failures(candidate)
    text = score_text(statistics.fmean(scores)) if scores else ""
    text += f" ({interval_text(mean_interval(scores))})" if len(scores) > 1 else ""
    return ", ".join(filter(None, [text, f"{failed} failed" if failed else ""]))


def judgement_text(study: Study, best: Trial) -> str:
    """How the winner does against the shared settings alone; empty before both have been run on fresh seeds."""
    difference = study.fresh_difference(best.settings)
    text = difference.in_words(f"trial {best.number}", "the unsearched settings") if difference else ""
    if (failures := study.fresh_failures(best.settings)) != (others := study.fresh_failures({})):
        seeds = count_text(failures, "fresh seed")
        text = f"Trial {best.number} failed on {seeds}, and the unsearched settings on {others}."
    if not study.holds_up(best.settings):
        text += " So best.yaml holds the unsearched settings, and winner.yaml the trial."
    if difference and not difference.is_clear and difference.interval != (0, 0):
        text += " A larger --fresh-seeds may settle it."
    return text[:1].upper() + text[1:]


def findings_text(study: Study, best: Trial, folder: SearchFolder) -> str:
    width = max(map(len, best.settings), default=0)
    rows = [("winner", f"trial {best.number}: {point_text(best.last)}")]
    rows += [("", f"{name:<{width}}  {as_text(value)}") for name, value in best.settings.items()]
    if fresh := fresh_text(study, best.settings):
        rows.append(("fresh seeds", f"{fresh}, against {fresh_text(study, {})} without the search"))
    if judgement := judgement_text(study, best):
        rows += [("" if index else "verdict", line) for index, line in enumerate(textwrap.wrap(judgement, 100))]
    for index, trial in enumerate(pareto_front(study.trials) if study.plan.objective == "pareto" else ()):
        rows.append(("" if index else "front", f"front/trial-{trial.number}.yaml: {point_text(trial.last)}"))
    command = f"corral train --config {quote(str(folder.best))}{flags_for(study.plan.settings_with(best.settings))}"
    return _rows([*rows, ("report", str(folder.report)), ("train it", command)])
