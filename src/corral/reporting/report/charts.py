"""Line charts as inline SVG. A plotting library would take longer to import than a short run trains."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape

import numpy as np

from corral.core.spaces import Array

_MAX_POINTS = 200
_FEW_POINTS = 30  # up to here each point gets a dot
_COLOURS = 8
LEFT, RIGHT, TOP, BOTTOM = 54, 18, 10, 40


@dataclass(frozen=True)
class Curve:
    group: int
    x: Array
    mean: Array
    low: Array
    high: Array

    @classmethod
    def across(cls, group: int, series: Sequence[tuple[Array, Array]]) -> "Curve":
        """The mean and range, at each x, of the series that reach that far."""
        series = [(_averaged(x), _averaged(y)) for x, y in series]
        x = np.unique(np.concatenate([x for x, _ in series]))
        x = x[np.linspace(0, len(x) - 1, min(len(x), _MAX_POINTS + 2)).round().astype(int)]
        values = np.array([np.interp(x, *one, left=np.nan, right=np.nan) for one in series])
        return cls(group, x, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0))

    def against(self, axis: "Curve") -> "Curve":
        """The same curve over another quantity, such as the mean time that seeds took to each step."""
        return replace(self, x=np.maximum.accumulate(np.interp(self.x, axis.x, axis.mean)))


def _averaged(values: Array) -> Array:
    """Means of neighbours, where there are too many to draw. Both ends stay as they are."""
    if len(values) <= _MAX_POINTS + 2:
        return values
    edges = np.linspace(1, len(values) - 1, _MAX_POINTS + 1).astype(int)
    means = np.add.reduceat(values[:-1], edges[:-1]) / np.diff(edges)
    return np.concatenate([values[:1], means, values[-1:]])


def style_of(group: int) -> str:
    """CSS classes: a colour, and dashes once the colours run out."""
    return f"colour{group % _COLOURS}" + " dashed" * (group // _COLOURS % 2)


def short_number(value: float, digits: int = 3) -> str:
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{float(f'{value / size:.{digits}g}'):g}{unit}"
    return f"{float(f'{value:.{digits}g}') + 0:.{max(digits, 4)}g}"


def ticks(low: float, high: float, count: int) -> list[float]:
    """About `count` round values that enclose the range."""
    if high - low <= max(1e-4 * abs(high), 1e-100):
        margin = abs(high) / 10 if abs(high) > 1e-100 else 1
        low, high = low - margin, high + margin
    rough = (high - low) / count
    power = 10.0 ** math.floor(math.log10(rough))
    step = power * next((factor for factor in (1, 2, 2.5, 5) if factor * power >= rough), 10)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def scale(low: float, high: float, start: float, end: float) -> Callable[[Array | float], Array]:
    return lambda value: np.asarray(start + (value - low) / (high - low) * (end - start))


def level_rules(levels: Sequence[float], to_y: Callable[[float], Array], edge: int) -> Iterator[str]:
    for level in levels:
        y = to_y(level)
        yield f'<path class="rule" d="M{LEFT},{y:.1f}H{edge}"/>'
        yield f'<text class="y" x="{LEFT - 8}" y="{y + 4:.1f}">{short_number(level, 6)}</text>'


def line_chart(
    title: str, curves: Sequence[Curve], x_label: str, width: int, height: int, marks: Mapping[str, float] | None = None
) -> str:
    """`marks` are labelled levels, such as baselines. One that would flatten the curves is left out."""
    first, last = min(0, *(curve.x[0] for curve in curves)), max(1e-3, *(curve.x[-1] for curve in curves))
    low, high = min(curve.low.min() for curve in curves), max(curve.high.max() for curve in curves)
    reach = 3 * (high - low) or math.inf
    marks = {label: level for label, level in (marks or {}).items() if low - reach <= level <= high + reach}
    levels = ticks(min([low, *marks.values()]), max([high, *marks.values()]), 5)
    floor, edge = height - BOTTOM, width - RIGHT
    to_x, to_y = scale(first, last, LEFT, edge), scale(levels[0], levels[-1], floor, TOP)

    def points(x: Array, y: Array) -> str:
        pairs = np.column_stack([to_x(x), to_y(y)])
        return "%.1f,%.1f " * len(pairs) % tuple(pairs.ravel().tolist())

    parts = [f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">']
    parts += level_rules(levels, to_y, edge)
    for mark in ticks(first, last, width // 70):
        if first <= mark <= last:
            parts.append(f'<text x="{to_x(mark):.1f}" y="{floor + 18}">{short_number(mark, 6)}</text>')
    parts.append(f'<text x="{(LEFT + edge) // 2}" y="{height - 4}">{x_label}</text>')
    for index, (label, level) in enumerate(marks.items()):
        x = edge - index * (edge - LEFT) // len(marks)  # side by side, as their levels may be the same
        parts.append(f'<path class="mark" d="M{LEFT},{to_y(level):.1f}H{edge}"/>')
        parts.append(f'<text class="y" x="{x}" y="{to_y(level) - 5:.1f}">{escape(label)}</text>')
    for curve in curves:
        parts.append(f'<g class="{style_of(curve.group)}">')
        if (curve.low < curve.high).any():
            outline = points(curve.x, curve.low) + points(curve.x[::-1], curve.high[::-1])
            parts.append(f'<polygon class="band" points="{outline}"/>')
        parts.append(f'<polyline points="{points(curve.x, curve.mean)}"/>')
        if len(curve.x) <= _FEW_POINTS:
            for x, y in zip(curve.x.tolist(), curve.mean.tolist(), strict=True):
                tip = f"<title>{y:.5g} at {x:,.10g} {x_label}</title>"
                parts.append(f'<circle cx="{to_x(x):.1f}" cy="{to_y(y):.1f}" r="2.5">{tip}</circle>')
        parts.append("</g>")
    return "".join(parts) + "</svg>"


def bar_chart(
    title: str, shares: Sequence[float], low: float, high: float, is_discrete: bool, width: int, height: int
) -> str:
    """A histogram from `low` to `high`. If it is discrete, those are the values of its first and last bars."""
    levels, floor, edge = ticks(0, 100 * max(*shares, 0.01), 4), height - BOTTOM, width - RIGHT
    to_y, each = scale(0, levels[-1], floor, TOP), (edge - LEFT) / len(shares)
    parts = [f'<svg class="colour0" viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">']
    parts += level_rules(levels, to_y, edge)
    for index, share in enumerate(shares):
        top = to_y(100 * share)
        box = (
            f'x="{LEFT + (index + 0.06) * each:.1f}" y="{top:.1f}" width="{0.88 * each:.1f}" height="{floor - top:.1f}"'
        )
        parts.append(f"<rect {box}><title>{share:.1%}</title></rect>")
    if is_discrete:
        labels = {LEFT + (index + 0.5) * each: low + index for index in range(0, len(shares), len(shares) // 12 + 1)}
    else:
        labels = {LEFT: low, (LEFT + edge) / 2: low / 2 + high / 2, edge: high}
    parts += [f'<text x="{x:.1f}" y="{floor + 18}">{short_number(value)}</text>' for x, value in labels.items()]
    return "".join(parts) + f'<text x="{(LEFT + edge) // 2}" y="{height - 4}">percent of steps, by value</text></svg>'
