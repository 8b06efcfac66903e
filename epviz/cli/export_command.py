"""`epviz export`."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from epviz.cli.shared import OnePath, ViewsFile, fail, read_views
from epviz.report import page
from epviz.sources import episodes_of
from epviz.wording import printable


def export(
    path: OnePath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")] = Path(
        "report.html"
    ),
    episodes: Annotated[int, typer.Option(min=1, help="How many to show, the worst first.")] = 10,
    views: ViewsFile = None,
) -> None:
    """Write one offline HTML file with timelines and findings, to attach to a bug report."""
    try:
        page.require_report_path(output)
        named = read_views(views)
        with warnings.catch_warnings(action="ignore"):  # The report lists the unreadable files.
            found = episodes_of(path)
        done = page.export(found, output, episodes, named, progress=sys.stderr.isatty())
    except (ValueError, OSError, ImportError) as error:
        fail(str(error), 2)
    for problem in done.problems:
        typer.echo(printable(str(problem)), err=True)
    typer.echo(printable(f"Wrote {output}. {done.sentence}"))
    if done.misfit is not None:
        fail(done.misfit, 2)
