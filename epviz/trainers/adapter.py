"""What makes another library's object a source."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from epviz.io.catalog import Entry


class Adapter(NamedTuple):
    """`knows` must not import the library, and `entries` must not change the object."""

    name: str  # For the message that names the known sources.
    knows: Callable[[Any], bool]
    entries: Callable[[Any], Iterable[Entry]]
