"""The sections of an evolving run: lineage, past levels and forgetting. They come from its files alone."""

import base64
import json
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from corral.core.errors import InputError
from corral.core.text import score_text
from corral.reporting.report.charts import Curve, line_chart, short_number, style_of
from corral.reporting.report.groups import Group
from corral.reporting.report.markup import LARGE, figure_row, section
from corral.reporting.report.reading import MAX_LOG_BYTES, Run
from corral.runs.storage.log_file import current_path

_MAX_PICTURE_BYTES = 500_000
_MAX_FIGURES = 12  # in a row
_COHORTS = 4


def level_sections(groups: Sequence[Group]) -> str:
    """For the first run of each group."""
    parts = {"Lineage": "", "Levels that it trained on": "", "Forgetting": ""}
    for run in (group.runs[0] for group in groups if group.runs[0].folder.levels.scores.is_file()):
        label = f"<p>{escape(run.name)}</p>" if len(groups) > 1 or len(groups[0].runs) > 1 else ""
        try:
            if not (scores := _read_scores(run)):
                continue
            found = _figures(run, scores[-1]["lineage"]), _figures(run, scores[-1]["gallery"]), _forgetting(scores)
        except (InputError, OSError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            found = f'<p class="problem">Its levels cannot be read: {escape(str(error))}</p>', "", ""
        for title, content in zip(parts, found, strict=True):
            parts[title] += content and label + content
    return "".join(section(title, content) for title, content in parts.items())


def _read_scores(run: Run) -> list[dict[str, Any]]:
    path = current_path(run.folder.levels.scores)
    run.folder.check_no_links(path, advice="To show it, put a copy in its place.")
    if path.stat().st_size > MAX_LOG_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_LOG_BYTES:,} bytes.")
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]  # a crash may cut the last line off


def _figures(run: Run, records: list[dict[str, Any]]) -> str:
    figures = ""
    for record in records[:_MAX_FIGURES]:
        facts = {"kept at step": short_number(record["steps"]), "return then": score_text(record["reward"])}
        facts |= {} if record["parent"] is None else {"parent": record["parent"], "generation": record["generation"]}
        facts |= {name: short_number(value) for name, value in record["measures"].items()}
        lines = "".join(f"<small>{escape(name)}<b>{escape(str(value))}</b></small>" for name, value in facts.items())
        caption = f"<figcaption>Level {int(record['id']):,}</figcaption>"
        figures += f'<figure class="card">{caption}{_picture(run, record)}{lines}</figure>'
    return figure_row(figures, "levels")


def _picture(run: Run, record: dict[str, Any]) -> str:
    path = run.folder.levels.picture(record["id"])
    if not path.is_file() or path.stat().st_size > _MAX_PICTURE_BYTES:
        return f"<pre>{escape(record['excerpt'])}</pre>"
    run.folder.check_no_links(path, advice="To show it, put a copy in its place.")
    return f'<img alt="The level" src="data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}">'


def _forgetting(scores: list[dict[str, Any]]) -> str:
    """A line for each part of the past levels, in the order of training, from when all of that part were scored."""
    past = scores[-1]["past"]
    returns = [{level: float(score) for level, _, score in one["past"]} for one in scores]
    curves, keys = [], ""
    for index, part in enumerate(np.array_split(np.array(past), min(_COHORTS, len(past))) if past else ()):
        levels = part[:, 0].tolist()
        points = [
            (one["steps"], np.mean([found[level] for level in levels]))
            for one, found in zip(scores, returns, strict=True)
            if found.keys() >= set(levels)
        ]
        x, y = np.array(points, float).T
        curves.append(Curve.across(index, [(x, y)]))
        when = " to ".join(dict.fromkeys(short_number(step) for step in part[[0, -1], 1].tolist()))
        keys += f'<span class="key {style_of(index)}">{len(levels):,} from step {when}</span>'
    if not curves:
        return ""
    title = "Return on past levels, by when it first trained on them"
    chart = line_chart(title, curves, "steps", *LARGE) + f'<p class="time">{keys}</p>'
    return figure_row(f'<figure class="card"><figcaption>{title}</figcaption>{chart}</figure>', "large")
