"""What was found when a trainer's own buffer was held against a wrapper's capture."""

from __future__ import annotations

from typing import Any, NamedTuple


class Pairing(NamedTuple):
    """Of one episode: a true one, or a piece of a buffer for which no true one was found.

    Attributes:
        matches: The runs of its steps that a buffer has. The others are in no buffer that was
            given, which is no loss.
        unmatched: How many of a buffer's steps next to those, or in this piece, were not found in
            the capture.
        is_ambiguous: That is because they fit it in several places.
        not_compared: "observations" or "rewards", if the buffer has those rescaled or rebuilt.
    """

    matches: tuple[Any, ...] = ()
    unmatched: int = 0
    is_ambiguous: bool = False
    not_compared: tuple[str, ...] = ()
