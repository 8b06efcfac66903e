"""What goes wrong with files."""

from __future__ import annotations

import contextlib
import gzip
import os
import zipfile
import zlib
from collections.abc import Iterator

from safetensors import SafetensorError

from epviz.engine.errors import UnsupportedError
from epviz.io.limits import too_deep
from epviz.wording import printable

DAMAGE = (
    *(zipfile.BadZipFile, SafetensorError, EOFError, RecursionError, OverflowError),
    *(ValueError, TypeError, LookupError, AttributeError, AssertionError, RuntimeError),
)
"""What reading damaged data raises, here or in the libraries."""
_NO_MEMORY = "there is not enough memory for it"


class LoadError(ValueError):
    """A file that cannot be read: its name, and the cause."""

    def __init__(self, path: str | os.PathLike[str], cause: str) -> None:
        super().__init__(os.fspath(path), cause)
        self.path, self.cause = os.fspath(path), cause

    def __str__(self) -> str:
        cause = "\n".join(map(printable, self.cause.split("\n")))  # It may list several files.
        return f"Cannot read {printable(self.path)}: {cause}"


class UnreadableWarning(UserWarning):
    """Some of several files cannot be read. The command line lists those itself."""


def brief(text: str) -> str:
    """A problem for a list of several: without the lines of advice that may follow its first."""
    return text.partition("\n")[0]


def bare(error: LoadError) -> LoadError:
    """A copy to keep. The original's traceback holds on to all that was read of the file."""
    return LoadError(error.path, error.cause)


@contextlib.contextmanager
def reporting(name: str | os.PathLike[str], explained: bool = True) -> Iterator[None]:
    """Turns what reading a file raises into a LoadError.

    Args:
        explained: The text of a plain ValueError is the cause. Otherwise it is a sign of damage.
    """
    try:
        yield
    except LoadError:
        raise
    except (*DAMAGE, OSError, zlib.error, MemoryError, ModuleNotFoundError) as error:
        raise LoadError(name, printable(_cause(error, explained)).rstrip(".") + ".") from error


def _cause(error: BaseException, explained: bool) -> str:
    if isinstance(error, MemoryError):
        return _NO_MEMORY
    if isinstance(error, OSError) and not isinstance(error, gzip.BadGzipFile):
        return str(error.strerror or error)
    kind = type(error)
    if kind in (ModuleNotFoundError, UnsupportedError) or (explained and kind is ValueError):
        return str(error)
    return f"it is cut short or damaged ({type(error).__name__}: {str(error)[:200]})"


@contextlib.contextmanager
def located(place: str | None) -> Iterator[None]:
    """Turns whatever damaged data makes a decoder raise into a ValueError that says where."""
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:
        cause = _decoding_cause(error)
        raise ValueError(cause if place is None else f"{place}: {cause}") from error


def _decoding_cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return str(too_deep())
    if isinstance(error, MemoryError):
        return _NO_MEMORY
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return str(error) or f"it is damaged ({type(error).__name__})"
