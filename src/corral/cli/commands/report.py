from pathlib import Path
from typing import Annotated

import typer

from corral.cli.options import is_search
from corral.core.errors import InputError, import_extra
from corral.core.notices import notice


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Run folders, a folder of them, or a search.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default report.html: in the run, or here if there are several."),
    ] = None,
) -> None:
    """Write one HTML page that shows a run, or compares several."""
    if out is not None:
        out = out.expanduser()
        out = out / "report.html" if out.is_dir() else out
        if out.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"A report's name must end in .html, and {out} does not.")
    if searches := list(filter(is_search, runs)):
        if len(runs) > 1:
            raise InputError(f"{searches[0]} is a search, and has a report of its own. Name it alone.")
        import_extra("optuna", "search")
        from corral.tuning.running import report_search

        print(f"Wrote {report_search(runs[0], out)}")
        return

    from corral.reporting.report.groups import read_groups
    from corral.reporting.report.page import write_report
    from corral.runs.storage.folder import RunFolder
    from corral.runs.storage.seed_group import is_group

    groups = read_groups(runs)
    found = [run for group in groups for run in group.runs]
    problems = [problem for run in found for problem in run.problems]
    if not any(run.settings or run.columns for run in found):
        raise InputError(f"There is nothing to report. {problems[0]}")
    for problem in problems:
        notice(problem)
    if len(runs) == 1 and is_group(runs[0]):
        out = out or RunFolder(runs[0]).report
    out = out or (found[0].folder.report if len(found) == 1 else Path("report.html"))
    write_report(groups, out)
    print(f"Wrote {out}")
