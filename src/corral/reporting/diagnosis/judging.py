"""From the evidence to a verdict, with what the report draws."""

import numpy as np

from corral.core.spaces import Array
from corral.core.text import score_text
from corral.nn.action_tables import UNBOUNDED, bounds
from corral.reporting.diagnosis.evidence import Evidence, Play
from corral.reporting.diagnosis.findings import RULES, RULES_WITHOUT_STEPS
from corral.reporting.diagnosis.reward_terms import term_steps, term_totals
from corral.reporting.diagnosis.verdict import POLICY, Finding, Histogram, Line, ShownEpisode, Verdict
from corral.runs.controllers import NEUTRAL_ACTION, RANDOM_PLAY
from corral.runs.recording import Recording, Trace

_MAX_POINTS, _BINS, _MAX_CHOICES = 200, 21, 40
_LARGEST = 1e100


def judge(evidence: Evidence) -> Verdict:
    with np.errstate(all="ignore"):  # a simulator's numbers may be of any size
        rules = RULES_WITHOUT_STEPS if evidence.play and evidence.play.recording.is_joint else RULES
        findings = sorted(filter(None, (rule(evidence) for rule in rules)), key=lambda one: not one.is_problem)
        play, weights = evidence.play, evidence.weights
        plays = ({POLICY: play} if play else {}) | evidence.baselines
        return Verdict(
            steps=evidence.progress.steps,
            summary=_summary(evidence, findings),
            has_learned=evidence.has_learned,
            scores={name: one.result.mean for name, one in plays.items()},
            findings=findings,
            reward_parts={name: term_totals(one.traces, weights) for name, one in plays.items()} if weights else {},
            reward_weights=weights,
            episodes=_best_and_worst(play, weights) if play else {},
            actions=_histograms(play) if play else {},
        )


def _summary(evidence: Evidence, findings: list[Finding]) -> str:
    if not (evidence.play and evidence.baselines):
        points, latest = evidence.progress.curve.points, evidence.progress.recent_return
        text = "The policy was not compared with a baseline, as evaluation was off, failed or had no time."
        if points and latest is not None:
            text += f" The training return went from {score_text(points[0].mean)} to {score_text(latest)}."
        return text
    *others, last = (f"{score_text(play.result.mean)} for {name}" for name, play in evidence.baselines.items())
    against = f"{', '.join(others)} and {last}" if others else last
    if evidence.unbeaten:
        is_baseline = evidence.unbeaten in (RANDOM_PLAY, NEUTRAL_ACTION) or not evidence.beats_random_play
        headline = "It has learned nothing useful." if is_baseline else "A fixed action does as well."
    else:
        headline = "It has learned, but look at this." if any(one.is_problem for one in findings) else "It has learned."
    which = (
        "last policy" if evidence.play.steps == evidence.progress.steps else f"policy of step {evidence.play.steps:,}"
    )
    if evidence.has_best_file and evidence.play.result.score >= (evidence.progress.best or 0):
        which = "best policy"
    return f"{headline} The {which} scores {score_text(evidence.play.result.mean)}, against {against}."


def _best_and_worst(play: Play, weights: dict[str, float]) -> dict[str, ShownEpisode]:
    traces = sorted((one for one in play.traces if len(one.rewards)), key=lambda one: one.episode.total_reward)
    chosen = zip(("best", "worst"), traces[-1:] + traces[:-1][:1], strict=False)
    return {name: _shown(trace, play.recording, weights) for name, trace in chosen}


def _shown(trace: Trace, recording: Recording, weights: dict[str, float]) -> ShownEpisode:
    observed = [column.name("observation") for column in recording.observed]
    acted = [column.name("action") for column in recording.acted]
    lines = {
        "Reward": {"reward": trace.rewards, **(term_steps([trace], weights))},
        "Actions": dict(zip(acted, trace.actions.T, strict=True)),
        "Observations": dict(zip(observed, trace.observations.T, strict=True)),
    }
    return ShownEpisode(
        total_reward=float(trace.episode.total_reward),
        length=trace.episode.length,
        lines={kind: {name: _line(values) for name, values in named.items()} for kind, named in lines.items()},
    )


def _rounded(values: Array) -> list[float]:
    """To about five digits of their range, which keeps the file small."""
    values = np.clip(np.nan_to_num(values), -_LARGEST, _LARGEST)
    size = float(np.ptp(values) or np.abs(values).max() or 1)
    rounded: list[float] = values.round(min(5 - int(np.log10(size)), 100)).tolist()
    return rounded


def _line(values: Array) -> Line:
    if len(values) <= _MAX_POINTS:
        return Line(steps=list(range(len(values))), mean=_rounded(values))
    edges = np.linspace(0, len(values), _MAX_POINTS + 1).astype(int)
    starts = edges[:-1]
    low, high = (_rounded(extreme.reduceat(values, starts)) for extreme in (np.minimum, np.maximum))
    return Line(
        steps=starts.tolist(), mean=_rounded(np.add.reduceat(values, starts) / np.diff(edges)), low=low, high=high
    )


def _histograms(play: Play) -> dict[str, Histogram]:
    histograms, actions = {}, play.actions
    for column, values in zip(play.recording.acted, actions.T, strict=True) if len(actions) else ():
        low, high = (float(bound[column.entry]) for bound in bounds(column.leaf))
        if not high - low < UNBOUNDED:
            low, high = float(values.min()), float(values.max())
        is_discrete = column.leaf.dtype.kind != "f" and high - low < _MAX_CHOICES
        bins, span = (int(high - low) + 1, (low - 0.5, high + 0.5)) if is_discrete else (_BINS, (low, high))
        shares = np.bincount(np.digitize(values, np.linspace(*span, bins + 1)[1:-1]), minlength=bins) / len(values)
        histograms[column.name("action")] = Histogram(
            low=low, high=high, is_discrete=is_discrete, shares=_rounded(shares)
        )
    return histograms
