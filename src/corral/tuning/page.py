"""The search's report. Every text that comes from its folder passes through `escape`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from corral.core.files import write_atomically
from corral.core.text import duration_text, score_text
from corral.reporting.report import markup
from corral.reporting.report.markup import ABSENT, LARGE, SMALL, figure_row, section, table
from corral.reporting.report.scatter import Axis, Dot, scatter_chart
from corral.tuning import summaries
from corral.tuning.space import as_text
from corral.tuning.study import Study
from corral.tuning.trials import Trial, complete, pareto_front, winner

_MAX_ROWS, _MAX_ERRORS, _MAX_CHARTS, _MAX_CATEGORIES = 200, 20, 40, 8
_STYLES = {"complete": "colour0", "pruned": "colour7 hollow", "winner": "colour1 winning"}


def write_report(study: Study, name: str, path: Path) -> None:
    write_atomically(path, page(study, name).encode(errors="replace"))


def page(study: Study, name: str) -> str:
    best = winner(study.trials, study.plan.objective == "pareto")
    scored = [trial for trial in study.trials if trial.was_trained and trial.result.last]
    scored.sort(key=lambda trial: trial.number)
    front = pareto_front(study.trials) if study.plan.objective == "pareto" else []
    subtitle = escape(f"{summaries.method_text(study.plan)} · {summaries.counts_text(study)}")
    ranked = sorted(scored, key=lambda trial: (trial is not best, trial.result.score is None, -trial.last.score))
    body = [
        f"<header><p>Corral search</p><h1>{escape(name)}</h1><p>{subtitle}</p></header>",
        _verdict(study, best) if best else "",
        markup.tiles(_facts(study, best)),
        section("Trials", _overview(scored, best)),
        section("The winner", _winner_table(study, best) if best else ""),
        section("Pareto front", _trial_table(front[::-1], study)),
        section("Score by setting", figure_row("".join(list(_by_setting(scored, best))[:_MAX_CHARTS]), "small")),
        section("Ranking", _trial_table(ranked, study)),
        section("Failed and unfit", _errors(study.trials)),
        section("Shared settings", _settings_table(study.plan.settings)),
    ]
    return markup.document(escape(name), body)


def _verdict(study: Study, best: Trial) -> str:
    difference, text = study.fresh_difference(best.settings), summaries.judgement_text(study, best)
    mood = "bad" if not study.holds_up(best.settings) else "good" if difference and difference.is_clear else "unknown"
    return text and f'<div class="card verdict {mood}"><p>{escape(text)}</p></div>'


def _facts(study: Study, best: Trial | None) -> dict[str, str]:
    return {
        "Best trial's score": score_text(best.last.score) if best else ABSENT,
        "On fresh seeds": (best and summaries.fresh_text(study, best.settings)) or ABSENT,
        "Without the search": summaries.fresh_text(study, {}) or ABSENT,
        "Trials trained": str(sum(trial.was_trained for trial in study.trials)),
        "Time": duration_text(study.seconds),
    }


def _figure(
    title: str,
    places: Sequence[tuple[float, Trial]],
    axis: Axis,
    best: Trial | None,
    size: tuple[int, int],
    stairs: Sequence[tuple[float, float]] = (),
) -> str:
    dots = []
    for x, trial in sorted(places, key=lambda place: (place[1] is best, place[1].result.score is not None)):
        style = _STYLES.get("winner" if trial is best else trial.result.outcome, "")
        dots.append(Dot(x, trial.last.score, style, f"Trial {trial.number}: {summaries.point_text(trial.last)}"))
    chart = scatter_chart(title, dots, axis, size, stairs)
    return markup.figure(title, chart)


def _overview(scored: Sequence[Trial], best: Trial | None) -> str:
    if not scored:
        return ""
    records, record = [], -math.inf
    for trial in complete(scored):
        record = max(record, trial.last.score)
        records.append((trial.number, record))
    front = [(trial.last.seconds, trial.last.score) for trial in pareto_front(scored)]
    in_order = [(trial.number, trial) for trial in scored]
    by_time = [(trial.last.seconds, trial) for trial in scored]
    figures = _figure("Score, and the best so far", in_order, Axis("trial", whole=True), best, LARGE, records)
    figures += _figure("Score by training time, and the front", by_time, Axis("seconds"), best, LARGE, front)
    labels = {"winner": "winner", "complete": "complete", "pruned": "pruned, where it stopped"}
    keys = "".join(f'<span class="key spot {_STYLES[kind]}">{label}</span>' for kind, label in labels.items())
    return f"<p>{keys}</p>{figure_row(figures, 'large')}"


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in settings.items():
        found |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return found


def _by_setting(scored: Sequence[Trial], best: Trial | None) -> Iterator[str]:
    flat = [(_flat(trial.settings), trial) for trial in scored]
    for name in dict.fromkeys(name for settings, _ in flat for name in settings):
        values = [settings[name] for settings, _ in flat if name in settings]
        if len(set(map(as_text, values))) > 1:
            places, axis = _laid_out(values)
            trials = (trial for settings, trial in flat if name in settings)
            yield _figure(name, list(zip(places, trials, strict=True)), axis, best, SMALL)


def _laid_out(values: list[Any]) -> tuple[list[float], Axis]:
    """Many numbers lie on a scale, and anything else in columns. Long lists count by their layers."""
    label = ""
    if all(isinstance(value, list) and value and isinstance(value[0], float) for value in values):
        values, label = [value[0] for value in values], "at the start"
    texts = set(map(as_text, values))
    if any(isinstance(value, list) for value in values) and sum(map(len, texts)) > 40:
        values, label = [len(value) if isinstance(value, list) else value for value in values], "layers"
        texts = set(map(as_text, values))
    are_numbers = all(type(value) in (int, float) for value in values)
    if are_numbers and (len(texts) > _MAX_CATEGORIES or sum(map(len, texts)) > 32):
        return values, Axis(label, log=min(values) > 0 and max(values) > 20 * min(values))
    if not are_numbers and len(texts) > _MAX_CATEGORIES:  # such as a choice between null and a range
        values = ["a number" if type(value) in (int, float) else value for value in values]
        texts = set(map(as_text, values))
    names = sorted(texts, key=float) if are_numbers else sorted(texts)
    return [names.index(as_text(value)) for value in values], Axis(label, names=names)


def _winner_table(study: Study, best: Trial) -> str:
    rows = [(name, as_text(value), str(study.plan.tree.nodes[name])) for name, value in best.settings.items()]
    seeds = ", ".join(map(score_text, study.fresh_scores(best.settings)))
    text = f"Trial {best.number}: {summaries.point_text(best.last)}."
    if seeds:
        text += f" On fresh seeds: {seeds}."
    return f"<p>{text}</p>" + table("settings", ["Setting", "Value", "Searched"], (map(escape, row) for row in rows))


def _trial_table(trials: Sequence[Trial], study: Study) -> str:
    names = list(study.plan.space)
    rows = [
        [
            *(str(trial.number), trial.result.outcome, score_text(trial.last.score)),
            *(f"{trial.last.steps:,}", duration_text(trial.last.seconds)),
            *(escape(as_text(trial.settings.get(name, ABSENT))) for name in names),
        ]
        for trial in trials[:_MAX_ROWS]
    ]
    listing = table("runs", ["Trial", "Outcome", "Score", "Steps", "Time", *map(escape, names)], rows)
    more = f"<p>study.log has {len(trials) - _MAX_ROWS} more.</p>" if len(trials) > _MAX_ROWS else ""
    return listing + more if rows else ""


def _errors(trials: Sequence[Trial]) -> str:
    by_cause: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        if trial.result.error and trial.result.repeat_of is None:
            by_cause.setdefault((trial.result.outcome, trial.result.cause), []).append(trial)
    parts = []
    for (outcome, cause), (first, *others) in sorted(by_cause.items())[:_MAX_ERRORS]:
        numbers = f"{first.number} and {len(others)} more" if others else first.number
        summary = f"Trial {numbers}, {outcome}: {cause}"
        details = f"{as_text(first.settings)}\n\n{first.result.error}"
        parts.append(f"<details><summary>{escape(summary)}</summary><pre>{escape(details)}</pre></details>")
    more = len(by_cause) - _MAX_ERRORS
    if more > 0:
        parts.append(f"<p>study.log has {more} more causes.</p>")
    return "".join(parts)


def _settings_table(settings: Mapping[str, Any]) -> str:
    rows = ([escape(name), markup.setting_text(value)] for name, value in settings.items())
    return table("settings", ["Setting", "Value"], rows)
