"""What was found when a trainer's own buffer was held against a wrapper's capture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from epviz.engine.chunks import Chunk
from epviz.engine.errors import AgentID
from epviz.trainers.recodings import Undo

Recoding = Mapping[str, tuple[str, Undo]]
"""For each true leaf that can be compared: its path in the buffer, and how to read it there."""


class Match(NamedTuple):
    """Consecutive steps of one agent in a true episode, which one piece of a buffer has too.

    Attributes:
        steps: The agent steps in the true episode. Those in `piece` are higher by `offset`.
        compares_rewards: False if the buffer's rewards are rescaled throughout.
        skipped: How many true steps just before these the buffer passes over.
        reset_follows: They end the episode, and the buffer has one row more before the next.
        ends_on_reset: They end it, and the buffer has the next one's first observation as its last.
    """

    agent: AgentID
    steps: range
    piece: Chunk
    piece_agent: AgentID
    offset: int
    observations: Recoding
    actions: Recoding
    compares_rewards: bool
    skipped: int
    reset_follows: bool
    ends_on_reset: bool


class Pairing(NamedTuple):
    """Of one episode: a true one, or a piece of a buffer for which no true one was found.

    Attributes:
        matches: The runs of its steps that a buffer has. The others are in no buffer that was
            given, which is no loss.
        unmatched: How many of a buffer's steps next to those, or in this piece, were not found in
            the capture.
        is_ambiguous: That is because they fit it in several places.
        not_compared: "observations", "actions" or "rewards", if the buffer has those in a form
            that cannot be undone, as a normaliser leaves them.
    """

    matches: tuple[Match, ...] = ()
    unmatched: int = 0
    is_ambiguous: bool = False
    not_compared: tuple[str, ...] = ()
