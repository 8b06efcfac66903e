"""The `epviz` command."""

import warnings
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from epviz.cli.check_command import check
from epviz.cli.export_command import export
from epviz.cli.notebooks import open_lab, place_course, place_notebook
from epviz.cli.shared import OnePath, fail
from epviz.io.errors import LoadError
from epviz.io.loader import readable_index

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
def demo(
    lab_arguments: _LabArguments = None,
    folder: _NotebookFolder = None,
) -> None:
    """Open a tour of the debugger, and a course of six lessons, in JupyterLab.

    It works on a copy, in the folder epviz-demo. A later run keeps your changes there.
    """
    from epviz.course.lessons import TOUR, course_files  # The course imports the widgets.

    notebook = place_course(course_files(), "epviz-demo", folder) / TOUR
    open_lab(notebook, lab_arguments or [])


@app.command()
def show(
    path: OnePath,
    lab_arguments: _LabArguments = None,
    folder: _NotebookFolder = None,
) -> None:
    """Open a capture, an .epv file or RLlib's files in the debugger, in JupyterLab."""
    import nbformat  # It is slow to import, which the other commands need not wait for.
    from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

    source = str(Path(path).expanduser().absolute())
    try:
        with warnings.catch_warnings(action="ignore"):  # The debugger lists the unreadable files.
            found = readable_index(source)
    except (LoadError, OSError, ImportError) as error:
        fail(str(error), 2)
    if not found:
        fail(f"There is no episode in {source}.", 2)
    cells = [
        new_markdown_cell("Run the cell below: click it, and press **Shift+Enter**.", id="hint"),
        new_code_cell(f"import epviz\n\nd = epviz.show({source!r})\nd", id="show"),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    content = nbformat.writes(new_notebook(cells=cells, metadata={"kernelspec": kernel}))
    open_lab(place_notebook(content.encode(), "epviz-show", folder), lab_arguments or [])


app.command()(check)
app.command()(export)


def main() -> None:
    """Run the command line."""
    app(prog_name="epviz")
