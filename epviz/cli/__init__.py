"""The `epviz` command."""

import contextlib
import gc
import json
import re
import sys
import warnings
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from epviz.checks.scan import scan
from epviz.checks.summary import RunSummary
from epviz.cli.notebooks import open_lab, place_course, place_notebook
from epviz.cli.terminal import fail, plain_warnings, text_of
from epviz.io.catalog import FileNote
from epviz.io.errors import DAMAGE, LoadError, brief
from epviz.report import page
from epviz.rllib.cluster import ClusterError, connect
from epviz.sources import episodes_of
from epviz.tables.tabling import TableRows
from epviz.views.view_sets import is_by_module, views_for
from epviz.wording import count, printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_LabArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="-- JUPYTERLAB_ARGS",
        help="Passed on to JupyterLab, as in: -- --no-browser --port 9000",
        show_default=False,
    ),
]
_NotebookFolder = Annotated[
    Path | None,
    typer.Option(
        "--dir",
        help="Where to put notebooks. Default: here, or a temporary folder if that fails.",
        show_default=False,
    ),
]
_OnePath = Annotated[str, typer.Argument(help="A file, a folder or a quoted glob.", metavar="PATH")]
_ViewsFile = Annotated[
    Path | None,
    typer.Option(
        help="A JSON file of the models' views, to check the lookback against.",
        metavar="FILE",
        readable=False,
        show_default=False,
    ),
]
_Paths = Annotated[
    list[str],
    typer.Argument(help="Files, folders or quoted globs.", metavar="PATH...", show_default=False),
]
_RayAddress = Annotated[
    str | None,
    typer.Option(
        help="Spread the work over this Ray cluster, whose nodes must see the same files.",
        metavar="ADDRESS",
        show_default=False,
    ),
]
_ShowProgress = Annotated[
    bool | None,
    typer.Option(
        "--progress/--no-progress",
        help="Show progress on stderr. Default: in a terminal, or once it takes long.",
        show_default=False,
    ),
]
_Ignore = Annotated[
    list[str] | None,
    typer.Option(help="Leave out these findings. Repeat it, or use commas.", metavar="CODE"),
]
_Rules = Annotated[
    list[str] | None,
    typer.Option(
        help="A check of your own, such as 'my-code: reward < -10'. Repeat it.",
        metavar="'CODE: RULE'",
    ),
]
_Output = Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"epviz {metadata.version('epviz-rl')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A visual debugger for multi-agent RL episodes."""


@app.command()
def demo(lab_arguments: _LabArguments = None, folder: _NotebookFolder = None) -> None:
    """Open a tour of the debugger, and a course of eight lessons, in JupyterLab.

    It works on a copy, in the folder epviz-demo. A later run keeps your changes there.
    """
    from epviz.course.lessons import TOUR, course_files  # The course imports the widgets.

    notebook = place_course(course_files(), "epviz-demo", folder) / TOUR
    open_lab(notebook, lab_arguments or [])


@app.command()
def show(
    path: _OnePath,
    lab_arguments: _LabArguments = None,
    folder: _NotebookFolder = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep up with training. There may be no file yet.")
    ] = False,
) -> None:
    """Open a capture, a dataset, .epv or RLlib's files in the debugger, in JupyterLab."""
    import nbformat  # It is slow to import, which the other commands need not wait for.
    from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

    source = str(Path(path).expanduser().absolute())
    if not follow:
        _require_episodes(source)
    arguments = repr(source) + ", follow=True" * follow
    cells = [
        new_markdown_cell("Run the cell below: click it, and press **Shift+Enter**.", id="hint"),
        new_code_cell(f"import epviz\n\nd = epviz.show({arguments})\nd", id="show"),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    content = nbformat.writes(new_notebook(cells=cells, metadata={"kernelspec": kernel}))
    open_lab(place_notebook(content.encode(), "epviz-show", folder), lab_arguments or [])


@app.command()
def check(
    paths: _Paths,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    views: _ViewsFile = None,
    ray: _RayAddress = None,
    progress: _ShowProgress = None,
    ignore: _Ignore = None,
    rule: _Rules = None,
) -> None:
    """Look for lost or wrong data in a capture, a dataset, .epv files or RLlib's files.

    Exits with 0 if there are no errors, 1 if there are, and 2 if some input cannot be read.
    """
    if progress is None and sys.stderr.isatty():
        progress = True
    summary, failure = RunSummary(), None
    notes: list[FileNote] = []
    try:
        named, rules = _read_views(views), _read_rules(rule)
        codes = [code.strip() for given in ignore or () for code in given.split(",")]
        workers = contextlib.nullcontext() if ray is None else connect(ray)
        aside = contextlib.redirect_stdout(sys.stderr)  # Stdout is the report's.
        with aside, workers as ready, plain_warnings() as notes:
            summary = scan(paths, named, ready, progress, codes, rules)
    except (OSError, ValueError, ImportError, ClusterError) as error:
        failure = str(error)
    report = summary.to_dict()
    failure = failure or report["failure"]
    has_results = report["episodes"] or report["unreadable"] or report["findings"]
    if failure is None and not has_results:
        failure = f"There is no episode in {', '.join(paths)}."
    if failure is not None:
        typer.echo(f"Error: {printable(failure)}", err=True)
    if as_json:
        report |= {"failure": failure, "notes": [note._asdict() for note in notes]}
        typer.echo(json.dumps(report, indent=2))
    elif has_results:
        encoding = sys.stdout.encoding or "utf-8"
        typer.echo(text_of(report).encode(encoding, "backslashreplace").decode(encoding))
    raise typer.Exit(summary.exit_status)


@app.command()
def export(
    path: _OnePath,
    output: _Output = Path("report.html"),
    episodes: Annotated[int, typer.Option(min=1, help="How many to show, the worst first.")] = 10,
    views: _ViewsFile = None,
) -> None:
    """Write one offline HTML file with the run's overview and its worst episodes."""
    try:
        page.require_report_path(output)
        named = _read_views(views)
        verb = "Replaced" if output.exists() else "Wrote"
        with plain_warnings():
            found = episodes_of(path)
            done = page.export(found, output, episodes, named, progress=sys.stderr.isatty())
    except (ValueError, OSError, ImportError) as error:
        fail(str(error), 2)
    for problem in done.problems:
        typer.echo(printable(brief(str(problem))), err=True)
    typer.echo(printable(f"{verb} {output}. {done.sentence}"))
    if done.misfit is not None:
        fail(done.misfit, 2)


@app.command()
def table(
    paths: _Paths,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .parquet or .csv file.")],
    per: Annotated[
        str, typer.Option(help="What a row is.", metavar="episode|agent|step")
    ] = "episode",
    observations: Annotated[
        bool, typer.Option("--observations", help="Add the observations to a table of steps.")
    ] = False,
    leaf: Annotated[
        list[str] | None,
        typer.Option(help="Add only this leaf of the observations. Repeat it.", metavar="PATH"),
    ] = None,
    progress: _ShowProgress = None,
) -> None:
    """Write a run as a table of its episodes, agents or steps.

    Exits with 2 if some input cannot be read. The table then has the rest.
    """
    from epviz.tables.table_files import require_table_path, write_table  # It imports pandas.

    output = output.expanduser()
    try:
        require_table_path(output)
        rows = TableRows(per, leaf or observations)
        with plain_warnings():
            found = episodes_of(paths)
        if not found:
            raise ValueError(f"There is no episode in {', '.join(paths)}.{found.why_empty()}")
        if found.is_read_from(output):
            raise ValueError(f"Cannot write {output}: the run is read from it.")
        verb = "Replaced" if output.exists() else "Wrote"
        shown = sys.stderr.isatty() or None if progress is None else progress
        with plain_warnings():
            write_table(output, rows.schema, rows.batches(found, shown))
    except (ValueError, OSError, ImportError) as error:
        fail(str(error), 2)
    for line in (*(brief(str(problem)) for problem in found.problems), *rows.remarks()):
        typer.echo(printable(line), err=True)
    size = f"{count(rows.size, 'row')} and {count(len(rows.schema.kinds), 'column')}"
    read = count(len(found) - len(rows.problems), "episode")
    typer.echo(printable(f"{verb} {output}: {size}, from {read}."))
    raise typer.Exit(2 if found.problems or rows.has_failed else 0)


def _require_episodes(source: str) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # The debugger lists the unreadable files.
            found = episodes_of(source)
    except (LoadError, OSError, ImportError) as error:
        fail(str(error), 2)
    if not found:
        fail(f"There is no episode in {source}.{found.why_empty()}", 2)


def _read_rules(given: list[str] | None) -> dict[str, str]:
    rules = {}
    for text in given or ():
        if not (named := re.fullmatch(r"\s*([\w.\- ]+?)\s*:(.*)", text, re.DOTALL)):
            raise ValueError(f"Expected a rule such as 'my-code: reward < -10', got {text!r}.")
        if named[1] in rules:
            raise ValueError(f"Two rules have the code {named[1]!r}.")
        rules[named[1]] = named[2].strip()
    return rules


def _read_views(path: Path | None) -> Any:
    """`{key: view}` or `{module id: {key: view}}`, where a view is a `to_dict()`."""
    if path is None:
        return None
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


def main() -> None:
    """Run the command line."""
    gc.freeze()  # What the imports have made stays, so no collection need walk through it.
    gc.set_threshold(10_000)  # Reading makes many small containers, and hardly any cycles.
    app(prog_name="epviz")
