"""`epviz export`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from epviz.cli.exits import fail
from epviz.report import page
from epviz.sources import episodes_of
from epviz.wording import printable


def export(
    path: Annotated[str, typer.Argument(help="A file, a folder or a quoted glob.", metavar="PATH")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")] = Path(
        "report.html"
    ),
    episodes: Annotated[int, typer.Option(min=1, help="How many to show, the worst first.")] = 10,
) -> None:
    """Write one offline HTML file with timelines and findings, to attach to a bug report."""
    try:
        page.require_report_path(output)
        with warnings.catch_warnings(action="ignore"):  # The report lists the unreadable files.
            found = episodes_of(path)
        console = Console(stderr=True)
        quiet = not console.is_terminal
        indices = track(
            range(len(found)), "Checking", console=console, transient=True, disable=quiet
        )
        summary = page.export(found, output, episodes, indices)
    except (ValueError, OSError, ImportError) as error:
        fail(str(error), 2)
    for problem in found.problems:
        typer.echo(printable(str(problem)), err=True)
    typer.echo(printable(f"Wrote {output}. {summary}"))
