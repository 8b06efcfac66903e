"""The names of a capture's folders and files, which tell whose they are."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from epviz.io.errors import LoadError

ROTATED_AWAY = "the capture has rotated it away, to stay within max_bytes."
"""The cause of the LoadError for a file that was dropped after it had been listed."""

_FILE = re.compile(r"(\d{8})\.epv")
_WRITER = re.compile(r"\d{8}-\d{6}-[a-z]+-\d{3,}-[0-9a-f]{8}")
_ROTATING = re.compile(rf"{_WRITER.pattern}-rotating-([0-9a-f]{{8}})")


def file_name(number: int) -> str:
    return f"{number:08}.epv"


def file_number(name: str) -> int | None:
    """None for a name that no capture gives to a file of records."""
    return int(found[1]) if (found := _FILE.fullmatch(name)) else None


def writer_name(role: str, index: int, token: str) -> str:
    """The name of the folder of a runner, a Learner or a wrapper that starts to write now."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{role}-{index:03}-{token}"


def capture_of(file: str) -> str | None:
    """The folder that was given to `capture`, if that wrote the file. It makes no slow Path."""
    capture, writer = os.path.split(os.path.dirname(file))  # noqa: PTH120
    return os.path.abspath(capture) if _WRITER.match(writer) else None  # noqa: PTH100


def rotating_name(folder: str, run: str) -> str:
    """The name of a writer's folder, if the writers of a run may drop its files."""
    return f"{folder}-rotating-{run}"


def rotating_run(folder: str) -> str | None:
    """Reverses `rotating_name`."""
    return found[1] if (found := _ROTATING.fullmatch(folder)) else None


def is_rotated_away(path: str | os.PathLike[str]) -> bool:
    """Whether a path is that of a file that a capture was free to drop, and that is gone."""
    file = Path(path).absolute()
    is_ours = file_number(file.name) is not None and rotating_run(file.parent.name) is not None
    return is_ours and not file.exists() and file.parent.is_dir()  # It never drops a folder.


def is_rotation(problem: LoadError | None) -> bool:
    """Whether an episode is gone because its capture dropped it, which is no failure."""
    return problem is not None and problem.cause == ROTATED_AWAY
