"""The page's sections. Every text that comes from a run folder passes through `escape`."""

import base64
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from corral.algorithms.registry import canonical, names_code
from corral.core.files import write_atomically
from corral.core.text import duration_text, score_text
from corral.reporting.diagnosis.verdict import POLICY
from corral.reporting.report.charts import Curve, line_chart, short_number
from corral.reporting.report.groups import Group, short_env_name
from corral.reporting.report.levels import level_sections
from corral.reporting.report.markup import (
    ABSENT,
    LARGE,
    SMALL,
    document,
    figure,
    figure_row,
    key,
    section,
    setting_text,
    table,
    tiles,
    without_panels,
)
from corral.reporting.report.reading import Run
from corral.reporting.report.verdicts import episode_sections, parts_table, shown_run, verdict_cards
from corral.runs.progress import PHASES
from corral.runs.storage.logs import STEPS, column_name

MAX_VIDEO_BYTES = 10_000_000  # for the whole page
_MAX_CHARTS = 36  # in one section
_RETURN, _EVALUATION = "rollout/ep_rew_mean", "eval/mean_reward"
_PER_STEP, _RATING = "rollout/reward_per_step", "eval/rating"
_SECONDS, _SPEED = "time/time_elapsed", "time/fps"
_OF_LEVELS = "difficulty/", "curriculum/"
_OF_UPDATES = "train/", "auto/"
_SUMS, _MEANS = "info_sum/", "info_mean/"
_LENGTHS = {
    "rollout/ep_len_mean": "Training episode length",
    "eval/mean_ep_length": "Evaluation episode length",
}


def _algorithm_label(settings: Mapping[str, Any]) -> str:
    """From the stored name alone, since a report imports nothing that a run names."""
    algo = str(canonical(settings.get("algo")))
    return algo.rpartition(":")[2] if names_code(algo) else algo.upper()


def write_report(groups: Sequence[Group], path: Path) -> None:
    # A file name need not be valid Unicode.
    write_atomically(path, page(groups).encode(errors="replace"))


def page(groups: Sequence[Group]) -> str:
    runs = [run for group in groups for run in group.runs]
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    metrics = sorted({metric for run in runs for metric in run.columns})
    shown = (_RETURN, _EVALUATION, _RATING, "eval/std_reward", *_LENGTHS)
    of_env = [name for name in metrics if name.startswith(("rollout/", "eval/")) and name not in shown]
    difficulty, of_curriculum = ([name for name in metrics if name.startswith(kind)] for kind in _OF_LEVELS)
    of_updates = [name for name in metrics if name.startswith(_OF_UPDATES)]
    ours = "rollout/", "eval/", "time/", _SUMS, _MEANS, *_OF_LEVELS, *_OF_UPDATES
    terms = {name for run in runs if run.verdict for name in run.verdict.reward_weights}
    of_infos = [name for name in metrics if name.startswith(_MEANS) and name.removeprefix(_MEANS) not in terms]
    example, baselines = shown_run(groups), _baselines(groups)
    evolves = all("curriculum" in group.settings for group in groups)
    returns = _chart(groups, _RETURN, "Training return", LARGE)
    if not returns:  # no episode has ended
        returns = _chart(groups, _PER_STEP, "Training reward per step", LARGE)
        of_env = [name for name in of_env if name != _PER_STEP]
    scored = "Return on unseen levels" if evolves else "Evaluation return"
    if rating := _chart(groups, _RATING, "Elo rating, with random play at 0", LARGE):
        returns, scored = rating, "Return against random play"  # against itself, a return says nothing
    returns += _chart(groups, _EVALUATION, scored, LARGE, marks=baselines)
    speed = _chart(groups, _RETURN, "Training return by time", LARGE, _SECONDS)
    speed += _chart(groups, _SPEED, "Steps per second, since the start", LARGE)
    differing, shared = _settings(groups)
    body = [
        f"<header><p>Corral report</p><h1>{title}</h1><p>{_subtitle(groups)}</p></header>",
        *(f'<p class="problem">{escape(problem)}</p>' for run in runs for problem in run.problems),
        verdict_cards(groups),
        tiles(_facts(runs[0])) if len(runs) == 1 else _run_table(groups),
        _legend(groups) if len(runs) > 1 else "",
        section("Learning", figure_row(returns, "large")),
        section("What the reward is made of", _reward_parts(groups, sorted(terms), example)),
        section("Settings that differ", differing),
        section("Recorded values", _small_charts(groups, [name for name in metrics if not name.startswith(ours)])),
        section("Difficulty", _small_charts(groups, difficulty)),
        level_sections(groups),
        section("Curriculum", _small_charts(groups, of_curriculum)),
        section("Latest video", figure_row(_videos(groups), "clips")),
        section("Episodes", _small_charts(groups, [*_LENGTHS, *of_env, *of_infos])),
        episode_sections(example, len(runs) > 1) if example else "",
        section("Speed", figure_row(speed, "large")),
        section("Where the time went", _time_bars(groups)),
        section("Updates", _small_charts(groups, of_updates)),
        section("Settings", shared),
    ]
    return document(title, body)


def _subtitle(groups: Sequence[Group]) -> str:
    known = [group.settings for group in groups if "env" in group.settings]
    pairs = (f"{setting_text(_algorithm_label(one))} on {setting_text(short_env_name(one['env']))}" for one in known)
    return " · ".join(dict.fromkeys(pairs))


def _facts(run: Run) -> dict[str, str]:
    facts = (
        ("Best evaluation", run.highest(_EVALUATION), score_text),
        ("Last evaluation", run.latest(_EVALUATION), score_text),
        ("Training return", run.latest(_RETURN), score_text),
        ("Steps", run.latest(STEPS), "{:,.0f}".format),
        ("Time", run.latest(_SECONDS), duration_text),
        ("Steps per second", run.latest(_SPEED), "{:,.0f}".format),
    )
    if _RATING in run.columns:
        facts = (
            ("Best rating", run.highest(_RATING), score_text),
            ("Last rating", run.latest(_RATING), score_text),
            *facts[2:],
        )
    found = {name: ABSENT if value is None else show(value) for name, value, show in facts}
    return found | {"Seed": ABSENT if run.seed is None else setting_text(run.seed)}


def _baselines(groups: Sequence[Group]) -> dict[str, float]:
    """Only for one group, since others may have other rewards."""
    scores = [run.verdict.scores for run in groups[0].runs if run.verdict and len(groups) == 1]
    names = (name for name in scores[0] if name != POLICY and all(name in one for one in scores)) if scores else ()
    return {name: sum(one[name] for one in scores) / len(scores) for name in names}


def _reward_parts(groups: Sequence[Group], terms: list[str], example: Run | None) -> str:
    """One group has its terms in one chart, with their weights. Several have a chart for each term."""
    if not (example and example.verdict):
        return _small_charts(groups, [_SUMS + name for name in terms])
    curves, keys = [], ""
    for index, (name, weight) in enumerate(list(example.verdict.reward_weights.items())[:_MAX_CHARTS]):
        if curve := _curve(index, groups[0], column_name(_SUMS + name)):
            low, high = np.sort([weight * curve.low, weight * curve.high], axis=0)
            curves.append(Curve(index, curve.x, weight * curve.mean, low, high))
            keys += key(index, name)
    title = "Parts of the training return"
    chart = figure(title, f"{line_chart(title, curves, 'steps', *LARGE)}<p>{keys}</p>") if curves else ""
    return figure_row(chart + parts_table(example.verdict), "large")


def _run_table(groups: Sequence[Group]) -> str:
    rows = [[key(index, run.name), *_facts(run).values()] for index, group in enumerate(groups) for run in group.runs]
    return table("runs", ["Run", *_facts(groups[0].runs[0])], rows)


def _legend(groups: Sequence[Group]) -> str:
    keys = "".join(key(index, group.label) for index, group in enumerate(groups))
    if any(len(group.runs) > 1 for group in groups):
        keys += "<small>Lines are means over seeds; bands span the lowest to the highest.</small>"
    return f"<nav>{keys}</nav>"


def _curve(index: int, group: Group, metric: str) -> Curve | None:
    series = [one for run in group.runs if len((one := run.series(metric))[0])]
    return Curve.across(index, series) if series else None


def _chart(
    groups: Sequence[Group],
    metric: str,
    title: str,
    size: tuple[int, int],
    x: str = STEPS,
    marks: Mapping[str, float] | None = None,
) -> str:
    curves = []
    for index, group in enumerate(groups):
        curve = _curve(index, group, metric)
        if curve and x == STEPS:
            curves.append(curve)
        elif curve and (axis := _curve(index, group, x)):
            curves.append(curve.against(axis))
    if not curves:
        return ""
    chart = line_chart(title, curves, "steps" if x == STEPS else "seconds", *size, marks)
    return figure(title, chart, short_number(curves[0].mean[-1]) if len(groups) == 1 else "")


def _small_charts(groups: Sequence[Group], metrics: Sequence[str]) -> str:
    """A line that never changes gets no panel. A single value, or one that differs between runs, does."""
    changing, constant = [], {}
    for name in metrics:
        series = [run.series(name)[1] for group in groups for run in group.runs]
        if max(map(len, series)) > 1 and len(values := np.unique(np.concatenate(series))) == 1:
            constant[_LENGTHS.get(name, name)] = short_number(values[0])
        else:
            changing.append(name)
    charts = "".join(_chart(groups, name, _LENGTHS.get(name, name), SMALL) for name in changing[:_MAX_CHARTS])
    more = len(changing) - _MAX_CHARTS
    return (
        figure_row(charts, "small")
        + without_panels(constant)
        + (f"<p>progress.csv has {more} more.</p>" if more > 0 else "")
    )


def _time_bars(groups: Sequence[Group]) -> str:
    bars = ""
    for index, group in enumerate(groups):
        spent = {
            phase: sum(max(run.latest(f"time/{phase}_seconds") or 0, 0) for run in group.runs) / len(group.runs)
            for phase in (*PHASES, "curriculum")
        }
        if not (total := sum(spent.values())):
            continue
        shares = {phase: seconds / total for phase, seconds in spent.items() if seconds}
        pieces = "".join(f'<i class="{phase}" style="flex:{share:.4f}"></i>' for phase, share in shares.items())
        labels = "".join(
            f'<span class="key {phase}">{phase} {share:.0%} <small>{duration_text(spent[phase])}</small></span>'
            for phase, share in shares.items()
        )
        name = f"<p>{key(index, group.label)}</p>" if len(groups) > 1 else ""
        bars += f'<div class="time">{name}<div class="bar">{pieces}</div><p>{labels}</p></div>'
    return bars and f'<div class="card">{bars}</div>'


def _settings(groups: Sequence[Group]) -> tuple[str, str]:
    """Those that differ, and those that do not."""
    known = {
        key(index, group.label): group.settings | _provenance(group)
        for index, group in enumerate(groups)
        if group.settings
    }
    differing, shared = [], []
    for name in dict.fromkeys(name for settings in known.values() for name in settings):
        values = [setting_text(settings[name]) if name in settings else ABSENT for settings in known.values()]
        if len(set(values)) > 1:
            differing.append([escape(name), *values])
        else:
            shared.append([escape(name), values[0]])
    summary = f"{len(shared)} " + ("in common" if len(known) > 1 else "in all")
    listing = table("settings", ["Setting", "Value"], shared)
    return (
        table("settings", ["Setting", *known], differing) if differing else "",
        f"<details><summary>{summary}</summary>{listing}</details>" if shared else "",
    )


def _provenance(group: Group) -> dict[str, str]:
    return {f"{kind} of {name}": value for (kind, name), value in group.traits.items() if kind in ("source", "version")}


def _videos(groups: Sequence[Group]) -> str:
    """The newest clip of each group, while there is room."""
    figures, room = "", MAX_VIDEO_BYTES
    for group in groups:
        clips = [(run, videos[0]) for run in group.runs if (videos := run.videos())]
        if not clips:
            continue
        run, path = max(clips, key=lambda clip: clip[1].stat().st_mtime)
        try:
            if (size := path.stat().st_size) > room:
                player = f"<p>At {size / 1e6:.1f} MB, it is too large to be part of this page.</p>"
            else:
                player, room = _player(path), room - size
        except OSError as error:
            player = f"<p>It cannot be read: {escape(str(error.strerror))}.</p>"
        caption = f"<figcaption>{escape(run.name)}<small>videos/{escape(path.name)}</small></figcaption>"
        figures += f'<figure class="card">{caption}{player}</figure>'
    return figures


def _player(path: Path) -> str:
    data = base64.b64encode(path.read_bytes()).decode()
    if path.suffix.lower() == ".gif":
        return f'<img alt="The policy at play" src="data:image/gif;base64,{data}">'
    return f'<video controls autoplay loop muted playsinline src="data:video/mp4;base64,{data}"></video>'
