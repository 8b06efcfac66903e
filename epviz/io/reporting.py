"""Errors that name the file they came from."""

from __future__ import annotations

import contextlib
import gzip
import zlib
from collections.abc import Iterator

from epviz.io.container import DAMAGE
from epviz.io.errors import LoadError


@contextlib.contextmanager
def reporting(name: str) -> Iterator[None]:
    """Turns what reading a file raises into a LoadError. A ValueError's text is the cause."""
    try:
        yield
    except LoadError:
        raise
    except (*DAMAGE, OSError, zlib.error, MemoryError, ModuleNotFoundError) as error:
        raise LoadError(name, _cause(error).rstrip(".") + ".") from error


def _cause(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory for it"
    if isinstance(error, OSError) and not isinstance(error, gzip.BadGzipFile):
        return str(error.strerror or error)
    if type(error) in (ValueError, ModuleNotFoundError):
        return str(error)
    return f"it is cut short or damaged ({type(error).__name__}: {str(error)[:200]})"
