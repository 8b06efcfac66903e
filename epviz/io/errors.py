"""What goes wrong with files."""

from __future__ import annotations

import os


class LoadError(ValueError):
    """A file that cannot be read: its name, and the cause."""

    def __init__(self, path: str | os.PathLike[str], cause: str) -> None:
        super().__init__(os.fspath(path), cause)
        self.path, self.cause = os.fspath(path), cause

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.cause}"
