"""`epviz check`."""

import contextlib
import json
import sys
from typing import Annotated

import typer

from epviz.checks.scan import scan
from epviz.checks.summary import RunSummary
from epviz.cli.check_text import text_of
from epviz.cli.shared import ViewsFile, read_views
from epviz.rllib.cluster import ClusterError, connect
from epviz.wording import printable


def check(
    paths: Annotated[
        list[str],
        typer.Argument(
            help="Files, folders or quoted globs.", metavar="PATH...", show_default=False
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    views: ViewsFile = None,
    ray: Annotated[
        str | None,
        typer.Option(
            help="Spread the work over this Ray cluster, whose nodes must see the same files.",
            metavar="ADDRESS",
            show_default=False,
        ),
    ] = None,
    progress: Annotated[
        bool | None,
        typer.Option(
            "--progress/--no-progress",
            help="Show progress on stderr. Default: in a terminal, or once it takes long.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Look for lost or wrong data in a capture, .epv files or RLlib's files.

    Exits with 0 if there are no errors, 1 if there are, and 2 if some input cannot be read.
    """
    if progress is None and sys.stderr.isatty():
        progress = True
    summary, failure = RunSummary(), None
    try:
        named = read_views(views)
        workers = contextlib.nullcontext() if ray is None else connect(ray)
        with contextlib.redirect_stdout(sys.stderr), workers as ready:  # Stdout is the report's.
            summary = scan(paths, named, ready, progress)
    except (OSError, ValueError, ImportError, ClusterError) as error:
        failure = str(error)
    report = summary.to_dict()
    failure, has_results = failure or report["failure"], report["episodes"] or report["unreadable"]
    if failure is None and not has_results:
        failure = f"There is no episode in {', '.join(paths)}."
    if failure is not None:
        typer.echo(f"Error: {printable(failure)}", err=True)
    if as_json:
        typer.echo(json.dumps(report | {"failure": failure}, indent=2))
    elif has_results:
        encoding = sys.stdout.encoding or "utf-8"
        typer.echo(text_of(report).encode(encoding, "backslashreplace").decode(encoding))
    raise typer.Exit(summary.exit_status)
