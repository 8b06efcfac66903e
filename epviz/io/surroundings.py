"""What an answer depends on besides a run's files: the code, and what a process has defined."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

from epviz.io.disk import stamp_at

_LIBRARIES = (
    *("numpy", "gymnasium", "tree", "safetensors", "torch"),
    *("pyarrow", "lz4", "msgpack", "h5py", "PIL"),
)
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))


def _stamps() -> list[int]:
    return [stamp_at(str(path)).value for path in _SOURCES]


def _installed(name: str) -> int | None:
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) is not None and spec.origin:
            return stamp_at(spec.origin).value
    return None


# These are taken on import, since a process goes on running the code that it began with.
_AT_IMPORT = _stamps()
CODE = hashlib.sha256(b"\0".join(p.read_bytes() for p in _SOURCES if p.is_file())).hexdigest()
_PROGRAM = ascii((CODE, sys.version, *map(_installed, _LIBRARIES)))


def program() -> str | None:
    """It differs for other code. None if epviz has no source, or was edited since its import."""
    return _PROGRAM if _SOURCES and _stamps() == _AT_IMPORT else None


LookUps = dict[tuple[Callable[..., Any], tuple[str, ...]], str]
"""What some calls of `looks_around` functions gave."""

_NOTED: ContextVar[LookUps | None] = ContextVar("look-ups", default=None)


def looks_around(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function of texts that reading calls, and that gives other things in other processes.

    A cached outcome then holds only where the calls that went into it give the same.
    """

    @wraps(function)
    def noting(*texts: str) -> Any:
        result = function(*texts)
        if (noted := _NOTED.get()) is not None and (noting, texts) not in noted:
            noted[noting, texts] = repr(result)
        return result

    return noting


def with_look_ups(call: Callable[..., Any], *arguments: Any) -> tuple[Any, LookUps]:
    noted: LookUps = {}
    token = _NOTED.set(noted)
    try:
        return call(*arguments), noted
    finally:
        _NOTED.reset(token)


def still_hold(noted: LookUps) -> bool:
    return all(repr(function(*texts)) == result for (function, texts), result in noted.items())
