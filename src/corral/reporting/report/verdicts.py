"""The sections that come from runs' verdicts. Every text in those passes through `escape`."""

from collections import Counter
from collections.abc import Sequence
from html import escape
from statistics import fmean

import numpy as np

from corral.core.text import count_text, score_text
from corral.reporting.diagnosis.verdict import POLICY, Finding, Histogram, Line, Verdict
from corral.reporting.report.charts import Curve, bar_chart, line_chart, short_number
from corral.reporting.report.groups import Group
from corral.reporting.report.markup import ABSENT, SMALL, figure, figure_row, key, section, table, without_panels
from corral.reporting.report.reading import Run
from corral.runs.storage.logs import STEPS

_MAX_PANELS = 40  # of one kind
_STYLES = {"best": 2, "worst": 4}  # green and red


def verdict_cards(groups: Sequence[Group]) -> str:
    """One for each group."""
    cards = ""
    for index, group in enumerate(groups):
        if verdicts := [run.verdict for run in group.runs if run.verdict]:
            label = f"<p>{key(index, group.label)}</p>" if len(groups) > 1 else ""
            has_problem = any(finding.is_problem for one in verdicts for finding in one.findings)
            mood = "bad" if has_problem else "good" if all(one.has_learned for one in verdicts) else "unknown"
            text = _of_run(group.runs[0], verdicts[0]) if len(group.runs) == 1 else _of_seeds(verdicts)
            cards += f'<div class="card verdict {mood}">{label}{text}</div>'
    return cards


def _of_run(run: Run, verdict: Verdict) -> str:
    headline, stop, rest = verdict.summary.partition(". ")
    if verdict.steps < (run.latest(STEPS) or 0):
        rest += f" That was at step {verdict.steps:,}, and the run has gone on since."
    findings = "".join(_finding(finding, "") for finding in verdict.findings)
    return f"<h2>Verdict: {escape(headline + stop)}</h2><p>{escape(rest)}</p>{findings}"


def _of_seeds(verdicts: list[Verdict]) -> str:
    """Each kind of finding once, with the evidence of the first seed that has it."""
    compared = [one for one in verdicts if one.has_learned is not None]
    headline = f"{sum(bool(one.has_learned) for one in compared)} of {count_text(len(compared), 'seed')} learned."
    names = {name: None for one in compared for name in one.scores}
    means = {name: fmean(one.scores[name] for one in compared if name in one.scores) for name in names}
    scores = ", ".join(f"{score_text(mean)} for {name}" for name, mean in means.items())
    findings = [finding for one in verdicts for finding in one.findings]
    counts, first = Counter(one.kind for one in findings), {one.kind: one for one in reversed(findings)}
    listed = "".join(_finding(first[kind], f"In {count} of {len(verdicts)}. ") for kind, count in counts.items())
    if not compared:
        return f"<h2>Verdict: no seed was compared with a baseline.</h2>{listed}"
    return f"<h2>Verdict: {headline}</h2><p>Their mean scores are {escape(scores)}.</p>{listed}"


def _finding(finding: Finding, how_often: str) -> str:
    return (
        f'<div class="finding {"bad" if finding.is_problem else "unknown"}"><b>{escape(finding.title)}</b> '
        f"{how_often}{escape(finding.evidence)}<p><small>Try</small> {escape(finding.advice)}</p></div>"
    )


def shown_run(groups: Sequence[Group]) -> Run | None:
    """The one whose episodes a page shows: the middle seed, if there is only one group."""
    runs = [run for run in groups[0].runs if run.verdict and POLICY in run.verdict.scores]
    runs.sort(key=lambda run: run.verdict.scores[POLICY] if run.verdict else 0)
    return runs[len(runs) // 2] if runs and len(groups) == 1 else None


def parts_table(verdict: Verdict) -> str:
    """What each reward term adds to the return of the policy, and to that of each baseline."""
    players = verdict.reward_parts
    rows = [
        [
            escape(
                name
                if (weight := verdict.reward_weights.get(name, 1)) == 1
                else f"{weight:g} \N{MULTIPLICATION SIGN} {name}"
            ),
            *(score_text(parts[name]) if name in parts else ABSENT for parts in players.values()),
        ]
        for name in {name: None for parts in players.values() for name in parts}
    ]
    rows.append(["<b>return</b>", *(f"<b>{score_text(sum(parts.values()))}</b>" for parts in players.values())])
    return table("runs", ["Term", *map(escape, players)], rows) if players else ""


def episode_sections(run: Run, is_one_of_many: bool) -> str:
    verdict = run.verdict
    assert verdict
    whose = f" <small>{escape(run.name)}</small>" if is_one_of_many else ""
    keys = "".join(
        key(_STYLES.get(name, 0), f"{name}: return {score_text(one.total_reward)} in {count_text(one.length, 'step')}")
        for name, one in verdict.episodes.items()
    )
    kinds = {kind: None for episode in verdict.episodes.values() for kind in episode.lines}
    steps = "".join(f"<h3>{escape(kind)}</h3>{_panels(verdict, kind)}" for kind in kinds)
    histograms = "".join(_histogram(name, one) for name, one in list(verdict.actions.items())[:_MAX_PANELS])
    return section(f"How actions are distributed{whose}", figure_row(histograms, "small")) + section(
        f"The best and the worst evaluation episode{whose}", steps and f"<p>{keys}</p>{steps}"
    )


def _panels(verdict: Verdict, kind: str) -> str:
    by_episode = {name: episode.lines.get(kind, {}) for name, episode in verdict.episodes.items()}
    figures, constant = "", {}
    for name in list({name: None for lines in by_episode.values() for name in lines})[:_MAX_PANELS]:
        curves = [_curve(_STYLES.get(which, 0), lines[name]) for which, lines in by_episode.items() if name in lines]
        if all(curve.low.min() == curve.high.max() for curve in curves):
            constant[name] = " and ".join(dict.fromkeys(short_number(curve.mean[0]) for curve in curves))
        else:
            figures += figure(name, line_chart(name, curves, "step", *SMALL))
    return figure_row(figures, "small") + without_panels(constant)


def _curve(style: int, line: Line) -> Curve:
    return Curve(style, *map(np.array, (line.steps, line.mean, line.low or line.mean, line.high or line.mean)))


def _histogram(name: str, histogram: Histogram) -> str:
    return figure(name, bar_chart(name, histogram.shares, histogram.low, histogram.high, histogram.is_discrete, *SMALL))
