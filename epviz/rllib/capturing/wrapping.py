"""Standing in for a part of one of RLlib's objects, for the length of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


class Tap:
    """Stands in for a connector pipeline, and routes calls of it through `through`."""

    def __init__(self, pipeline: Any, through: Callable[..., Any]) -> None:
        self._pipeline, self._through = pipeline, through

    def __call__(self, **kwargs: Any) -> Any:
        return self._through(self._pipeline, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_pipeline"), name)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Only within the block, so that checkpoints and copies never hold the replacement."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:
            del attributes[name]
            attributes.update(before)
