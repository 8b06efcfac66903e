"""Placing notebooks where the user can change them, and opening them in JupyterLab."""

import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

import typer

from epviz.cli.terminal import fail
from epviz.wording import printable

# Tells our copy of this edition of the course from any other folder.
_MARKER = ".epviz-course"

# Left alone, JupyterLab fetches news, release notices and a list of extensions.
_OFFLINE = {
    "--LabApp.news_url": "None",
    "--LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager": "readonly",
}
_ROOT_OPTIONS = {"--ServerApp.root_dir", "--notebook-dir"}


def place_notebook(content: bytes, stem: str, folder: Path | None) -> Path:
    """Take the first name that is free, or that holds an untouched copy from an earlier run."""

    def write(parent: Path) -> Path:
        paths = _numbered(parent, stem, ".ipynb")
        return next(path for path in paths if _create(path, content) or _holds(path, content))

    return _somewhere(write, folder)


def place_course(files: Mapping[str, bytes], stem: str, folder: Path | None) -> Path:
    """Copy `files` into a folder of their own, under their own names, so that links hold.

    An earlier copy is used again: the learner's changes stay, and what is missing comes back.
    """
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest().encode()

    def write(parent: Path) -> Path:
        target = next(path for path in _numbered(parent, stem) if _claim(path, files, digest))
        for path in itertools.takewhile(target.__ne__, _numbered(parent, stem)):
            if os.access(path / _MARKER, os.F_OK):
                typer.echo(f"Your earlier copy of the course stays in {path.name}, untouched.")
        changed = []
        for name, content in files.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if not _create(target / name, content) and not _holds(target / name, content):
                changed.append(name)
        if changed:
            typer.echo(f"Keeping your {', '.join(changed)}. Delete a file to get a fresh copy.")
        return target

    return _somewhere(write, folder)


def _somewhere(write: Callable[[Path], Path], folder: Path | None) -> Path:
    """Write in `folder`. With none, try the working folder, then a temporary one."""
    try:
        parent = (folder or Path.cwd()).expanduser().resolve()
        parent.mkdir(parents=True, exist_ok=True)
        return write(parent)
    except OSError as error:
        if folder is not None:
            fail(f"Cannot write the notebook to {folder}: {error.strerror}. Choose another --dir.")
        typer.echo(f"Cannot write here ({error.strerror}), so using a temporary folder.", err=True)
        return write(Path(tempfile.mkdtemp(prefix="epviz-")).resolve())


def _numbered(parent: Path, stem: str, suffix: str = "") -> Iterator[Path]:
    yield parent / f"{stem}{suffix}"
    yield from (parent / f"{stem}-{number}{suffix}" for number in itertools.count(2))


def _create(path: Path, content: bytes) -> bool:
    """Write a file, unless the name is taken. Half a file would later pass for the user's."""
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except OSError:
        path.unlink()
        raise
    return True


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and os.access(path, os.R_OK | os.W_OK) and path.read_bytes() == content


def _claim(folder: Path, files: Mapping[str, bytes], digest: bytes) -> bool:
    """Make the folder, or find that it is an earlier copy with nothing in the way of a file."""
    try:
        folder.mkdir()
    except FileExistsError:
        if not os.access(folder, os.W_OK | os.X_OK) or not _holds(folder / _MARKER, digest):
            return False
        paths = [folder / name for name in files]
        folders = [folder / parent for name in files for parent in Path(name).parents]
        return all(path.is_file() or not os.path.lexists(path) for path in paths) and all(
            path.is_dir() or not os.path.lexists(path) for path in folders
        )
    return _create(folder / _MARKER, digest)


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


def open_lab(notebook: Path, arguments: Sequence[str]) -> NoReturn:
    """Become JupyterLab, so that Ctrl+C, signals and the exit status are its own."""
    typer.echo(f"Opening {printable(str(notebook))} in JupyterLab. Ctrl+C stops it.")
    command = _lab_command(notebook, arguments)
    # The kernel must be this Python, even if the user has registered another as "python3".
    environment = {"JUPYTER_PREFER_ENV_PATH": "1", **os.environ}
    if os.name == "nt":  # Windows cannot replace a process
        raise typer.Exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
