"""Scatter charts as inline SVG, over a linear scale, a logarithmic one or named columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from corral.reporting.report.charts import BOTTOM, LEFT, RIGHT, TOP, level_rules, scale, short_number, ticks

_GOLDEN = 0.618034  # its multiples spread evenly over a column, however many there are
_LETTER_WIDTH = 6.5


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    style: str
    tip: str


@dataclass(frozen=True)
class Axis:
    label: str
    log: bool = False
    whole: bool = False
    names: Sequence[str] = ()
    """With these, a dot's x is the index of its column."""


def _marks(axis: Axis, places: Sequence[float], room: int) -> tuple[float, float, dict[float, str]]:
    """Both ends of the axis, and its labels by place."""
    if axis.names:
        longest = max(2, int(room / len(axis.names) / _LETTER_WIDTH))
        names = (name if len(name) <= longest else f"{name[: longest - 1]}…" for name in axis.names)
        return -0.5, len(axis.names) - 0.5, dict(enumerate(names))
    if axis.log:
        low, high = math.floor(min(places)), math.floor(max(places)) + 1
        return low, high, {power: short_number(10.0**power) for power in range(low, high + 1, (high - low) // 6 + 1)}
    marks = ticks(min(places), max(places), room // 60)
    return marks[0], marks[-1], {mark: short_number(mark, 6) for mark in marks if not (axis.whole and mark % 1)}


def scatter_chart(
    title: str, dots: Sequence[Dot], axis: Axis, size: tuple[int, int], stairs: Sequence[tuple[float, float]] = ()
) -> str:
    """Arguments are plain text. `stairs` are the corners of a stepped line, on a linear axis."""
    width, height = size
    floor, edge = height - BOTTOM, width - RIGHT
    places = [math.log10(dot.x) if axis.log else dot.x for dot in dots]
    first, last, marks = _marks(axis, places, edge - LEFT)
    if axis.names:
        places = [place + ((index * _GOLDEN) % 1 - 0.5) / 3 for index, place in enumerate(places)]
    levels = ticks(min(dot.y for dot in dots), max(dot.y for dot in dots), 5)
    to_x, to_y = scale(first, last, LEFT, edge), scale(levels[0], levels[-1], floor, TOP)

    parts = [f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">']
    parts += level_rules(levels, to_y, edge)
    parts += [f'<text x="{to_x(mark):.1f}" y="{floor + 18}">{escape(text)}</text>' for mark, text in marks.items()]
    parts.append(f'<text x="{(LEFT + edge) // 2}" y="{height - 4}">{escape(axis.label)}</text>')
    if stairs:
        steps = "".join(f"H{to_x(x):.1f}V{to_y(y):.1f}" for x, y in stairs[1:])
        parts.append(f'<path class="stairs" d="M{to_x(stairs[0][0]):.1f},{to_y(stairs[0][1]):.1f}{steps}H{edge}"/>')
    for place, dot in zip(places, dots, strict=True):
        centre = f'cx="{to_x(place):.1f}" cy="{to_y(dot.y):.1f}"'
        parts.append(f'<circle class="spot {dot.style}" {centre} r="3"><title>{escape(dot.tip)}</title></circle>')
    return "".join(parts) + "</svg>"
