"""The `epviz` command."""

import itertools
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated, NoReturn
from urllib.parse import quote

import typer

from epviz.cli.checking import check
from epviz.cli.exporting import export
from epviz.io.errors import LoadError
from epviz.io.loading import catalog
from epviz.timeline.text import printable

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
        help="Where the notebook goes. Default: here, or a temporary folder if that fails.",
        show_default=False,
    ),
]

# Left alone, JupyterLab fetches news, release notices and a list of extensions.
_OFFLINE = {
    "--LabApp.news_url": "None",
    "--LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager": "readonly",
}
_ROOT_OPTIONS = {"--ServerApp.root_dir", "--notebook-dir"}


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
    """Open a guided tour of the debugger in JupyterLab.

    It works on a new copy of the notebook, and never overwrites a file.
    """
    notebook = _place_notebook(_demo_notebook().read_bytes(), "epviz-demo", folder)
    _open_lab(notebook, lab_arguments or [])


@app.command()
def show(
    path: Annotated[str, typer.Argument(help="A file, a folder or a quoted glob.", metavar="PATH")],
    lab_arguments: _LabArguments = None,
    folder: _NotebookFolder = None,
) -> None:
    """Open a capture, an .epv file or RLlib's files in the debugger, in JupyterLab."""
    import nbformat  # It is slow to import, which the other commands need not wait for.
    from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

    source = str(Path(path).expanduser().absolute())
    try:
        with warnings.catch_warnings(action="ignore"):  # The debugger lists the unreadable files.
            found = catalog(source)
    except (LoadError, OSError, ImportError) as error:
        _fail(str(error), 2)
    if not found:
        _fail(f"There is no episode in {source}.", 2)
    cells = [
        new_markdown_cell("Run the cell below: click it, and press **Shift+Enter**.", id="hint"),
        new_code_cell(f"import epviz\n\nd = epviz.show({source!r})\nd", id="show"),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    content = nbformat.writes(new_notebook(cells=cells, metadata={"kernelspec": kernel}))
    _open_lab(_place_notebook(content.encode(), "epviz-show", folder), lab_arguments or [])


app.command()(check)
app.command()(export)


def _demo_notebook() -> Path:
    """A wheel has the notebooks inside the package, and a checkout has them beside it."""
    package = Path(__file__).parents[1]
    shipped = package / "notebooks" / "demo.ipynb"
    return shipped if shipped.exists() else package.parent / "notebooks" / "demo.ipynb"


def _place_notebook(content: bytes, stem: str, folder: Path | None) -> Path:
    """Write a notebook to `folder`. With none, try the working folder, then a temporary one."""
    try:
        return _write_new(content, stem, folder or Path.cwd())
    except OSError as error:
        if folder is not None:
            _fail(f"Cannot write the notebook to {folder}: {error.strerror}. Choose another --dir.")
        typer.echo(f"Cannot write here ({error.strerror}), so using a temporary folder.", err=True)
        return _write_new(content, stem, Path(tempfile.mkdtemp(prefix="epviz-")))


def _write_new(content: bytes, stem: str, folder: Path) -> Path:
    """Take the first name that is free, or that holds an untouched copy from an earlier run."""
    folder = folder.expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = folder / (f"{stem}.ipynb" if number == 1 else f"{stem}-{number}.ipynb")
        try:
            with path.open("xb") as file:
                file.write(content)
            break
        except FileExistsError:
            usable = path.is_file() and os.access(path, os.R_OK | os.W_OK)
            if usable and path.read_bytes() == content:
                break
    return path


def _lab_command(notebook: Path, arguments: Sequence[str]) -> list[str]:
    """JupyterLab refuses an option given twice, so ours give way to the user's."""
    given = {argument.partition("=")[0] for argument in arguments}
    options = dict(_OFFLINE)
    if not given & _ROOT_OPTIONS:
        options["--ServerApp.root_dir"] = str(notebook.parent)
        # The link that the terminal shows then leads to the notebook too.
        options["--LabApp.default_url"] = f"/lab/tree/{quote(notebook.name)}"
    ours = [f"{name}={value}" for name, value in options.items() if name not in given]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in most containers
        ours.append("--allow-root")
    return [sys.executable, "-m", "jupyterlab", str(notebook), *ours, *arguments]


def _open_lab(notebook: Path, arguments: Sequence[str]) -> NoReturn:
    """Become JupyterLab, so that Ctrl+C, signals and the exit status are its own."""
    typer.echo(f"Opening {notebook} in JupyterLab. Ctrl+C stops it.")
    command = _lab_command(notebook, arguments)
    # The kernel must be this Python, even if the user has registered another as "python3".
    environment = {"JUPYTER_PREFER_ENV_PATH": "1", **os.environ}
    if os.name == "nt":  # Windows cannot replace a process
        raise typer.Exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _fail(message: str, status: int = 1) -> NoReturn:
    typer.echo(f"Error: {printable(message)}", err=True)
    raise typer.Exit(status)


def main() -> None:
    """Run the command line."""
    app(prog_name="epviz")
