"""The arguments that every capture takes: where it writes, and how much it keeps."""

from __future__ import annotations

import numbers
import os
from pathlib import Path
from typing import Any, NamedTuple


class Limits(NamedTuple):
    folder: str
    every: int
    max_bytes: int | None
    when_full: str
    render_every: int | None

    @staticmethod
    def checked(
        folder: str | os.PathLike[str],
        every: int,
        max_bytes: int | None,
        when_full: str,
        render_every: int | None,
    ) -> Limits:
        """From what a user passed."""
        if "://" in os.fspath(folder):
            raise ValueError(f"Expected a local or mounted folder, got the URL {folder!r}.")
        if when_full not in ("stop", "rotate"):
            raise ValueError(f'Expected `when_full` to be "stop" or "rotate", got {when_full!r}.')
        return Limits(
            os.fspath(Path(folder).expanduser().absolute()),  # Tune changes the working directory.
            _count("every", every),
            None if max_bytes is None else _count("max_bytes", max_bytes),
            when_full,
            None if render_every is None else _count("render_every", render_every),
        )


def _count(name: str, value: Any) -> int:
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or number < 1 or number % 1:
        raise ValueError(f"Expected `{name}` to be a whole number of 1 or more, got {value!r}.")
    return int(number)
