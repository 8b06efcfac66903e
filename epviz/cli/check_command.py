"""`epviz check`."""

import contextlib
import json
import sqlite3
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from epviz.checks.scan import scan
from epviz.checks.summary import RunSummary
from epviz.cli.check_text import text_of
from epviz.io.errors import DAMAGE
from epviz.io.workers import Workers
from epviz.rllib.cluster import ClusterError, connect
from epviz.views.view_sets import is_by_module, views_for
from epviz.wording import printable


def check(
    paths: Annotated[
        list[str],
        typer.Argument(
            help="Files, folders or quoted globs.", metavar="PATH...", show_default=False
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    views: Annotated[
        Path | None,
        typer.Option(
            help="A JSON file of the models' views, to check the lookback against.",
            metavar="FILE",
            readable=False,
            show_default=False,
        ),
    ] = None,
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
        named = None if views is None else _read_views(views)
        workers = contextlib.nullcontext(Workers()) if ray is None else connect(ray)
        with contextlib.redirect_stdout(sys.stderr), workers as ready:  # Stdout is the report's.
            summary = scan(paths, named, ready, progress)
    except (OSError, ValueError, ImportError, ClusterError) as error:
        failure = str(error)
    except sqlite3.Error as error:
        failure = f"Cannot keep a temporary index: {error}. Set TMPDIR to a folder with room."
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


def _read_views(path: Path) -> Any:
    """`{key: view}` or `{module id: {key: view}}`, where a view is a `to_dict()`."""
    try:
        data = json.loads(path.expanduser().read_bytes())
        if not isinstance(data, dict):
            raise ValueError(f"Expected an object of views by key, got a {type(data).__name__}.")
        if is_by_module(data):
            return {module: views_for(data, module) for module in data}
        return views_for(data, None)
    except (OSError, *DAMAGE) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, json.JSONDecodeError | UnicodeError):
            cause = f"it is not JSON ({error})"
        raise ValueError(f"Cannot read the views in {path}: {str(cause).rstrip('.')}.") from error
