"""Copies of what passes through a capture, which stay as they are until they are written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from epviz.engine.leaves import is_array, is_tensor, to_host
from epviz.engine.values import ATOMS, freeze, map_leaves
from epviz.io.formats.epv.codec import Decoder, Encoder


class Copier:
    """`taken` counts the bytes of the arrays that `copy` has copied."""

    def __init__(self, on_unstorable: Callable[[str], None]) -> None:
        self._encoder = Encoder(on_unstorable)
        self.taken = 0

    def copy(self, value: Any) -> Any:
        """A copy of as much as a file can hold. Any other object, however large, is its repr."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is np.ndarray and not value.dtype.hasobject:
            self.taken += value.nbytes
            value = value.copy()
            value.setflags(False)
            return value
        if kind is dict:
            return {key: self.copy(part) for key, part in value.items()}
        if is_tensor(value):
            self.taken += value.numel() * value.element_size()
            return freeze(value)
        if isinstance(value, dict | tuple | list):
            return map_leaves(self.copy, value)
        encoded = self._encoder.encode(value)
        return Decoder(*self._encoder.take()).decode(encoded)

    def host_copy(self, batch: Any) -> Any:
        """A model's batch in numpy arrays that the model cannot change."""
        return map_leaves(
            lambda leaf: np.array(to_host(leaf)) if is_array(leaf) else self.copy(leaf), batch
        )
