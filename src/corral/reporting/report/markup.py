"""The frame and the pieces that every report page shares. Arguments are HTML already, unless said otherwise."""

import json
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

from corral.reporting.report.charts import style_of

LARGE, SMALL = (520, 280), (340, 200)
ABSENT = "\N{EN DASH}"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"


def document(title: str, body: Iterable[str]) -> str:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title} - Corral</title><style>{style}</style></head>\n"
        f"<body><main>{''.join(body)}</main></body></html>\n"
    )


def section(title: str, content: str) -> str:
    return content and f"<section><h2>{title}</h2>{content}</section>\n"


def figure_row(figures: str, size: str) -> str:
    return figures and f'<div class="row {size}">{figures}</div>'


def figure(title: str, chart: str, note: str = "") -> str:
    """`title` is plain text."""
    caption = escape(title) + (note and f"<small>{note}</small>")
    return f'<figure class="card"><figcaption>{caption}</figcaption>{chart}</figure>'


def key(index: int, label: str) -> str:
    """A legend's entry for that line. `label` is plain text."""
    return f'<span class="key {style_of(index)}">{escape(label)}</span>'


def without_panels(constant: Mapping[str, str]) -> str:
    """A line for the quantities that never change, from their names and values as plain text."""
    listed = "; ".join(f"{name} = {value}" for name, value in constant.items())
    return listed and f"<p><small>Constant: {escape(listed)}</small></p>"


def table(kind: str, head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = ["".join(f"<th>{cell}</th>" for cell in head)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return f'<div class="card"><table class="{kind}"><tr>{"</tr><tr>".join(lines)}</tr></table></div>'


def tiles(facts: dict[str, str]) -> str:
    cells = (f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in facts.items())
    return f'<dl class="card">{"".join(cells)}</dl>'


def setting_text(value: Any) -> str:
    """Any setting's value, as escaped text."""
    try:
        return escape(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    except TypeError:  # YAML has types that JSON lacks
        return escape(str(value))
